"""A worker's real policy, with steps that take what its profile says."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from cluster.protocol.messages import Reserve, Role
from cluster.worker.data_parallel import DataParallelPolicy
from cluster.worker.policy import Input, WorkerLimits, WorkerPolicy
from engine.scheduling.plan import Plan
from engine.scheduling.request import Sample
from engine.scheduling.sequence import Sequence
from twinpool.planning.profiles.profile import RESTED_AFTER_S, Load, Profile
from twinpool.planning.simulation.activity import Activity
from twinpool.planning.simulation.clock import Clock
from twinpool.planning.simulation.fast_forward import FastForwardDecodeRole

_SAMPLE = Sample(0)
_QUICK, _LEARN_EVERY_STEPS = 0.7, 16


@dataclass(frozen=True)
class Surroundings:
    """What a worker needs of the simulation. The last three are about its fast-forwarded streams."""

    clock: Clock
    rng: random.Random
    activity: Activity | None
    stirred: dict["SimulatedWorker", None]  # Those that may have a step to start or something to send.
    exact: bool
    on_set_aside: Callable[["SimulatedWorker", Sequence], None]
    on_step: Callable[["SimulatedWorker", float, int], None]  # With its time, and the number of streams.
    on_wake: Callable[["SimulatedWorker", Sequence, int], None]  # With the tokens that it got meanwhile.


class SimulatedWorker:
    def __init__(
        self, id: str, role: Role, limits: WorkerLimits, profile: Profile, world: Surroundings
    ) -> None:
        self.id, self.profile, self._world, self._clock = id, profile, world, world.clock
        self.ranks = [
            WorkerPolicy(role, limits, profile.cost_model, FastForwardDecodeRole)
            for _ in range(profile.parallel.data_ranks)
        ]
        self._decodes = [each.decode for each in self.ranks if isinstance(each.decode, FastForwardDecodeRole)]
        for decode in self._decodes:
            decode.on_wake = partial(world.on_wake, self)
        self.policy = DataParallelPolicy(self.ranks) if len(self.ranks) > 1 else self.ranks[0]
        self.late_steps = 0
        self.stages_free_s = [0.0] * profile.parallel.pipeline
        self.ports_free_s = [0.0] * len(self.ranks)
        self._steps = 0  # Under way.
        self._coasting: list[int] = []  # The ranks whose part of the running step was not planned.
        self._alarm_s: float | None = None
        self._quick_s = _QUICK * limits.step.itl_slo_ms / 1000
        self._may_fast_forward = not world.exact and profile.parallel.pipeline == 1

    def tell(self, message: Input) -> None:
        if isinstance(message, Reserve):  # It is admitted at once, under a cap that only planning renews.
            for index in self._coasting:
                scheduler, decode = self.ranks[index].scheduler, self._decodes[index]
                scheduler.budget.open(len(decode.fast_forwarding), decode.context_tokens)
                scheduler.batch_cap.update(scheduler.budget.affordable_streams)
        self.policy.handle(message, self._clock.now_s)
        self._world.stirred[self] = None

    def start_steps(self) -> None:
        for _ in range(len(self.stages_free_s) - self._steps):
            self._start_step()

    def _start_step(self) -> bool:
        """Returns whether a policy may have something to send."""
        now_s, loads, plans = self._clock.now_s, list[Load](), list[tuple[int, Plan]]()
        self._coasting.clear()
        for index, decode in enumerate(self._decodes):
            plan: Plan = []
            policy = self.ranks[index]
            if policy.prefill.is_idle and decode.continue_fast_forward():
                self._coasting.append(index)
                if policy.has_news:
                    plans.append((index, plan))
            elif not policy.is_idle:
                plans.append((index, plan := policy.plan(now_s)))
            if plan or decode.fast_forwarding:
                loads.append(_load_of(plan, decode))
        planned = [index for index, plan in plans if plan]
        if isinstance(self.policy, DataParallelPolicy):
            plan = self.policy.join(plans)
        if loads:
            self._run_step(plan, planned, self.profile.step_s(loads))
        elif (due_s := self.policy.next_deadline_s) and (self._alarm_s is None or due_s < self._alarm_s):
            self._alarm_s = due_s
            self._clock.at(due_s, self._wake_up)
        return bool(plans)

    def _run_step(self, plan: Plan, planned: list[int], step_s: float) -> None:
        ends_s, free_s, profile = self._clock.now_s, self.stages_free_s, self.profile
        if profile.wake_up_s and ends_s - free_s[-1] > RESTED_AFTER_S:
            step_s = max(step_s / 2, step_s + self._world.rng.choice(profile.wake_up_s))
        elif profile.measured:
            step_s *= self._world.rng.choice(profile.noise)
        stage_s = step_s / len(free_s)
        for stage in range(len(free_s)):
            free_s[stage] = ends_s = max(ends_s, free_s[stage]) + stage_s
        if activity := self._world.activity:
            activity.add_step(
                self.id, ends_s - stage_s, stage_s, any(len(each.token_ids) > 1 for each in plan)
            )
        self._steps += 1
        for decode in self._decodes:
            decode.step += 1
        self._clock.at(ends_s, self._end_step, plan, planned, step_s)

    def _end_step(self, plan: Plan, planned: list[int], step_s: float) -> None:
        self._steps -= 1
        all_streams = 0
        for index, decode in enumerate(self._decodes):
            all_streams += (streams := len(decode.fast_forwarding))
            # Far under the ITL SLO, a step's time tells the worker little that the last one's did not.
            is_news = step_s > self._quick_s or not decode.step % _LEARN_EVERY_STEPS
            if streams and is_news and index not in planned:
                (policy := self.ranks[index]).scheduler.budget.open(streams, decode.context_tokens)
                policy.learn_from(policy.scheduler.budget.spent(), step_s)
        if all_streams:
            self._world.on_step(self, step_s, all_streams)
        if plan:
            self._commit(plan, planned, step_s)
        if plan or self._start_step():
            self._world.stirred[self] = None

    def _commit(self, plan: Plan, planned: list[int], step_s: float) -> None:
        sampled = {chunk.request_id for chunk in plan if chunk.sampling}
        self.policy.commit([_SAMPLE] * len(sampled), step_s, self._clock.now_s)
        for index in planned if self._may_fast_forward else ():
            decode = self._decodes[index]
            for sequence in [each for each in decode.running if each.id in sampled]:
                if decode.fast_forward(sequence):
                    self._world.on_set_aside(self, sequence)

    def _wake_up(self) -> None:
        self._alarm_s, self._world.stirred[self] = None, None


def _load_of(plan: Plan, decode: FastForwardDecodeRole) -> Load:
    tokens = streams = len(decode.fast_forwarding)
    context, pairs = decode.context_tokens, float(decode.context_tokens)
    for chunk in plan:
        size = len(chunk.token_ids)
        tokens, context = tokens + size, context + chunk.position + size
        pairs += size * (chunk.position + (size + 1) / 2)
    return streams + len(plan), tokens, context, pairs
