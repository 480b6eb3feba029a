"""What each command's report shows."""

from collections import defaultdict
from collections.abc import Iterable

from twinpool import tuning
from twinpool.load import bench
from twinpool.load.report import ATTAINMENT, CURVE_PERCENTS, Summary, Targets
from twinpool.planning.answer import Answer
from twinpool.planning.planner import Planner
from twinpool.reports.charts import Chart, Series
from twinpool.reports.page import Page

_SHARES_OF_GOODPUT = (0.5, 0.8, 1.2, 1.6)


def of_bench(lines: list[str], results: list[bench.Result], targets: Targets) -> Page:
    runs = [(each.url, each.summary) for each in results]
    at_rates = [
        (each.url, f"{each.url} at {rate:.3g} a second", run)
        for each in results
        for rate, run in sorted(each.runs.items())
    ]
    charts = [
        *_distributions(runs, targets),
        _trade_off(at_rates or [(url, url, run) for url, run in runs], targets),
        _attainment([(each.url, each.runs) for each in results if each.runs]),
        *(_requests_over_time(*each) for each in runs),
    ]
    return Page("bench", [*lines, *bench.error_lines(results)], bench.rows(results, targets), charts)


def of_tune(lines: list[str], trials: list[tuning.Trial], bounds: tuning.Bounds) -> Page:
    targets, shown = (
        Targets(bounds.ttft_slo_ms, bounds.itl_slo_ms),
        tuning.best_of(trials) or tuning.nearest_miss(trials),
    )
    measured = [(each, each.summary) for each in trials if each.summary]
    by_budget = defaultdict[int, list[tuple[float, float]]](list)
    for trial, _ in measured:
        by_budget[trial.token_budget].append((trial.batch_size, trial.tokens_per_s))
    speeds = [Series(f"budget {budget}", points, dots=True) for budget, points in by_budget.items()]
    charts = [
        Chart.of("Throughput", speeds, ("batch size", "output tokens/s"), (None, bounds.min_tokens_per_s)),
        _trade_off([(f"budget {each.token_budget}", each.name, run) for each, run in measured], targets, 99),
    ]
    if shown and shown.summary:
        charts += [
            *_distributions([(shown.name, shown.summary)], targets),
            _requests_over_time(shown.name, shown.summary),
        ]
    return Page("tune", lines, tuning.rows(trials), charts)


def of_plan(answer: Answer, planner: Planner) -> Page:
    """It runs the best layout of each mode again at other rates, and the winner for its timeline."""
    question, best = answer.question, answer.candidates[0]
    leaders = [
        each
        for at, each in enumerate(answer.candidates)
        if all(
            each.deployment.wishes.mode != better.deployment.wishes.mode for better in answer.candidates[:at]
        )
    ]
    curves = planner.curves(question, leaders, _SHARES_OF_GOODPUT)
    every = [(each.deployment.wishes.mode, each.deployment.name, each.summary) for each in answer.candidates]
    charts = [
        _attainment([*zip([each.deployment.name for each in leaders], curves, strict=True)]),
        _trade_off(every, question.targets),
        *_distributions(
            [(f"{each.deployment.name} at {each.rate_rps:.3g} a second", each.summary) for each in leaders],
            question.targets,
        ),
    ]
    lines = [*answer.premises(), *answer.note_lines()]
    return Page("plan", lines, answer.rows(), charts, question.activity(best.deployment, best.rate_rps))


def _distributions(runs: list[tuple[str, Summary]], targets: Targets) -> list[Chart]:
    charts = []
    for title, field, unit, target in (
        ("First token", "ttft_ms", "requests", targets.ttft_slo_ms),
        ("Gaps", "gap_ms", "gaps", targets.itl_slo_ms),
    ):
        curves = [(name, times.curve if (times := getattr(run, field)) else ()) for name, run in runs]
        # Without the least, which is often 0 and would stretch the axis.
        series = [Series(name, [*zip(curve, CURVE_PERCENTS, strict=False)][1:]) for name, curve in curves]
        charts.append(Chart.of(title, series, ("ms", f"% of {unit} within"), (target, None)))
    return charts


def _trade_off(runs: Iterable[tuple[str, str, Summary]], targets: Targets, percent: int = 90) -> Chart:
    """Each run has the name of its group, and its own."""
    groups = defaultdict[str, list[tuple[str, tuple[float, float]]]](list)
    for group, name, run in runs:
        if run.ttft_ms and run.gap_ms:
            groups[group].append((name, (getattr(run.ttft_ms, f"p{percent}"), run.gap_ms.p99)))
    series = [
        Series(group, [at for _, at in dots], line=False, dots=True, labels=[name for name, _ in dots])
        for group, dots in groups.items()
    ]
    labels = (f"first token p{percent}, ms", "gap p99, ms")
    return Chart.of("First token against gaps", series, labels, (targets.ttft_slo_ms, targets.itl_slo_ms))


def _attainment(curves: list[tuple[str, dict[float, Summary]]]) -> Chart:
    series = [
        Series(name, [(rate, 100 * runs[rate].attainment) for rate in sorted(runs)], dots=True)
        for name, runs in curves
    ]
    labels = ("requests a second", "% that met the targets")
    return Chart.of("Attainment against rate", series, labels, (None, 100 * ATTAINMENT))


def _requests_over_time(name: str, run: Summary) -> Chart:
    series = [
        Series("streaming", [(at_s, streaming) for at_s, _, streaming in run.timeline]),
        Series("waiting for a first token", [(at_s, waiting) for at_s, waiting, _ in run.timeline]),
    ]
    return Chart.of(f"Over time: {name}", series, ("s", "requests"))
