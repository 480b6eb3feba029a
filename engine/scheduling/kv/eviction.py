"""Which cached block goes next, in the pool or in a tier behind it."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class EvictionOrder(Generic[Item]):
    """Least recently used first, except that a conversation that is expected back gets longer.

    Its blocks count as younger by a whole turnover of the cache. So a flood of single prompts cannot push it
    out at once, and one that never comes back is still evicted.
    """

    def __init__(self, capacity: int) -> None:
        self._grace, self._clock = capacity, 0  # The clock counts evictions.
        self._plain: OrderedDict[Item, int] = OrderedDict()  # Each with the time at which it is due.
        self._expected: OrderedDict[Item, int] = OrderedDict()

    def __len__(self) -> int:
        return len(self._plain) + len(self._expected)

    def use(self, items: Iterable[Item], is_expected: bool) -> None:
        """Makes them the most recently used, in this order. One that was expected back stays so."""
        plain, expected, now = self._plain, self._expected, self._clock
        for item in items:
            plain.pop(item, None)
            if expected.pop(item, None) is not None or is_expected:
                expected[item] = now + self._grace
            else:
                plain[item] = now

    def remove(self, item: Item) -> None:
        if self._plain.pop(item, None) is None:
            self._expected.pop(item, None)

    def demote(self, items: Iterable[Item]) -> None:
        """Puts those that it has before all others."""
        for item in items:
            if item in self._plain or item in self._expected:
                self.remove(item)
                self._plain[item] = 0
                self._plain.move_to_end(item, last=False)

    def pop(self) -> Item:
        plain, expected = self._plain, self._expected
        self._clock += 1
        if not plain or (expected and next(iter(expected.values())) < next(iter(plain.values()))):
            return expected.popitem(last=False)[0]
        return plain.popitem(last=False)[0]
