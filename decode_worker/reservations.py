"""Blocks set aside for KV that a prefill worker will send."""

from collections.abc import Callable
from dataclasses import dataclass

from engine.scheduling.blocks import BLOCK_SIZE
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence
from kvtransfer.protocol import Announce, Grant, HandoffFailed, Received, Transfer, TransferEnded

Output = Grant | Transfer | Received | HandoffFailed


@dataclass(frozen=True)
class _Reservation:
    sequence: Sequence
    deadline_s: float


class Reservations:
    def __init__(self, scheduler: Scheduler, timeout_s: float, emit: Callable[[Output], None]) -> None:
        self._scheduler, self._timeout_s, self._emit = scheduler, timeout_s, emit
        self._granted: dict[int, _Reservation] = {}  # Oldest first.
        self._receiving: dict[int, tuple[Sequence, Announce]] = {}

    def __len__(self) -> int:
        return len(self._granted) + len(self._receiving)

    def add(self, sequence: Sequence, link_id: int, now_s: float) -> None:
        self._granted[sequence.id] = _Reservation(sequence, now_s + self._timeout_s)
        self._emit(Grant(sequence.id, link_id, sequence.computed_tokens // BLOCK_SIZE))

    def announce(self, announce: Announce) -> None:
        blocks = None
        if reservation := self._granted.pop(announce.request_id, None):
            sequence = reservation.sequence
            first = sequence.computed_tokens // BLOCK_SIZE
            blocks = tuple(sequence.blocks[first : first + announce.block_count])
            sequence.pins += 1
            self._receiving[sequence.id] = (sequence, announce)
        self._emit(Transfer(announce.request_id, announce.link_id, announce.block_count, blocks))

    def transfer_ended(self, ended: TransferEnded) -> Sequence | None:
        """The sequence, if its KV is now whole and somebody still wants it."""
        if ended.request_id not in self._receiving:
            return None
        sequence, announce = self._receiving.pop(ended.request_id)
        if ended.size_bytes is None:
            self._scheduler.release(sequence)
            self._emit(HandoffFailed(sequence.id, "the link failed"))
        else:
            self._emit(Received(sequence.id, ended.size_bytes))
        self._scheduler.unpin(sequence)
        if not sequence.seated:
            return None
        sequence.computed_tokens = len(sequence.tokens)
        self._scheduler.settle(sequence)
        sequence.append(announce.first_token_id)
        return sequence

    def cancel(self, request_id: int) -> None:
        if reservation := self._granted.pop(request_id, None):
            self._scheduler.release(reservation.sequence)
        elif request_id in self._receiving:
            self._scheduler.release(self._receiving[request_id][0])

    @property
    def next_deadline_s(self) -> float | None:
        return next((each.deadline_s for each in self._granted.values()), None)

    def expire(self, now_s: float) -> None:
        while (deadline_s := self.next_deadline_s) is not None and deadline_s <= now_s:
            request_id = next(iter(self._granted))
            self.cancel(request_id)
            self._emit(HandoffFailed(request_id, "the prefill worker sent nothing in time"))
