"""The tokens of the requests that one client made together, between the router and that client."""

import asyncio
from collections.abc import Callable
from typing import Literal

from cluster.records import Timeline
from cluster.router import Router
from engine.scheduling.request import PromptScores, Request, Token

# With more unread than this for each request, the requests are paused until the client reads.
MAX_UNREAD_TOKENS = 256

Why = Literal["starting", "stopping", "no_worker", "poison", "deadline"]
Item = tuple[int, Token | PromptScores]  # With the index of its request.


class UnservedError(Exception):
    """The cluster cannot take or finish a request."""

    def __init__(self, why: Why) -> None:
        super().__init__(why)
        self.why = why


class Stream:
    def __init__(
        self, router: Router, requests: list[Request], now_s: float, changed: Callable[[], None]
    ) -> None:
        self._router, self._changed = router, changed
        self.timelines = [Timeline(now_s) for _ in requests]
        self.handles = list(map(router.submit, requests, self.timelines))
        self._unread: list[Item] = []
        self._most_unread = MAX_UNREAD_TOKENS * len(requests)
        self._reader: asyncio.Future[None] | None = None
        self._failure: Why | None = None

    async def read(self) -> list[Item]:
        """All that has come since the last call, and at least one item."""
        if not self._unread and not self._failure:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        if self._failure and not self._unread:
            raise UnservedError(self._failure)
        items, self._unread = self._unread, []
        if len(items) > self._most_unread:
            for handle in self.handles:
                self._router.unpause(handle)
            self._changed()
        return items

    def cancel(self, index: int) -> None:
        """Tokens that were on their way may still be read."""
        self._router.cancel(self.handles[index])
        self._changed()

    def put(self, item: Item) -> None:
        self._unread.append(item)
        if len(self._unread) > self._most_unread:
            self._router.pause(self.handles[item[0]])
        self._wake()

    def fail(self, why: Why) -> None:
        self._failure = self._failure or why
        for handle in self.handles:
            self._router.cancel(handle)
        self._wake()

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
