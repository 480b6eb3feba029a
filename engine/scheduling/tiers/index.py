"""What one tier holds."""

from collections import Counter
from collections.abc import Iterable

from engine.scheduling.kv.eviction import EvictionOrder
from engine.scheduling.kv.holdings import Holdings


class TierIndex:
    """A slot is blank, or reserved for a copy that is under way, or holds a key."""

    def __init__(self, capacity: int, holdings: Holdings, place: int) -> None:
        self.capacity = capacity
        self.slot_of: dict[bytes, int] = {}
        self._holdings = holdings
        holdings.places[place] = self.slot_of
        self._blank: list[int] = []
        self._untouched = 0  # The slots from here on are blank too, and their memory is not yet committed.
        self._order = EvictionOrder[bytes](capacity)
        self._pins = Counter[bytes]()

    @property
    def reserved(self) -> int:
        return self._untouched - len(self._blank) - len(self.slot_of)

    def reserve(self, count: int) -> tuple[list[int], list[bytes]]:
        """Up to `count` slots, and the keys that were evicted for them."""
        slots = [self._blank.pop() for _ in range(min(count, len(self._blank)))]
        first, self._untouched = self._untouched, min(self.capacity, self._untouched + count - len(slots))
        slots += range(first, self._untouched)
        evicted, pinned = [], []
        while len(slots) < count and self._order:
            if (key := self._order.pop()) in self._pins:
                pinned.append(key)
            else:
                evicted.append(key)
                slots.append(self.slot_of.pop(key))
                self._holdings.moved(key)
        self._order.use(pinned, is_expected=False)
        return slots, evicted

    def fill(
        self, keys: Iterable[bytes], slots: Iterable[int], failed: Iterable[int], expected_back: bool
    ) -> None:
        """Ends a reservation. `failed` are the indices of the keys that did not arrive."""
        added, failed = [], set(failed)
        for index, (key, slot) in enumerate(zip(keys, slots, strict=True)):
            if index in failed or key in self.slot_of:
                self._blank.append(slot)
            else:
                self.slot_of[key] = slot
                self._holdings.moved(key)
                added.append(key)
        self._order.use(reversed(added), expected_back)

    def drop(self, key: bytes) -> None:
        if (slot := self.slot_of.pop(key, None)) is not None:
            self._order.remove(key)
            self._blank.append(slot)
            self._holdings.moved(key)

    def use(self, keys: list[bytes], expected_back: bool) -> None:
        """The last of them will be evicted first, since it is of no use without those before it."""
        self._order.use(filter(self.slot_of.__contains__, reversed(keys)), expected_back)

    def demote(self, keys: list[bytes]) -> None:
        self._order.demote(keys)

    def pin(self, keys: Iterable[bytes]) -> None:
        self._pins.update(keys)

    def unpin(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._pins[key] -= 1
            if not self._pins[key]:
                del self._pins[key]
