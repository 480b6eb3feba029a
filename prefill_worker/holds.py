"""The prefill worker's end of a hand-off: it sends a prompt's KV, and holds it until there is a grant.

With a grant, blocks are sent as each chunk fills them, and the last chunk's are sent layer by layer while
its step still runs. Earlier chunks' are not, since the next chunk hides their transfer anyway, and a
receiver that waits for a layer keeps a kernel spinning on its GPU. A layer's state is sent once, when the
prompt has ended.

Each transfer pins the sequence. If the decode worker dies, the link fails and every transfer on it ends
with no size. The pins go, `HandoffFailed` tells the router, and its `Cancel` frees what is left.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence
from kvtransfer.protocol import FirstToken, Grant, HandoffFailed, Transfer, TransferEnded

Output = FirstToken | Transfer | HandoffFailed


@dataclass(frozen=True)
class _Hold:
    """A prompt that is computed, and has no grant yet."""

    sequence: Sequence
    deadline_s: float


@dataclass
class _Outgoing:
    """A prompt that has a grant, and is not yet computed to its end."""

    link_id: int
    next_blocks: tuple[int, ...]  # For each KV group that keeps tokens, the first entry not yet sent.
    receiving_rank: int
    transfers: int = 0  # Started so far.
    resend_from: tuple[int, ...] | None = None  # `next_blocks` again, should the running step fail.


class Holds:
    """A held prompt keeps its batch slot and blocks. That is how a full decode pool slows prefill down."""

    def __init__(self, scheduler: Scheduler, timeout_s: float, emit: Callable[[Output], None]) -> None:
        self._scheduler, self._timeout_s, self._emit = scheduler, timeout_s, emit
        # All are by request id.
        self._granted: dict[int, _Outgoing] = {}
        self._held: dict[int, _Hold] = {}  # Oldest first.
        self._sending: dict[int, deque[Sequence]] = {}  # The pinned sequence of each transfer under way.

    @property
    def request_ids(self) -> list[int]:
        return list(self._held)

    def is_granted(self, sequence: Sequence) -> bool:
        return sequence.id in self._granted

    def grant(self, grant: Grant, is_prefilling: bool) -> None:
        """Ignores a grant for a request that is neither held nor queued or running here."""
        hold = self._held.pop(grant.request_id, None)
        if hold or is_prefilling:
            self._granted[grant.request_id] = _Outgoing(grant.link_id, grant.first_blocks, grant.rank)
        if hold:
            self._hand_off(hold.sequence)

    def send_written(self, sequence: Sequence) -> None:
        """Sends the full blocks that finished steps have written, if the prompt has a grant."""
        self._send(sequence, sequence.written_tokens // self._scheduler.kv.block_size)

    def send_during_step(self, sequence: Sequence) -> None:
        """Sends the rest of a prompt whose last chunk has just been planned, if it has a grant."""
        self._send(sequence, self._scheduler.kv.blocks_for(len(sequence.tokens)), during_step=True)

    def roll_back(self, sequence: Sequence) -> None:
        """Blocks that were sent during a failed step may be garbage, so they will be sent again."""
        outgoing = self._granted.get(sequence.id)
        if outgoing and outgoing.resend_from:
            outgoing.next_blocks = outgoing.resend_from
            outgoing.resend_from = None

    def hand_off_or_hold(self, sequence: Sequence, now_s: float) -> None:
        """Takes a prompt that has its first token."""
        if self.is_granted(sequence):
            self._hand_off(sequence)
        else:
            self._held[sequence.id] = _Hold(sequence, now_s + self._timeout_s)

    def transfer_ended(self, ended: TransferEnded) -> None:
        if pinned := self._sending.get(ended.request_id):
            self._scheduler.unpin(pinned.popleft())
            if not pinned:
                del self._sending[ended.request_id]
            if ended.size_bytes is None:
                self._emit(HandoffFailed(ended.request_id, "the link failed"))

    def cancel(self, request_id: int) -> None:
        self._granted.pop(request_id, None)
        if hold := self._held.pop(request_id, None):
            self._scheduler.release(hold.sequence)

    @property
    def next_deadline_s(self) -> float | None:
        return next((hold.deadline_s for hold in self._held.values()), None)

    def expire(self, now_s: float) -> None:
        while self._held:
            oldest = next(iter(self._held.values()))
            if oldest.deadline_s > now_s:
                return
            self._fail(oldest.sequence.id, "the decode worker had no room in time")

    def break_deadlock(self) -> bool:
        """Drops the newest hold if the two pools are waiting for each other.

        They are when holds fill this pool, while the decode worker keeps a reservation for a prompt that
        is still in this worker's queue.
        """
        if self._sending or not self._held or not self._granted:
            return False
        self._fail(next(reversed(self._held)), "its blocks were needed for a granted prompt")
        return True

    @property
    def lowest_priority(self) -> Sequence | None:
        held = (hold.sequence for hold in self._held.values())
        return max(held, key=attrgetter("priority_key"), default=None)

    def preempt(self, sequence: Sequence) -> None:
        self._fail(sequence.id, "its blocks were needed for a stream")

    def _fail(self, request_id: int, reason: str) -> None:
        self.cancel(request_id)
        self._emit(HandoffFailed(request_id, reason))

    def _hand_off(self, sequence: Sequence) -> None:
        self._send(sequence, self._scheduler.kv.blocks_for(sequence.written_tokens), is_last=True)
        outgoing = self._granted.pop(sequence.id)
        self._emit(FirstToken(sequence.id, outgoing.link_id, sequence.tokens[-1], outgoing.transfers))
        self._scheduler.release(sequence)

    def _send(
        self, sequence: Sequence, end_block: int, during_step: bool = False, is_last: bool = False
    ) -> None:
        """Starts a transfer of the unsent table entries before `end_block`, in every KV group.

        A sliding window never frees one of them: the grant asks only for what is inside the window at the
        prompt's end.
        """
        outgoing = self._granted.get(sequence.id)
        if not outgoing:
            return
        first_blocks, states = outgoing.next_blocks, self._scheduler.kv.states
        tables = zip(sequence.block_tables, first_blocks, strict=False)
        unsent = [table[first:end_block] for table, first in tables]
        if states:
            unsent += [blocks if is_last else [] for blocks in states.live_blocks(sequence)]
        if not any(unsent):
            return
        self._emit(
            Transfer(
                sequence.id,
                outgoing.link_id,
                block_counts=tuple(map(len, unsent)),
                blocks=tuple(block for blocks in unsent for block in blocks),
                during_step=during_step,
                first_blocks=first_blocks + (0,) * (len(unsent) - len(first_blocks)),
                lane=(0, outgoing.receiving_rank),
            )
        )
        outgoing.transfers += 1
        outgoing.resend_from = first_blocks if during_step else None
        outgoing.next_blocks = tuple(max(first, end_block) for first in first_blocks)
        self._scheduler.pin(sequence)
        self._sending.setdefault(sequence.id, deque()).append(sequence)
