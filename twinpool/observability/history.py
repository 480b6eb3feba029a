"""Recent requests: where each was placed and why, and its latencies."""

import time
from collections import deque
from itertools import takewhile
from typing import Any, NamedTuple

from cluster.timeline import PlacementReport, RoutePrediction, Timeline
from twinpool.errors import RequestError
from twinpool.serving.admission import RequestContext

KEPT_CHOICES = 10_000
WINDOW_S = 10.0


class _Latencies(NamedTuple):
    at_s: float
    ttft_s: float
    longest_itl_s: float


class History:
    def __init__(self) -> None:
        self._calls: deque[tuple[RequestContext, int]] = deque()  # With their choices, oldest first.
        self._by_id: dict[tuple[bytes, str], RequestContext] = {}
        self._choices = 0
        self.failures = {"overloaded": 0, "failed": 0}  # Requests that ended with 429, and with 5xx.
        self._ended: deque[_Latencies] = deque(maxlen=KEPT_CHOICES)

    def add(self, call: RequestContext, choices: int) -> None:
        self._calls.append((call, choices))
        self._by_id[call.tenant, call.id] = call
        self._choices += choices
        while self._choices > KEPT_CHOICES:
            old, size = self._calls.popleft()
            self._choices -= size
            if self._by_id.get((old.tenant, old.id)) is old:
                del self._by_id[old.tenant, old.id]

    def ended(self, call: RequestContext) -> None:
        call.ended_s = time.monotonic()
        if call.status == 429:
            self.failures["overloaded"] += 1
        elif call.status >= 500:
            self.failures["failed"] += 1
        if (ttft_s := call.ttft_s) is not None:
            self._ended.append(_Latencies(call.ended_s, ttft_s, call.longest_itl_s))

    def recent_times(self) -> dict[str, Any]:
        """Latencies of requests under way, or ended in the window. `requests` counts the latter."""
        now_s = time.monotonic()
        recent = list(takewhile(lambda each: each.at_s > now_s - WINDOW_S, reversed(self._ended)))
        ended = len(recent)
        for call, _ in self._calls:
            if not call.ended_s and (ttft_s := call.ttft_s) is not None:
                recent.append(_Latencies(now_s, ttft_s, call.longest_itl_s))
        return {
            "window_s": WINDOW_S,
            "requests": ended,
            "ttft_ms": _percentiles([each.ttft_s for each in recent]),
            "longest_gap_ms": _percentiles([each.longest_itl_s for each in recent]),
        }

    def explain(self, tenant: bytes, call_id: str) -> dict[str, Any]:
        """An API key sees only its own requests. Of two with one id, it sees the later."""
        if not (call := self._by_id.get((tenant, call_id))):
            message = f"No request {call_id[:200]!r} is known; the last {KEPT_CHOICES} are kept."
            raise RequestError(message, code="request_not_found", status=404)
        return {
            "id": call.id,
            "status": call.status if call.ended_s else None,
            "prompt_tokens": call.prompt_tokens,
            "cached_tokens": call.cached_tokens,
            "completion_tokens": call.completion_tokens,
            "longest_gap_ms": _ms(call.longest_itl_s),
            "refusal": call.refusal and _placement(call.refusal),
            "choices": [*map(_choice, call.timelines)],
        }


def _percentiles(times_s: list[float]) -> dict[str, float] | None:
    if not times_s:
        return None
    ordered = sorted(times_s)
    return {f"p{percent}": _ms(ordered[len(ordered) * percent // 100]) for percent in (50, 90)}


def _choice(timeline: Timeline) -> dict[str, Any]:
    marks = {
        "queue_ms": timeline.started_s,
        "ttft_ms": timeline.first_token_s,
        "transferred_ms": timeline.received_s,
    }
    return {
        "placement": timeline.placement and _placement(timeline.placement),
        "actual": {name: at_s and _ms(at_s - timeline.arrived_s) for name, at_s in marks.items()},
        "resumes": timeline.resumes,
        "last_workers": timeline.workers,
    }


def _placement(placement: PlacementReport) -> dict[str, Any]:
    return {
        **_route(placement.chosen),
        "reason": placement.reason,
        "other_route": placement.alternative and _route(placement.alternative),
    }


def _route(report: RoutePrediction) -> dict[str, Any]:
    return {
        "route": report.route,
        "prefill_on": report.prefill_worker_id,
        "decode_on": report.decode_worker_id,
        "kv_source": report.kv_source,
        "kv_reason": report.kv_reason,
        "predicted": {
            "queue_ms": _ms(report.queue_s),
            "ttft_ms": _ms(report.ttft_s),
            "gap_ms": _ms(report.itl_s),
            "cached_tokens": report.cached_tokens,
        },
    }


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 1)
