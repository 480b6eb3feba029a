"""Which prefixes a worker holds, and where: by its own reports, and by the prompts on their way to it. Pure.

An error costs only time, since a worker looks for itself.
"""

from typing import NamedTuple

from engine.scheduling.kv.holdings import IN_HOST, IN_POOL, ON_DISK, Held
from engine.scheduling.kv.keys import Marks, mark_position

ANYWHERE, LENDABLE = IN_POOL | IN_HOST | ON_DISK, IN_HOST | ON_DISK
_COMING = ANYWHERE + 1


class Depths(NamedTuple):
    """How many of a text's tokens a worker has the KV of. Each counts those of the faster places too."""

    pool: int = 0
    host: int = 0
    disk: int = 0


class PrefixIndex:
    def __init__(self) -> None:
        # By mark: its places, plus `_COMING` for each prompt with it that is yet to be computed or received.
        # Without those, a burst would be spread out.
        self.places: dict[int, int] = {}

    def report(self, held: Held) -> None:
        known = self.places
        for mark, places in zip(held.marks, held.places, strict=True):
            if value := known.get(mark, 0) & ~ANYWHERE | places:
                known[mark] = value
            else:
                known.pop(mark, None)

    def expect(self, marks: Marks) -> None:
        known = self.places
        for mark in marks:
            known[mark] = known.get(mark, 0) + _COMING

    def stop_expecting(self, marks: Marks) -> None:
        known = self.places
        for mark in marks:
            if value := known[mark] - _COMING:
                known[mark] = value
            else:
                del known[mark]

    def depths(self, marks: Marks) -> Depths:
        if not (marks and marks[0] in self.places and (disk := self.tokens(marks, ANYWHERE))):
            return Depths()
        pool = self.tokens(marks, IN_POOL)
        return Depths(pool, self.tokens(marks, IN_POOL | IN_HOST) if pool < disk else pool, disk)

    def tokens(self, marks: Marks, places: int) -> int:
        """The longest prefix in any of those places. A prefix is evicted from its end, so it bisects."""
        low, high, known = 0, len(marks), self.places
        if places & IN_POOL:
            places |= ~ANYWHERE
        while low < high:
            if known.get(marks[middle := (low + high) // 2], 0) & places:
                low = middle + 1
            else:
                high = middle
        return mark_position(low - 1) if low else 0
