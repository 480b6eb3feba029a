"""`twinpool bench`: the same workload on each server in turn."""

import asyncio
import dataclasses
import logging
from typing import Any

from engine.platforms.host import raise_file_limit
from twinpool.bench.client import Endpoint, run_load, run_sessions, served_model
from twinpool.bench.goodput import highest_rate
from twinpool.bench.report import ATTAINMENT, Slos, Summary, figures, table
from twinpool.bench.sessions import Sessions, best_of, most_sessions
from twinpool.bench.workload import Item, Workload

log = logging.getLogger("twinpool")

_WARM_UP = Workload([Item(0.0, 8, 2)])


@dataclasses.dataclass(frozen=True)
class Result:
    url: str
    model: str
    summary: Summary
    goodput_rps: float | None = None  # If it was searched for. The summary is then of that rate.
    runs: dict[float, Summary] = dataclasses.field(default_factory=dict)  # Of the search, by rate.
    sessions: int | None = None  # The most at once that met the SLOs, if that was searched for.

    @property
    def goodput_is_lower_bound(self) -> bool:
        """The search found no rate that missed the SLOs."""
        return bool(self.runs) and self.goodput_rps == max(self.runs)

    @property
    def goodput_text(self) -> str:
        rounded = float(f"{self.goodput_rps:.3g}")
        return f"at least {rounded:,g}" if self.goodput_is_lower_bound else f"{rounded:,g}"

    def as_json(self) -> dict[str, Any]:
        names = ("url", "model", "goodput_rps", "goodput_is_lower_bound", "sessions")
        return {name: getattr(self, name) for name in names} | self.summary.as_json()


def bench_each(
    endpoints: list[Endpoint], workload: Workload, slos: Slos, concurrency: int | None, search: bool
) -> list[Result]:
    raise_file_limit()
    for endpoint in endpoints:  # All of them first, so that a wrong address shows at once.
        asyncio.run(run_load(endpoint, _WARM_UP, slos))
    return [_bench(endpoint, workload, slos, concurrency, search) for endpoint in endpoints]


def bench_sessions(
    endpoint: Endpoint, sessions: Sessions, slos: Slos, clients: int, requests: int | None, search: bool
) -> Result:
    """A search begins at `clients`."""

    def run(clients: int) -> Summary:
        summary = asyncio.run(run_sessions(endpoint, sessions, slos, clients, requests))
        if search:
            log.info(
                "%s: with %d sessions, %.0f%% met the SLOs", endpoint.url, clients, 100 * summary.attainment
            )
        return summary

    raise_file_limit()
    model = asyncio.run(served_model(endpoint))
    most, summary = best_of(most_sessions(run, clients, precision=0.15)) if search else (None, run(clients))
    return Result(endpoint.url, model, summary, sessions=most)


def _bench(
    endpoint: Endpoint, workload: Workload, slos: Slos, concurrency: int | None, search: bool
) -> Result:
    model = asyncio.run(served_model(endpoint))
    if not (search and workload.rate_rps):
        return Result(endpoint.url, model, asyncio.run(run_load(endpoint, workload, slos, concurrency)))
    runs: dict[float, Summary] = {}

    def meets(rate_rps: float) -> bool:
        summary = runs[rate_rps] = asyncio.run(run_load(endpoint, workload.at_rate(rate_rps), slos))
        log.info(
            "%s: at %.3g a second, %.0f%% met the SLOs", endpoint.url, rate_rps, 100 * summary.attainment
        )
        return summary.attainment >= ATTAINMENT

    goodput_rps = highest_rate(meets, workload.rate_rps, precision=0.1, stride=4, reach=24)
    return Result(endpoint.url, model, runs[goodput_rps or min(runs)], goodput_rps, runs)


def side_by_side(results: list[Result], slos: Slos) -> str:
    return "\n".join([table(result_rows(results, slos)), *result_warnings(results)])


def result_rows(results: list[Result], slos: Slos) -> list[list[str]]:
    columns = [
        figures(each.summary, judged=slos != Slos())
        | ({} if each.goodput_rps is None else {"goodput, requests/s": each.goodput_text})
        | ({} if each.sessions is None else {"sessions at once within the SLOs": f"{each.sessions:,}"})
        for each in results
    ]
    return [
        ["", *(each.url for each in results)],
        *([label, *(each[label] for each in columns)] for label in columns[0]),
    ]


def result_warnings(results: list[Result]) -> list[str]:
    lines = []
    for each in results:
        lines += [f"{each.url}: {count:,} x {kind}" for kind, count in each.summary.errors.items()]
        if each.goodput_is_lower_bound:
            lines.append(
                f"{each.url} met the SLOs at every rate tried; use more requests, or a higher --rate"
            )
        elif each.goodput_rps == 0:
            lines.append(
                f"{each.url} missed the SLOs at every rate tried, down to {min(each.runs):.3g} a second"
            )
    return lines
