"""Ranks the ways to use some workers by their simulated goodput."""

import math
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cluster.layout import Wishes
from cluster.worker_config import Knobs
from engine import collector
from twinpool.load.goodput import highest_rate
from twinpool.load.report import ATTAINMENT, Summary, Targets
from twinpool.load.workload import Workload, one_after_another
from twinpool.planning.profile import Profile
from twinpool.planning.simulator import Deployment, Simulation, limits_of

PRECISION = 0.03
MAX_WORKERS = 1024
MAX_SIMULATED = 100_000  # Requests in one run.
# A run that is over before queues have had time to build would flatter every layout.
SHORTEST_RUN_S, SHORTEST_RUN_TARGETS = 30.0, 20
_GUIDE_SHARE = 6  # One request in this many gives the first guess.
_MOST_SPLITS = 7

Map = Callable[..., Iterable[Any]]


@dataclass(frozen=True)
class Question:
    profile: Profile
    workload: Workload
    targets: Targets
    knobs: Knobs
    mode: str = "auto"
    prefill_workers: int | None = None

    def copies_at(self, rate_rps: float) -> int:
        """How many times the workload is played, one after the other."""
        shortest_s = max(SHORTEST_RUN_S, SHORTEST_RUN_TARGETS * (self.targets.ttft_slo_ms or 0) / 1000)
        return math.ceil(shortest_s * rate_rps / len(self.workload.items))

    def simulate(
        self, deployment: Deployment, rate_rps: float, once: bool = False, give_up: bool = False
    ) -> Summary:
        copies = 1 if once else min(self.copies_at(rate_rps), MAX_SIMULATED // len(self.workload.items))
        workload = one_after_another([self.workload] * copies) if copies > 1 else self.workload
        with collector.paused():
            simulation = Simulation(self.profile, deployment, workload, self.targets)
            return simulation.run((workload.rate_rps or 0) / rate_rps, give_up)


@dataclass(frozen=True)
class Candidate:
    deployment: Deployment
    goodput_rps: float | None  # None where a rate was given, and nothing searched for.
    rate_rps: float
    summary: Summary  # At that rate.

    @property
    def merit(self) -> tuple[float, float, float]:
        ttft = self.summary.ttft_ms
        return self.goodput_rps or 0, self.summary.attainment, -ttft.p90 if ttft else -math.inf


@contextmanager
def processes(count: int) -> Iterator[Map]:
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))
    try:
        yield pool.map if count > 1 else map
    finally:
        pool.shutdown(cancel_futures=True)


def rank(question: Question, workers: int, rate_rps: float | None, each: Map = map) -> list[Candidate]:
    """Best first. With a rate, each layout is run once at it."""
    judge = partial(_at_rate, question, rate_rps) if rate_rps else partial(_search, question)
    return sorted(
        each(judge, deployments(question, workers)), key=lambda candidate: candidate.merit, reverse=True
    )


def fewest_workers(question_for: Callable[[int], Question], rate_rps: float, each: Map = map) -> int | None:
    """None if no number carries the rate within the targets."""

    def enough(workers: int) -> bool:
        question = question_for(workers)
        return any(list(each(partial(_meets, question, rate_rps), deployments(question, workers))))

    needed = rate_rps * sum(_busy_s(question_for(1)))
    low, high = 0, min(MAX_WORKERS, max(1, math.ceil(1.2 * needed)))
    while not enough(high):
        if high >= min(MAX_WORKERS, 8 + 32 * needed):  # Nearly idle, so more would not help.
            return None
        low, high = high, min(MAX_WORKERS, 2 * high)
    low = max(low, min(high - 1, int(needed / 2)))
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high


