"""Prompts that are read, and whose blocks stay until they have crossed to the decode worker."""

from collections.abc import Callable
from dataclasses import dataclass

from engine.scheduling.blocks import blocks_for
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence
from kvtransfer.protocol import Announce, Grant, HandoffFailed, Transfer, TransferEnded

Output = Announce | Transfer | HandoffFailed


@dataclass(frozen=True)
class _Hold:
    sequence: Sequence
    deadline_s: float


class Holds:
    """A held prompt keeps its seat and blocks. That is how a full decode pool slows prefill down."""

    def __init__(self, scheduler: Scheduler, timeout_s: float, emit: Callable[[Output], None]) -> None:
        self._scheduler, self._timeout_s, self._emit = scheduler, timeout_s, emit
        self.early_grants: dict[int, Grant] = {}  # For prompts that are not read yet.
        self.sending: dict[int, Sequence] = {}
        self._ungranted: dict[int, _Hold] = {}  # Oldest first.

    def __len__(self) -> int:
        return len(self._ungranted) + len(self.sending)

    def add(self, sequence: Sequence, now_s: float) -> None:
        if grant := self.early_grants.pop(sequence.id, None):
            self._send(sequence, grant)
        else:
            self._ungranted[sequence.id] = _Hold(sequence, now_s + self._timeout_s)

    def grant(self, grant: Grant) -> None:
        if hold := self._ungranted.pop(grant.request_id, None):
            self._send(hold.sequence, grant)

    def transfer_ended(self, ended: TransferEnded) -> None:
        if sequence := self.sending.pop(ended.request_id, None):
            self._scheduler.unpin(sequence)
            if ended.size_bytes is None:
                self._emit(HandoffFailed(sequence.id, "the link failed"))

    def cancel(self, request_id: int) -> None:
        self.early_grants.pop(request_id, None)
        if hold := self._ungranted.pop(request_id, None):
            self._scheduler.release(hold.sequence)

    @property
    def next_deadline_s(self) -> float | None:
        return next((hold.deadline_s for hold in self._ungranted.values()), None)

    def expire(self, now_s: float) -> None:
        while (deadline_s := self.next_deadline_s) is not None and deadline_s <= now_s:
            self._give_up(next(iter(self._ungranted)), "the decode worker had no room in time")

    def break_deadlock(self) -> bool:
        """Drops the newest hold if the two pools are waiting for each other.

        They are when holds fill this pool, while the decode worker keeps its room for a prompt that
        is still in this worker's queue.
        """
        if self.sending or not self._ungranted or not self.early_grants:
            return False
        self._give_up(next(reversed(self._ungranted)), "its blocks were needed for a granted prompt")
        return True

    def _give_up(self, request_id: int, reason: str) -> None:
        self.cancel(request_id)
        self._emit(HandoffFailed(request_id, reason))

    def _send(self, sequence: Sequence, grant: Grant) -> None:
        blocks = tuple(sequence.blocks[grant.first_block : blocks_for(sequence.computed_tokens)])
        self._emit(Announce(sequence.id, grant.link_id, len(blocks), sequence.tokens[-1]))
        self._emit(Transfer(sequence.id, grant.link_id, len(blocks), blocks))
        self.sending[sequence.id] = sequence
        sequence.pins += 1
        self._scheduler.release(sequence)
