"""Ranks the ways to use some GPUs by their simulated goodput."""

import logging
import math
import multiprocessing
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count

from twinpool.bench.goodput import crossing, highest_rate
from twinpool.bench.report import Summary
from twinpool.planning.layouts import Layouts
from twinpool.planning.question import Question
from twinpool.planning.simulation.deployment import Deployment

log = logging.getLogger("twinpool")

PRECISION = 0.04
_TIED_ATTAINMENT = 0.005
MAX_GPUS = 1024
# The first estimate of goodput, as a fraction of the rough capacity, by whether early refusal is on.
_USUAL_FRACTION = {False: 0.8, True: 1.2}
_LIGHT_LOAD = 0.25  # Of the rough capacity. Such runs take many steps, so one that fails is cut short.
_REACH = 256  # How many times higher or lower than its estimate a search goes.


@dataclass(frozen=True)
class Candidate:
    deployment: Deployment
    goodput_rps: float | None  # None where a rate was given, and nothing searched for.
    rate_rps: float  # The one that was run, or the nearest to goodput.
    summary: Summary  # At that rate.

    @property
    def merit(self) -> tuple[float, float, float]:
        ttft = self.summary.ttft_ms
        return self.goodput_rps or 0, self.summary.attainment, -ttft.p90 if ttft else -math.inf

    def is_tied_with(self, best: "Candidate") -> bool:
        if best.goodput_rps:
            return (self.goodput_rps or 0) * (1 + PRECISION) > best.goodput_rps
        return self.summary.attainment > best.summary.attainment - _TIED_ATTAINMENT