def deployments(question: Question, workers: int) -> list[Deployment]:
    knobs, found = question.knobs, list[Deployment]()
    if question.mode != "disaggregated" and not question.prefill_workers:
        given = knobs.max_num_batched_tokens or knobs.max_batch_prefill_tokens
        budgets = (512, 2048, 8192) if question.profile.gpu_bytes else (64, 256, 1024)
        budgets_that_fit = [each for each in budgets if each >= (knobs.max_num_seqs or 0)]
        variants = [] if given else [replace(knobs, max_num_batched_tokens=each) for each in budgets_that_fit]
        found += [Deployment(Wishes("colocated", workers=workers), each) for each in variants or [knobs]]
    if question.mode != "colocated":
        found += [
            Deployment(
                Wishes(
                    "disaggregated",
                    workers=workers,
                    prefill_workers=prefill,
                    decode_workers=workers - prefill,
                ),
                knobs,
            )
            for prefill in (
                [question.prefill_workers] if question.prefill_workers else _splits(question, workers)
            )
            if prefill < workers
        ]
    return found


def _splits(question: Question, workers: int) -> list[int]:
    """Every one, or beyond a few those around where the two pools' work balances."""
    if workers - 1 <= 2 * _MOST_SPLITS + 1:
        return list(range(1, workers))
    prefill_s, decode_s = _busy_s(question)
    odds = [prefill_s / decode_s * 1.4 ** (step - _MOST_SPLITS // 2) for step in range(_MOST_SPLITS)]
    return sorted({min(workers - 1, max(1, round(workers * each / (1 + each)))) for each in odds})


def _busy_s(question: Question) -> tuple[float, float]:
    """Roughly what a request takes of a prefill worker and of a decode worker, to seed searches."""
    profile, items = question.profile, question.workload.items
    limits, _ = limits_of(profile, question.knobs, "decode")
    inputs, outputs = question.workload.mean_tokens
    pairs = sum(each.input_tokens**2 for each in items) / 2 / len(items)
    chunk, context = limits.step.max_batch_prefill_tokens, round(inputs + outputs / 2)
    prefill_s = inputs / chunk * profile.prices.step_s(1, chunk, 0, 0) + profile.prices.pair_s * pairs

    def step_s(streams: int) -> float:
        return profile.prices.step_s(streams, streams, streams * context, streams * context)

    most = min(limits.pool.max_num_seqs, max(1, profile.kv_tokens // context))
    streams = max(
        (each for each in range(1, most + 1) if 1000 * step_s(each) < 0.9 * limits.step.itl_slo_ms), default=1
    )
    return prefill_s, max(outputs - 1, 0.1) * step_s(streams) / streams


def _meets(question: Question, rate_rps: float, deployment: Deployment) -> bool:
    return question.simulate(deployment, rate_rps, give_up=True).attainment >= ATTAINMENT


def _at_rate(question: Question, rate_rps: float, deployment: Deployment) -> Candidate:
    return Candidate(deployment, None, rate_rps, question.simulate(deployment, rate_rps, once=True))


def _search(question: Question, deployment: Deployment) -> Candidate:
    """A sample of the workload only suggests where to look. The result is always from whole runs."""
    (prefill_s, decode_s), wishes = _busy_s(question), deployment.wishes
    guess = 0.8 * (wishes.workers or 1) / (prefill_s + decode_s)
    if wishes.prefill_workers and wishes.decode_workers:
        guess = 0.8 * min(wishes.prefill_workers / prefill_s, wishes.decode_workers / decode_s)
    step, runs = 0.2, dict[float, Summary]()
    if len(question.workload.items) >= 1000 * _GUIDE_SHARE:
        guide = replace(question, workload=Workload(question.workload.items[::_GUIDE_SHARE]))

        def guide_meets(rate_rps: float) -> bool:
            return guide.simulate(deployment, rate_rps, once=True, give_up=True).attainment >= ATTAINMENT

        if found := highest_rate(guide_meets, guess, step, 2 * PRECISION):
            guess, step = found / (1 + PRECISION), PRECISION

    def meets(rate_rps: float) -> bool:
        runs[rate_rps] = question.simulate(deployment, rate_rps, give_up=True)
        return runs[rate_rps].attainment >= ATTAINMENT

    goodput_rps = highest_rate(meets, guess, step, PRECISION)
    rate_rps = goodput_rps or min(runs)
    return Candidate(
        deployment,
        goodput_rps,
        rate_rps,
        runs[rate_rps] if goodput_rps else question.simulate(deployment, rate_rps),
    )
