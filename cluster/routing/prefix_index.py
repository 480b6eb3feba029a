"""Which prefixes a worker holds, and where: by its own reports, and by the prompts on their way to it. Pure.

An error costs only time, since a worker looks for itself.
"""

from collections import Counter
from typing import NamedTuple

from engine.scheduling.kv.holdings import IN_HOST, IN_POOL, ON_DISK, Held
from engine.scheduling.kv.keys import Marks, mark_position

ANYWHERE, LENDABLE = IN_POOL | IN_HOST | ON_DISK, IN_HOST | ON_DISK


class Depths(NamedTuple):
    """How many of a text's tokens a worker has the KV of. Each counts those of the faster places too."""

    pool: int = 0
    host: int = 0
    disk: int = 0


class PrefixIndex:
    def __init__(self) -> None:
        self._places: dict[int, int] = {}  # By mark.
        # Of the prompts that it has yet to compute or receive. Without them, a burst would be spread out.
        self._coming = Counter[int]()

    def __contains__(self, mark: int) -> bool:
        return mark in self._places or mark in self._coming

    def report(self, held: Held) -> None:
        for mark, places in zip(held.marks, held.places, strict=True):
            if places:
                self._places[mark] = places
            else:
                self._places.pop(mark, None)

    def expect(self, marks: Marks) -> None:
        self._coming.update(marks)

    def stop_expecting(self, marks: Marks) -> None:
        coming = self._coming
        for mark in marks:
            if coming[mark] > 1:
                coming[mark] -= 1
            else:
                coming.pop(mark)

    def depths(self, marks: Marks) -> Depths:
        if not (marks and marks[0] in self and (disk := self.tokens(marks, ANYWHERE))):
            return Depths()
        pool = self.tokens(marks, IN_POOL)
        return Depths(pool, self.tokens(marks, IN_POOL | IN_HOST) if pool < disk else pool, disk)

    def tokens(self, marks: Marks, places: int) -> int:
        """The longest prefix in any of those places. A prefix is evicted from its end, so it bisects."""
        low, high, coming = 0, len(marks), self._coming if places & IN_POOL else ()
        while low < high:
            mark = marks[middle := (low + high) // 2]
            is_held = self._places.get(mark, 0) & places or mark in coming
            low, high = (middle + 1, high) if is_held else (low, middle)
        return mark_position(low - 1) if low else 0
