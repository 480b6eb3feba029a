"""Chooses the workers for a request. Pure.

It estimates each promising way to serve the request: locally, with both phases on one worker, or by hand-off
from a prefill worker. Of the ways that meet the TTFT SLO it takes the cheapest, and otherwise the soonest.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from cluster.routing.latency import estimate_latency, fullness_of
from cluster.routing.links import Link, Links
from cluster.routing.load import LatencyEstimate, Placement, RequestLoad
from cluster.routing.reuse import Lookup
from cluster.routing.workers import WorkerState
from engine.scheduling.cost import Drift
from engine.scheduling.kv.holdings import IN_POOL
from engine.scheduling.kv.keys import marks_of, marks_up_to
from engine.scheduling.request import Request

_SHORTLIST = 3  # Workers that are looked at for each merit: queue and load.
# With more placements a second than this, only one is. The next request soon evens out a poor choice, and the
# controller has no time for more.
_BRISK_PER_S = 400
_WORK_WEIGHT = 4  # Prefill delays whoever comes next, so a second of it counts as this many of waiting.
# A fraction of the TTFT SLO. With a shorter queue there is no overload, and nothing is refused.
_NEGLIGIBLE_WAIT = 0.1
_COPY_WEIGHT = 2  # A copy takes a disk or a port from others, and pushes their KV out.
_MAX_MARGIN = 2.0  # The most by which an estimate is scaled up for having been too low of late.
_NEARLY_FULL = 0.8
_FIRST_OUTPUT_TOKENS = 128.0  # Assumed until a request has finished.
_OUTPUTS_REMEMBERED = 200

_by_queue, _by_load = attrgetter("queued_prefill_us"), attrgetter("load_tokens")


@dataclass(frozen=True)
class PlacementConfig:
    ttft_slo_s: float = math.inf
    adaptive: bool = False  # Any worker may do either phase.
    delays_first_token: bool = False  # Until the second, where a hand-off would make that one late.
    prefix_aware: bool = True  # Off only to measure what it gains.


class Placer:
    def __init__(self, workers: dict[str, WorkerState], links: Links) -> None:
        self.config = PlacementConfig()
        self._workers, self._links = workers, links
        # Requests that were placed or refused. The role balancer takes them.
        self.arrivals: deque[Placement] = deque(maxlen=100_000)
        # The role balancer has found that pools serve more, so each phase stays in its own. A stream on a
        # prefill worker would hold all its steps to the ITL SLO.
        self.keeps_pools = False
        self.output_tokens = _FIRST_OUTPUT_TOKENS  # The mean of recent requests.
        self._outputs_seen = 1
        self._ttft_drift = {False: Drift(), True: Drift()}  # Measured over estimated, by `is_long`.
        self._shortlist = _SHORTLIST
        self._choices, self._counting_since_s = 0, 0.0

    def tick(self, now_s: float) -> None:
        if (elapsed_s := now_s - self._counting_since_s) >= 1:
            self._shortlist = 1 if self._choices > _BRISK_PER_S * elapsed_s else _SHORTLIST
            self._choices, self._counting_since_s = 0, now_s

    @property
    def caches_prefixes(self) -> bool:
        workers = self._workers.values()
        return self.config.prefix_aware and any(each.ready.capacity.prefix_caching for each in workers)

    def choose(self, request: Request) -> Placement | None:
        """The best placement, or None if no worker is open. While a pool is empty, the other does both."""
        decode_pool, prefill_pool = self._open_pools()
        if not (decode_pool or prefill_pool):
            return None
        adaptive = self.config.adaptive and not self.keeps_pools
        lookup = self._look_up(request)
        holders = lookup.holders
        prefill_pool = _shortlist(prefill_pool, holders, self._shortlist)
        decode_pool = _shortlist(decode_pool, holders, self._shortlist)
        self._choices += 1

        def best_local(workers: list[WorkerState]) -> LatencyEstimate:
            return min((self._estimate(each, each, None, lookup) for each in workers), key=self._cost)

        if request.max_tokens - len(request.output) == 1:
            only = best_local(prefill_pool + decode_pool if adaptive else prefill_pool or decode_pool)
            return self._placement(only, None, lookup, "one token needs no hand-off")
        handoff = min(self._handoffs(prefill_pool, decode_pool, lookup), key=self._cost, default=None)
        if handoff and not adaptive:
            return self._placement(
                handoff, None, lookup, "pools serve more" if self.keeps_pools else "the pools are fixed"
            )
        local = best_local(decode_pool or prefill_pool)
        if (
            adaptive
            and prefill_pool
            and not (self._has_slack(local) or (handoff and self._has_slack(handoff)))
        ):
            local = min(local, best_local(prefill_pool), key=self._cost)  # A prefill worker may keep it.
        if not handoff:
            lacks_link = any(
                each.revision == other.revision for each in prefill_pool for other in decode_pool
            )
            reason = "no link is up" if lacks_link else _best_of_pool(local)
            placement = self._placement(local, None, lookup, reason)
            placement.lacks_link = lacks_link and not self.config.adaptive
            return placement
        chosen, alternative = sorted((handoff, local), key=self._cost)
        return self._placement(chosen, alternative, lookup, self._reason(chosen, alternative))

    def after_failed_handoff(self, request: Request) -> Placement | None:
        """The best worker to do both phases, since a second hand-off could fail as the first did."""
        decode_pool, prefill_pool = self._open_pools()
        lookup = self._look_up(request)
        estimates = (self._estimate(each, each, None, lookup) for each in decode_pool or prefill_pool)
        best = min(estimates, key=self._cost, default=None)
        return Placement(best, "its hand-off failed", marks=lookup.marks) if best else None

    def beside_first_choice(self, request: Request, worker_id: str) -> Placement | None:
        """Places a further choice where the first has the prompt's KV, if that worker has room for it."""
        worker = self._workers.get(worker_id)
        if not (worker and worker.is_open):
            return None
        # The choices share the prompt's blocks, though the load counts them for each.
        more_streams = worker.pending - worker.reserved + 1
        if fullness_of(worker, more_streams) > 1:
            return None
        return self.on(worker, request, "it shares the prompt's KV with the first choice")

    def on(self, worker: WorkerState, request: Request, reason: str) -> Placement:
        lookup = self._look_up(request)
        return Placement(self._estimate(worker, worker, None, lookup), reason, marks=lookup.marks)

    def is_too_late(
        self, estimate: LatencyEstimate, fraction_ahead: float = 1.0, with_margin: bool = True
    ) -> bool:
        """Whether waiting for that fraction of the queue is what would make it miss the TTFT SLO."""
        queue_s, slo_s = fraction_ahead * estimate.queue_s, self.config.ttft_slo_s
        if queue_s <= _NEGLIGIBLE_WAIT * slo_s:
            return False
        if with_margin and math.isclose(fraction_ahead, 1):
            return not self._meets_slo(estimate)
        # It gets no margin, since estimates run low mostly for the requests that are passed.
        return estimate.ttft_s - estimate.queue_s + queue_s + estimate.second_token_s > slo_s

    def should_delay_first_token(self, estimate: LatencyEstimate, waited_s: float) -> bool:
        """Whether a hand-off could make the second token late, while the first has time to wait for it."""
        if estimate.link_id is None or not self.config.delays_first_token:
            return False
        step_budget_s = estimate.decode_worker.ready.capacity.step_budget_s
        # With adaptive roles, a prompt may come to the decode worker at any time and lengthen its steps.
        may_be_late = (
            self.config.adaptive and not self.keeps_pools
        ) or estimate.second_token_s > step_budget_s
        return may_be_late and waited_s + estimate.second_token_s < self.config.ttft_slo_s

    def learn_start(self, estimate: LatencyEstimate, waited_s: float) -> None:
        """Corrects later estimates by how long it took until the decode worker's first token."""
        if estimate.ttft_s > self.config.ttft_slo_s / (2 * _MAX_MARGIN):
            self._ttft_drift[estimate.is_long].observe(estimate.ttft_s + estimate.second_token_s, waited_s)

    def learn_output(self, request: Request, load: RequestLoad) -> None:
        self._outputs_seen = min(self._outputs_seen + 1, _OUTPUTS_REMEMBERED)
        decode = load.estimate.decode_worker
        length = load.tokens_on[decode]  # Of the prompt and the output.
        self.output_tokens += (length - len(request.prompt) - self.output_tokens) / self._outputs_seen

    def _open_pools(self) -> tuple[list[WorkerState], list[WorkerState]]:
        """The decode or colocated workers, and the prefill workers."""
        decode_pool, prefill_pool = [], []
        for worker in self._workers.values():
            if worker.leaving or worker.isolated:
                continue
            if worker.role == "prefill":
                prefill_pool.append(worker)
            else:
                decode_pool.append(worker)
        return decode_pool, prefill_pool

    def _look_up(self, request: Request) -> Lookup:
        marks: tuple[int, ...] = ()
        length = len(request.prompt) + len(request.output)
        count = marks_up_to(length - 1)  # The last token is always computed.
        if count and request.prompt_logprobs is None and self.caches_prefixes:
            marks = request.marks
            if len(marks) < count:
                marks = marks_of(request, (*request.prompt, *request.output), count, marks)
        return Lookup.of(request, marks, self._workers.values())

    def _handoffs(
        self, prefill_pool: list[WorkerState], decode_pool: list[WorkerState], lookup: Lookup
    ) -> Iterator[LatencyEstimate]:
        """Pairs each prefill worker, and the first two decode workers, with its least busy peer."""
        workers = self._workers
        links: dict[Link, None] = {}  # An ordered set.
        for prefill in prefill_pool:
            if usable := self._usable_links(prefill):
                links[min(usable, key=lambda each: workers[each.receiver].load_tokens)] = None
        for decode in decode_pool[: min(2, self._shortlist)] if prefill_pool else ():
            if usable := self._usable_links(decode):
                best = min(
                    usable, key=lambda each: (workers[each.sender].queued_prefill_us, each.lag_s_per_token)
                )
                links[best] = None
        return (self._estimate(workers[each.sender], workers[each.receiver], each, lookup) for each in links)

    def _usable_links(self, worker: WorkerState) -> list[Link]:
        workers = self._workers
        is_sender = worker.role == "prefill"
        peers = (
            (each, workers[each.receiver if is_sender else each.sender]) for each in self._links.of(worker.id)
        )
        return [link for link, peer in peers if not (peer.leaving or peer.isolated)]

    def _estimate(
        self, prefill: WorkerState, decode: WorkerState, link: Link | None, lookup: Lookup
    ) -> LatencyEstimate:
        length, reuse, tiles = lookup.length, lookup.best_reuse(prefill), lookup.request.tiles
        sent = length - decode.prefixes.tokens(lookup.marks, IN_POOL) if link else 0
        return estimate_latency(prefill, decode, link, length, reuse, sent, self.output_tokens, tiles)

    def _meets_slo(self, estimate: LatencyEstimate) -> bool:
        margin = min(max(1.0, self._ttft_drift[estimate.is_long].factor), _MAX_MARGIN)
        return margin * (estimate.ttft_s + estimate.second_token_s) <= self.config.ttft_slo_s

    def _has_slack(self, estimate: LatencyEstimate) -> bool:
        return self._meets_slo(estimate) and estimate.fullness < _NEARLY_FULL

    def _cost(self, estimate: LatencyEstimate) -> tuple[bool, float]:
        """Whether it misses the SLO, and seconds of waiting with penalties. The lowest is the best."""
        config = self.config
        seconds = estimate.ttft_s + estimate.second_token_s
        seconds += _COPY_WEIGHT * (estimate.reuse.fetch_s + estimate.reuse.load_s)
        if not self._meets_slo(estimate):
            return True, seconds
        seconds += estimate.prefill_s * (_WORK_WEIGHT - 1)
        if estimate.prefill_worker.streams:  # The chunks hold them up.
            seconds += estimate.prefill_s
        if config.adaptive and estimate.link_id is None and estimate.prefill_worker.role != "colocated":
            # Two pools keep streams smoother, so the local route must gain more than a little.
            seconds += _NEGLIGIBLE_WAIT * config.ttft_slo_s
        if config.adaptive and estimate.decode_worker.reserved and estimate.fullness > 1:
            # When it is admitted would depend on other workers' queues, which is not estimated.
            seconds += config.ttft_slo_s
        return False, seconds

    def _reason(self, chosen: LatencyEstimate, alternative: LatencyEstimate) -> str:
        if self._meets_slo(chosen) and not self._meets_slo(alternative):
            return "the other route would miss the TTFT SLO"
        if chosen.cached_tokens > alternative.cached_tokens:
            return "more of the prompt is cached there"
        if chosen.route == "handoff" and chosen.ttft_s >= alternative.ttft_s:
            return "it keeps prompts away from streams, at little cost"
        return "the stream begins sooner"

    def _placement(
        self, chosen: LatencyEstimate, alternative: LatencyEstimate | None, lookup: Lookup, reason: str
    ) -> Placement:
        return Placement(chosen, reason, alternative, too_late=self.is_too_late(chosen), marks=lookup.marks)


def _best_of_pool(chosen: LatencyEstimate) -> str:
    merit = "has part of the prompt cached" if chosen.cached_tokens else "is the least busy"
    return f"there is one pool, and this worker {merit}"


def _shortlist(pool: list[WorkerState], holders: list[WorkerState], size: int) -> list[WorkerState]:
    """The workers that have a prefix cached, then the least loaded, then those with the shortest queue."""
    with_prefix = [each for each in holders if each in pool]
    by_load = sorted(pool, key=_by_load)
    by_queue = sorted(by_load, key=_by_queue)
    return list(dict.fromkeys(with_prefix + by_load[:size] + by_queue[:size]))
