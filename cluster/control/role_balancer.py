"""Decides the size of the prefill pool, and moves workers between the pools. Pure.

Any worker can do either phase, so a wrong split costs little, and a role changes only for a reason:

- Prompts arrive that would miss the TTFT SLO beside streams, and meet it on a worker with none.
- Pools would get more done, since a step's fixed cost leaves little of the ITL SLO for chunks.
- There are pools, and the prefill pool is too small for all prompts.
- The streams need the room.
- The cluster is near its limit, and colocated workers would get more done: a step with both chunks and
  decodes loads the weights once for both.
"""

import math
from collections import deque
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

from cluster.protocol.messages import Notice
from cluster.routing.latency import chunked_prefill_s, fullness_of, streams_on
from cluster.routing.load import Placement
from cluster.routing.router import Router
from cluster.routing.workers import WorkerState
from cluster.snapshot import RoleChange
from cluster.throughput import RequestTimes, Traffic

WINDOW_S = 10.0  # Decisions rest on the load of this much time,
_INTERVAL_S = 0.5  # which is measured in intervals this long.
_INTERVALS = round(WINDOW_S / _INTERVAL_S)
# Unless it is urgent, a role change needs its condition to hold this long,
AGREE_FOR_S = 2.0
REVERSE_AFTER_S = 30.0  # and this long to have passed since a change the other way.

_SAMPLED_PROMPTS = 64  # In each interval.
# A prompt is slow if, beside streams, it takes this fraction of the TTFT SLO and this many times as long.
_SLOW_FRACTION = 0.8
_SLOW_FACTOR = 1.25
_PREFILL_UTILIZATION = 0.7  # What the prefill pool is sized for.
_ROOMY = 0.5  # The prefill pool may grow until the decode workers are this full,
_CROWDED = 0.65  # and must shrink when they are this full.
_STRAINED = 0.75  # The cluster is near its limit at this utilization,
_LATE_FRACTION = 0.02  # or when this fraction of arrivals would miss the TTFT SLO.
# Steps are shortened when this fraction of prompt tokens are hits, and streams hold this fraction of the KV.
_USEFUL_HIT_RATE = 0.1
_CROWDED_KV = 0.5
_SHORTEST_STEP_TOKENS = 256
_BUSY = 0.6  # Throughput matters once colocated workers would have this fraction of the most they can serve.
# Pools are made and given up at these gains. They are far apart, since the estimate of the gain is rough.
_POOLS_PAY, _POOLS_LOSE = 1.2, 0.75
_FULL, _SPARING = 0.9, 0.8  # A pool's utilization when it wants a worker, and at most once it has given one.
_STREAMS_BUILD_UP_S = 30.0


@dataclass(frozen=True)
class _PrefillLoad:
    """In busy workers. A few long prompts make a large load that says little, so it has its variance."""

    mean: float
    variance: float

    @classmethod
    def of(cls, sample_s: list[float], each_stands_for: float, elapsed_s: float) -> "_PrefillLoad":
        squares = sum(each**2 for each in sample_s)
        return cls(each_stands_for * sum(sample_s) / elapsed_s, each_stands_for * squares / elapsed_s**2)

    @staticmethod
    def bounds(loads: list["_PrefillLoad"]) -> tuple[float, float]:
        """The mean of the loads, less and plus two standard errors."""
        total = sum(each.mean for each in loads)
        error = 2 * math.sqrt(sum(each.variance for each in loads))
        return (total - error) / len(loads), (total + error) / len(loads)


@dataclass(frozen=True)
class _Interval:
    """What arrived in one interval, and the decode load at its end."""

    arrivals: int
    late: int
    cached_tokens: int
    prompt_tokens: int
    kv_in_use: float  # The fraction of the decode workers' KV pools that streams hold.
    decode_load: float  # In full workers.
    prefill_load: _PrefillLoad
    slow_prefill_load: _PrefillLoad


class _Proposal(NamedTuple):
    prefill_workers: int
    reason: str
    urgent: bool = False


