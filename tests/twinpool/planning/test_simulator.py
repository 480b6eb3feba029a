import dataclasses
import json
import random
from pathlib import Path

import pytest

from cluster.protocol.messages import StepTimed
from cluster.protocol.worker_config import EngineConfig
from cluster.topology import TopologyConfig
from engine.distributed.parallel import Parallel
from engine.errors import SetupError
from engine.models.config import built_in_spec
from engine.scheduling.cost import CostModel
from tests.support.planning import sparse_profile
from twinpool.bench.report import Slos
from twinpool.bench.workload import Item, Workload, of_lengths
from twinpool.planning.prices.gpus import GPUS
from twinpool.planning.profiles.hardware import estimate_profile
from twinpool.planning.profiles.profile import Profile, StepPrices
from twinpool.planning.simulation.deployment import Deployment
from twinpool.planning.simulation.simulator import Simulation

H100 = estimate_profile(built_in_spec("llama-3.1-8b"), GPUS["h100"])
ONE, POOLS = TopologyConfig("colocated", workers=1), TopologyConfig("disaggregated", workers=2)


def simulate(items, topology=ONE, profile=H100, exact=False, **engine_config):
    deployment = Deployment(topology, EngineConfig(**{"itl_slo_ms": 25} | engine_config))
    simulation = Simulation(profile, deployment, Workload(items), Slos(1000, 25), exact)
    return simulation, simulation.run()


def test_a_lone_request_takes_what_its_steps_cost_and_a_slow_link_delays_its_second_token():
    prefill_s = H100.prices.of(StepTimed.of([(0, 1024)], 0))
    decodes_s = sum(H100.prices.of(StepTimed.of([(position, 1)], 0)) for position in range(1024, 1073))
    _, alone = simulate([Item(0, 1024, 50)])
    assert alone.ttft_ms.p50 == pytest.approx(1000 * (H100.request_s + prefill_s), abs=0.01)
    assert alone.duration_s == pytest.approx(prefill_s + decodes_s)
    _, crossed = simulate(
        [Item(0, 1024, 50)], POOLS, dataclasses.replace(H100, link_bytes_per_s=1024 * 131072)
    )
    assert crossed.ttft_ms == alone.ttft_ms and crossed.duration_s == pytest.approx(alone.duration_s + 1)
    # With a second chunk the grant has come in time, and all but the last layers cross during prefill.
    together, apart = (
        simulate([Item(0, 1024, 50)], each, max_batch_prefill_tokens=768)[1] for each in (ONE, POOLS)
    )
    assert apart.duration_s - together.duration_s == pytest.approx(256 * 131072 / H100.link_bytes_per_s / 8)


def test_only_a_step_after_a_rest_pays_for_waking_up():
    items, drowsy = [Item(1, 100, 5), Item(2, 100, 5)], dataclasses.replace(H100, wake_up_s=(0.03,))
    (_, usual), (_, slow) = simulate(items), simulate(items, profile=drowsy)
    assert slow.ttft_ms.p50 == pytest.approx(usual.ttft_ms.p50 + 30, abs=0.02) and slow.itl_ms == usual.itl_ms


@pytest.mark.parametrize("seed", range(24))
def test_coasting_changes_no_figure(seed, monkeypatch):
    """The requests are too short for larger blocks. With every step learned from, nothing else differs."""
    monkeypatch.setattr("twinpool.planning.simulation.worker._LEARN_EVERY_STEPS", 1)
    rng = random.Random(seed)
    items = (
        of_lengths("1-300", "1-120", 60, seed)
        .with_random_arrivals(2, seed)
        .at_rate(rng.choice([20, 300]))
        .items
    )
    topology = rng.choice(
        [ONE, POOLS, TopologyConfig("colocated", workers=2), TopologyConfig("disaggregated", workers=4)]
    )
    engine_config = {
        "max_batch_total_tokens": rng.choice([640, 2000, 50_000]),
        "kv_admission": rng.choice(["optimistic", "optimistic", "reserve"]),
        "itl_slo_ms": rng.choice([7.5, 25]),
    }
    (quick, coasted), (_, exact) = (
        simulate(items, topology, exact=each, **engine_config) for each in (False, True)
    )
    assert coasted.duration_s == pytest.approx(
        exact.duration_s
    ) and coasted.requests_per_s * coasted.duration_s == pytest.approx(60)
    assert (coasted.ttft_ms, coasted.itl_ms, coasted.total_ms) == (
        exact.ttft_ms,
        exact.itl_ms,
        exact.total_ms,
    )
    assert coasted.attainment == exact.attainment
    for worker in quick._workers.values():
        assert (worker.policy.scheduler.kv.pool.in_use, quick._router.workers[worker.id].load_tokens) == (
            0,
            0,
        )


