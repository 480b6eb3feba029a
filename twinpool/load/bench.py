"""`twinpool bench`: the same workload on each server in turn."""

import asyncio
import dataclasses
import logging
from typing import Any

from engine.host import raise_file_limit
from twinpool.load.client import Endpoint, run_load
from twinpool.load.goodput import highest_rate
from twinpool.load.report import ATTAINMENT, Summary, Targets, figures, table
from twinpool.load.workload import Item, Workload

log = logging.getLogger("twinpool")

_WARM_UP = Workload([Item(0.0, 8, 2)])


@dataclasses.dataclass(frozen=True)
class Result:
    url: str
    summary: Summary
    goodput_rps: float | None = None  # If it was searched for. The summary is then of that rate.
    runs: dict[float, Summary] = dataclasses.field(default_factory=dict)  # Of the search, by rate.

    def as_json(self) -> dict[str, Any]:
        return {"url": self.url, "goodput_rps": self.goodput_rps, **self.summary.as_json()}


def bench(
    endpoints: list[Endpoint], workload: Workload, targets: Targets, concurrency: int | None, search: bool
) -> list[Result]:
    raise_file_limit()
    for endpoint in endpoints:  # All of them first, so that a wrong address shows at once.
        asyncio.run(run_load(endpoint, _WARM_UP, targets))
    return [_bench(endpoint, workload, targets, concurrency, search) for endpoint in endpoints]


def _bench(
    endpoint: Endpoint, workload: Workload, targets: Targets, concurrency: int | None, search: bool
) -> Result:
    if not (search and workload.rate_rps):
        return Result(endpoint.url, asyncio.run(run_load(endpoint, workload, targets, concurrency)))
    runs: dict[float, Summary] = {}

    def meets(rate_rps: float) -> bool:
        summary = runs[rate_rps] = asyncio.run(run_load(endpoint, workload.at_rate(rate_rps), targets))
        log.info(
            "%s: at %.3g a second, %.0f%% met the targets", endpoint.url, rate_rps, 100 * summary.attainment
        )
        return summary.attainment >= ATTAINMENT

    goodput_rps = highest_rate(meets, workload.rate_rps, precision=0.1, stride=4, reach=24)
    if goodput_rps == max(runs):
        log.warning(
            "%s met the targets at every rate tried; use more requests, or a higher --rate", endpoint.url
        )
    return Result(endpoint.url, runs[goodput_rps or min(runs)], goodput_rps, runs)


def side_by_side(results: list[Result], targets: Targets) -> str:
    return "\n".join([table(rows(results, targets)), *error_lines(results)])


def rows(results: list[Result], targets: Targets) -> list[list[str]]:
    columns = [
        figures(each.summary, judged=targets != Targets())
        | ({} if each.goodput_rps is None else {"goodput, requests/s": f"{each.goodput_rps:.3g}"})
        for each in results
    ]
    return [
        ["", *(each.url for each in results)],
        *([label, *(each[label] for each in columns)] for label in columns[0]),
    ]


def error_lines(results: list[Result]) -> list[str]:
    return [
        f"{each.url}: {count:,} x {kind}" for each in results for kind, count in each.summary.errors.items()
    ]
