import json

import click
import pytest
import yaml

from cluster.protocol.worker_config import EngineConfig
from cluster.topology import TopologyConfig
from engine.errors import SetupError
from engine.models.config import built_in_spec
from tests.support.browser import read_report
from tests.support.chart import render
from tests.support.planning import SPARSE
from twinpool import cli
from twinpool.bench.goodput import crossing
from twinpool.bench.report import Slos
from twinpool.bench.workload import of_lengths
from twinpool.planning import planner
from twinpool.planning.prices.gpus import GPUS
from twinpool.planning.profiles.hardware import estimate_profile
from twinpool.planning.question import Question
from twinpool.planning.simulation.deployment import Deployment
from twinpool.settings.sources import load_settings

LOAD = "--input-tokens 4000-12000 --output-tokens 90 --requests 150 --ttft-slo-ms 1000 --itl-slo-ms 10"
NO_DECODING = "--output-tokens 2 --itl-slo-ms 100"  # Next to none, so prefill is the bottleneck.


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("engine.platforms.host.usable_cores", lambda: 1)

    def plan(line, model="llama-3.1-8b"):
        cli.plan.main(f"{model} {line}".split(), standalone_mode=False)
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in line else printed

    return plan


def test_every_layout_is_tried_and_the_winner_is_written(plan, tmp_path):
    def layouts(answer):
        return [
            (each["mode"], each["prefill_workers"], each["decode_workers"]) for each in answer["candidates"]
        ]

    at_a_rate = plan(f"--hardware H100 --gpus 3 --rate 2 {LOAD} --json")
    assert set(layouts(at_a_rate)) == {
        ("auto", 0, 0),
        ("colocated", 0, 0),
        ("disaggregated", 1, 2),
        ("disaggregated", 2, 1),
    }
    answer = plan(f"--hardware h100 --gpus 3 --mode disaggregated {LOAD} {NO_DECODING} --json")
    goodputs = [each["goodput_rps"] for each in answer["candidates"]]
    assert layouts(answer) == [("disaggregated", 2, 1), ("disaggregated", 1, 2)]
    assert goodputs == sorted(goodputs, reverse=True) and goodputs[-1] > 0
    assert (
        answer["simulated"] and not answer["costs"]["measured"] and "data sheet" in answer["costs"]["basis"]
    )
    settings = load_settings([], tmp_path / "twinpool-plan.yaml")
    assert (settings.model, settings.prefill_workers, settings.itl_slo_ms) == (
        "meta-llama/Llama-3.1-8B-Instruct",
        2,
        100,
    )
    values = yaml.safe_load((tmp_path / "twinpool-plan-values.yaml").read_text())
    assert {name: group["replicas"] for name, group in values["workerGroups"].items()} == {
        "prefill": 2,
        "decode": 1,
    }


def test_a_model_that_needs_several_gpus_is_ranked_with_its_parallel_sizes(plan, tmp_path):
    answer = plan("--hardware h100 --gpus 16 --rate 2 --requests 60 --json", "llama-3.1-70b")
    kinds = [
        f"{role}_{kind}_parallel_size" for role in ("prefill", "decode") for kind in ("tensor", "pipeline")
    ]
    shapes = [tuple(each[kind] for kind in kinds) for each in answer["candidates"]]
    assert {(4, 1, 4, 1), (8, 1, 8, 1)} < set(shapes) and any(each[:2] != each[2:] for each in shapes)
    assert all(each["gpus"] <= 16 for each in answer["candidates"]) and (1, 1) not in {
        each[2:] for each in shapes
    }
    sizes = (
        "--prefill-tensor-parallel-size 2 --prefill-pipeline-parallel-size 2 --decode-tensor-parallel-size 8"
    )
    assert "2 prefill (TP2 PP2) + 1 decode (TP8)" in plan(
        f"--hardware h100 --gpus 16 --rate 2 --requests 60 --prefill-workers 2 {sizes}", "llama-3.1-70b"
    )
    topology = load_settings([], tmp_path / "twinpool-plan.yaml").part(TopologyConfig)
    assert (str(topology.parallel("prefill")), str(topology.parallel("decode")), topology.count) == (
        "TP2 PP2",
        "TP8",
        3,
    )
    values = yaml.safe_load((tmp_path / "twinpool-plan-values.yaml").read_text())
    assert [(each["replicas"], each["gpus"]) for each in values["workerGroups"].values()] == [(4, 2), (1, 8)]


