"""Keeps a living worker in every worker slot. Pure.

    off <-> waiting -> starting -> ready -> draining
                          ^          |         |
                          +------- dead <------+

A worker is ended when any rank's connection closes or its heartbeat stops, when its start no longer
advances, or when it has drained. It is then fenced, so nothing that it might still say is heard, and a new
one takes its slot, unless the cluster has shrunk and the slot is off.

A supervisor that takes over from another adopts the workers that were serving, as they report `Ready` again.
"""

import math
from collections import deque
from dataclasses import dataclass, field

from cluster.control.layout import Layout, WorkerSlot
from cluster.protocol.messages import (
    Event,
    Heartbeat,
    Hello,
    Leaving,
    Notice,
    Ready,
    Role,
    StartFailed,
    Starting,
)
from cluster.protocol.worker_config import JOIN_ATTEMPT_S
from cluster.routing.router import Router
from cluster.routing.workers import WorkerState
from cluster.snapshot import Death, Lifecycle

MAX_BACK_OFF_S = 60.0
FIRST_START_ATTEMPTS = 3
# Loading holds the GIL for long stretches, so a starting worker may be silent this many times longer.
STARTING_TIMEOUT_FACTOR = 12
MIN_LAUNCH_TIMEOUT_S = 120.0  # For a new process to connect to the controller.
REMIND_EVERY_S = 30.0
_LONGEST_TICK_S = 1.0  # After a longer one, it was the controller that stood still.


@dataclass(frozen=True)
class Launch:
    slot: WorkerSlot


@dataclass(frozen=True)
class End:
    worker_id: str


@dataclass(frozen=True)
class ServingRecord:
    role: Role
    role_is_pinned: bool
    is_draining: bool
    pids: dict[int, int]


@dataclass(frozen=True)
class SlotRecord:
    launches: int
    revision: int
    error: str | None
    serving: ServingRecord | None


@dataclass(frozen=True)
class SupervisorRecord:
    layout: Layout
    empty_slots: int | None
    max_model_len: int
    revision: int
    slots: dict[str, SlotRecord]


@dataclass
class SlotState:
    """A worker slot, and the worker that is in it now."""

    slot: WorkerSlot
    state: Lifecycle = "waiting"
    pids: dict[int, int] = field(default_factory=dict)  # By rank, of those that have connected.
    launches: int = 0
    revision: int = 0  # Of the weights, at its last launch.
    failed_starts: int = 0  # In a row.
    refused: bool = False  # The worker said why it cannot start, so its failure was no accident.
    error: str | None = None  # Why the last worker here ended.
    short_of_memory: bool = False  # Whether that is the likely reason why it did not start.
    silent_s: dict[int, float] = field(default_factory=dict)  # Since the last heartbeat, by rank.
    stages: dict[int, str] = field(default_factory=dict)  # How far its start has come, by rank.
    stalled_s: float = 0.0  # Since the start of any rank last advanced.
    due_s: float = 0.0  # When dead, the next launch. When draining, the end of its grace period.
    worker: WorkerState | None = None  # The last that was ready here.
    awaited: ServingRecord | None = None  # The worker of an earlier supervisor, until it is back or lost.

    @property
    def pid(self) -> int | None:
        return self.pids.get(self.slot.parallel.leader)

    @property
    def role(self) -> Role:
        known = self.worker or self.awaited
        return known.role if known else self.slot.initial_role

    def record(self) -> SlotRecord:
        serving = self.awaited
        if self.worker and self.state in ("ready", "draining"):
            is_draining = self.state == "draining"
            serving = ServingRecord(
                self.worker.role, self.worker.role_is_pinned, is_draining, dict(self.pids)
            )
        return SlotRecord(self.launches, self.revision, self.error, serving)

    @property
    def is_loading(self) -> bool:
        return self.state == "starting" and not self.awaited

    @property
    def all_ranks_connected(self) -> bool:
        return len(self.pids) == self.slot.parallel.ranks


