"""The decode worker's end of a hand-off: blocks reserved for KV that a prefill worker will send."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence
from kvtransfer.protocol import Announce, FirstToken, Grant, HandoffFailed, Received, Transfer, TransferEnded


@dataclass(frozen=True, slots=True)
class ReservationPreempted:
    """Blocks whose KV cannot be computed here went to another stream. The router places the request again."""

    request_id: int


Output = Grant | Transfer | Received | HandoffFailed | ReservationPreempted


@dataclass
class _Reservation:
    sequence: Sequence  # Each transfer under way pins it.
    deadline_s: float
    size_bytes: int = 0
    transfers_ended: int = 0
    first_token: FirstToken | None = None


class Reservations:
    """A reservation becomes a stream once it has its first token and all its transfers have ended."""

    def __init__(
        self,
        scheduler: Scheduler,
        timeout_s: float,
        emit: Callable[[Output], None],
        start_stream: Callable[[Sequence], None],
    ) -> None:
        self._scheduler, self._timeout_s = scheduler, timeout_s
        self._emit, self._start_stream = emit, start_stream
        self._open: dict[int, _Reservation] = {}  # By request id, oldest first.
        self._cancelled: dict[int, Sequence] = {}  # Kept until the transfers into their blocks end.

    def __len__(self) -> int:
        return len(self._open)

    def __iter__(self) -> Iterator[int]:
        return iter(self._open)

    def add(self, sequence: Sequence, link_id: int, now_s: float) -> None:
        """Takes a sequence that has just been admitted, and asks for the blocks that it lacks."""
        self._open[sequence.id] = _Reservation(sequence, now_s + self._timeout_s)
        self._emit(Grant(sequence.id, link_id, first_blocks=tuple(sequence.cached_blocks)))

    def announce(self, announce: Announce) -> None:
        """Starts receiving. If the request has gone, the KV is received all the same, and discarded."""
        blocks: list[int] = []
        if reservation := self._open.get(announce.request_id):
            tables = reservation.sequence.block_tables
            for table, first, count in zip(tables, announce.first_blocks, announce.block_counts, strict=True):
                blocks += table[first : first + count]
            self._scheduler.pin(reservation.sequence)
        elif sequence := self._cancelled.get(announce.request_id):
            # On a cut link this transfer may end before those that still write, and must not take their pin.
            self._scheduler.pin(sequence)
        self._emit(
            Transfer(
                announce.request_id,
                announce.link_id,
                announce.block_counts,
                tuple(blocks),
                lane=announce.lane,
            )
        )

    def first_token(self, message: FirstToken) -> None:
        if reservation := self._open.get(message.request_id):
            reservation.first_token = message
            self._start_if_complete(reservation)

    def transfer_ended(self, ended: TransferEnded) -> None:
        if reservation := self._open.get(ended.request_id):
            self._scheduler.unpin(reservation.sequence)
            if ended.size_bytes is None:
                self._fail(ended.request_id, "the link failed")
            else:
                reservation.size_bytes += ended.size_bytes
                reservation.transfers_ended += 1
                self._start_if_complete(reservation)
        elif sequence := self._cancelled.get(ended.request_id):
            self._scheduler.unpin(sequence)
            if not sequence.pins:
                del self._cancelled[sequence.id]

    def cancel(self, request_id: int) -> None:
        if reservation := self._open.pop(request_id, None):
            self._scheduler.release(reservation.sequence)
            if reservation.sequence.pins:
                self._cancelled[request_id] = reservation.sequence

    @property
    def lowest_priority(self) -> Sequence | None:
        reserved = (reservation.sequence for reservation in self._open.values())
        return max(reserved, key=attrgetter("priority_key"), default=None)

    def preempt(self, sequence: Sequence) -> None:
        self.cancel(sequence.id)
        self._emit(ReservationPreempted(sequence.id))

    @property
    def next_deadline_s(self) -> float | None:
        return next((reservation.deadline_s for reservation in self._open.values()), None)

    def expire(self, now_s: float) -> None:
        while self._open:
            oldest = next(iter(self._open.values()))
            if oldest.deadline_s > now_s:
                return
            self._fail(oldest.sequence.id, "the prefill worker did not finish in time")

    def _fail(self, request_id: int, reason: str) -> None:
        self.cancel(request_id)
        self._emit(HandoffFailed(request_id, reason))

    def _start_if_complete(self, reservation: _Reservation) -> None:
        sequence, first_token = reservation.sequence, reservation.first_token
        if not first_token or reservation.transfers_ended < first_token.transfers:
            return
        del self._open[sequence.id]
        self._emit(Received(sequence.id, reservation.size_bytes))
        sequence.computed_tokens = len(sequence.tokens)
        self._scheduler.kv.mark_written(sequence, len(sequence.tokens))
        sequence.append(first_token.token_id)
        self._start_stream(sequence)
