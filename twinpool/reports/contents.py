"""What each command's report shows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from twinpool.bench import tuning
from twinpool.bench.report import ATTAINMENT, CURVE_PERCENTS, Slos, Summary
from twinpool.bench.run import Result, result_rows, result_warnings
from twinpool.planning.answer import Answer
from twinpool.planning.planner import PRECISION, Candidate, Planner
from twinpool.reports.charts import Chart, Series
from twinpool.reports.page import Page

_MULTIPLES_OF_GOODPUT = (0.5, 0.8, 1.2, 1.6)


@dataclass(frozen=True)
class _Run:
    group: str  # The server, budget or mode whose colour it has.
    name: str
    summary: Summary

    @property
    def label(self) -> str:
        failed = self.summary.failed
        return (
            f"{self.name} ({failed:,} of {self.summary.requests:,} failed or refused)"
            if failed
            else self.name
        )


def of_bench(lines: list[str], results: list[Result], slos: Slos, verdict: str) -> Page:
    def at_rates(result: Result) -> list[_Run]:
        url, runs = result.url, sorted(result.runs.items())
        searched = [_Run(url, f"{url} at {rate:.3g} a second", summary) for rate, summary in runs]
        return searched or [_Run(url, url, result.summary)]

    every = [run for each in results for run in at_rates(each)]
    shown = [run for each in results for run in at_rates(each) if run.summary is each.summary]
    charts = [
        *_distributions(shown, slos),
        _trade_off(every, slos),
        _attainment([(each.url, each.url, each.runs) for each in results if each.runs]),
        *map(_requests_over_time, shown),
    ]
    if len(models := {each.model for each in results}) == 1:
        model_line = f"Model: {models.pop()}."
    else:
        model_line = f"The models differ: {'; '.join(f'{each.model} at {each.url}' for each in results)}."
    lines = [model_line, _slos_line(slos), *lines]
    return Page("bench", lines, result_rows(results, slos), charts, None, verdict, result_warnings(results))


def of_tune(
    lines: list[str], trials: list[tuning.Trial], bounds: tuning.Bounds, model: str, verdict: str
) -> Page:
    slos = Slos(bounds.ttft_slo_ms, bounds.itl_slo_ms)
    runs, by_budget = list[_Run](), defaultdict[str, list[tuple[float, float]]](list)
    for trial in trials:
        if trial.summary:
            runs.append(run := _Run(f"budget {trial.token_budget}", trial.name, trial.summary))
            by_budget[run.group].append((trial.batch_size, trial.tokens_per_s))
    speeds = [Series(group, points, dots=True) for group, points in by_budget.items()]
    best = tuning.best_of(trials) or tuning.nearest_miss(trials)
    shown = [run for run in runs if best and run.summary is best.summary]
    charts = [
        Chart.of("Throughput", speeds, ("batch size", "output tokens/s"), (None, bounds.min_tokens_per_s)),
        _trade_off(runs, slos, 99),
        *_distributions(shown, slos),
        *map(_requests_over_time, shown),
    ]
    others = {"ms for a whole request": bounds.latency_slo_ms, "tokens a second": bounds.min_tokens_per_s}
    lines = [f"Model: {model}.", _slos_line(slos, others), *lines]
    return Page("tune", lines, tuning.rows(trials), charts, verdict=verdict)


def of_plan(answer: Answer, planner: Planner, model: str = "") -> Page:
    """It runs the best layout of each mode again at other rates, and the winner for its timeline."""
    question, candidates, names = answer.question, answer.candidates, _layout_names(answer.candidates)
    every = [
        _Run(each.deployment.topology.mode, name, each.summary)
        for each, name in zip(candidates, names, strict=True)
    ]
    leaders: dict[str, tuple[Candidate, _Run]] = {}  # The best of each mode.
    for candidate, run in zip(candidates, every, strict=True):
        leaders.setdefault(run.group, (candidate, run))
    curves = planner.curves(question, [each for each, _ in leaders.values()], _MULTIPLES_OF_GOODPUT)
    charts = [
        _attainment(
            [(run.group, run.name, runs) for (_, run), runs in zip(leaders.values(), curves, strict=True)],
            question.slos.attainment,
        ),
        _trade_off(every, question.slos),
        *_distributions(
            [
                replace(run, name=f"{run.name} at {each.rate_rps:.3g} a second")
                for each, run in leaders.values()
            ],
            question.slos,
        ),
    ]
    header, *rows = answer.rows()
    return Page(
        "plan",
        [
            f"Model: {model}, on {answer.gpus} GPU(s).",
            *answer.premises(),
            *answer.note_lines(),
            answer.sentence,
        ],
        [header, *([name, *row[1:]] for name, row in zip(names, rows, strict=True))],
        charts,
        question.activity(candidates[0].deployment, candidates[0].rate_rps),
        _plan_verdict(candidates, names),
    )


def _layout_names(candidates: list[Candidate]) -> list[str]:
    """With the token budget where that alone tells two layouts apart."""
    uses = Counter(each.deployment.name for each in candidates)
    budgets = [
        (each.deployment.name, each.deployment.engine_config.max_num_batched_tokens) for each in candidates
    ]
    return [f"{name}, budget {budget or 'derived'}" if uses[name] > 1 else name for name, budget in budgets]


def _plan_verdict(candidates: list[Candidate], names: list[str]) -> str:
    (best, *others), (winner, *other_names) = candidates, names
    if best.goodput_rps is None:
        met = f"{best.summary.attainment:.1%} met the SLOs"
        second = f", against {others[0].summary.attainment:.1%} for {other_names[0]}" if others else ""
        return f"At {best.rate_rps:,.4g} a second, {winner} is best: {met}{second}."
    if not best.goodput_rps:
        return "No layout meets the SLOs at any rate."
    verdict, tied = f"{winner} is best, with a goodput of {best.goodput_rps:,.4g} a second", []
    for other, name in zip(others, other_names, strict=True):
        if not other.goodput_rps:
            break
        if (margin := best.goodput_rps / other.goodput_rps - 1) > PRECISION:
            verdict += f": {margin:.0%} more than {name}"
            break
        tied.append(name)
    return f"{verdict}. Tied with it: {'; '.join(tied)}." if tied else f"{verdict}."


def _slos_line(slos: Slos, others: dict[str, float | None] | None = None) -> str:
    every = {"ms TTFT": slos.ttft_slo_ms, "ms ITL": slos.itl_slo_ms} | (others or {})
    given = [f"{value:,.8g} {unit}" for unit, value in every.items() if value]
    return f"SLOs: {', '.join(given) or 'none given'}."


def _distributions(runs: Sequence[_Run], slos: Slos) -> list[Chart]:
    ttft_curves, itl_curves = [], []
    for run in runs:
        summary = run.summary
        # Without the least, which is often 0 and would stretch the axis.
        ttfts_ms, itls_ms = (
            [*zip(times.curve, CURVE_PERCENTS, strict=True)][1:] if times else []
            for times in (summary.ttft_ms, summary.itl_ms)
        )
        of_all = [(ms, percent * summary.answered / summary.requests) for ms, percent in ttfts_ms]
        ttft_curves.append(Series(run.label, of_all, group=run.group))
        itl_curves.append(Series(run.label, itls_ms, group=run.group, faint=bool(summary.failed)))
    failing = any(run.summary.failed for run in runs)
    return [
        Chart.of(
            "TTFT",
            ttft_curves,
            ("ms", "% of all requests within"),
            (slos.ttft_slo_ms, None),
            "A failed request counts as never answered, so its curve ends under 100%." if failing else "",
        ),
        Chart.of(
            "ITL",
            itl_curves,
            ("ms", "% of tokens within"),
            (slos.itl_slo_ms, None),
            "A dotted curve leaves out failed requests, which flatters it." if failing else "",
        ),
    ]


def _trade_off(runs: Sequence[_Run], slos: Slos, percent: int = 90) -> Chart:
    dots, left_out = defaultdict[tuple[str, bool], list[tuple[str, tuple[float, float]]]](list), []
    for run in runs:
        summary = run.summary
        if summary.failed > summary.answered:
            left_out.append(run.label)
        elif summary.ttft_ms and summary.itl_ms:
            point = (getattr(summary.ttft_ms, f"p{percent}"), summary.itl_ms.p99)
            dots[run.group, bool(summary.failed)].append((run.label, point))
    series = [
        Series(
            f"{group}, without its failed or refused requests" if failed else group,
            [point for _, point in points],
            line=False,
            dots=True,
            labels=[label for label, _ in points],
            group=group,
            faint=failed,
        )
        for (group, failed), points in dots.items()
    ]
    return Chart.of(
        "TTFT against ITL",
        series,
        (f"TTFT p{percent}, ms", "ITL p99, ms"),
        (slos.ttft_slo_ms, slos.itl_slo_ms),
        f"Left out, as most requests failed: {'; '.join(left_out)}." if left_out else "",
    )


def _attainment(curves: list[tuple[str, str, dict[float, Summary]]], wanted: float = ATTAINMENT) -> Chart:
    """Each curve has its group, its name and its runs by rate."""
    series = [
        Series(name, [(rate, 100 * runs[rate].attainment) for rate in sorted(runs)], dots=True, group=group)
        for group, name, runs in curves
    ]
    labels = ("requests a second", "% that met the SLOs")
    return Chart.of("Attainment against rate", series, labels, (None, 100 * wanted))


def _requests_over_time(run: _Run) -> Chart:
    timeline, failed = run.summary.timeline, run.summary.failed
    series = [
        Series("streaming", [(at_s, streaming) for at_s, _, streaming in timeline], group=run.group),
        Series(
            "waiting for a first token",
            [(at_s, waiting) for at_s, waiting, _ in timeline],
            group=run.group,
            faint=True,
        ),
    ]
    note = f"Without the {failed:,} that failed." if failed else ""
    return Chart.of(f"Over time: {run.name}", series, ("s", "requests"), note=note)