class Supervisor:
    def __init__(
        self, router: Router, worker_timeout_s: float, grace_s: float, launches_may_wait: bool = True
    ) -> None:
        """`launches_may_wait` is for a Ray cluster, where other jobs may hold a worker's CPUs or GPUs."""
        self._router, self._launches_may_wait = router, launches_may_wait
        self._worker_timeout_s, self._grace_s = worker_timeout_s, grace_s
        self.layout = Layout("colocated", "no node can hold a worker yet", "cpu", ())
        self.slot_states: dict[str, SlotState] = {}
        self.max_model_len = 0  # The limit by which requests are admitted. The first workers decide it.
        self.revision = 0  # Of the weights that the next launch loads.
        self.deaths: deque[Death] = deque(maxlen=100)
        self._outbox: list[Launch | End | Notice] = []
        self._roles_started: set[str] = set()
        self._ticked_s: float | None = None
        self._remind_s = 0.0
        self._empty_slots: int | None = None  # Until `resize` is called, the layout's spare slots.

    def take_outbox(self) -> list[Launch | End | Notice]:
        effects, self._outbox = self._outbox, []
        return effects

    @property
    def size(self) -> int:
        """How many workers there should be."""
        empty = self.layout.spare_slots if self._empty_slots is None else self._empty_slots
        return max(min(1, len(self.slot_states)), len(self.slot_states) - empty)

    @property
    def occupied(self) -> list[SlotState]:
        return [each for each in self.slot_states.values() if each.state != "off"]

    @property
    def has_running_worker(self) -> bool:
        return bool(self._router.workers)

    @property
    def first_launches_are_over(self) -> bool:
        """Whether the first launch in every slot that has a node has succeeded or failed."""
        on_nodes = [each for each in self.occupied if each.slot.node]
        return all(each.launches > 1 or each.state not in ("waiting", "starting") for each in on_nodes)

    @property
    def reason_to_give_up(self) -> str | None:
        """The first slot's error, if no worker has ever started and it looks as if none will."""
        on_nodes = [each for each in self.occupied if each.slot.node]
        all_failed = all(each.refused or each.failed_starts >= FIRST_START_ATTEMPTS for each in on_nodes)
        return on_nodes[0].error if on_nodes and all_failed and not self._roles_started else None

    @property
    def awaits_workers(self) -> bool:
        return any(each.awaited for each in self.slot_states.values())

    def record(self) -> SupervisorRecord:
        slots = {worker_id: each.record() for worker_id, each in self.slot_states.items()}
        return SupervisorRecord(self.layout, self._empty_slots, self.max_model_len, self.revision, slots)

    def restore(self, record: SupervisorRecord) -> None:
        """A worker that was still starting is launched again."""
        self.layout, self._empty_slots = record.layout, record.empty_slots
        self.max_model_len, self.revision = record.max_model_len, record.revision
        self._roles_started = {slot.initial_role for slot in record.layout.slots}
        for slot in record.layout.slots:
            saved = record.slots[slot.worker_id]
            self.slot_states[slot.worker_id] = slot_state = SlotState(
                slot,
                launches=saved.launches,
                revision=saved.revision,
                error=saved.error,
                awaited=saved.serving,
            )
            if saved.serving:
                slot_state.state, slot_state.pids = "starting", dict(saved.serving.pids)
                # It may first have to give up an attempt to reach the last controller.
                slot_state.silent_s = dict.fromkeys(slot_state.pids, -JOIN_ATTEMPT_S)
            else:
                self._outbox.append(End(slot.worker_id))

    def resize(self, workers: int) -> None:
        self._empty_slots = len(self.slot_states) - workers

    def drain(self, slot_state: SlotState, now_s: float) -> None:
        slot_state.state, slot_state.due_s = "draining", now_s + self._grace_s
        self._router.drain_worker(slot_state.slot.worker_id)

    def handle(self, worker_id: str, event: Event, now_s: float, rank: int = 0) -> None:
        slot_state = self.slot_states[worker_id]
        match event:
            case Hello(pid):
                slot_state.pids[rank], slot_state.stalled_s = pid, 0.0
            case Starting(stage):
                slot_state.stalled_s = 0.0
                if stage:
                    slot_state.stages[rank] = stage
            case Heartbeat():
                slot_state.silent_s[rank] = 0.0
            case Ready(max_model_len=tokens) if tokens < self.max_model_len:
                reason = (
                    f"its KV pool holds {tokens} tokens, and the cluster's context is {self.max_model_len}"
                )
                self.lost([worker_id], reason, now_s)
            case Ready():
                self._on_ready(slot_state, event, now_s)
            case StartFailed(reason, short_of_memory):
                slot_state.refused, slot_state.short_of_memory = True, short_of_memory
                self.lost([worker_id], reason, now_s)
            case Leaving() if slot_state.state == "ready":
                self._log(f"{worker_id} was told to stop; its requests move to the other workers")
                self.drain(slot_state, now_s)
            case Leaving() if slot_state.state == "starting":
                self.lost([worker_id], f"{worker_id} was told to stop while starting", now_s)

    def closed(self, worker_id: str, now_s: float) -> None:
        """The connection of one of the worker's ranks has closed."""
        slot_state = self.slot_states[worker_id]
        slot_state.short_of_memory = slot_state.is_loading  # The kernel kills without a word.
        hint = " while starting; is memory short?" if slot_state.short_of_memory else ""
        self.lost([worker_id], f"{worker_id} died{hint}", now_s)

    def lost(self, worker_ids: list[str], reason: str, now_s: float) -> None:
        """Ends these workers, sets the time of their next launch, and has their requests resumed."""
        for worker_id in worker_ids:
            slot_state = self.slot_states[worker_id]
            slot_state.error, slot_state.due_s = reason, now_s
            if slot_state.state != "draining":
                self.deaths.append(Death(now_s, worker_id, reason))
            if slot_state.awaited:
                self._log(reason)
            elif slot_state.state == "starting":
                back_off_s = min(2.0 ** min(slot_state.failed_starts, 10), MAX_BACK_OFF_S)
                slot_state.failed_starts += 1
                slot_state.due_s += back_off_s
                if not self.reason_to_give_up:
                    self._log(f"{worker_id} did not start, and is tried again in {back_off_s:g} s: {reason}")
            slot_state.state, slot_state.pids, slot_state.awaited = "dead", {}, None
            self._outbox.append(End(worker_id))
        if any(worker_id in self._router.workers for worker_id in worker_ids):
            self._log(f"{reason}; its requests go on elsewhere")
        self._router.remove_workers(worker_ids)

    def follow(self, layout: Layout, now_s: float) -> None:
        """Adopts a layout. A worker whose slot has gone, or has moved to another node, is lost."""
        self.layout = layout
        slots = {slot.worker_id: slot for slot in layout.slots}
        moved = [each for each in self.slot_states.values() if slots.get(each.slot.worker_id) != each.slot]
        if layout.fills_nodes and self._empty_slots:
            gone_empty = sum(each.state in ("off", "draining") for each in moved)  # With their nodes.
            self._empty_slots = max(0, self._empty_slots - gone_empty)
        if running := [each.slot.worker_id for each in moved if each.state not in ("off", "waiting", "dead")]:
            self.lost(running, f"{', '.join(running)} lost its node", now_s)
        for slot_state in moved:
            slot_state.state, slot_state.failed_starts, slot_state.refused = "waiting", 0, False
        self.slot_states = {
            worker_id: self.slot_states.get(worker_id) or SlotState(slot) for worker_id, slot in slots.items()
        }
        for worker_id, slot in slots.items():
            self.slot_states[worker_id].slot = slot
        self._keep_size(now_s)

    def tick(self, now_s: float, replacing: bool = True) -> None:
        elapsed_s = 0.0 if self._ticked_s is None else min(now_s - self._ticked_s, _LONGEST_TICK_S)
        self._ticked_s = now_s
        self._end_silent_workers(elapsed_s, now_s)
        self._end_hung_and_drained_workers(elapsed_s, now_s)
        self._keep_size(now_s)
        for slot_state in self.slot_states.values():
            is_due = slot_state.state in ("waiting", "dead") and now_s >= slot_state.due_s
            if replacing and is_due and not self.awaits_workers and slot_state.slot.node:
                self._launch(slot_state)
        self._remind(now_s)

    def _end_silent_workers(self, elapsed_s: float, now_s: float) -> None:
        silent = []
        for worker_id, slot_state in self.slot_states.items():
            slot_state.silent_s = {rank: seconds + elapsed_s for rank, seconds in slot_state.silent_s.items()}
            factor = STARTING_TIMEOUT_FACTOR if slot_state.is_loading else 1
            if any(slot_state.silent_s[rank] > factor * self._worker_timeout_s for rank in slot_state.pids):
                silent.append(worker_id)
        if silent:
            self.lost(silent, f"{', '.join(silent)} made no progress: it is frozen or cut off", now_s)

    def _end_hung_and_drained_workers(self, elapsed_s: float, now_s: float) -> None:
        for worker_id, slot_state in self.slot_states.items():
            slot_state.stalled_s += elapsed_s
            if slot_state.state == "starting" and slot_state.stalled_s > self._stall_limit_s(slot_state):
                self.lost([worker_id], _why_it_hung(slot_state), now_s)
            if slot_state.state == "draining":
                worker = self._router.workers[worker_id]
                is_empty = not (worker.load_tokens or worker.borrowers)
                if is_empty or now_s >= slot_state.due_s:
                    self.lost([worker_id], f"{worker_id} has left", now_s)

    def _stall_limit_s(self, slot_state: SlotState) -> float:
        limit_s = self._worker_timeout_s * STARTING_TIMEOUT_FACTOR
        if slot_state.all_ranks_connected:
            return limit_s
        return math.inf if self._launches_may_wait else max(limit_s, MIN_LAUNCH_TIMEOUT_S)

    def _launch(self, slot_state: SlotState) -> None:
        slot_state.state = "starting"
        slot_state.silent_s = dict.fromkeys(range(slot_state.slot.parallel.ranks), 0.0)
        slot_state.stages, slot_state.stalled_s, slot_state.short_of_memory = {}, 0.0, False
        is_restart = slot_state.launches > 0 and slot_state.revision == self.revision
        self._router.totals.restarts[slot_state.role] += is_restart
        slot_state.launches, slot_state.revision = slot_state.launches + 1, self.revision
        self._outbox.append(Launch(slot_state.slot))

    def _keep_size(self, now_s: float) -> None:
        """Turns slots on or off until `size` are on. Running workers, and the busiest, are kept first."""

        def merit(each: SlotState) -> tuple[bool, bool, bool, int]:
            load = each.worker.load_tokens if each.worker else 0
            return each.state == "ready", each.state == "starting", each.slot.node is not None, load

        if self.awaits_workers:
            return
        staying = [each for each in self.slot_states.values() if each.state != "draining"]
        for place, slot_state in enumerate(sorted(staying, key=merit, reverse=True)):
            worker_id = slot_state.slot.worker_id
            if place < self.size:
                if slot_state.state == "off":
                    slot_state.state = "waiting"
            elif slot_state.state == "ready":
                self._log(f"{worker_id} is not needed; its requests move to the others", warning=False)
                self.drain(slot_state, now_s)
            elif slot_state.state != "off":
                if slot_state.state == "starting":
                    self._outbox.append(End(worker_id))
                self.slot_states[worker_id] = SlotState(slot_state.slot, "off")

    def _on_ready(self, slot_state: SlotState, ready: Ready, now_s: float) -> None:
        slot, awaited = slot_state.slot, slot_state.awaited
        slot_state.state, slot_state.failed_starts, slot_state.refused = "ready", 0, False
        slot_state.silent_s = dict.fromkeys(slot_state.silent_s, 0.0)
        limits = "" if slot.initial_role in self._roles_started else f"\n{ready.summary}"  # Once for a role.
        self._roles_started.add(slot.initial_role)
        self._log(
            f"{slot.worker_id} is {'back' if awaited else 'ready'}, pid {slot_state.pid}{limits}",
            warning=False,
        )
        node = slot.node.id if slot.node else ""
        slot_state.worker = WorkerState(slot.worker_id, slot_state.role, ready, node, slot_state.revision)
        slot_state.worker.role_is_pinned, slot_state.awaited = bool(awaited and awaited.role_is_pinned), None
        self._router.add_worker(slot_state.worker)
        if awaited and awaited.is_draining:
            self.drain(slot_state, now_s)

    def _remind(self, now_s: float) -> None:
        """Logs what the missing workers are waiting for."""
        if now_s < self._remind_s or self.awaits_workers:
            return
        needs = self.layout.missing_resources(self.size)
        for worker_id, slot_state in self.slot_states.items():
            unconnected_s = [s for rank, s in slot_state.silent_s.items() if rank not in slot_state.pids]
            is_overdue = slot_state.state == "starting" and max(unconnected_s, default=0) > REMIND_EVERY_S
            if is_overdue and (node := slot_state.slot.node):
                needs.append(
                    f"a process for {worker_id} on {node.address}, whose CPUs or GPUs may be in other use"
                )
        if needs:
            self._remind_s = now_s + REMIND_EVERY_S
            self._log(f"waiting for {'; '.join(needs)}")

    def _log(self, text: str, warning: bool = True) -> None:
        self._outbox.append(Notice(text, warning))


def _why_it_hung(slot_state: SlotState) -> str:
    stages = [slot_state.stages.get(rank, "being launched") for rank in range(slot_state.slot.parallel.ranks)]
    if len(set(stages)) > 1:
        stages = [f"{stage} (rank {rank})" for rank, stage in enumerate(stages)]
    return (
        f"{slot_state.slot.worker_id} hung while {', '.join(dict.fromkeys(stages))}: no progress in "
        f"{slot_state.stalled_s:.0f} s; if that stage is only slow, raise --worker-timeout-s"
    )
