"""What `plan` is asked: a model's costs in each shape that may be used, a workload and two SLOs."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from cluster.protocol.messages import Role
from cluster.protocol.worker_config import EngineConfig
from cluster.topology import TopologyConfig
from engine import collector
from engine.distributed.parallel import WHOLE, Parallel
from engine.errors import SetupError, ShortOfMemoryError
from engine.models.spec import ModelSpec
from twinpool.bench.report import Slos, Summary
from twinpool.bench.workload import Workload, one_after_another
from twinpool.planning.prices.gpus import GPUS_PER_NODE
from twinpool.planning.profiles.profile import Profile
from twinpool.planning.simulation.activity import Activity
from twinpool.planning.simulation.deployment import Deployment, limits_of
from twinpool.planning.simulation.simulator import Simulation

MAX_SIMULATED = 100_000  # Requests in one run.
# A run that is over before queues have had time to build would flatter every layout. So would counting the
# requests that find the cluster empty. A lifetime is how long a usual request may take.
SHORTEST_RUN_S, SHORTEST_RUN_TTFT_SLOS, SHORTEST_RUN_LIFETIMES = 30.0, 20, 2
WARM_UP_LIFETIMES = 1.5
_HOPELESS_LOAD = 3  # Times a layout's rough capacity.
_SLICES = 200
_SHAPES = [
    *(Parallel(tensor, stages) for stages in (1, 2, 4) for tensor in range(1, GPUS_PER_NODE + 1)),
    *(Parallel(tensor, stages, expert=True) for stages in (1, 2) for tensor in (2, 4, 8)),
    *(Parallel(tensor, expert=True, data=True) for tensor in (2, 4, 8, 16, 32, 64)),
]


@dataclass(frozen=True)
class Question:
    profiles: dict[Parallel, Profile]
    workload: Workload
    slos: Slos
    engine_config: EngineConfig
    mode: str = "auto"
    prefill_workers: int | None = None
    decode_workers: int | None = None
    early_refusal: bool = False  # For every layout alike.
    prefill_shapes: tuple[Parallel, ...] = (WHOLE,)
    decode_shapes: tuple[Parallel, ...] = (WHOLE,)

    def profile_of(self, deployment: Deployment, role: Role = "decode") -> Profile:
        return self.profiles[deployment.topology.parallel(role)]

    def context_of(self, deployment: Deployment) -> int:
        """The longest request that fits on every one of the deployment's workers."""
        roles: tuple[Role, ...] = ("prefill", "decode")
        return min(
            limits_of(self.profile_of(deployment, role), deployment.engine_config, role)[1] for role in roles
        )

    def copies_at(self, rate_rps: float) -> int:
        """How many times the workload is played, one after the other."""
        shortest_s = max(SHORTEST_RUN_S, SHORTEST_RUN_TTFT_SLOS * (self.slos.ttft_slo_ms or 0) / 1000)
        shortest_s = max(shortest_s, SHORTEST_RUN_LIFETIMES * self._lifetime_s)
        return math.ceil(shortest_s * rate_rps / len(self.workload.items))

    @cached_property
    def _lifetime_s(self) -> float:
        """A mean request's duration at the SLOs. An SLO may be very lax, so ITL is capped at a full step."""

        def fullest_step_s(profile: Profile) -> float:
            limits, _ = limits_of(profile, self.engine_config, "colocated")
            tokens, context = limits.step.max_num_batched_tokens, profile.kv_tokens
            return profile.prices.step_s(limits.pool.max_num_seqs, tokens, context, context)

        step_s = max(fullest_step_s(self.profiles[shape]) for shape in self.decode_shapes)
        itl_s = min(step_s, (self.slos.itl_slo_ms or math.inf) / 1000)
        return (self.slos.ttft_slo_ms or 0) / 1000 + self.workload.mean_tokens[1] * itl_s

    def simulate(
        self, deployment: Deployment, rate_rps: float, capacity_rps: float, give_up: bool
    ) -> Summary:
        """Simulates the steady state: the workload's end warms the cluster up, and a short one repeats.

        Far above `capacity_rps`, a rough figure, queues build at once, so the run need not be longer.
        """
        requests, sized_for_rps = len(self.workload.items), min(rate_rps, _HOPELESS_LOAD * capacity_rps)
        copies = min(self.copies_at(sized_for_rps), max(1, MAX_SIMULATED // requests))
        warm_up = min(math.ceil(WARM_UP_LIFETIMES * self._lifetime_s * sized_for_rps), copies * requests)
        counted = one_after_another([self.workload] * copies)
        workload = one_after_another([counted.slice(copies * requests - warm_up, None), counted])
        with collector.paused():
            simulation = self._simulation(deployment, workload)
            return simulation.run((self.workload.rate_rps or 0) / rate_rps, give_up, warm_up)

    def activity(self, deployment: Deployment, rate_rps: float) -> Activity:
        activity = Activity(max(len(self.workload.items) / rate_rps, SHORTEST_RUN_S) / _SLICES)
        with collector.paused():
            simulation = self._simulation(deployment, self.workload, activity)
            simulation.run((self.workload.rate_rps or 0) / rate_rps)
        return activity

    def _simulation(
        self, deployment: Deployment, workload: Workload, activity: Activity | None = None
    ) -> Simulation:
        profile, for_prefill = self.profile_of(deployment), self.profile_of(deployment, "prefill")
        return Simulation(
            profile, deployment, workload, self.slos, prefill_profile=for_prefill, activity=activity
        )

    def with_shapes(
        self, spec: ModelSpec, costs: Callable[[Parallel], Profile], given: TopologyConfig | None
    ) -> "Question":
        """Chooses the shapes to try: those given, or one GPU if the model fits, or else all that it fits."""

        def profile_if_it_fits(shape: Parallel) -> Profile:
            profile = costs(shape)
            limits_of(profile, self.engine_config, "decode")  # It raises if the KV pool is too small.
            return profile

        if given:
            prefill, decode = (given.parallel("prefill"),), (given.parallel("decode"),)
            for shape in prefill + decode:
                shape.check(spec)
            profiles = {shape: costs(shape) for shape in prefill + decode}
            return replace(self, profiles=profiles, prefill_shapes=prefill, decode_shapes=decode)
        with suppress(ShortOfMemoryError):
            return replace(self, profiles={WHOLE: profile_if_it_fits(WHOLE)})
        profiles = {}
        for shape in _SHAPES:
            with suppress(SetupError):
                shape.check(spec)
                profiles[shape] = profile_if_it_fits(shape)
        if not profiles:
            raise ShortOfMemoryError(
                "the model and its context fit no worker of up to 4 stages; give the parallel sizes"
            )
        fewest_stages = min((shape.pipeline for shape in profiles if not shape.data), default=1)
        for_decode = tuple(shape for shape in profiles if shape.pipeline <= fewest_stages)
        for_prefill = tuple(
            shape for shape in profiles if shape in for_decode or shape.ranks <= GPUS_PER_NODE
        )
        return replace(self, profiles=profiles, prefill_shapes=for_prefill, decode_shapes=for_decode)