class Planner:
    """Each run is of the whole workload: a thinned one has shorter peaks, and overstates goodput."""

    def __init__(self, cores: int) -> None:
        self._searches = ThreadPoolExecutor(cores)
        self._runs = ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) if cores > 1 else None
        # Layouts with the same bottleneck reach about the same fraction of their rough capacity.
        self._fractions: dict[str, float] = {}
        self._slope: float | None = None  # Of attainment against rate.
        self._layouts: Layouts | None = None

    def close(self) -> None:
        for pool in filter(None, (self._runs, self._searches)):
            pool.shutdown(cancel_futures=True)

    def rank(self, question: Question, gpus: int, rate_rps: float | None = None) -> list[Candidate]:
        """The layouts, best first; the simplest wins a tie. Given a rate, each is only run at it."""

        def evaluate(deployment: Deployment) -> Candidate:
            if rate_rps:
                return Candidate(deployment, None, rate_rps, self._run(question, deployment, rate_rps))
            search = self._interpolate if question.early_refusal else self._search
            return search(question, deployment, *layouts.capacity(deployment))

        layouts, turns = self._layouts_for(question), defaultdict[str, Iterator[int]](count)
        # One of each bottleneck first, so that the rest start from its fraction.
        ordered = sorted(layouts.of(gpus), key=lambda each: next(turns[layouts.capacity(each)[1]]))
        candidates = []
        for each in self._searches.map(evaluate, ordered):
            candidates.append(each)
            log.info("simulated %d of %d layouts: %s", len(candidates), len(ordered), each.deployment.name)
        candidates.sort(key=lambda candidate: candidate.merit, reverse=True)
        if tied := [each for each in candidates if each.is_tied_with(candidates[0])]:
            simplest = min(tied, key=lambda each: each.deployment.complexity)
            candidates.sort(key=lambda each: each is not simplest)
        return candidates

    def curves(
        self, question: Question, candidates: list[Candidate], fractions: Sequence[float]
    ) -> list[dict[float, Summary]]:
        """For each candidate, its results by rate: at its own rate, and at these fractions of it."""

        def start(each: Candidate, rate_rps: float) -> Future[Summary]:
            return self._searches.submit(self._run, question, each.deployment, rate_rps)

        log.info("simulating %d layout(s) at other rates", len(candidates))
        started = [
            {(rate := fraction * each.rate_rps): start(each, rate) for fraction in fractions}
            for each in candidates
        ]
        return [
            {each.rate_rps: each.summary} | {rate: run.result() for rate, run in runs.items()}
            for each, runs in zip(candidates, started, strict=True)
        ]

    def fewest_gpus(self, question_for: Callable[[int], Question], rate_rps: float) -> int | None:
        """None if no number carries the rate within the SLOs."""

        def enough(gpus: int) -> bool:
            question, found = question_for(gpus), list[Deployment]()

            def attempt(deployment: Deployment) -> None:
                if (
                    not found
                    and self._run(question, deployment, rate_rps, give_up=True).attainment
                    >= question.slos.attainment
                ):
                    found.append(deployment)

            layouts = self._layouts_for(question)
            list(self._searches.map(attempt, sorted(layouts.of(gpus), key=layouts.capacity, reverse=True)))
            log.info("%d GPU(s): %s", gpus, "enough" if found else "too few")
            return bool(found)

        needed = rate_rps * Layouts(question_for(1)).gpu_s
        low, high = 0, min(MAX_GPUS, math.ceil(needed / _USUAL_FRACTION[question_for(1).early_refusal]))
        while not enough(high):
            if high >= min(MAX_GPUS, 8 + 32 * needed):  # Nearly idle, so more would not help.
                return None
            low, high = high, min(MAX_GPUS, math.ceil(1.5 * high))
        middle = high - 1 if not low else (low + high) // 2
        while high - low > 1:
            low, high = (low, middle) if enough(middle) else (middle, high)
            middle = (low + high) // 2
        return high

    def _layouts_for(self, question: Question) -> Layouts:
        """Those of the last question are kept, since they take a bisection for each shape."""
        if not (self._layouts and self._layouts.question is question):
            self._layouts = Layouts(question)
        return self._layouts

    def _search(
        self, question: Question, deployment: Deployment, capacity: float, bottleneck: str
    ) -> Candidate:
        """Bisects for goodput. A run stops as soon as too many requests have missed the SLOs."""
        runs: dict[float, Summary] = {}

        def meets(rate_rps: float) -> bool:
            runs[rate_rps] = self._run(question, deployment, rate_rps, give_up=True)
            return runs[rate_rps].attainment >= question.slos.attainment

        fraction = self._fractions.get(bottleneck)
        estimate = capacity * (fraction * (1 + PRECISION) if fraction else _USUAL_FRACTION[False])
        if goodput_rps := highest_rate(meets, estimate, PRECISION, stride=1 if fraction else 2, reach=_REACH):
            self._fractions[bottleneck] = goodput_rps / capacity
            return Candidate(deployment, goodput_rps, goodput_rps, runs[goodput_rps])
        return Candidate(deployment, 0.0, min(runs), self._run(question, deployment, min(runs)))

    def _interpolate(
        self, question: Question, deployment: Deployment, capacity: float, bottleneck: str
    ) -> Candidate:
        """Interpolates goodput. Under early refusal, attainment falls smoothly with the rate."""
        runs: dict[float, Summary] = {}

        def surplus(rate_rps: float) -> float:
            runs[rate_rps] = self._run(
                question, deployment, rate_rps, give_up=rate_rps < _LIGHT_LOAD * capacity
            )
            return runs[rate_rps].attainment - question.slos.attainment

        estimate = capacity * self._fractions.get(bottleneck, _USUAL_FRACTION[True])
        goodput_rps, self._slope = crossing(
            surplus, estimate, estimate / _REACH, estimate * _REACH, self._slope
        )
        if goodput_rps:
            self._fractions[bottleneck] = goodput_rps / capacity
        nearest = min(runs, key=lambda each: abs(each - goodput_rps))
        was_cut_short = "not simulated" in runs[nearest].errors and goodput_rps
        summary = self._run(question, deployment, nearest) if was_cut_short else runs[nearest]
        return Candidate(deployment, goodput_rps, nearest, summary)

    def _run(
        self, question: Question, deployment: Deployment, rate_rps: float, give_up: bool = False
    ) -> Summary:
        capacity_rps, _ = self._layouts_for(question).capacity(deployment)
        if not self._runs:
            return question.simulate(deployment, rate_rps, capacity_rps, give_up)
        return self._runs.submit(question.simulate, deployment, rate_rps, capacity_rps, give_up).result()
