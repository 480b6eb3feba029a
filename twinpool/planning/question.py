"""What `plan` is asked: a model's costs in each shape that may be used, a workload and two targets."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from cluster.messages import Role
from cluster.wishes import Wishes
from cluster.worker_config import Knobs
from engine import collector
from engine.errors import SetupError, ShortOfMemoryError
from engine.models.spec import ModelSpec
from engine.parallel import WHOLE, Parallel
from twinpool.load.report import Summary, Targets
from twinpool.load.workload import Workload, one_after_another
from twinpool.planning.activity import Activity
from twinpool.planning.deployment import Deployment
from twinpool.planning.hardware import GPUS_PER_NODE
from twinpool.planning.profile import Profile
from twinpool.planning.simulator import Simulation

MAX_SIMULATED = 100_000  # Requests in one run.
# A run that is over before queues have had time to build would flatter every layout.
SHORTEST_RUN_S, SHORTEST_RUN_TARGETS = 30.0, 20
_SLICES = 200


@dataclass(frozen=True)
class Question:
    profiles: dict[Parallel, Profile]
    workload: Workload
    targets: Targets
    knobs: Knobs
    mode: str = "auto"
    prefill_workers: int | None = None
    decode_workers: int | None = None
    early_refusal: bool = False  # For every layout alike.
    prefill_shapes: tuple[Parallel, ...] = (WHOLE,)
    decode_shapes: tuple[Parallel, ...] = (WHOLE,)

    def profile_of(self, deployment: Deployment, role: Role = "decode") -> Profile:
        return self.profiles[deployment.wishes.parallel(role)]

    def copies_at(self, rate_rps: float) -> int:
        """How many times the workload is played, one after the other."""
        shortest_s = max(SHORTEST_RUN_S, SHORTEST_RUN_TARGETS * (self.targets.ttft_slo_ms or 0) / 1000)
        return math.ceil(shortest_s * rate_rps / len(self.workload.items))

    def simulate(
        self,
        deployment: Deployment,
        rate_rps: float,
        repeat: bool,
        give_up: bool,
        activity: Activity | None = None,
    ) -> Summary:
        """It may repeat a workload that is short, and give up a run once that has failed."""
        copies = min(self.copies_at(rate_rps), MAX_SIMULATED // len(self.workload.items)) if repeat else 1
        workload = one_after_another([self.workload] * copies) if copies > 1 else self.workload
        profile, for_prefill = self.profile_of(deployment), self.profile_of(deployment, "prefill")
        with collector.paused():
            simulation = Simulation(
                profile, deployment, workload, self.targets, prefill_profile=for_prefill, activity=activity
            )
            return simulation.run((workload.rate_rps or 0) / rate_rps, give_up)

    def activity(self, deployment: Deployment, rate_rps: float) -> Activity:
        activity = Activity(max(len(self.workload.items) / rate_rps, SHORTEST_RUN_S) / _SLICES)
        self.simulate(deployment, rate_rps, repeat=False, give_up=False, activity=activity)
        return activity

    def with_shapes(
        self, spec: ModelSpec, costs: Callable[[Parallel], Profile], given: Wishes | None
    ) -> "Question":
        """Those given; or one GPU, if the model fits; or else all that hold it."""
        if given:
            reading, writing = (given.parallel("prefill"),), (given.parallel("decode"),)
            for shape in reading + writing:
                shape.check(spec)
            profiles = {shape: costs(shape) for shape in reading + writing}
            return replace(self, profiles=profiles, prefill_shapes=reading, decode_shapes=writing)
        with suppress(ShortOfMemoryError):
            return replace(self, profiles={WHOLE: costs(WHOLE)})
        profiles = {}
        for shape in (
            Parallel(tensor, stages) for stages in (1, 2, 4) for tensor in range(1, GPUS_PER_NODE + 1)
        ):
            with suppress(SetupError):
                shape.check(spec)
                profiles[shape] = costs(shape)
        if not profiles:
            raise ShortOfMemoryError("the model fits no worker of up to 4 stages; give the parallel sizes")
        fewest_stages = min(shape.pipeline for shape in profiles)
        for_decode = tuple(shape for shape in profiles if shape.pipeline == fewest_stages)
        for_prefill = tuple(
            shape for shape in profiles if shape in for_decode or shape.ranks <= GPUS_PER_NODE
        )
        return replace(self, profiles=profiles, prefill_shapes=for_prefill, decode_shapes=for_decode)
