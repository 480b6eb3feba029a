"""Simulated time."""

import heapq
from collections.abc import Callable
from itertools import count
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.now_s, self._order = 0.0, count()
        self._agenda: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []

    @property
    def next_s(self) -> float:
        """There is always something to come, since the router's tick renews itself."""
        return self._agenda[0][0]

    def at(self, when_s: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._agenda, (when_s, next(self._order), action, arguments))

    def run_next(self) -> None:
        self.now_s, _, action, arguments = heapq.heappop(self._agenda)
        action(*arguments)
