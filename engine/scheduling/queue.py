"""Sequences that wait to be admitted."""

import heapq
from collections.abc import Iterator
from itertools import count

from engine.scheduling.sequence import Sequence

Key = tuple[int, ...]
_Entry = tuple[Key, int, int]  # The key, a ticket that is new for each push, and the request id.


class WaitingQueue:
    """A priority queue, lowest key first, from which any sequence can be removed in logarithmic time."""

    def __init__(self) -> None:
        self._heap: list[_Entry] = []  # Removed sequences leave stale entries, which `head` skips.
        self._live: dict[int, tuple[int, Sequence]] = {}  # By request id, with the ticket of its entry.
        self._tickets = count()

    def __len__(self) -> int:
        return len(self._live)

    def __iter__(self) -> Iterator[int]:
        """The request ids, in no order."""
        return iter(self._live)

    def push(self, sequence: Sequence, key: Key) -> None:
        ticket = next(self._tickets)
        self._live[sequence.id] = (ticket, sequence)
        heapq.heappush(self._heap, (key, ticket, sequence.id))
        if len(self._heap) > 2 * len(self._live) + 64:
            self._heap = sorted(entry for entry in self._heap if self._sequence_of(entry))

    def head(self) -> Sequence | None:
        while self._heap:
            if sequence := self._sequence_of(self._heap[0]):
                return sequence
            heapq.heappop(self._heap)
        return None

    def remove(self, request_id: int) -> Sequence | None:
        _, sequence = self._live.pop(request_id, (None, None))
        return sequence

    def _sequence_of(self, entry: _Entry) -> Sequence | None:
        """None if the entry is stale."""
        _, ticket, request_id = entry
        live_ticket, sequence = self._live.get(request_id, (None, None))
        return sequence if live_ticket == ticket else None
