"""The tokens of the requests that one client made together, between the cluster and that client."""

import asyncio
import time
from collections import deque
from dataclasses import replace

from cluster.calls import Generate, Payer
from cluster.errors import UnservedError, Why
from cluster.front_end.ledger import Ledger
from cluster.timeline import PlacementReport, Timeline
from engine.scheduling.kv.keys import marks_of, marks_up_to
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


class Stream:
    """Its requests come in runs of `n`, which are the choices of one prompt.

    The first choice of a long prompt goes ahead alone. The others follow it to its decode worker, where they
    find the prompt in the prefix cache, so that they all share one prefill and one hand-off.
    """

    def __init__(
        self,
        ledger: Ledger,
        waker: Waker,
        requests: list[Request],
        n: int,
        payer: Payer,
        caches_prefixes: bool,
    ) -> None:
        self._ledger, self._waker, self._caches_prefixes = ledger, waker, caches_prefixes
        now_s = time.monotonic()
        self.timelines = [Timeline(now_s) for _ in requests]
        self._handles: dict[int, int] = {}  # By index, of the requests that have been submitted.
        self._requests, self._n, self._payer = requests, n, payer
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
        self._paused: set[int] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._verdict: asyncio.Future[PlacementReport | None] = asyncio.get_running_loop().create_future()

    def begin(self, timeout_s: float | None, may_refuse: bool) -> None:
        if timeout_s is not None:
            self._timer = asyncio.get_running_loop().call_later(timeout_s, self.fail, "deadline")
        self._submit_some(may_refuse)

    async def refusal(self) -> PlacementReport | None:
        """For a stream that may be refused: its best placement, if that would miss the TTFT SLO."""
        refusal = await self._verdict
        if self._failure and not refusal:
            raise UnservedError(self._failure)
        return refusal

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.fail("stopping")

    def _submit_some(self, may_refuse: bool = False) -> None:
        """Submits a few milliseconds' worth, and the rest later, so that other streams are served between."""
        cost = 0
        while self._to_submit and not self._failure and cost < _SUBMIT_COST_AT_ONCE:
            index, worker_id = self._to_submit.popleft()
            request = self._requests[index]
            if self._is_cacheable(request):  # Hashed here, since there may be many front ends.
                marks = marks_of(request, request.prompt, marks_up_to(len(request.prompt) - 1))
                request = replace(request, marks=marks)
            self._handles[index] = handle = next(self._ledger.handles)
            call = Generate(
                handle,
                request,
                self.timelines[index],
                self._payer,
                may_refuse=may_refuse and not index,
                repeats_prompt=index % self._n > 0,
                beside=worker_id,
                sent_s=time.monotonic(),
            )
            self._ledger.open(call, self, index)
            cost += _submit_cost(request)
        if self._to_submit and not self._failure:
            asyncio.get_running_loop().call_later(_SUBMIT_PAUSE_S, self._submit_some)

    async def read(self) -> list[Item]:
        """All that has come since the last call, and at least one item."""
        if not self._unread and not self._failure:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._failure and not self._unread:
            raise UnservedError(self._failure)
        items, self._unread = self._unread, []
        while self._paused:
            self._ledger.pause(self._handles[self._paused.pop()], False)
        return items

    def cancel(self, index: int) -> None:
        """Cancels a request that has had a token. Tokens that were on their way may still be read."""
        self._ledger.close(self._handles[index])
        if index in self._followers:
            self._release_followers(index)

    def put(self, index: int, item: Token | PromptScores) -> None:
        if self._failure:
            return
        self._unread.append((index, item))
        if index in self._followers and self._decode_worker_with_kv(index):
            self._release_followers(index)
        if len(self._unread) > self._max_unread and index not in self._paused:
            self._paused.add(index)
            self._ledger.pause(self._handles[index], True)
        self._wake()

    def screened(self, refusal: PlacementReport | None) -> None:
        if not self._verdict.done():
            self._verdict.set_result(refusal)
        if refusal:
            self.close()

    def fail(self, why: Why) -> None:
        """Later items are dropped."""
        self._failure = self._failure or why
        self.screened(None)
        self._wake()
        for handle in list(self._handles.values()):
            self._ledger.close(handle)

    def _is_cacheable(self, request: Request) -> bool:
        return self._caches_prefixes and request.prompt_logprobs is None

    def _can_share_prompt(self, request: Request) -> bool:
        return self._is_cacheable(request) and len(request.prompt) >= MIN_SHARED_PROMPT_TOKENS

    def _decode_worker_with_kv(self, index: int) -> str | None:
        """Where a request that has had a token decodes, or None while its KV is still on the way there."""
        timeline = self.timelines[index]
        is_in_transfer = len(timeline.workers) > 1 and timeline.received_s is None
        return None if is_in_transfer else timeline.workers[-1]

    def _release_followers(self, first: int) -> None:
        if not self._to_submit:  # Otherwise a call is due already.
            asyncio.get_running_loop().call_soon(self._submit_some)
        worker_id = self._decode_worker_with_kv(first)
        self._to_submit.extend((index, worker_id) for index in self._followers.pop(first))

    def _wake(self) -> None:
        if self._waiter:
            self._waker.wake(self._waiter)
            self._waiter = None


def _submit_cost(request: Request) -> int:
    """The work of placing, sending and queuing a request, in units of what one prompt token adds."""
    processing = request.sampling.logits_processing or LogitsProcessing()
    pixel_bytes = sum(len(tile.inputs) for tile in request.tiles)
    extras = 4 * len(processing.biases) + len(processing.grammar) // 8 + pixel_bytes // 256
    return 500 + len(request.prompt) + extras
