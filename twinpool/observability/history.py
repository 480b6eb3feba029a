"""The requests that are kept to be looked at: the most recent, and for longer the slow and the failed."""

import time
from collections import deque
from collections.abc import Iterable
from itertools import chain, islice, takewhile
from typing import Any, Literal, NamedTuple

from twinpool.observability.explanation import ms
from twinpool.serving.admission import RequestContext

KEPT_CHOICES = 10_000
KEPT_OF_A_KIND = 1000  # Of the slow, of those that failed, and of those that were refused.
WINDOW_S = 10.0

Kind = Literal["recent", "slow", "failed", "refused"]


class _Latencies(NamedTuple):
    at_s: float
    ttft_s: float
    longest_itl_s: float


class History:
    """A `viewer` is the name of the tenant whose requests may be seen, or None for an admin, who sees all."""

    def __init__(self) -> None:
        self._recent: deque[RequestContext] = deque()  # Those that passed validation, oldest first.
        self._choices = 0
        self._of_kind: dict[Kind, deque[RequestContext]] = {
            kind: deque(maxlen=KEPT_OF_A_KIND) for kind in ("slow", "failed", "refused")
        }
        self._under_way: dict[RequestContext, None] = {}
        self._ended: deque[_Latencies] = deque(maxlen=KEPT_CHOICES)
        self.failures = {"overloaded": 0, "failed": 0}  # Requests that ended with 429, and with 5xx.

    def add(self, call: RequestContext) -> None:
        self._recent.append(call)
        self._under_way[call] = None
        self._choices += call.choice_count
        while self._choices > KEPT_CHOICES:
            self._choices -= self._recent.popleft().choice_count

    def ended(self, call: RequestContext, ttft_slo_ms: float) -> None:
        call.ended_s = time.monotonic()
        self._under_way.pop(call, None)
        self.failures["overloaded"] += call.status == 429
        if call.status >= 500:
            self.failures["failed"] += 1
            self._of_kind["failed"].append(call)
        elif call.reason:
            self._of_kind["refused"].append(call)
        elif _is_slow(call, call.ended_s, ttft_slo_ms):
            self._of_kind["slow"].append(call)
        if (ttft_s := call.ttft_s) is not None:
            self._ended.append(_Latencies(call.ended_s, ttft_s, call.longest_itl_s))

    def recent_latencies(self) -> dict[str, Any]:
        """Of requests under way, or ended in the window. `requests` counts the latter."""
        now_s = time.monotonic()
        recent = list(takewhile(lambda each: each.at_s > now_s - WINDOW_S, reversed(self._ended)))
        ended = len(recent)
        for call in self._under_way:
            if (ttft_s := call.ttft_s) is not None:
                recent.append(_Latencies(now_s, ttft_s, call.longest_itl_s))
        return {
            "requests": ended,
            "ttft_s": [each.ttft_s for each in recent],
            "longest_itl_s": [each.longest_itl_s for each in recent],
        }

    def latest(self, kind: Kind, viewer: str | None, count: int, ttft_slo_ms: float) -> list[RequestContext]:
        """Newest first. The slow begin with those that are still under way."""
        calls: Iterable[RequestContext] = reversed(self._recent if kind == "recent" else self._of_kind[kind])
        if kind == "slow":
            now_s = time.monotonic()
            calls = chain((each for each in self._under_way if _is_slow(each, now_s, ttft_slo_ms)), calls)
        return list(islice((each for each in calls if viewer in (None, each.tenant.name)), count))

    def find(self, viewer: str | None, call_id: str) -> RequestContext | None:
        """By its header's id or its reply's. Of two with one id, it gives the later."""
        found = [
            each
            for each in chain(self._recent, self._under_way, *self._of_kind.values())
            if (each.id == call_id or each.reply_id == call_id) and viewer in (None, each.tenant.name)
        ]
        return max(found, key=lambda each: each.arrived_s, default=None)


def recent_json(latencies: list[dict[str, Any]]) -> dict[str, Any]:
    """From the `recent_latencies` of each front end."""
    return {
        "window_s": WINDOW_S,
        "requests": sum(each["requests"] for each in latencies),
        "ttft_ms": _percentiles([one for each in latencies for one in each["ttft_s"]]),
        "longest_gap_ms": _percentiles([one for each in latencies for one in each["longest_itl_s"]]),
    }


def _is_slow(call: RequestContext, now_s: float, ttft_slo_ms: float) -> bool:
    if not call.timelines:
        return False
    return call.missed_slo or ms(call.ttft_s or now_s - call.arrived_s) > ttft_slo_ms


def _percentiles(times_s: list[float]) -> dict[str, float] | None:
    if not times_s:
        return None
    ordered = sorted(times_s)
    return {f"p{percent}": ms(ordered[len(ordered) * percent // 100]) for percent in (50, 90)}
