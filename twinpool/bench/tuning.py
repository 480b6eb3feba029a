"""`twinpool tune`: tries batch sizes and token budgets on real workers."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any

from engine.errors import SetupError, ShortOfMemoryError
from twinpool.bench.client import run_load
from twinpool.bench.own_server import own_server
from twinpool.bench.report import Slos, Summary
from twinpool.bench.workload import Item, Workload
from twinpool.runtime import Runtime
from twinpool.serving.service import Service
from twinpool.settings.declaration import Settings

log = logging.getLogger("twinpool")

# A setting must stay within this fraction of an SLO, so that it holds on another sample.
MARGIN = 0.9
SAMPLE_REQUESTS = 32
_WORTHWHILE = 1.03  # A larger setting must be this much faster to be preferred.
_REQUESTS_PER_CLIENT = 3
_OUT_OF_MEMORY = "out of memory"


@dataclass(frozen=True)
class Bounds:
    itl_slo_ms: float | None
    ttft_slo_ms: float | None
    latency_slo_ms: float | None
    min_tokens_per_s: float | None


@dataclass(frozen=True)
class Trial:
    batch_size: int
    token_budget: int
    summary: Summary | None = None
    failure: str = ""
    preemptions: int = 0
    misses: dict[str, float] = field(default_factory=dict)  # By how many times each bound was passed.

    @property
    def name(self) -> str:
        return f"batch size {self.batch_size}, budget {self.token_budget}"

    @property
    def tokens_per_s(self) -> float:
        return self.summary.output_tokens_per_s if self.summary else 0.0

    @property
    def passed(self) -> bool:
        return not (self.failure or self.misses)

    @property
    def verdict(self) -> str:
        return (
            self.failure
            or ", ".join(f"{name} off by {ratio - 1:.0%}" for name, ratio in self.misses.items())
            or "ok"
        )

    def as_json(self) -> dict[str, Any]:
        setting = {"max_num_seqs": self.batch_size, "max_num_batched_tokens": self.token_budget}
        return setting | {
            "passed": self.passed,
            "verdict": self.verdict,
            **(self.summary.as_json() if self.summary else {}),
        }

    def judged(self, bounds: Bounds) -> "Trial":
        """The same trial, with the bounds that it missed."""
        if not (summary := self.summary):
            return self
        latencies = {
            "p99 ITL": (summary.itl_ms, bounds.itl_slo_ms),
            "p99 TTFT": (summary.ttft_ms, bounds.ttft_slo_ms),
            "p99 total": (summary.total_ms, bounds.latency_slo_ms),
        }
        ratios = {
            name: seen.p99 / (MARGIN * most) for name, (seen, most) in latencies.items() if seen and most
        }
        ratios["throughput"] = (bounds.min_tokens_per_s or 0) / max(self.tokens_per_s, 1e-9)
        return replace(self, misses={name: ratio for name, ratio in ratios.items() if ratio > 1})


def sweep(
    run: Callable[[int, int], Trial], batch_sizes: Sequence[int], budgets: Sequence[int]
) -> list[Trial]:
    """Tries ever larger batch sizes and budgets, and stops in each where memory or the ITL SLO gives out."""
    trials: list[Trial] = []
    for batch_size in sorted(set(batch_sizes)):
        for position, budget in enumerate(each for each in sorted(set(budgets)) if each >= batch_size):
            trials.append(trial := run(batch_size, budget))
            if trial.failure or "p99 ITL" in trial.misses:
                if position == 0 and (trial.failure or batch_size > 1):
                    return trials
                break
    return trials


def best_of(trials: list[Trial]) -> Trial | None:
    best = None
    for trial in filter(lambda each: each.passed, trials):
        best = trial if not best or trial.tokens_per_s > _WORTHWHILE * best.tokens_per_s else best
    return best


def nearest_miss(trials: list[Trial]) -> Trial | None:
    return min(
        (each for each in trials if not each.failure),
        key=lambda each: max(each.misses.values()),
        default=None,
    )


def what_bounded(best: Trial, trials: list[Trial]) -> list[str]:
    reasons = []
    for name, larger in (
        ("batch size", [each for each in trials if each.batch_size > best.batch_size]),
        (
            "token budget",
            [
                each
                for each in trials
                if each.batch_size == best.batch_size and each.token_budget > best.token_budget
            ],
        ),
    ):
        if not larger:
            reasons.append(f"No larger {name} was tried.")
            continue
        nearest = max(larger, key=lambda each: (each.passed, -each.batch_size, -each.token_budget))
        full = ", as the KV pool was full" if nearest.preemptions else ""
        why = f"is no faster{full}" if nearest.passed else f"is ruled out: {nearest.verdict}"
        reasons.append(f"A larger {name} {why} ({nearest.name}).")
    return reasons


def conclusion(trials: list[Trial], decode_workers: int) -> str:
    if not (best := best_of(trials)):
        near = nearest_miss(trials) or trials[0]
        return f"no setting will do. The nearest is {near.name}: {near.verdict}"
    found = (
        f"Batch size {best.batch_size} with budget {best.token_budget} gives "
        f"{best.tokens_per_s:,.1f} tokens a second to {best.batch_size * decode_workers} clients."
    )
    return " ".join([found, *what_bounded(best, trials)])


def rows(trials: list[Trial]) -> list[list[str]]:
    rows = [["batch size", "budget", "tokens/s", "p99 ITL", "p99 TTFT", "p99 total, ms", "verdict"]]
    for trial in trials:
        seen = (
            (trial.summary.itl_ms, trial.summary.ttft_ms, trial.summary.total_ms)
            if trial.summary
            else (None,) * 3
        )
        times = [f"{each.p99:,.0f}" if each else "-" for each in seen]
        rows.append(
            [
                str(trial.batch_size),
                str(trial.token_budget),
                f"{trial.tokens_per_s:,.1f}",
                *times,
                trial.verdict,
            ]
        )
    return rows


@dataclass(frozen=True)
class Tuner:
    runtime: Runtime
    workload: Workload
    bounds: Bounds

    def trial(self, batch_size: int, budget: int) -> Trial:
        settings = self.runtime.settings.model_copy(
            update={"max_num_seqs": batch_size, "max_num_batched_tokens": budget}
        )
        level = log.level
        log.setLevel(logging.ERROR)  # Each start would print the limits again.
        try:
            trial = asyncio.run(self._measure(settings, Trial(batch_size, budget))).judged(self.bounds)
        except ShortOfMemoryError as error:
            trial = Trial(batch_size, budget, failure=f"{_OUT_OF_MEMORY}: {error}")
        finally:
            log.setLevel(level)
        log.info("%s: %.1f tokens/s, %s", trial.name, trial.tokens_per_s, trial.verdict)
        return trial

    async def _measure(self, settings: Settings, trial: Trial) -> Trial:
        """Runs a closed loop, with as many clients as the workers run sequences at once."""
        async with own_server(self.runtime, settings) as (service, endpoint):
            workers = (await service.cluster.snapshot()).workers
            clients = trial.batch_size * sum(each.role != "prefill" for each in workers if each.ready)
            count = max(len(self.workload.items), _REQUESTS_PER_CLIENT * clients)
            await run_load(endpoint, Workload([Item(0.0, 8, 2)]), Slos())
            workload = Workload(list(islice(cycle(self.workload.items), count)))
            load = asyncio.create_task(
                run_load(
                    replace(endpoint, own_salts=count > len(self.workload.items)),
                    workload,
                    Slos(),
                    clients,
                )
            )
            while not (await asyncio.wait([load], timeout=0.2))[0] or await _is_short_of_memory(service):
                if await _is_short_of_memory(service):
                    load.cancel()
                    return replace(trial, failure=_OUT_OF_MEMORY)
            if errors := load.result().errors:
                if any("context_length" in kind for kind in errors):
                    return replace(
                        trial,
                        failure=f"some requests do not fit in {service.cluster.view.max_model_len} tokens",
                    )
                raise SetupError(f"the workload's requests failed: {errors}")
            preemptions = (await service.cluster.snapshot()).totals.preemptions.total()
            return replace(trial, summary=load.result(), preemptions=preemptions)


async def _is_short_of_memory(service: Service) -> bool:
    """A worker that the kernel kills says nothing, so a death counts too."""
    snapshot = await service.cluster.snapshot()
    return bool(snapshot.totals.resumes["death"] or any(each.status.oom_steps for each in snapshot.workers))
