"""The leader rank's step loop: runs the steps and starts the transfers that a `WorkerPolicy` decides on."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from cluster.protocol.messages import (
    Cancel,
    Command,
    Event,
    Heartbeat,
    LeaderAddress,
    Reserve,
    Reset,
    StepTimed,
    Submit,
)
from cluster.worker.data_parallel import DataParallelPolicy
from cluster.worker.policy import WorkerPolicy
from cluster.worker.rank_group import RankGroup
from engine.execution.runner import Runner, Step
from engine.models.adapters.weights import InstallAdapterLayer
from engine.platforms.device import LayerProgress
from engine.scheduling.cost import Shape
from engine.scheduling.plan import Plan
from engine.scheduling.tiers.copies import Copy, CopyEnded
from kvtransfer.channel import LinkSettings
from kvtransfer.manager import TransferManager
from kvtransfer.protocol import (
    Connect,
    Disconnect,
    LinkDown,
    LinkReport,
    LinkUp,
    RouteReport,
    Transfer,
    TransferEnded,
)
from kvtransfer.tiers.copier import Copier, WorkerCopies

# A step is overdue after the slack plus this many times its predicted time. Heartbeats then stop.
_OVERDUE_FACTOR = 20


class Worker:
    """Connects a policy to a runner, a transfer manager and the router.

    One lock guards the policy. It is free while a step runs, so grants, cancels and transfers never wait
    for a step.

    With `overlap`, the next step is planned and launched before this one's tokens are read, so a GPU
    never waits for Python. A CPU has nothing to gain from that.
    """

    def __init__(
        self,
        policy: WorkerPolicy | DataParallelPolicy,
        runner: Runner,
        links: LinkSettings,
        send: Callable[[list[Event]], None],
        overlap: bool,
        step_slack_s: float = 30.0,
        times_steps: bool = False,
        rank_group: RankGroup | None = None,
        copier: Copier | None = None,
        draft_runner: Runner | None = None,
    ) -> None:
        self._policy = policy
        self._runner, self._draft_runner = runner, draft_runner
        self._send = send
        self._changed = threading.Condition()
        self._overlap = overlap
        self._stopping = False
        self._step_started_s = 0.0
        self._progress: LayerProgress | None = None  # Of the step just planned, if a transfer follows it.
        self._step_slack_s = step_slack_s
        self._overdue_s = math.inf
        # The shapes of the running steps, if their times are to be reported.
        self._shapes: deque[Shape] | None = deque() if times_steps else None
        self._busy_since_s = 0.0
        self._adapter_layers: deque[InstallAdapterLayer] = deque()  # Those yet to be installed.
        self._rank_group = rank_group or RankGroup()
        self.transfers = TransferManager(
            runner.cache,
            links,
            lambda report: self.handle([report]),
            runner.model.shard,
            self._rank_group.order,
        )
        ranks = runner.model.shard.parallel.ranks
        self._copies = copier and WorkerCopies(
            copier, ranks, self._rank_group.order, lambda ended: self.handle([ended])
        )
        self._rank_group.listen(self._hear)

    def _hear(self, report: RouteReport | CopyEnded) -> None:
        if isinstance(report, RouteReport):
            self.transfers.hear(report)
        elif self._copies:
            self._copies.hear(report)

    def is_advancing(self) -> bool:
        """Whether to send a heartbeat: not while a step is overdue. A stuck lock stops heartbeats too."""
        with self._changed:
            return time.monotonic() < self._overdue_s

    def handle(self, messages: Iterable[Command | LinkReport | CopyEnded]) -> None:
        messages = list(messages)
        for message in messages:
            if isinstance(message, Submit | Reserve):
                self._runner.sampler.expect(message.request)  # Before taking the lock.
        with self._changed:
            for message in messages:
                match message:
                    case Connect():
                        self.transfers.connect(message)
                    case Disconnect(link_id):
                        self.transfers.disconnect(link_id)
                    case LinkUp() | LinkDown():
                        self._send([message])
                    case InstallAdapterLayer():
                        self._adapter_layers.append(message)
                    case LeaderAddress() | Heartbeat():
                        pass  # These end in the network's thread.
                    case Reset():
                        for request_id in self._policy.request_ids:
                            self._runner.sampler.forget(request_id)
                        self._policy.handle(message, time.monotonic())
                        self.transfers.disconnect_all()
                    case Cancel(request_id):
                        self._runner.sampler.forget(request_id)
                        self._policy.handle(message, time.monotonic())
                    case _:
                        self._policy.handle(message, time.monotonic())
            self._flush()
            self._changed.notify()

    def run(self) -> None:
        """Runs steps until `stop`. Call it on the thread that loaded the model."""
        if (stages := self._runner.model.shard.parallel.pipeline) > 1:
            self._run_pipeline(stages)
        running: Step | None = None
        while not self._stopping:
            if self._draft_runner and not running:
                self._run_draft_steps(self._draft_runner)
            plan, progress = self._next_plan(wait=running is None)
            if not running:
                self._step_started_s = time.monotonic()
            launched = failure = None
            if plan:
                self._install(self._announce(plan))
                try:
                    launched = self._runner.launch(plan, running, progress)
                except MemoryError as error:
                    failure = str(error)  # The error itself would keep the step's tensors alive.
            if launched and self._shapes is not None:
                self._shapes.append(_shape(plan))
            if running:
                self._commit(running)
            running = launched
            if running and not self._overlap:
                self._commit(running)
                running = None
            if failure is not None:
                with self._changed:
                    # The other ranks are in the middle of the step, and cannot be called back.
                    if self._rank_group or not self._policy.out_of_memory():
                        raise MemoryError(failure)

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()

    def _run_draft_steps(self, runner: Runner) -> None:
        policy = self._policy
        assert isinstance(policy, WorkerPolicy) and policy.draft_model
        while True:
            started_s = time.monotonic()
            with self._changed:
                if not (plan := policy.plan_draft_step()):
                    return
                self._allow_time_for(policy.draft_model.predicted_s)
            try:
                samples = runner.run(plan)
            except MemoryError:
                samples = None
            with self._changed:
                if samples is None:
                    policy.draft_step_out_of_memory()
                else:
                    policy.draft_model.commit(samples, time.monotonic() - started_s)

    def _allow_time_for(self, predicted_s: float) -> None:
        self._overdue_s = time.monotonic() + self._step_slack_s + _OVERDUE_FACTOR * predicted_s

    def _run_pipeline(self, stages: int) -> None:
        """Keeps a step in flight for each pipeline stage.

        The leader is the last stage. It announces new steps to the earlier stages for as long as it can, and
        only then runs its own layers of the oldest.
        """
        in_flight: deque[tuple[list[InstallAdapterLayer], Plan, LayerProgress | None, float]] = deque()
        while not self._stopping:
            if len(in_flight) < stages:
                plan, progress = self._next_plan(wait=not in_flight)
                if plan:
                    in_flight.append((self._announce(plan), plan, progress, time.monotonic()))
                    continue
            if in_flight:
                adapter_layers, plan, progress, self._step_started_s = in_flight.popleft()
                self._install(adapter_layers)
                if self._shapes is not None:
                    self._shapes.append(_shape(plan))
                self._commit(self._runner.launch(plan, None, progress), stages)

    def _announce(self, plan: Plan) -> list[InstallAdapterLayer]:
        """Tells the other ranks of a step, and returns the adapter layers that every rank installs before it.

        That is one layer, so that streams do not stall, unless the step needs an adapter that is incomplete.
        """
        waiting, layers = self._adapter_layers, []
        if waiting:
            with self._changed:
                used = {chunk.adapter_slot for chunk in plan}
                needed = max((index for index, each in enumerate(waiting) if each.slot in used), default=0)
                layers = [waiting.popleft() for _ in range(needed + 1)]
        self._rank_group.announce(plan, layers)
        return layers

    def _install(self, adapter_layers: list[InstallAdapterLayer]) -> None:
        for layer in adapter_layers:
            self._runner.model.adapters.install(layer)

    def _commit(self, step: Step, stages: int = 1) -> None:
        samples = step.samples()
        if step.scored:
            self._send([*step.prompt_scores()])
        with self._changed:
            now = time.monotonic()
            # A step in a full pipeline also queues between stages, which is not part of its cost.
            step_s = min(now - self._step_started_s, stages * (now - self._busy_since_s))
            groups = self._rank_group.groups
            self._rank_group.step_committed()
            self._policy.commit(samples, step_s, now)
            self._step_started_s = now  # A step that was launched ahead starts here.
            if self._shapes:  # Timed from one commit to the next, so that planning counts too.
                seconds = step_s if stages > 1 else now - self._busy_since_s
                self._send([StepTimed.of(self._shapes.popleft(), seconds, groups.waited_s)])
            self._busy_since_s = now
            groups.waited_s = 0.0
            self._flush()

    def _next_plan(self, wait: bool) -> tuple[Plan, LayerProgress | None]:
        """The next step, and its layer progress if a transfer follows it. With `wait`, blocks for a step."""
        with self._changed:
            while not self._stopping:
                plan = self._policy.plan(time.monotonic())
                self._progress = None  # `_flush` sets it.
                policy_changed = self._flush()
                if plan or not wait:
                    self._allow_time_for(self._policy.predicted_s)
                    return plan, self._progress
                if not policy_changed:
                    self._overdue_s = math.inf
                    deadline = self._policy.next_deadline_s
                    self._changed.wait(None if deadline is None else deadline - time.monotonic())
                    self._busy_since_s = time.monotonic()
        return [], None

    def _flush(self) -> bool:
        """Sends the policy's events as one, and starts its transfers and copies. True if one failed."""
        events: list[Event] = []
        failed = False
        while outbox := self._policy.take_outbox():
            for item in outbox:
                if isinstance(item, Copy):
                    assert self._copies
                    self._copies.start(item)
                elif not isinstance(item, Transfer):
                    events.append(item)
                elif not self._start_transfer(item):
                    self._policy.handle(TransferEnded(item.request_id, None), time.monotonic())
                    failed = True
        if events:
            self._send(events)
        return failed

    def _start_transfer(self, transfer: Transfer) -> bool:
        """Hands a transfer to the transfer manager. False if its link is gone."""
        if not transfer.during_step:
            return self.transfers.start(transfer)
        progress = self._progress or LayerProgress(self._runner.cache.storage.device)
        started = self.transfers.start(transfer, progress)
        if started:  # Otherwise nothing reads the progress, and the other ranks do not hear of the transfer.
            self._progress = progress
        return started


def _shape(plan: Plan) -> Shape:
    return [(chunk.position, len(chunk.token_ids)) for chunk in plan if chunk.token_ids]
