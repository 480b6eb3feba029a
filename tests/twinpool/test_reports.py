import pytest

from tests.support.browser import read_report
from twinpool.load.report import Tally, Targets
from twinpool.planning.activity import Activity
from twinpool.reports.charts import Axis, Chart, Series
from twinpool.reports.page import Page


@pytest.mark.parametrize("values", [[], [0], [0.004], [0, 9e5], [1, 30, 31], [100], [0.5, 20_000]])
@pytest.mark.parametrize("target", [None, 0.1, 90, 1e12])
def test_an_axis_holds_its_values_with_a_few_ticks(values, target):
    axis = Axis.over("ms", values, target, may_be_log=True)
    assert 2 <= len(axis.ticks) <= 8
    assert all(0 <= axis.share(each) <= 1 + 1e-9 for each in [*values, axis.target or 0])


def test_markup_in_a_name_stays_text(tmp_path):
    name = '"></title></svg><img src=x>'
    chart = Chart.of(name, [Series(name, [(1, 2)], dots=True, labels=[name])], ("x", "y"), (None, None))
    Page("bench", [name], [["url"], [name]], [chart]).write(tmp_path / "r.html")
    text, charts = read_report(tmp_path / "r.html")
    assert text.count(name) == 5 and charts == {name: 2}


def test_a_step_is_divided_among_the_slices_that_it_spans():
    activity = Activity(slice_s=2)
    activity.add_worker("a"), activity.add_worker("idle")
    activity.add_step("a", 1, 3.5, reads_prompt=True)
    activity.add_step("a", 4.5, 1, reads_prompt=False)
    assert activity.rows() == {"a": [[0, 0.5], [0, 1], [0.5, 0.25]], "idle": []}


def test_the_timeline_counts_who_waits_and_who_streams():
    timeline = Tally(Targets(), spans_s=[(0, 50, 200), (20, 100, 120)]).summary(239).timeline
    assert [timeline[at][1:] for at in (10, 30, 60, 110, 150, 239)] == [
        (1, 0),
        (2, 0),
        (1, 1),
        (0, 2),
        (0, 1),
        (0, 0),
    ]
