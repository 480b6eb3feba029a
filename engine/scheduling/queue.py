"""Sequences that wait for a seat."""

import heapq
from itertools import count

from engine.scheduling.sequence import Sequence

Key = tuple[int, ...]


class WaitingQueue:
    """Lowest key first. No operation's cost grows faster than the logarithm of the length."""

    def __init__(self) -> None:
        self._heap: list[tuple[Key, int, int]] = []  # With stale entries, dropped when they surface.
        self._live: dict[int, tuple[int, Sequence]] = {}
        self._tickets = count()

    def __len__(self) -> int:
        return len(self._live)

    def push(self, sequence: Sequence, key: Key) -> None:
        ticket = next(self._tickets)
        self._live[sequence.id] = (ticket, sequence)
        heapq.heappush(self._heap, (key, ticket, sequence.id))
        if len(self._heap) > 2 * len(self._live) + 64:
            self._heap = sorted(entry for entry in self._heap if self._is_live(entry))

    def head(self) -> Sequence | None:
        while self._heap and not self._is_live(self._heap[0]):
            heapq.heappop(self._heap)
        return self._live[self._heap[0][2]][1] if self._heap else None

    def remove(self, request_id: int) -> Sequence | None:
        return self._live.pop(request_id, (0, None))[1]

    def _is_live(self, entry: tuple[Key, int, int]) -> bool:
        return self._live.get(entry[2], (None,))[0] == entry[1]
