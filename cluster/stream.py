"""The tokens of the requests that one client made together, between the router and that client."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cluster.errors import UnservedError, Why
from cluster.routing.load import Placement
from cluster.routing.router import Router
from cluster.timeline import Timeline
from engine.scheduling.request import LogitsProcessing, PromptScores, Request, Token

# With more unread than this for each request, the requests are paused until the client reads.
MAX_UNREAD_TOKENS = 256
# Below this, the choices of a prompt gain less by sharing its KV than they lose by waiting for it.
MIN_SHARED_PROMPT_TOKENS = 64
_SUBMIT_COST_AT_ONCE = 32_000
_SUBMIT_PAUSE_S = 0.025
_PAUSE_FRACTION, _SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 0.002, 0.05

Item = tuple[int, Token | PromptScores]  # With the index of its request.


class Waker:
    """Wakes clients in rounds, and after a long round leaves the loop time to hear from the workers.

    A front end that falls behind thus gives each client several tokens at once, which costs little more
    than one. Without the pause it would read one message in each round, and never catch up.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiters: list[asyncio.Future[None]] = []
        self._in_round = False

    def wake(self, waiter: asyncio.Future[None]) -> None:
        self._waiters.append(waiter)
        if not self._in_round:
            self._in_round = True
            self._loop.call_soon(self._begin)

    def _begin(self) -> None:
        waiters, self._waiters = self._waiters, []
        self._in_round = bool(waiters)
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
        if waiters:
            self._loop.call_soon(self._end, time.monotonic())  # After every one of them has run.

    def _end(self, began_s: float) -> None:
        pause_s = min(_PAUSE_FRACTION * (time.monotonic() - began_s), _LONGEST_PAUSE_S)
        if pause_s < _SHORTEST_PAUSE_S:
            self._begin()
        else:
            self._loop.call_later(pause_s, self._begin)


class Streams:
    """Every open stream, found by the handles of its requests."""

    def __init__(self, router: Router, on_change: Callable[[], None]) -> None:
        """`on_change` is called after the router has been told something, to carry out its effects."""
        self.router, self.on_change, self.waker = router, on_change, Waker()
        self.by_handle: dict[int, tuple[Stream, int]] = {}  # With the index of the request.

    @contextmanager
    def open(
        self,
        requests: list[Request],
        n: int,
        timeout_s: float | None,
        first_placement: Placement | None,
        turn: int,
    ) -> Iterator["Stream"]:
        stream = Stream(self, requests, n, turn)

        def end(why: Why) -> None:
            stream.fail(why)
            self.on_change()

        loop = asyncio.get_running_loop()
        timer = None if timeout_s is None else loop.call_later(timeout_s, end, "deadline")
        try:
            stream.submit_some(first_placement)
            yield stream
        finally:
            if timer:
                timer.cancel()
            end("stopping")
            for handle in stream.handles.values():
                del self.by_handle[handle]

    def end_all(self, why: Why) -> None:
        for stream, _ in self.by_handle.values():
            stream.end(why)


