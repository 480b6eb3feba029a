"""Where a request is placed, what is expected of that, and what it adds to its workers' load. Pure."""

from dataclasses import dataclass

from cluster.routing.reuse import Reuse
from cluster.routing.workers import WorkerState
from cluster.timeline import PlacementReport, Route, RoutePrediction
from engine.scheduling.kv.keys import Marks
from engine.scheduling.request import Tile


@dataclass(slots=True)
class LatencyEstimate:
    """One way to serve a request, and the latencies that it would have."""

    prefill_worker: WorkerState
    decode_worker: WorkerState
    link_id: int | None
    length: int
    reuse: Reuse  # On the prefill worker.
    prefill_s: float  # For the uncached tokens on an idle worker, by the cost model.
    is_long: bool
    queue_s: float  # The part of `ttft_s` that is spent behind other requests.
    ttft_s: float
    itl_s: float
    fullness: float  # Of the decode worker, with this stream and its reservations. 1 is full.
    second_token_s: float  # What a hand-off may put between the first two tokens.
    tiles: tuple[Tile, ...] = ()

    @property
    def cached_tokens(self) -> int:
        return self.reuse.tokens

    @property
    def position(self) -> float:
        """The middle of the tokens to prefill."""
        return (self.cached_tokens + self.length) / 2

    @property
    def route(self) -> Route:
        return "local" if self.link_id is None else "handoff"

    def report(self) -> RoutePrediction:
        return RoutePrediction(
            self.route,
            self.prefill_worker.id,
            self.decode_worker.id,
            self.queue_s,
            self.ttft_s,
            self.itl_s,
            self.cached_tokens,
            self.reuse.source,
            self.reuse.describe(),
        )


@dataclass(slots=True)
class Placement:
    estimate: LatencyEstimate
    reason: str
    alternative: LatencyEstimate | None = None  # The best by the other route.
    lacks_link: bool = False  # Both pools are alive, but no link joins them here.
    too_late: bool = False  # Behind the present load, it would miss the TTFT SLO.
    marks: Marks = ()

    def report(self) -> PlacementReport:
        alternative = self.alternative.report() if self.alternative else None
        return PlacementReport(self.estimate.report(), self.reason, alternative)


class RequestLoad:
    """A placed request's part in its workers' load. Creating it adds that, and `leave` takes it away."""

    __slots__ = ("_is_fetching", "_marks", "_queued_us", "_streaming", "estimate", "tokens_on")

    def __init__(self, placement: Placement) -> None:
        self.estimate, self._marks = placement.estimate, placement.marks
        prefill, decode, length = (
            self.estimate.prefill_worker,
            self.estimate.decode_worker,
            self.estimate.length,
        )
        self.tokens_on = {prefill: length, decode: length}  # For each worker that knows of the request.
        self._queued_us = 0
        self._streaming = self._is_fetching = False
        self._set_fetching(True)
        for worker in self._caching_workers:
            worker.prefixes.expect(self._marks)
        self._set_queued(self.estimate.prefill_s)
        decode.load_tokens += length
        decode.pending += 1
        decode.pending_tokens += length
        if prefill is not decode:
            prefill.load_tokens += length
            prefill.outgoing_tokens += length
            decode.reserved += 1
            decode.reserved_tokens += length

    def prefilled_to(self, position: int) -> None:
        self._set_fetching(False)
        if not self._streaming:
            capacity = self.estimate.prefill_worker.ready.capacity
            self._set_queued(capacity.prefill_s(position, self.estimate.length, self.estimate.tiles))

    def add_tokens(self, tokens: int) -> None:
        decode = self.estimate.decode_worker
        if not self._streaming:
            self._begin_stream()
        self.tokens_on[decode] += tokens
        decode.load_tokens += tokens

    def leave(self, worker: WorkerState) -> None:
        if not self._streaming:
            self._begin_stream()
        worker.load_tokens -= self.tokens_on.pop(worker)
        if worker is self.estimate.decode_worker:
            worker.streams -= 1
        else:
            worker.outgoing_tokens -= self.estimate.length

    def _begin_stream(self) -> None:
        self._streaming = True
        decode = self.estimate.decode_worker
        decode.pending -= 1
        decode.pending_tokens -= self.estimate.length
        decode.streams += 1
        if decode is not self.estimate.prefill_worker:
            decode.reserved -= 1
            decode.reserved_tokens -= self.estimate.length
        self._set_queued(0.0)
        self._set_fetching(False)
        for worker in self._caching_workers:
            worker.prefixes.stop_expecting(self._marks)

    @property
    def _caching_workers(self) -> list[WorkerState]:
        workers = {self.estimate.prefill_worker, self.estimate.decode_worker} if self._marks else ()
        return [worker for worker in workers if worker.ready.capacity.prefix_caching]

    def _set_fetching(self, is_fetching: bool) -> None:
        reuse, change = self.estimate.reuse, is_fetching - self._is_fetching
        self._is_fetching = is_fetching
        self.estimate.prefill_worker.queued_fetch_us += change * int(1e6 * reuse.fetch_s)
        if reuse.lender:
            reuse.lender.borrowers += change

    def _set_queued(self, prefill_s: float) -> None:
        """Sets how much of the prefill worker's queue is this request's."""
        prefill = self.estimate.prefill_worker
        change_us = int(1e6 * prefill_s) - self._queued_us
        self._queued_us += change_us
        prefill.queued_prefill_us += change_us
        if self.estimate.is_long:
            prefill.queued_long_prefill_us += change_us
