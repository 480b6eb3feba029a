"""The policy of a worker with data-parallel attention. Pure.

Each rank has the KV of its own sequences, so blocks, queues and preemption are each rank's own affair. The
leader therefore keeps a whole policy for every rank, gives each request to one of them, and joins their plans
into one step. To the step loop and the router it is one worker.
"""

from collections import Counter, deque
from dataclasses import dataclass, replace
from operator import attrgetter
from statistics import fmean

from cluster.protocol.messages import (
    ConfirmIdle,
    Event,
    LimitStepTokens,
    Notice,
    Reserve,
    Reset,
    SpeedReport,
    Status,
    Submit,
    WorkerCapacity,
)
from cluster.worker.policy import Input, WorkerPolicy
from engine.scheduling.kv.holdings import IN_POOL, Held
from engine.scheduling.plan import Plan
from engine.scheduling.request import Sample, Token
from engine.scheduling.sequence import Sequence
from engine.scheduling.tiers.copies import Copy, CopyEnded
from kvtransfer.protocol import Announce, Grant, Transfer, TransferEnded

_CHUNK_WEIGHT = 8  # A token that waits to be prefilled counts as this many whose KV is read in each step.


@dataclass(slots=True)
class _Assignment:
    rank: int
    queued_tokens: int  # Its part of `_queued`, until it has a token or its blocks.


