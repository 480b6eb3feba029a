"""Ranks the ways to use some workers by their simulated goodput."""

import math
import multiprocessing
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import count

from cluster.layout import Wishes
from cluster.worker_config import Knobs
from engine import collector
from twinpool.load.goodput import highest_rate
from twinpool.load.report import ATTAINMENT, Summary, Targets
from twinpool.load.workload import Workload, one_after_another
from twinpool.planning.profile import Profile
from twinpool.planning.simulator import Deployment, Simulation, limits_of

PRECISION = 0.04
MAX_WORKERS = 1024
MAX_SIMULATED = 100_000  # Requests in one run.
# A run that is over before queues have had time to build would flatter every layout.
SHORTEST_RUN_S, SHORTEST_RUN_TARGETS = 30.0, 20
_USUAL_SHARE = 0.7  # Of the rough capacity, as a first guess at goodput.
_MOST_SPLITS = 7


@dataclass(frozen=True)
class Question:
    profile: Profile
    workload: Workload
    targets: Targets
    knobs: Knobs
    mode: str = "auto"
    prefill_workers: int | None = None
    early_refusal: bool = False  # For every layout alike.

    def copies_at(self, rate_rps: float) -> int:
        """How many times the workload is played, one after the other."""
        shortest_s = max(SHORTEST_RUN_S, SHORTEST_RUN_TARGETS * (self.targets.ttft_slo_ms or 0) / 1000)
        return math.ceil(shortest_s * rate_rps / len(self.workload.items))

    def simulate(self, deployment: Deployment, rate_rps: float, repeat: bool, give_up: bool) -> Summary:
        """It may repeat a workload that is short, and give up a run once that has failed."""
        copies = min(self.copies_at(rate_rps), MAX_SIMULATED // len(self.workload.items)) if repeat else 1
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


class Planner:
    """Each run is of the whole workload: a thinned one has shorter peaks, and overstates goodput."""

    def __init__(self, cores: int) -> None:
        self._searches = ThreadPoolExecutor(cores)
        self._runs = ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) if cores > 1 else None
        # Layouts with the same bottleneck reach about the same share of their rough capacity.
        self._shares: dict[str, float] = {}

    def close(self) -> None:
        for pool in filter(None, (self._runs, self._searches)):
            pool.shutdown(wait=False, cancel_futures=True)

    def rank(self, question: Question, workers: int, rate_rps: float | None = None) -> list[Candidate]:
        """Best first. With a rate, each layout is run once at it."""

        def judge(deployment: Deployment) -> Candidate:
            if rate_rps:
                return Candidate(deployment, None, rate_rps, self._run(question, deployment, rate_rps, False))
            return self._search(question, deployment, work_s)

        work_s, turns = busy_s(question), defaultdict[str, Iterator[int]](count)
        # One of each bottleneck first, so that the rest start from its share.
        layouts = sorted(
            deployments(question, workers), key=lambda each: next(turns[_capacity(each, work_s)[1]])
        )
        return sorted(self._searches.map(judge, layouts), key=lambda candidate: candidate.merit, reverse=True)

    def fewest_workers(self, question_for: Callable[[int], Question], rate_rps: float) -> int | None:
        """None if no number carries the rate within the targets."""
        work_s = busy_s(question_for(1))

        def enough(workers: int) -> bool:
            question, found = question_for(workers), list[Deployment]()

            def attempt(deployment: Deployment) -> None:
                if not found and self._run(question, deployment, rate_rps, True).attainment >= ATTAINMENT:
                    found.append(deployment)

            layouts = sorted(deployments(question, workers), key=lambda each: -_capacity(each, work_s)[0])
            list(self._searches.map(attempt, layouts))
            return bool(found)

        needed = rate_rps * sum(work_s)
        low, high = 0, min(MAX_WORKERS, math.ceil(needed / _USUAL_SHARE))
        while not enough(high):
            if high >= min(MAX_WORKERS, 8 + 32 * needed):  # Nearly idle, so more would not help.
                return None
            low, high = high, min(MAX_WORKERS, math.ceil(1.5 * high))
        middle = high - 1 if not low else (low + high) // 2
        while high - low > 1:
            low, high = (low, middle) if enough(middle) else (middle, high)
            middle = (low + high) // 2
        return high

    def _search(self, question: Question, deployment: Deployment, work_s: tuple[float, float]) -> Candidate:
        runs: dict[float, Summary] = {}

        def meets(rate_rps: float) -> bool:
            runs[rate_rps] = self._run(question, deployment, rate_rps, True)
            return runs[rate_rps].attainment >= ATTAINMENT

        capacity, bottleneck = _capacity(deployment, work_s)
        share = self._shares.get(bottleneck)
        guess = capacity * (share * (1 + PRECISION) if share else _USUAL_SHARE)
        if goodput_rps := highest_rate(meets, guess, PRECISION, stride=1 if share else 2):
            self._shares[bottleneck] = goodput_rps / capacity
            return Candidate(deployment, goodput_rps, goodput_rps, runs[goodput_rps])
        return Candidate(deployment, 0.0, min(runs), self._run(question, deployment, min(runs), False))

    def _run(self, question: Question, deployment: Deployment, rate_rps: float, as_a_test: bool) -> Summary:
        if not self._runs:
            return question.simulate(deployment, rate_rps, as_a_test, as_a_test)
        return self._runs.submit(question.simulate, deployment, rate_rps, as_a_test, as_a_test).result()


def deployments(question: Question, workers: int) -> list[Deployment]:
    knobs, found = question.knobs, list[Deployment]()
    if question.mode != "disaggregated" and not question.prefill_workers:
        given = knobs.max_num_batched_tokens or knobs.max_batch_prefill_tokens
        budgets = (512, 2048, 8192) if question.profile.gpu_bytes else (64, 256, 1024)
        # Beyond the first that the gap target would never let a step fill, they are all alike.
        fillable = question.profile.belief.tokens_within(0, (knobs.itl_slo_ms or math.inf) / 1000)
        distinct = budgets[: 1 + sum(each < fillable for each in budgets)]
        budgets_that_fit = [each for each in distinct if each >= (knobs.max_num_seqs or 0)]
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
    if question.mode == "auto" and workers > 1 and not question.prefill_workers:
        found.insert(0, Deployment(Wishes("auto", workers=workers), knobs))
    return [replace(each, early_refusal=question.early_refusal) for each in found]


def _splits(question: Question, workers: int) -> list[int]:
    """Every one, or beyond a few those around where the two pools' work balances."""
    if workers - 1 <= 2 * _MOST_SPLITS + 1:
        return list(range(1, workers))
    prefill_s, decode_s = busy_s(question)
    odds = [prefill_s / decode_s * 1.4 ** (step - _MOST_SPLITS // 2) for step in range(_MOST_SPLITS)]
    return sorted({min(workers - 1, max(1, round(workers * each / (1 + each)))) for each in odds})


def busy_s(question: Question) -> tuple[float, float]:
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


def _capacity(deployment: Deployment, work_s: tuple[float, float]) -> tuple[float, str]:
    """Roughly how many requests a second would keep it busy, and which part of it."""
    wishes = deployment.wishes
    if wishes.prefill_workers and wishes.decode_workers:
        return min(
            (wishes.prefill_workers / work_s[0], "prefill"), (wishes.decode_workers / work_s[1], "decode")
        )
    return (wishes.workers or 1) / sum(work_s), "colocated"