class Stream:
    """Its requests come in runs of `n`, which are the choices of one prompt.

    The first choice of a long prompt goes ahead alone. The others follow it to its decode worker, where they
    find the prompt in the prefix cache, so that they all share one prefill and one hand-off.
    """

    def __init__(self, streams: Streams, requests: list[Request], n: int, turn: int) -> None:
        self._streams, self._router = streams, streams.router
        now_s = time.monotonic()
        self.timelines = [Timeline(now_s) for _ in requests]
        self.handles: dict[int, int] = {}  # By index, of the requests that have been submitted.
        self._requests, self._n, self._turn = requests, n, turn
        # Each index comes with the worker that has its prompt's KV, if one is known to.
        self._to_submit: deque[tuple[int, str | None]] = deque()
        self._followers: dict[int, range] = {}  # The choices that wait, by the index of the first.
        for first in range(0, len(requests), n):
            if n > 1 and self._can_share_prompt(requests[first]):
                self._followers[first] = range(first + 1, first + n)
                self._to_submit.append((first, None))
            else:
                self._to_submit.extend((index, None) for index in range(first, first + n))
        self._unread: list[Item] = []
        self._max_unread = MAX_UNREAD_TOKENS * len(requests)
        self._waiter: asyncio.Future[None] | None = None
        self._failure: Why | None = None

    def submit_some(self, first_placement: Placement | None = None) -> None:
        """Submits a few milliseconds' worth, and the rest later, so that other streams are served between."""
        placement, cost = first_placement, 0
        while self._to_submit and not self._failure and cost < _SUBMIT_COST_AT_ONCE:
            index, worker_id = self._to_submit.popleft()
            request = self._requests[index]
            if worker_id:
                placement = self._router.placer.beside_first_choice(request, worker_id)
            self.handles[index] = handle = self._router.submit(
                request, self.timelines[index], placement, self._turn
            )
            self._streams.by_handle[handle] = (self, index)
            placement, cost = None, cost + _submit_cost(request)
        if self._to_submit and not self._failure:
            asyncio.get_running_loop().call_later(_SUBMIT_PAUSE_S, self.submit_some)
        self._streams.on_change()

    async def read(self) -> list[Item]:
        """All that has come since the last call, and at least one item."""
        if not self._unread and not self._failure:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._failure and not self._unread:
            raise UnservedError(self._failure)
        items, self._unread = self._unread, []
        if len(items) > self._max_unread:
            for handle in self.handles.values():
                self._router.unpause(handle)
            self._streams.on_change()
        return items

    def cancel(self, index: int) -> None:
        """Cancels a request that has had a token. Tokens that were on their way may still be read."""
        self._router.cancel(self.handles[index])
        if index in self._followers:
            self._release_followers(index)
        self._streams.on_change()

    def put(self, index: int, item: Token | PromptScores) -> None:
        if self._failure:
            return
        self._unread.append((index, item))
        if index in self._followers and self._decode_worker_with_kv(index):
            self._release_followers(index)
        if len(self._unread) > self._max_unread:
            self._router.pause(self.handles[index])
        self._wake()

    def fail(self, why: Why) -> None:
        self.end(why)
        for handle in self.handles.values():
            self._router.cancel(handle)

    def end(self, why: Why) -> None:
        """Tells the client alone, which works even if the router does not. Later items are dropped."""
        self._failure = self._failure or why
        self._wake()

    def _can_share_prompt(self, request: Request) -> bool:
        is_cacheable = self._router.placer.caches_prefixes and request.prompt_logprobs is None
        return is_cacheable and len(request.prompt) >= MIN_SHARED_PROMPT_TOKENS

    def _decode_worker_with_kv(self, index: int) -> str | None:
        """Where a request that has had a token decodes, or None while its KV is still on the way there."""
        timeline = self.timelines[index]
        is_in_transfer = len(timeline.workers) > 1 and timeline.received_s is None
        return None if is_in_transfer else timeline.workers[-1]

    def _release_followers(self, first: int) -> None:
        if not self._to_submit:  # Otherwise a call is due already.
            asyncio.get_running_loop().call_soon(self.submit_some)
        worker_id = self._decode_worker_with_kv(first)
        self._to_submit.extend((index, worker_id) for index in self._followers.pop(first))

    def _wake(self) -> None:
        if self._waiter:
            self._streams.waker.wake(self._waiter)
            self._waiter = None


def _submit_cost(request: Request) -> int:
    """The work of placing, sending and queuing a request, in units of what one prompt token adds."""
    processing = request.sampling.logits_processing or LogitsProcessing()
    pixel_bytes = sum(len(tile.inputs) for tile in request.tiles)
    extras = 4 * len(processing.biases) + len(processing.grammar) // 8 + pixel_bytes // 256
    return 500 + len(request.prompt) + extras