class DataParallelPolicy:
    def __init__(self, ranks: list[WorkerPolicy]) -> None:
        self.ranks = ranks
        self._assigned: dict[int, _Assignment] = {}  # By request id. Some may have ended; see `_prune`.
        self._prune_at = 0
        self._queued = [0] * len(ranks)
        self._transfers: dict[int, deque[int]] = {}  # By request id, the rank of each that is under way.
        self._steps: deque[list[tuple[int, int]]] = deque()  # For each: its ranks, with their samples.
        self._stirred: dict[int, None] = {}  # The ranks that may have something in their outbox.
        self._statuses = [Status()] * len(ranks)
        self._speeds = [SpeedReport()] * len(ranks)
        self._marks: list[set[int]] = [set() for _ in ranks]
        self._holders = Counter[int]()  # By mark, how many ranks have it.
        self._noticed: set[str] = set()
        self._idle_confirmation: ConfirmIdle | None = None

    @property
    def capacity(self) -> WorkerCapacity:
        one, ranks = self.ranks[0].capacity, len(self.ranks)
        return replace(
            one, max_num_seqs=ranks * one.max_num_seqs, kv_tokens=ranks * one.kv_tokens, data_ranks=ranks
        )

    @property
    def request_ids(self) -> set[int]:
        return set().union(*(rank.request_ids for rank in self.ranks))

    @property
    def predicted_s(self) -> float:
        return max(rank.predicted_s for rank in self.ranks)

    @property
    def next_deadline_s(self) -> float | None:
        return min(
            (due_s for rank in self.ranks if (due_s := rank.next_deadline_s) is not None), default=None
        )

    def handle(self, message: Input, now_s: float) -> None:
        for rank in self._ranks_for(message):
            self.ranks[rank].handle(message, now_s)
            self._stirred[rank] = None

    def plan(self, now_s: float) -> Plan:
        return self.join(
            [(rank, policy.plan(now_s)) for rank, policy in enumerate(self.ranks) if not policy.is_idle]
        )

    def join(self, plans: list[tuple[int, Plan]]) -> Plan:
        """A chunk's rank is then its batch slot, modulo the number of ranks."""
        count, joined, parts = len(self.ranks), [], []
        for rank, plan in plans:
            self._stirred[rank] = None
            samples = 0
            for chunk in plan:
                chunk.batch_slot = chunk.batch_slot * count + rank
                samples += chunk.samples
            if plan:
                joined += plan
                parts.append((rank, samples))
        if parts:
            self._steps.append(parts)
        return joined

    def commit(self, samples: list[Sample], step_s: float, now_s: float) -> None:
        first = 0
        for rank, count in self._steps.popleft():
            self.ranks[rank].commit(samples[first : first + count], step_s, now_s)
            self._stirred[rank], first = None, first + count

    def out_of_memory(self) -> bool:
        """The other ranks are in the middle of the step, so it cannot be tried again."""
        return False

    def take_outbox(self) -> list[Event | Transfer | Copy]:
        items: list[Event | Transfer | Copy] = []
        changed_marks: dict[int, None] = {}
        has_status = has_speed = False
        stirred, self._stirred = self._stirred, {}
        for rank in stirred:
            for item in self.ranks[rank].take_outbox():
                if isinstance(item, Status):
                    self._statuses[rank], has_status = item, True
                elif isinstance(item, SpeedReport):
                    self._speeds[rank], has_speed = item, True
                elif isinstance(item, Held):
                    self._note_held(rank, item)
                    changed_marks.update(dict.fromkeys(item.marks))
                elif not isinstance(item, Notice) or self._is_news(item):
                    items.append(self._from_rank(rank, item))
        if self._idle_confirmation and not self._steps:
            items.append(self._idle_confirmation)
            self._idle_confirmation = None
        first: list[Event] = []
        if has_status:
            first.append(Status(*map(sum, zip(*map(_fields, self._statuses), strict=True))))
        if changed_marks:
            places = tuple(IN_POOL if mark in self._holders else 0 for mark in changed_marks)
            first.append(Held(tuple(changed_marks), places))
        return [*first, *items, *([self._speed()] if has_speed else ())]

    def _ranks_for(self, message: Input) -> range | list[int]:
        match message:
            case Submit() | Reserve():
                return [self._assign(message)]
            case Announce():
                return [message.lane[1]]
            case TransferEnded(request_id):
                rank = (ranks := self._transfers[request_id]).popleft()
                if not ranks:
                    del self._transfers[request_id]
                return [rank]
            case ConfirmIdle():
                self._idle_confirmation = message
                return []
            case Reset():
                self._assigned, self._queued, self._idle_confirmation = {}, [0] * len(self.ranks), None
                self._statuses = [Status()] * len(self.ranks)
                return range(len(self.ranks))
            case LimitStepTokens() | CopyEnded():
                return range(len(self.ranks))
        assignment = self._assigned.get(message.request_id)
        if assignment and not isinstance(message, Grant):
            self._unqueue(assignment)
        return [assignment.rank] if assignment else []

    def _assign(self, message: Submit | Reserve) -> int:
        """To the rank that then has the least to do. So one with the prefix cached is likely to get it."""
        probe, request = Sequence(message.request), message.request
        weight = _CHUNK_WEIGHT if isinstance(message, Submit) else 1

        def uncached(rank: int) -> int:
            kv = self.ranks[rank].scheduler.kv
            may_hit = not request.marks or request.marks[0] in self._marks[rank]
            return len(probe.tokens) - (
                kv.cached_tokens(probe, kv.has) if may_hit and kv.pool.block_of else 0
            )

        def load(rank: int) -> tuple[bool, int]:
            scheduler = self.ranks[rank].scheduler
            is_full = scheduler.num_admitted >= scheduler.batch_cap.limit
            in_use = scheduler.kv.pool.in_use * scheduler.kv.block_size
            return is_full, in_use + weight * (self._queued[rank] + uncached(rank))

        rank = min(range(len(self.ranks)), key=load)
        self._prune()
        self._assigned[request.id] = assignment = _Assignment(rank, uncached(rank))
        self._queued[rank] += assignment.queued_tokens
        return rank

    def _unqueue(self, assignment: _Assignment) -> None:
        self._queued[assignment.rank] -= assignment.queued_tokens
        assignment.queued_tokens = 0

    def _prune(self) -> None:
        """A request can end in many ways, so those that have are looked for now and then."""
        if len(self._assigned) > self._prune_at:
            for request_id in self._assigned.keys() - self.request_ids:
                self._unqueue(self._assigned.pop(request_id))
            self._prune_at = 2 * len(self._assigned) + 4 * len(self.ranks)

    def _from_rank(self, rank: int, item: Event | Transfer | Copy) -> Event | Transfer | Copy:
        if isinstance(item, Token | Grant) and (assignment := self._assigned.get(item.request_id)):
            self._unqueue(assignment)
        if isinstance(item, Grant):
            return replace(item, rank=rank)
        if isinstance(item, Transfer):
            self._transfers.setdefault(item.request_id, deque()).append(rank)
            is_sending = bool(item.first_blocks)
            return replace(item, lane=(rank, item.lane[1])) if is_sending else item
        return item

    def _note_held(self, rank: int, held: Held) -> None:
        own, holders = self._marks[rank], self._holders
        for mark, places in zip(held.marks, held.places, strict=True):
            if places and mark not in own:
                own.add(mark)
                holders[mark] += 1
            elif not places and mark in own:
                own.remove(mark)
                holders[mark] -= 1
                if not holders[mark]:
                    del holders[mark]

    def _is_news(self, notice: Notice) -> bool:
        """The ranks would each say the same, with figures of their own."""
        is_new = (topic := notice.text.split(":")[0]) not in self._noticed
        self._noticed.add(topic)
        return is_new

    def _speed(self) -> SpeedReport:
        speeds, most = self._speeds, self.ranks[0].scheduler.limits.max_num_seqs
        cap = sum(each.max_num_seqs or most for each in speeds)
        return SpeedReport(
            fmean(each.chunk_drift for each in speeds),
            fmean(each.decode_drift for each in speeds),
            cap if cap < most * len(speeds) else None,
        )


_fields = attrgetter(*Status.__slots__)