@pytest.mark.parametrize(
    "shapes",
    [
        "--gpus 3 --prefill-workers 2",
        "--gpus 16 --prefill-workers 2 --prefill-tensor-parallel-size 2 --prefill-pipeline-parallel-size 2 "
        "--decode-tensor-parallel-size 8",
    ],
)
def test_helm_takes_the_values_that_are_written(plan, tmp_path, shapes):
    plan(f"--hardware h100 --rate 1 --requests 10 {shapes}")
    values = yaml.safe_load((tmp_path / "twinpool-plan-values.yaml").read_text())
    assert ("RayCluster", "demo-twinpool") in render(values)


def test_a_sparse_model_gets_wide_workers_in_pools_that_helm_takes(plan, tmp_path):
    (tmp_path / "sparse").mkdir()
    (tmp_path / "sparse/config.json").write_text(json.dumps(SPARSE))
    line = "--hardware h200 --gpus 24 --rate 4 --requests 40 --output-tokens 20 --json"
    tried = plan(line, "sparse")["candidates"]
    assert {(each["decode_enable_expert_parallel"], each["decode_enable_dp_attention"]) for each in tried} > {
        (True, True)
    }
    wide = "--decode-tensor-parallel-size 16 --decode-enable-expert-parallel --decode-enable-dp-attention"
    answer = plan(f"{line} --prefill-workers 1 --prefill-tensor-parallel-size 8 {wide}", "sparse")
    assert answer["answer"].startswith("24 H200 SXM on 3 nodes, as 1 prefill (TP8) + 1 decode (DP16 EP16), ")
    topology = load_settings([], tmp_path / "twinpool-plan.yaml").part(TopologyConfig)
    assert [str(topology.parallel(role)) for role in ("prefill", "decode")] == ["TP8", "DP16 EP16"]
    values = yaml.safe_load((tmp_path / "twinpool-plan-values.yaml").read_text())
    assert [(each["replicas"], each["gpus"]) for each in values["workerGroups"].values()] == [(1, 8), (2, 8)]
    assert ("RayCluster", "demo-twinpool") in render(values)


def test_the_answer_has_a_price_and_of_tied_layouts_the_simplest(plan):
    line = "--hardware b200 --gpus 2 --input-tokens 900 --output-tokens 100 --requests 20 --rate 5"
    answer = plan(f"{line} --gpu-hour-price 3.6 --json")
    assert {each["attainment"] for each in answer["candidates"]} == {1}
    assert answer["candidates"][0]["price_per_million_tokens"] == pytest.approx(0.4)
    assert answer["answer"] == (
        "2 B200 SXM on 1 node, as 2 auto, serve 5 requests a second with 100.0% within the SLOs, "
        "at 0.4 for a million tokens, or 4 if only output counts."
    )


def test_a_higher_attainment_lowers_goodput(plan):
    line = f"--hardware h100 --gpus 1 --max-num-batched-tokens 2048 {LOAD} {NO_DECODING} --json"
    usual, strict = (plan(f"{line} {more}") for more in ("", "--attainment 0.99"))
    assert "with 99% within" in strict["answer"] and strict["candidates"][0]["attainment"] > 0.97
    assert strict["candidates"][0]["goodput_rps"] < 0.9 * usual["candidates"][0]["goodput_rps"]


def test_the_verdict_at_a_rate_does_not_depend_on_the_number_of_requests(plan):
    """From an empty cluster, the first hundred would all meet the SLOs."""
    line = "--hardware h100 --input-tokens 4000 --output-tokens 500 --rate 3.3 --tensor-parallel-size 4"
    line += " --gpus 4 --max-num-batched-tokens 2048 --early-refusal --json"
    short, long = (
        plan(f"{line} --requests {requests}", "llama-3.1-70b")["candidates"][0]["attainment"]
        for requests in (30, 600)
    )
    assert short == pytest.approx(long, abs=0.03) and long < 0.8