@pytest.mark.parametrize("seed", range(12))
def test_data_parallel_ranks_share_the_requests_and_end_clean(seed):
    rng, wide = random.Random(seed), Parallel(4, expert=True, data=True)
    shapes = rng.choice([(wide, wide), (Parallel(2), wide), (wide, Parallel(2))])
    mode = rng.choice(["auto", "disaggregated"])
    limits = EngineConfig(max_batch_total_tokens=rng.choice([640, 50_000]), max_batch_prefill_tokens=128)
    deployment = Deployment(TopologyConfig(mode, workers=3).with_shapes(*shapes), limits)
    workload = of_lengths("1-300", "1-120", 120, seed).with_random_arrivals(2, seed).at_rate(2000)
    prefill, decode = (sparse_profile(shape) for shape in shapes)
    simulation = Simulation(decode, deployment, workload, Slos(), seed % 2, prefill)
    summary = simulation.run()
    assert not summary.errors and summary.attainment == 1
    assert summary.output_tokens_per_s * summary.duration_s == pytest.approx(120 * workload.mean_tokens[1])
    assert simulation._router.totals.transfers_completed or not deployment.topology.shapes_differ
    for worker in simulation._workers.values():
        assert simulation._router.workers[worker.id].load_tokens == 0
        assert all(rank.is_idle and not rank.scheduler.kv.pool.in_use for rank in worker.ranks)


def test_like_prompts_go_to_different_ranks_and_a_later_turn_to_the_rank_with_its_prefix():
    shape = Parallel(4, expert=True, data=True)
    topology, profile = ONE.with_shapes(shape, shape), sparse_profile(shape)
    firsts = [Item(0, 2048, 2, tuple(range(4 * each, 4 * each + 4))) for each in range(4)]
    seconds = [dataclasses.replace(each, arrival_s=5) for each in reversed(firsts)]
    simulation, summary = simulate(firsts + seconds, topology, profile, exact=True)
    (worker,) = simulation._workers.values()
    assert [sum(rank.scheduler.hit_tokens.values()) for rank in worker.ranks] == [2032] * 4
    assert summary.cached_share == pytest.approx(0.5, abs=0.01)


def test_more_parts_shorten_a_step_and_more_stages_a_long_prompt():
    def times_ms(tensor, pipeline):
        topology = TopologyConfig(
            "colocated", workers=1, tensor_parallel_size=tensor, pipeline_parallel_size=pipeline
        )
        profile = estimate_profile(H100.spec, GPUS["h100"], None, topology.parallel("decode"))
        summary = simulate([Item(0, 40_000, 5)], topology, profile)[1]
        return summary.ttft_ms.p50, summary.itl_ms.p50

    whole, parts, stages = times_ms(1, 1), times_ms(2, 1), times_ms(1, 2)
    assert all(0.5 < cut / one < 0.65 for cut, one in zip(parts, whole, strict=True))
    assert 0.5 < stages[0] / whole[0] < 0.56 and 1 < stages[1] / whole[1] < 1.1


def test_hashes_give_cache_hits_and_a_request_that_is_too_long_is_a_miss():
    items = [Item(0, 2048, 2, (0, 1, 2, 3)), Item(1, 2048, 2, (0, 1, 4, 5)), Item(2, 5000, 2)]
    _, summary = simulate(items, max_model_len=4096)
    assert (summary.cached_share, summary.errors) == (0.25, {"longer than the context": 1})


@pytest.mark.parametrize("topology", [POOLS, TopologyConfig(workers=2)])
def test_a_cost_model_with_only_the_cost_of_a_step_still_serves(topology):
    flat = dataclasses.replace(H100, cost_model=CostModel(0.01, 0, 0, 0, 0))
    items = of_lengths("1-3000", "1-50", 60, 0).with_random_arrivals(1, 0).at_rate(10).items
    summary = simulate(items, topology, flat)[1]
    assert summary.requests == 60 and not summary.errors


def test_256_workers():
    items = of_lengths("500", "20", 1500, 0).with_random_arrivals(1, 0).at_rate(3000).items
    simulation, summary = simulate(items, TopologyConfig("disaggregated", workers=256))
    assert summary.attainment == 1 and simulation._router.totals.transfers_completed == 1500


def test_fitting_finds_prices_under_noise():
    rng, steps = random.Random(0), []
    true = StepPrices((1, 256, 512), (0.0065, 0.0065, 0.0125), 7e-6, 5e-8, 1.3e-9)
    for _ in range(3000):
        shape = [(rng.randrange(3000), 1) for _ in range(rng.randint(1, 100))]
        shape += [(rng.randrange(8000), rng.randint(16, 2048))] * (rng.random() < 0.3)
        steps.append(StepTimed.of(shape, true.of(StepTimed.of(shape, 0)) * rng.uniform(0.8, 1.2)))
    fitted = StepPrices.fit(steps)
    assert all(fitted.of(step) == pytest.approx(true.of(step), rel=0.08) for step in steps)
    assert (min(noise := fitted.noise_in(steps)), max(noise)) == pytest.approx((0.8, 1.2), abs=0.03)


def test_a_profile_of_format_1_opens_and_any_other_file_is_refused(tmp_path):
    stored = Path(__file__).with_name("profile_format_1.json")
    profile = Profile.read(stored)
    fields, again = json.loads(stored.read_text()), json.loads(profile.text())
    for part in ("belief", "spec"):  # They have gained fields with defaults.
        assert fields.pop(part).items() <= again.pop(part).items()
    assert profile.measured and fields.items() <= again.items()
    for change, cause in [
        ({"format": 2}, "format 2"),
        ({"prices": 1}, "not a file that"),
        ({"noise": [0]}, "cannot be right"),
    ]:
        (tmp_path / "p").write_text(json.dumps(json.loads(stored.read_text()) | change))
        with pytest.raises(SetupError, match=cause):
            Profile.read(tmp_path / "p")
