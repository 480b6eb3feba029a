"""Roles and size following a load, on simulated H100s."""

import pytest

from cluster.control.autoscaler import Autoscaler
from cluster.control.role_balancer import REVERSE_AFTER_S
from cluster.protocol.worker_config import EngineConfig
from cluster.topology import TopologyConfig
from engine.distributed.parallel import Parallel
from engine.models.config import built_in_spec
from tests.support.planning import sparse_profile
from twinpool.bench.report import Slos
from twinpool.bench.workload import Item, Workload
from twinpool.planning.prices.gpus import GPUS
from twinpool.planning.profiles.hardware import estimate_profile
from twinpool.planning.simulation.deployment import Deployment
from twinpool.planning.simulation.simulator import Simulation

H100 = estimate_profile(built_in_spec("llama-3.1-8b"), GPUS["h100"])


def steady(start_s, end_s, rate, inputs, outputs):
    return [Item(start_s + at / rate, inputs, outputs) for at in range(round((end_s - start_s) * rate))]


def run(items, workers=4, mode="auto", pin=None, itl_ms=10):
    deployment = Deployment(TopologyConfig(mode, workers=workers), EngineConfig(itl_slo_ms=itl_ms))
    workload = Workload(sorted(items, key=lambda item: item.arrival_s))
    simulation = Simulation(H100, deployment, workload, Slos(450, itl_ms))
    for worker_id in pin or ():
        simulation.balancer.pin(worker_id, False, 0)
    summary = simulation.run()
    return list(simulation.balancer.changes), summary


CHAT, LONG_PROMPTS = steady(0, 22, 6, 1500, 400), steady(8, 22, 3, 12_000, 2)


def test_long_prompts_get_a_pool_within_ten_seconds_and_it_pays():
    changes, adaptive = run(CHAT + LONG_PROMPTS)
    assert 8 < changes[0].at_s < 18 and {each.role for each in changes} == {"prefill"}
    assert "slow beside streams" in changes[0].reason
    none, colocated = run(CHAT + LONG_PROMPTS, mode="colocated")
    assert not none and adaptive.attainment > colocated.attainment and not adaptive.errors


def test_a_light_load_moves_nothing_on_one_node_or_on_several():
    assert run(CHAT)[0] == run(CHAT, workers=16)[0] == []


def test_a_sparse_model_under_a_tight_itl_slo_keeps_its_pools_and_they_pay():
    """Every step reads nearly all experts, which leaves a colocated worker little time for chunks."""
    shape, attained = Parallel(4), {}
    for mode in ("auto", "colocated"):
        topology = TopologyConfig(mode, workers=4).with_shapes(shape, shape)
        deployment = Deployment(topology, EngineConfig(itl_slo_ms=20))
        workload = Workload(steady(0, 20, 30, 2000, 100))
        simulation = Simulation(sparse_profile(shape), deployment, workload, Slos(1000, 20))
        attained[mode] = simulation.run().attainment
        if mode == "auto":
            assert any(worker.role == "prefill" for worker in simulation._router.workers.values())
    assert attained["auto"] > 0.9 and attained["colocated"] < 0.5


def test_a_pinned_worker_stays():
    changes, _ = run(CHAT + LONG_PROMPTS, pin=["colocated-0", "colocated-1", "colocated-2"])
    assert {each.worker_id for each in changes} == {"colocated-3"}


def test_streams_take_the_pool_back_at_once_and_it_does_not_flap():
    surge = steady(16, 19, 25, 1500, 400)
    changes, _ = run(steady(0, 40, 6, 1500, 400) + steady(2, 40, 3, 12_000, 2) + surge)
    back = next(each for each in changes if each.role != "prefill")
    assert 16 < back.at_s < 20 and "streams need the room" in back.reason
    assert not [
        each for each in changes if each.role == "prefill" and 0 < each.at_s - back.at_s < REVERSE_AFTER_S
    ]


@pytest.mark.parametrize(
    ("readings", "sizes"),
    [
        ([9] * 5 + [1] + [9] * 5, {2}),
        ([2.5, 9, 9, 9, 9, 9], {2, 4}),
        ([99] * 6, {2, 8}),
        ([0] * 120, {2}),
        ([0] * 121, {2, 1}),
    ],
)
def test_size_follows_only_a_lasting_load_and_stays_in_its_bounds(readings, sizes):
    autoscaler = Autoscaler(1, 8)
    assert {autoscaler.wanted(busy, 2, now_s) for now_s, busy in enumerate(readings)} == sizes
