"""What a worker tells the router of its caches.

The router follows a prefix only at its marks (see `keys`). Each mark has one or more anchors: blocks that are
evicted no later than the rest of that prefix. A mark is reported to be wherever one of its anchors is.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass

IN_POOL, IN_HOST, ON_DISK = 1, 2, 4


@dataclass(frozen=True, slots=True)
class Held:
    """The marks whose places have changed."""

    marks: tuple[int, ...]
    places: tuple[int, ...]  # For each, a sum of the three constants above. 0 if it is gone.


class Holdings:
    def __init__(self) -> None:
        self.places: dict[int, Container[bytes]] = {}  # The keys that are in each.
        self.changes = 0  # So far, to what is where.
        self._marks_of: dict[bytes, tuple[int, ...]] = {}  # By the anchor's key.
        self._anchors_of: dict[int, list[bytes]] = {}
        self._moved: dict[bytes, None] = {}

    def anchor(self, key: bytes, marks: Iterable[int]) -> None:
        if key not in self._marks_of:
            self._marks_of[key] = own = tuple(marks)
            for mark in own:
                self._anchors_of.setdefault(mark, []).append(key)
            self._moved[key] = None

    def marks_of(self, key: bytes) -> tuple[int, ...]:
        return self._marks_of.get(key, ())

    def moved(self, key: bytes) -> None:
        """A block has come to a place, or left one."""
        self.changes += 1
        if key in self._marks_of:
            self._moved[key] = None

    def report_all(self) -> None:
        """Has the next report hold every mark, for a router that knows none."""
        self._moved.update(dict.fromkeys(self._marks_of))

    def take_report(self) -> Held | None:
        if not self._moved:
            return None
        changed: dict[int, int] = {}
        for key in self._moved:
            places = self._places_of(key)
            for mark in self._marks_of[key] if places else self._marks_of.pop(key):
                anchors = self._anchors_of[mark]
                if not places:
                    anchors.remove(key)
                changed[mark] = places
                for other in anchors:
                    if other != key:
                        changed[mark] |= self._places_of(other)
                if not anchors:
                    del self._anchors_of[mark]
        self._moved.clear()
        return Held(tuple(changed), tuple(changed.values()))

    def _places_of(self, key: bytes) -> int:
        places = 0
        for place, keys in self.places.items():
            if key in keys:
                places |= place
        return places
