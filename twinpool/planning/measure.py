"""`twinpool profile`: times a real server's steps under a made-up load, and fits prices to them."""

import asyncio
import logging
import math
import random
from contextlib import suppress
from dataclasses import replace
from statistics import median

from cluster.layout import Wishes
from cluster.messages import Machine, Ready
from engine.errors import SetupError
from engine.scheduling.blocks import BLOCK_SIZE
from twinpool.load.client import run_load
from twinpool.load.own_server import OWN_USE, own_server
from twinpool.load.report import Targets
from twinpool.load.workload import Item, Workload
from twinpool.planning.profile import Profile, StepPrices
from twinpool.runtime import Runtime, open_runtime
from twinpool.settings import Settings

log = logging.getLogger("twinpool")

_LONGEST_PROMPT_S = 2.0
_FEWEST_STEPS = 50
_TURNS = 2  # Each phase is run this many times, so that a drift in speed does not land on one.


def measure(settings: Settings, seconds: float) -> Profile:
    if settings.part(Wishes).shapes_differ:
        raise SetupError("a profile is of one shape of worker; give the same parallel sizes for both pools")
    settings = settings.model_copy(update=OWN_USE)
    with open_runtime(settings) as runtime:
        profile = asyncio.run(_time_steps(runtime, settings, seconds))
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
        cluster = service.cluster
        ready = min(
            (each.ready for each in cluster.router.members.values()), key=lambda each: each.kv_blocks_total
        )
        steps, machine = cluster.timed_steps, ready.machine
        assert steps is not None and machine
        pings = Workload([Item(0.0, 1, 1)] * 15)
        await run_load(endpoint, pings, Targets(), concurrency=1)
        steps.clear()
        idle = await run_load(endpoint, pings, Targets(), concurrency=1)
        request_s = idle.ttft_ms.p50 / 1000 - median(step.seconds for step in steps) if idle.ttft_ms else 0
        log.info("timing steps for %g s", seconds)
        phases = _phases(machine, ready) * _TURNS
        for seed, (concurrency, longest, outputs) in enumerate(phases):
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds / len(phases)):
                    await run_load(endpoint, _lengths(longest, outputs, seed), Targets(), concurrency)
        layout = cluster.supervisor.layout
    if len(steps) < _FEWEST_STEPS:
        raise SetupError(f"only {len(steps)} steps ran in {seconds:g} s; raise --seconds")
    prices = StepPrices.fit(steps)
    basis = (
        f"{len(steps):,} steps of {settings.model} measured on {machine.name}, "
        f"{layout.mode} on {len(layout.seats)} worker(s)"
    )
    return Profile(
        basis=basis,
        measured=True,
        spec=runtime.model.spec,
        gpu_bytes=machine.gpu_bytes,
        kv_tokens=ready.kv_blocks_total * BLOCK_SIZE,
        kv_bytes_per_token=machine.block_bytes // BLOCK_SIZE,
        prices=prices,
        noise=prices.noise_in(steps),
        belief=machine.cost,
        request_s=max(0.0, request_s),
        link_bytes_per_s=math.inf,  # Measured once the workers have gone.
        parallel=ready.parallel,
    )


def _phases(machine: Machine, ready: Ready) -> list[tuple[int, int, int]]:
    """(clients, longest prompt, output tokens). Many clients get short prompts, so that they all decode."""
    outputs = min(64, ready.max_model_len // 2)
    longest = int(
        min(ready.max_model_len - outputs, max(64, machine.cost.tokens_within(0, _LONGEST_PROMPT_S)))
    )
    crowds = (1, 4, 16, 64, 128, 256) if machine.gpu_bytes else (1, 2, 4, 8, 16, 32)
    return [
        (clients, max(1, longest // 2**rank), min(outputs, 16 + 16 * rank))
        for rank, clients in enumerate(crowds)
    ]


def _lengths(longest: int, outputs: int, seed: int) -> Workload:
    rng = random.Random(seed)
    prompts = (math.ceil(longest * rng.random() ** 2) or 1 for _ in range(20_000))
    return Workload([Item(0.0, prompt, rng.randint(1 + outputs // 2, outputs)) for prompt in prompts])
