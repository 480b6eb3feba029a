"""`twinpool profile`: times a real server's steps under a synthetic load, and fits prices to them."""

import asyncio
import logging
import math
import random
from contextlib import suppress
from dataclasses import replace
from statistics import median

from cluster.protocol.messages import Machine, Ready, StepTimed
from cluster.snapshot import ClusterSnapshot
from cluster.topology import TopologyConfig
from engine.errors import SetupError
from engine.scheduling.blocks import BLOCK_SIZE
from twinpool.bench.client import Endpoint, run_load
from twinpool.bench.own_server import OWN_USE, own_server
from twinpool.bench.report import Slos
from twinpool.bench.workload import Item, Workload
from twinpool.planning.profiles.profile import RESTED_AFTER_S, Profile, StepPrices
from twinpool.runtime import Runtime, open_runtime
from twinpool.serving.service import Service
from twinpool.settings.declaration import Settings

log = logging.getLogger("twinpool")

_LONGEST_PROMPT_S = 3.0
_FEWEST_STEPS = 50
_RESTED_FRACTION = 0.3  # Of each phase, for lone prompts that find the worker idle.
_ROUNDS = 2  # Each phase is run this many times, so that a drift in speed does not land on one.


def measure(settings: Settings, seconds: float) -> Profile:
    if settings.part(TopologyConfig).shapes_differ:
        raise SetupError("a profile is of one shape of worker; give the same parallel sizes for both pools")
    if settings.part(TopologyConfig).parallel("decode").data:
        raise SetupError("a worker with --enable-dp-attention cannot be profiled; use `plan --hardware`")
    settings = settings.model_copy(update=OWN_USE)
    with open_runtime(settings) as runtime:
        return with_link_speed(asyncio.run(_time_steps(runtime, settings, seconds)))


def with_link_speed(profile: Profile) -> Profile:
    import torch

    from kvtransfer.probe import Probe

    try:
        with Probe(torch.device("cuda:0" if profile.gpu_bytes else "cpu")) as probe:
            return replace(profile, link_bytes_per_s=median(probe.exchange() for _ in range(5)))
    except ConnectionError as error:
        raise SetupError(
            f"a link between two processes failed: {error}. `twinpool doctor` has more"
        ) from None


async def _time_steps(runtime: Runtime, settings: Settings, seconds: float) -> Profile:
    async with own_server(runtime, settings, time_steps=True) as (service, endpoint):
        timer = StepTimer(service, endpoint, await service.cluster.snapshot())
        await timer.time_the_front_end()
        log.info("timing steps for %g s", seconds)
        for _ in range(turns := _ROUNDS * len(timer.phases)):
            await timer.run_next_phase(seconds / turns)
        if len(timer.steps) < _FEWEST_STEPS:
            raise SetupError(f"only {len(timer.steps)} steps ran in {seconds:g} s; raise --seconds")
        return timer.profile()


class StepTimer:
    """Runs phases of load on a server that reports its steps and has no other clients."""

    def __init__(self, service: Service, endpoint: Endpoint, snapshot: ClusterSnapshot) -> None:
        self._service, self._endpoint = service, endpoint
        self._snapshot = snapshot
        self._ready = min(
            (worker.ready for worker in self._snapshot.workers if worker.ready),
            key=lambda each: each.kv_blocks_total,
        )
        assert self._ready.machine
        self._machine, self._reported = self._ready.machine, service.cluster.time_steps()
        self.phases, self.steps = _phases(self._machine, self._ready), list[StepTimed]()
        self._turn, self._request_s, self._rested_steps = 0, 0.0, list[StepTimed]()

    async def time_the_front_end(self) -> None:
        for _ in range(2):  # The first warms it.
            self._reported.clear()
            idle = await run_load(self._endpoint, Workload([Item(0.0, 1, 1)] * 15), Slos(), concurrency=1)
        if idle.ttft_ms:
            self._request_s = max(
                0.0, idle.ttft_ms.p50 / 1000 - median(step.seconds for step in self._reported)
            )

    async def run_next_phase(self, seconds: float) -> None:
        clients, shortest, longest, outputs = self.phases[self._turn % len(self.phases)]
        rng, self._turn = random.Random(self._turn), self._turn + 1
        prompts = (shortest + round((longest - shortest) * rng.random() ** 2) for _ in range(20_000))
        load = Workload([Item(0.0, prompt, rng.randint(1 + outputs // 2, outputs)) for prompt in prompts])
        self._reported.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout((1 - _RESTED_FRACTION) * seconds):
                await run_load(self._endpoint, load, Slos(), clients)
        self.steps += self._reported
        await self._time_rested_steps(_RESTED_FRACTION * seconds, rng)

    async def _time_rested_steps(self, seconds: float, rng: random.Random) -> None:
        longest = min(32, self._ready.max_model_len // 2, self._ready.capacity.chunk_tokens)
        apart_s = 2 * (RESTED_AFTER_S + self._machine.cost.shape_s([(0, longest // 2)]))
        await self._service.limiter.wait_until_empty()
        await asyncio.sleep(apart_s)
        self._reported.clear()
        items = [
            Item(apart_s * at, rng.randint(1, longest), 1) for at in range(max(1, int(seconds / apart_s) - 1))
        ]
        await run_load(self._endpoint, Workload(items), Slos())
        self._rested_steps += [step for step in self._reported if step.tokens == step.context_tokens]

    def profile(self) -> Profile:
        machine, prices = self._machine, StepPrices.fit(self.steps)
        basis = (
            f"{len(self.steps):,} steps of {self._service.model.source} measured on {machine.name}, "
            f"{self._snapshot.mode} on {len(self._snapshot.workers)} worker(s)"
        )
        return Profile(
            basis=basis,
            measured=True,
            spec=self._service.model.spec,
            gpu_bytes=machine.gpu_bytes,
            kv_tokens=self._ready.capacity.kv_tokens,
            kv_bytes_per_token=self._service.model.spec.kv_layout.token_groups
            * machine.block_bytes
            // BLOCK_SIZE,
            prices=prices,
            noise=prices.noise_in(self.steps),
            wake_up_s=prices.excess_in(self._rested_steps),
            cost_model=machine.cost,
            request_s=self._request_s,
            link_bytes_per_s=math.inf,  # Measured once the workers have gone.
            parallel=self._ready.parallel,
        )


def _phases(machine: Machine, ready: Ready) -> list[tuple[int, int, int, int]]:
    """The phases of load, each as (clients, shortest prompt, longest prompt, output tokens).

    Many clients get short prompts, so that they all decode. One gets only long ones, for attention's cost.
    """
    outputs = min(64, ready.max_model_len // 2)
    longest = int(
        min(ready.max_model_len - outputs, max(64, machine.cost.tokens_within(0, _LONGEST_PROMPT_S)))
    )
    concurrencies = (1, 4, 16, 64, 128, 256) if machine.gpu_bytes else (1, 2, 4, 8, 16, 32)
    mixed = [
        (clients, 1, max(1, longest // 2 ** (index + 1)), min(outputs, 16 + 16 * index))
        for index, clients in enumerate(concurrencies)
    ]
    return [(1, longest, longest, min(outputs, 16)), *mixed]