def test_a_winner_with_a_short_context_is_named_and_can_be_ruled_out(plan):
    line = "--hardware h100 --gpus 4 --mode colocated --rate 1 --requests 10 --json"
    answer = plan(line.replace("--gpus 4", "--gpus 2"), "llama-3.1-70b")
    held = answer["candidates"][0]["max_model_len"]
    assert held < 131_072 and f"only {held:,} tokens, of the model's 131,072" in " ".join(answer["notes"])
    answer = plan(f"{line} --max-model-len 65536", "llama-3.1-70b")
    assert {each["decode_tensor_parallel_size"] for each in answer["candidates"]} == {4}
    assert not any("holds requests" in note for note in answer["notes"])


def test_the_fewest_gpus_carry_the_rate_and_one_fewer_do_not(plan):
    found = plan(f"--hardware h100 --rate 4 {LOAD} --json")
    fewer = plan(f"--hardware h100 --gpus {found['gpus'] - 1} {LOAD} --json")
    assert fewer["candidates"][0]["goodput_rps"] < 4 < 1.04 * found["candidates"][0]["goodput_rps"]


def test_it_says_when_one_front_end_is_not_enough_and_when_nothing_will_do(plan, tmp_path):
    assert "no layout meets" in plan(f"--hardware l40s --gpus 1 {LOAD.replace('150', '20')}")
    assert not list(tmp_path.iterdir())
    assert "12 front ends" in plan(f"--hardware h200 --gpus 2 --rate 2500 --mode disaggregated {LOAD}")


def test_a_short_workload_is_repeated_and_so_has_a_finite_goodput():
    profile = estimate_profile(built_in_spec("llama-3.1-8b"), GPUS["h100"])
    workload = of_lengths("2000", "2", 5, 0).with_random_arrivals(0, 0)
    question = Question(
        {profile.parallel: profile},
        workload,
        Slos(1000, 50),
        EngineConfig(max_num_batched_tokens=2048),
        "colocated",
    )
    (best,) = planner.Planner(cores=1).rank(question, 1)
    assert best.goodput_rps == pytest.approx(1 / profile.prices.step_s(1, 2000, 2000, 2e6), rel=0.08)
    assert best.deployment == Deployment(TopologyConfig("colocated", workers=1), question.engine_config)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"--gpus 2 {LOAD}", "--hardware or --profile"),
        (f"--hardware h100 {LOAD}", "--gpus or --rate"),
        ("--hardware h100 --gpus 6 --tensor-parallel-size 3", "these do: 1, 2, 4, 8, 16, 32"),
        ("--hardware h1000 --gpus 1", "takes a100, l40s, h100, h200, b200 or a file"),
        ("--hardware h100 --gpus 1 --attainment 90", "0.5 to 0.999"),
        (f"--hardware h100 --rate nan {LOAD}", "not a number"),
        (f"--hardware l40s --link nvlink --gpus 2 {LOAD}", "no NVLink"),
        (f"--hardware h100 --gpus 1 --mode disaggregated {LOAD}", "cannot be divided"),
        (f"--hardware h100 --gpus 1 --output mine.yaml {LOAD}", "was not written by this command"),
        (f"--hardware h100 --gpus 1 --output no/folder.yaml {LOAD}", "cannot write"),
    ],
)
def test_a_mistake_is_named(plan, tmp_path, line, cause):
    (tmp_path / "mine.yaml").write_text("port: 1")
    with pytest.raises((SetupError, click.UsageError), match=cause):
        plan(line)


def test_the_report_has_every_chart_and_replaces_no_other_file(plan, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("time,input_tokens,output_tokens\n" + "".join(f"{at},900,20\n" for at in range(40)))
    line = f"--hardware h100 --gpus 2 --rate 5 --trace {trace} --json --report"
    answer = plan(f"{line} r.html")
    assert answer["format"] == 1 and set(answer["candidates"][0]["gap_ms"]) == {"p50", "p90", "p99"}
    text, charts = read_report(tmp_path / "r.html")
    assert "Simulated" in text and "1 prefill + 1 decode" in text
    assert charts["TTFT against ITL"] == len(answer["candidates"])
    assert charts["Attainment against rate"] == 3 * 6 and charts["ITL"] == 3
    assert charts["The winner's workers"] >= 40
    with pytest.raises(SetupError, match="was not written by this command"):
        plan(f"{line} {trace}")


def test_the_slope_of_another_layouts_cliff_does_not_pass_a_rate_that_fails():
    found, _ = crossing(lambda rate: 0.4 * (1 - rate / 35), 50, 1, 1000, slope=20)
    assert found == pytest.approx(35, rel=0.04)
