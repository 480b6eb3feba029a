import dataclasses
import json
import random
from pathlib import Path

import pytest

from cluster.protocol.messages import StepTimed
from cluster.protocol.worker_config import EngineConfig
from cluster.topology import TopologyConfig
from engine.errors import SetupError
from engine.models.config import built_in_spec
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


def test_the_data_sheet_counts_narrow_weights_and_kv_at_their_sizes():
    narrow = estimate_profile(dataclasses.replace(H100.spec, fp8_kv=True), GPUS["h100"], quantization="fp8")
    assert narrow.prices.step_s(1, 1, 0, 0) == pytest.approx(8.03e9 / (0.75 * 3350e9) + 0.0005, rel=0.01)
    assert narrow.kv_bytes_per_token == 65536
    assert narrow.kv_tokens == pytest.approx(2 * H100.kv_tokens + 6.98e9 / 65536, rel=0.001)


def test_the_data_sheet_gives_the_figures_that_arithmetic_does():
    # 7.5 billion weights are read for a token, and each of the 7 billion in the layers is two operations.
    assert H100.prices.step_s(1, 1, 0, 0) == pytest.approx(15.0e9 / (0.75 * 3350e9) + 0.0005, rel=0.01)
    assert H100.prices.step_s(1, 8192, 0, 0) == pytest.approx(8192 * 2 * 6.98e9 / (0.6 * 989e12), rel=0.02)
    assert H100.kv_bytes_per_token == 131072 and 400_000 < H100.kv_tokens < 450_000
    assert (
        "not measured" in H100.basis
        and "infiniband" in estimate_profile(H100.spec, GPUS["h100"], "infiniband").basis
    )
    with pytest.raises(SetupError, match="131 GiB of weights"):
        estimate_profile(built_in_spec("llama-3.1-70b"), GPUS["h100"])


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


@pytest.mark.parametrize("seed", range(24))
def test_coasting_changes_no_figure(seed):
    """The requests are too short for larger blocks, so that is the only difference."""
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
        assert (worker.policy.scheduler.kv.pool.in_use, worker.state.load_tokens) == (0, 0)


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


def test_256_workers():
    items = of_lengths("500", "20", 1500, 0).with_random_arrivals(1, 0).at_rate(3000).items
    simulation, summary = simulate(items, TopologyConfig("disaggregated", workers=256))
    assert summary.attainment == 1 and simulation._router.totals.transfers_completed == 1500


def test_fitting_finds_prices_under_noise():
    rng, steps = random.Random(0), []
    for _ in range(3000):
        shape = [(rng.randrange(3000), 1) for _ in range(rng.randint(1, 100))]
        shape += [(rng.randrange(8000), rng.randint(16, 2048))] * (rng.random() < 0.3)
        steps.append(StepTimed.of(shape, H100.prices.of(StepTimed.of(shape, 0)) * rng.uniform(0.8, 1.2)))
    fitted = StepPrices.fit(steps)
    assert all(fitted.of(step) == pytest.approx(H100.prices.of(step), rel=0.08) for step in steps)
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