class RoleBalancer:
    def __init__(self, router: Router, pools_were_planned: bool = False) -> None:
        """Pools that were planned are kept until colocation is clearly better."""
        self._router, self._intervals_with_load = router, 0
        router.placer.keeps_pools = pools_were_planned
        self.changes: deque[RoleChange] = deque(maxlen=50)
        self._notices: list[Notice] = []
        self._intervals: deque[_Interval] = deque(maxlen=_INTERVALS)
        self._measured_s: float | None = None
        self._short_steps = False
        # A direction is 1 for a larger prefill pool, -1 for a smaller one and 0 for no change.
        self._direction = 0
        self._direction_since_s = 0.0
        self._moved_s = {1: -math.inf, -1: -math.inf}

    def take_outbox(self) -> list[Notice]:
        notices, self._notices = self._notices, []
        return notices

    @property
    def busy_workers(self) -> float:
        """How many workers the recent load, refused requests included, would keep busy."""
        return self._mean("prefill_load.mean") + self._mean("decode_load")

    def pin(self, worker_id: str, to_prefill: bool | None, now_s: float) -> None:
        """Fixes a worker in one pool, or with None leaves its role to the balancer again."""
        worker = self._router.workers[worker_id]
        worker.role_is_pinned = to_prefill is not None
        if to_prefill is not None and to_prefill != (worker.role == "prefill"):
            self._switch_pool([worker], "an operator asked for it", now_s)

    def tick(self, now_s: float) -> None:
        if self._measured_s is None:
            self._measured_s = now_s
        elapsed_s = now_s - self._measured_s
        workers = [worker for worker in self._router.workers.values() if worker.is_open]
        if elapsed_s < _INTERVAL_S or not workers:
            return
        self._measured_s = now_s
        self._intervals.append(self._measure(workers, elapsed_s))
        self._intervals_with_load += bool(self._mean("arrivals"))
        if self._router.placer.config.adaptive:
            self._name_decode_roles()
            self._size_steps(workers)
            self._balance(workers, now_s)

    def _balance(self, workers: list[WorkerState], now_s: float) -> None:
        prefill_workers = sum(worker.role == "prefill" for worker in workers)
        if prefill_workers == len(workers):  # They do both phases until a decode worker is back.
            return
        proposal = self._for_throughput(workers, prefill_workers) or self._propose(
            len(workers), prefill_workers
        )
        change = proposal.prefill_workers - prefill_workers
        direction = (change > 0) - (change < 0)
        if direction != self._direction:
            self._direction, self._direction_since_s = direction, now_s
        if not direction:
            return
        due_s = max(self._direction_since_s + AGREE_FOR_S, self._moved_s[-direction] + REVERSE_AFTER_S)
        if now_s >= due_s or proposal.urgent:
            shrinking_pool = [each for each in workers if (each.role == "prefill") == (direction < 0)]
            movable = [each for each in shrinking_pool if not each.role_is_pinned]
            movable.sort(key=attrgetter("load_tokens"))
            self._switch_pool(movable[: abs(change)], proposal.reason, now_s)
            self._moved_s[direction] = now_s
            self._direction = 0

    def _measure(self, workers: list[WorkerState], elapsed_s: float) -> _Interval:
        arrivals = list(self._router.placer.arrivals)
        self._router.placer.arrivals.clear()
        decode_pool = [worker for worker in workers if worker.role != "prefill"] or workers
        loads = [streams_on(worker) for worker in workers]
        streams, context = (sum(each) / len(decode_pool) for each in zip(*loads, strict=True))
        decode_load = sum(map(fullness_of, workers))
        if decode_load and len(self._intervals) < _INTERVALS:  # At the start, streams are still building up.
            to_full_window = _INTERVALS / (1 + len(self._intervals))
            ramp = max(1, min(to_full_window, _ROOMY * len(decode_pool) / decode_load))
            streams, context = streams * ramp, context * ramp
        slo_s, typical = self._router.placer.config.ttft_slo_s, decode_pool[0]

        def alone_and_beside_streams_s(placement: Placement) -> tuple[float, float]:
            work_s, position = placement.estimate.prefill_s, placement.estimate.position
            alone_s = chunked_prefill_s(typical, work_s, position, 0, 0)
            return alone_s, chunked_prefill_s(typical, work_s, position, streams, context)

        sample = [*map(alone_and_beside_streams_s, arrivals[:: 1 + len(arrivals) // _SAMPLED_PROMPTS])]
        scale = len(arrivals) / max(1, len(sample)) / typical.ready.capacity.data_ranks
        slow_s = [
            alone_s
            for alone_s, beside_s in sample
            if alone_s <= slo_s and beside_s > max(_SLOW_FRACTION * slo_s, _SLOW_FACTOR * alone_s)
        ]
        return _Interval(
            arrivals=len(arrivals),
            late=sum(each.too_late for each in arrivals),
            cached_tokens=sum(each.estimate.cached_tokens for each in arrivals),
            prompt_tokens=sum(each.estimate.length for each in arrivals),
            kv_in_use=typical.ready.capacity.kv_fraction(streams, context),
            decode_load=decode_load,
            prefill_load=_PrefillLoad.of([alone_s for alone_s, _ in sample], scale, elapsed_s),
            slow_prefill_load=_PrefillLoad.of(slow_s, scale, elapsed_s),
        )

    def _for_throughput(self, workers: list[WorkerState], present: int) -> _Proposal | None:
        """None unless pools serve more of the recent requests than colocated workers would."""
        placer, capacity, arrivals = self._router.placer, workers[0].ready.capacity, self._mean("arrivals")
        placer.keeps_pools &= present > 0
        if arrivals and capacity.chunking:
            times = self._request_times(workers)
            gain, size = max((times.pools_gain(len(workers), size), size) for size in range(len(workers)))
            busy = arrivals / _INTERVAL_S * times.colocated_s / capacity.stages / capacity.data_ranks
            if placer.keeps_pools:
                placer.keeps_pools = gain > _POOLS_LOSE
            elif gain > _POOLS_PAY and busy > _BUSY * len(workers):
                placer.keeps_pools = size == present
                return _Proposal(size, f"pools can serve {gain:.1f} times as much")
        return self._even_out(len(workers), present) if placer.keeps_pools else None

    def _even_out(self, workers: int, present: int) -> _Proposal:
        """Gives a full pool one worker, if the other can spare it."""
        prefill, decode = self._mean("prefill_load.mean"), self._mean("decode_load")
        if decode > _FULL * (workers - present) and prefill < _SPARING * (present - 1):
            return _Proposal(present - 1, "the decode pool is full, and the prefill pool is not")
        is_settled = self._intervals_with_load * _INTERVAL_S > _STREAMS_BUILD_UP_S
        if is_settled and prefill > _FULL * present and decode < _SPARING * (workers - present - 1):
            return _Proposal(present + 1, "the prefill pool is full, and the decode pool is not")
        return _Proposal(present, "")

    def _request_times(self, workers: list[WorkerState]) -> RequestTimes:
        capacity, arrivals = workers[0].ready.capacity, self._mean("arrivals")
        length, cached = (self._mean(each) / arrivals for each in ("prompt_tokens", "cached_tokens"))
        traffic = Traffic(max(1.0, length - cached), self._router.placer.output_tokens)
        context, cost = length + traffic.output_tokens / 2, capacity.cost
        # The cost model is linear, and a step with experts is not: it errs one way on each pool's steps.
        streaming = [each.speed for each in workers if each.role != "prefill"]
        drift = fmean(max(each.chunk_drift, each.decode_drift) for each in streaming)
        prefill_drift = fmean(
            [each.speed.chunk_drift for each in workers if each.role == "prefill"] or [drift]
        )

        def step_s(streams: float, tokens: float) -> float:
            chunk_s = cost.chunk_s((cached + length) / 2, tokens, max(0.0, cost.free_tokens - streams))
            predicted_s = cost.decodes_s(streams, streams * context) + (chunk_s if tokens else 0.0)
            return predicted_s * (drift if streams else prefill_drift)

        streams = min(capacity.max_num_seqs, capacity.kv_tokens / context)
        in_a_step = max(1.0, streams / capacity.stages / capacity.data_ranks)
        return RequestTimes.of(traffic, step_s, in_a_step, capacity.chunk_tokens, capacity.step_budget_s)

    def _propose(self, workers: int, present: int) -> _Proposal:
        """The size that the prefill pool should have, given its `present` size."""
        decode = max(self._mean("decode_load"), self._intervals[-1].decode_load)
        if present and decode > _CROWDED * (workers - present):
            wanted = max(0, workers - math.ceil(decode / _CROWDED))
            return _Proposal(wanted, f"streams need the room: they would fill {decode:.1f} worker(s)", True)
        most = workers - max(1, math.ceil(decode / _ROOMY))
        if present and len(self._intervals) < _INTERVALS:  # The streams' need is not known yet.
            most = present
        slow, slow_at_most = _PrefillLoad.bounds([each.slow_prefill_load for each in self._intervals])
        prefill, _ = _PrefillLoad.bounds([each.prefill_load for each in self._intervals])
        if slow > 0:  # The other prompts go there too, and a small pool would have the slow ones queue.
            wanted = max(present, min(most, math.ceil(prefill / _PREFILL_UTILIZATION)))
            return _Proposal(wanted, f"prompts that would be slow beside streams need {slow:.2f} worker(s)")
        strained = prefill + decode > _STRAINED * workers
        if strained or self._mean("late") > _LATE_FRACTION * self._mean("arrivals"):
            wanted = min(present, math.ceil(slow_at_most / _PREFILL_UTILIZATION))
            reason = "the cluster is near its limit, and colocated workers get more done"
            return _Proposal(wanted, reason, urgent=strained)
        wanted = max(present, min(most, round(prefill / _PREFILL_UTILIZATION))) if present else 0
        return _Proposal(
            wanted, f"prompts need {prefill:.1f} worker(s) or more, and spill over to the streams"
        )

    def _size_steps(self, workers: list[WorkerState]) -> None:
        """Shortens steps when the prefix cache needs room: streams then end sooner, and hold less KV."""
        hit_rate = self._mean("cached_tokens") / max(1, self._mean("prompt_tokens"))
        pressure = min(hit_rate / _USEFUL_HIT_RATE, self._mean("kv_in_use") / _CROWDED_KV)
        self._short_steps = pressure > (1 / 3 if self._short_steps else 1)
        for worker in workers:
            # A step of twice the free tokens is still bound by arithmetic, and so loses no throughput.
            efficient = 2 * worker.ready.capacity.cost.free_tokens
            tokens = efficient if self._short_steps and efficient >= _SHORTEST_STEP_TOKENS else None
            if worker.step_tokens != tokens:
                self._router.limit_steps(worker.id, tokens)

    def _mean(self, name: str) -> float:
        return sum(map(attrgetter(name), self._intervals)) / max(1, len(self._intervals))

    def _switch_pool(self, workers: list[WorkerState], reason: str, now_s: float) -> None:
        for worker in workers:
            self._router.set_role(worker.id, "decode" if worker.role == "prefill" else "prefill")
        self._name_decode_roles()
        for worker in workers:
            self.changes.append(RoleChange(now_s, worker.id, worker.role, reason))
            self._notices.append(Notice(f"{worker.id} is now {worker.role}: {reason}", warning=False))

    def _name_decode_roles(self) -> None:
        """Workers outside the prefill pool are called decode while there is one, and otherwise colocated."""
        workers = self._router.workers.values()
        has_prefill_pool = any(worker.role == "prefill" for worker in workers)
        for worker in workers:
            if worker.role != "prefill":
                self._router.set_role(worker.id, "decode" if has_prefill_pool else "colocated")
