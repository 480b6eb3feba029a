"""Sums up a run, measured or simulated."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

ATTAINMENT = 0.9  # Goodput is the highest rate at which this fraction of requests meets both SLOs.
JSON_FORMAT = 1  # Of what `bench`, `tune` and `plan` print.
CURVE_PERCENTS = (*range(100), 99.5, 99.9, 100)
_TIMELINE_POINTS = 240


@dataclass(frozen=True)
class Slos:
    ttft_slo_ms: float | None = None
    itl_slo_ms: float | None = None
    attainment: float = ATTAINMENT

    def are_met(self, ttft_s: float, later_tokens: int, late_tokens: int) -> bool:
        """A request's p99 ITL meets its SLO if at most one in a hundred tokens after the first is late."""
        return 1000 * ttft_s <= (self.ttft_slo_ms or np.inf) and late_tokens <= later_tokens // 100


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p90: float
    p99: float
    curve: tuple[float, ...] = field(default=(), repr=False, compare=False)  # At `CURVE_PERCENTS`.

    @classmethod
    def in_ms(cls, seconds: Sequence[float], weights: Sequence[int] | None = None) -> "Percentiles | None":
        if not seconds:
            return None
        found = np.percentile(seconds, CURVE_PERCENTS, method="inverted_cdf", weights=weights)
        curve = tuple(round(1000 * each, 2) for each in found.tolist())
        return cls(curve[50], curve[90], curve[99], curve)

    def as_json(self) -> dict[str, float]:
        return {"p50": self.p50, "p90": self.p90, "p99": self.p99}


@dataclass(frozen=True)
class Summary:
    requests: int
    duration_s: float
    requests_per_s: float  # Of those that finished.
    input_tokens_per_s: float
    output_tokens_per_s: float
    cached_share: float  # Of prompt tokens.
    ttft_ms: Percentiles | None
    itl_ms: Percentiles | None
    total_ms: Percentiles | None
    attainment: float  # The fraction of all requests that met both SLOs.
    good_requests_per_s: float
    errors: dict[str, int]
    # Of a measured run: times, each with the requests that await a first token and those that stream.
    timeline: tuple[tuple[float, int, int], ...] = field(default=(), repr=False)

    @property
    def failed(self) -> int:
        """Requests that got an error, which includes those that were refused."""
        return sum(self.errors.values())

    @property
    def answered(self) -> int:
        return self.requests - self.failed

    def as_json(self) -> dict[str, Any]:
        """The keys of `--json`, which leave out what only charts use."""
        return {
            "requests": self.requests,
            "duration_s": self.duration_s,
            "requests_per_s": self.requests_per_s,
            "input_tokens_per_s": self.input_tokens_per_s,
            "output_tokens_per_s": self.output_tokens_per_s,
            "cached_share": self.cached_share,
            "ttft_ms": self.ttft_ms and self.ttft_ms.as_json(),
            "gap_ms": self.itl_ms and self.itl_ms.as_json(),
            "total_ms": self.total_ms and self.total_ms.as_json(),
            "attainment": self.attainment,
            "good_requests_per_s": self.good_requests_per_s,
            "errors": self.errors,
        }


@dataclass
class Tally:
    """Collects a run's times as they come, for its `Summary`."""

    slos: Slos
    met: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    ttfts_s: list[float] = field(default_factory=list)
    totals_s: list[float] = field(default_factory=list)
    itls_s: list[float] = field(default_factory=list)
    itl_counts: list[int] = field(default_factory=list)  # How many streams had each of those ITLs.
    errors: Counter[str] = field(default_factory=Counter)
    spans_s: list[tuple[float, float, float]] = field(default_factory=list)  # Due, first token and last.

    @property
    def missed(self) -> int:
        return len(self.totals_s) + self.errors.total() - self.met

    def add_itl(self, itl_s: float, streams: int = 1) -> bool:
        """Counts the time between two tokens of some streams. True if it misses the SLO."""
        self.itls_s.append(itl_s)
        self.itl_counts.append(streams)
        return 1000 * itl_s > (self.slos.itl_slo_ms or np.inf)

    def add_request(self, ttft_s: float, total_s: float, inputs: int, outputs: int, late_tokens: int) -> None:
        self.ttfts_s.append(ttft_s)
        self.totals_s.append(total_s)
        self.input_tokens += inputs
        self.output_tokens += outputs
        self.met += self.slos.are_met(ttft_s, outputs - 1, late_tokens)

    def summary(self, duration_s: float) -> Summary:
        requests, duration_s = self.met + self.missed, max(duration_s, 1e-9)
        return Summary(
            requests=requests,
            duration_s=duration_s,
            requests_per_s=len(self.totals_s) / duration_s,
            input_tokens_per_s=self.input_tokens / duration_s,
            output_tokens_per_s=self.output_tokens / duration_s,
            cached_share=self.cached_tokens / max(1, self.input_tokens),
            ttft_ms=Percentiles.in_ms(self.ttfts_s),
            itl_ms=Percentiles.in_ms(self.itls_s, self.itl_counts),
            total_ms=Percentiles.in_ms(self.totals_s),
            attainment=self.met / max(1, requests),
            good_requests_per_s=self.met / duration_s,
            errors=dict(self.errors),
            timeline=self._timeline(duration_s) if self.spans_s else (),
        )

    def _timeline(self, duration_s: float) -> tuple[tuple[float, int, int], ...]:
        times_s = np.linspace(0, duration_s, _TIMELINE_POINTS)
        due, begun, ended = (
            np.searchsorted(sorted(each), times_s, "right") for each in zip(*self.spans_s, strict=True)
        )
        return tuple(zip(times_s.tolist(), (due - begun).tolist(), (begun - ended).tolist(), strict=True))


def figures(summary: Summary, judged: bool) -> dict[str, str]:
    """A table's cells for one run, by label. Attainment is shown only if it was `judged` against SLOs."""
    rows = {
        "requests": f"{summary.requests:,}",
        "errors": f"{summary.failed:,}",
        "duration, s": f"{summary.duration_s:,.1f}",
        "requests/s": f"{summary.requests_per_s:,.2f}",
        "input tokens/s": f"{summary.input_tokens_per_s:,.1f}",
        "output tokens/s": f"{summary.output_tokens_per_s:,.1f}",
        "prompt tokens cached": f"{summary.cached_share:.0%}",
    }
    for label, times in (
        ("TTFT", summary.ttft_ms),
        ("ITL", summary.itl_ms),
        ("total", summary.total_ms),
    ):
        for name in ("p50", "p90", "p99"):
            rows[f"{label} {name}, ms"] = f"{getattr(times, name):,.1f}" if times else "-"
    if judged:
        rows |= {
            "met the SLOs": f"{summary.attainment:.1%}",
            "good requests/s": f"{summary.good_requests_per_s:,.2f}",
        }
    return rows


def table(rows: Sequence[Sequence[str]]) -> str:
    """Lays rows out as text, with the first column aligned left and the rest right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )
