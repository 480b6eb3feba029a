"""Seeded runs of every policy. TWINPOOL_TEST_SEEDS asks for more of them."""

import os
import random
from dataclasses import replace

import pytest

from engine.scheduling.request import Request
from engine.scheduling.tiers.copies import CopySpeeds, TierLimits
from tests.support.policy import draft_limits, limits
from tests.support.simulation import CONSTRAINED, COPYING, POISON, VOCABULARY, Simulation
from tests.support.simulation_apart import ApartSimulation

SEEDS = range(int(os.environ.get("TWINPOOL_TEST_SEEDS", 200)))
LONGEST = 160


def random_limits(rng, kv_groups=None, **fixed):
    chunking, seqs = rng.random() < 0.85, rng.choice([1, 2, 3, 8, 16])
    ceiling = rng.choice([1, 5, 16, 23, 64, 200]) if chunking else LONGEST + 50
    window, admission = rng.choice([None, None, 16, 24, 50]), rng.choice(["optimistic", "reserve"])
    windows = rng.choice(kv_groups) if kv_groups else (window,)
    long = rng.choice([1, 1, 2, 3])
    chosen = limits(
        max_num_batched_tokens=max(seqs, ceiling + rng.choice([0, seqs]) - rng.choice([0, 3 * chunking])),
        max_batch_prefill_tokens=ceiling,
        chunking=chunking,
        itl_slo_ms=rng.choice([1, 40, 100, 1e9]),
        dynamic_chunking_smooth_factor=rng.choice([0, 0.75, 1]),
        kv_blocks=len(windows) * rng.choice([0, 1, 4, 12, 60]) // (4 if fixed.get("tiers") else 1),
        max_num_seqs=seqs,
        kv_admission=admission,
        prefix_caching=rng.random() < (1 if fixed.get("tiers") else 0.7)
        and not (windows and all(windows) and admission == "reserve"),
        group_windows=windows,
        long_prefill_token_threshold=rng.choice([0, 20, 60, LONGEST]),
        max_long_partial_prefills=long,
        max_num_partial_prefills=long + rng.choice([0, 1, 4]),
        **fixed,
    )
    smallest = chosen.pool.request_blocks(LONGEST, ceiling)
    return replace(chosen, pool=replace(chosen.pool, kv_blocks=smallest + chosen.pool.kv_blocks))


def random_request(rng, stems, salts):
    length = rng.choice([1, 15, 16, 17, 32, 33, rng.randint(1, LONGEST - 1), LONGEST - 1])
    stem = rng.choice(stems)[: rng.choice([0, length, rng.randint(0, length)])]
    prompt = stem + [rng.randrange(VOCABULARY) for _ in range(length - len(stem))]
    return Request(
        tuple(prompt),
        min(rng.choice([1, 2, 3, 20, 50]), LONGEST - length),
        stop_token_ids=rng.choice([(), (0,), (0, 1, 2, 3, 4, 5)]),
        priority=rng.choice([0, 0, 0, -1, 1]),
        cache_salt=rng.choice(salts),
        prompt_logprobs=rng.choice([None, None, 0]),
    )


def run(
    seed,
    layouts,
    faults,
    salts=(b"", b"", CONSTRAINED),
    adaptive=False,
    make_request=random_request,
    kind=Simulation,
    **fixed,
):
    rng = random.Random(seed)
    simulation = kind(rng, rng.choice(layouts), random_limits(rng, **fixed), adaptive)
    stems = [[rng.randrange(VOCABULARY) for _ in range(LONGEST)] for _ in range(2)]
    pace, requests = (rng.choice([40, 400]), 24) if fixed.get("tiers") else (rng.choice([1, 10, 40]), 14)
    for _ in range(requests):
        simulation.submit(make_request(rng, stems, salts))
        for _ in range(rng.randint(0, pace)):
            simulation.advance()
        if rng.random() < 0.4:
            rng.choice(faults)(simulation)
    # The clock stands still from here, so no deadline can rescue a deadlock.
    simulation.settle()
    simulation.check_end()
    return simulation


POOLS = [["prefill"] * p + ["decode"] * d for p in (1, 2) for d in (1, 2)]


@pytest.mark.parametrize("seed", SEEDS)
def test_one_worker_conserves_blocks_keeps_its_budget_and_stalls_no_stream(seed):
    run(seed, [["colocated"]], [Simulation.cancel_one, Simulation.cancel_one, Simulation.exhaust_memory])


@pytest.mark.parametrize("seed", SEEDS)
def test_two_pools_never_deadlock(seed):
    run(seed, POOLS, [Simulation.cancel_one])


def growing_request(rng, stems, salts):
    """A short prompt with a long answer, so that the pool runs out under its streams."""
    request = random_request(rng, stems, salts)
    prompt = request.prompt[: rng.choice([15, 30, 100])]
    return replace(request, prompt=prompt, max_tokens=60, stop_token_ids=(), priority=rng.randint(-5, 5))


def run_short_of_blocks(seed):
    return run(seed, POOLS, [Simulation.cancel_one], adaptive=seed % 2 == 1, make_request=growing_request)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 8])
def test_the_first_in_rank_advances_when_blocks_run_out(seed):
    run_short_of_blocks(seed)


FAULTS = [
    Simulation.cancel_one,
    Simulation.pause_one,
    Simulation.break_link,
    Simulation.kill_worker,
    Simulation.freeze_worker,
    Simulation.drain_worker,
    Simulation.exhaust_memory,
    lambda simulation: simulation.pass_time(simulation.rng.choice([3, 61, 601])),
]


def run_with_faults(seed):
    salts = [b""] * 10 + [CONSTRAINED] * 4 + [POISON] * (seed % 2)
    return run(seed, [*POOLS, ["colocated"], ["colocated"] * 3], FAULTS, salts)


MIXED = [*POOLS, ["colocated"] * 2, ["colocated"] * 4]
TICK = [lambda simulation: simulation.pass_time(0.25)]


@pytest.mark.parametrize("seed", SEEDS)
def test_changes_of_role_deadlock_nothing(seed):
    run(seed, MIXED, [Simulation.change_role] * 3 + TICK, adaptive=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_changes_of_role_lose_nothing_whatever_else_fails(seed):
    run(seed, MIXED, FAULTS + [Simulation.change_role] * 6 + TICK, [b""] * 14 + [POISON] * (seed % 2), True)


@pytest.mark.parametrize("seed", SEEDS)
def test_pipelines_with_several_steps_under_way_lose_nothing(seed):
    run(seed, [*POOLS, ["colocated"]], FAULTS if seed % 2 else [Simulation.cancel_one], stages=2 + seed % 3)


def run_with_drafts(seed):
    faults = FAULTS if seed % 2 else [Simulation.cancel_one]
    return run(seed, [*POOLS, *[["colocated"]] * 4], faults, [COPYING], speculative_tokens=1 + seed % 20)


@pytest.mark.parametrize("seed", SEEDS)
def test_draft_tokens_change_no_token_and_leave_no_wrong_kv(seed):
    run_with_drafts(seed)


def run_with_a_draft_model(seed):
    draft = draft_limits(kv_blocks=[6, 40][seed % 5 > 0], group_windows=([None, None, 24][seed % 3],))
    faults = FAULTS if seed % 2 else [Simulation.cancel_one]
    return run(seed, [*POOLS, ["colocated"]], faults, speculative_tokens=1 + seed % 7, draft=draft)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_a_draft_model_changes_no_token_through_hand_offs_and_faults(seed):
    run_with_a_draft_model(seed)


def test_the_runs_with_a_draft_model_accept_its_tokens_after_a_hand_off():
    workers = [each for seed in range(0, 20, 2) for each in run_with_a_draft_model(seed).workers.values()]
    assert sum(each.policy.scheduler.accepted_draft_tokens for each in workers if "decode" in each.id) > 50


@pytest.mark.parametrize("seed", SEEDS)
def test_every_request_ends_once_with_the_right_tokens_whatever_fails(seed):
    run_with_faults(seed)


def run_apart(seed):
    kind = ApartSimulation
    faults = [kind.replace_controller] * 3 + [
        kind.kill_front_end,
        kind.disconnect_front_end,
        kind.break_direct_connection,
    ]
    faults += [kind.cancel_one, kind.pause_one, kind.kill_worker, *TICK] + FAULTS * (seed % 2)
    salts = [b""] * 10 + [CONSTRAINED] * 3 + [POISON] * (seed % 4 == 1)
    return run(seed, [*MIXED, ["colocated"]], faults, salts, adaptive=seed % 3 == 0, kind=kind)


@pytest.mark.parametrize("seed", SEEDS)
def test_front_ends_apart_lose_nothing_but_their_own_requests_whatever_fails(seed):
    run_apart(seed)


def test_the_runs_apart_reach_the_hard_cases():
    runs = [run_apart(seed) for seed in range(30)]
    all_totals = [totals for each in runs for totals in (*each.earlier_totals, each.router.totals)]
    assert {cause for each in all_totals for cause in each.resumes} >= {
        "controller",
        "connection",
        "death",
        "slow_client",
    }
    assert sum(each.direct_tokens for each in runs) > sum(len(each.requests) for each in runs)


MIXED_KV_GROUPS = [(None, 16), (None, 24, 24), (50, None, 16), (16, 50)]


def run_with_mixed_kv_groups(seed):
    """The seeds take turns at draft tokens, pipelines and a pool that runs out."""
    variant = [
        {},
        {"salts": [COPYING], "speculative_tokens": 5},
        {"stages": 3},
        {"make_request": growing_request},
        {"adaptive": True},
    ][seed % 5]
    faults = FAULTS if seed % 2 else [Simulation.cancel_one]
    return run(seed, [*POOLS, ["colocated"]], faults, kv_groups=MIXED_KV_GROUPS, **variant)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_sliding_and_full_kv_groups_in_one_pool_lose_nothing_whatever_fails(seed):
    run_with_mixed_kv_groups(seed)


def test_the_runs_with_mixed_kv_groups_reach_the_hard_cases():
    runs = [run_with_mixed_kv_groups(seed) for seed in range(40)]
    workers = [worker for each in runs for worker in each.workers.values()]
    assert any(worker.policy.decode.preemptions for worker in workers)
    assert any(sequence.cached_tokens > 64 for worker in workers for sequence in worker.admitted)
    assert any(each.router.totals.transfers_completed and each.router.totals.resumes for each in runs)


def run_with_states(seed):
    """A late mask and a step that runs out of memory both make a sequence go back."""
    variant = [{}, {"stages": 3}, {"make_request": growing_request}, {"adaptive": True}, {}][seed % 5]
    faults = FAULTS if seed % 2 else [Simulation.cancel_one, Simulation.exhaust_memory]
    states = {"state_groups": 1 + seed % 3 // 2, "state_blocks": 1 + seed % 4 // 2}
    groups = [(None,), (None,), (None, 24), ()]
    return run(seed, [*POOLS, *[["colocated"]] * 2], faults, kv_groups=groups, **states, **variant)


@pytest.mark.parametrize("seed", SEEDS)
def test_groups_that_cannot_rewind_lose_nothing_whatever_fails(seed):
    run_with_states(seed)


def test_the_runs_with_states_reach_the_hard_cases():
    runs = [run_with_states(seed) for seed in range(20)]
    workers = [worker for each in runs for worker in each.workers.values()]
    assert any(worker.missed_a_mask for worker in workers) and any(worker.failed_steps for worker in workers)
    assert any(len(sequence.snapshots) == 3 for worker in workers for sequence in worker.admitted)
    assert any(each.router.totals.transfers_completed and each.router.totals.resumes for each in runs)


def conversation_request(rng, stems, salts):
    """Long, and mostly of a known text, so that the pool is too small for all that is asked for again."""
    prompt = [*rng.choice(stems)[: rng.randint(60, LONGEST - 21)], rng.randrange(VOCABULARY)]
    session = rng.choice([b"", b"a", b"b"])
    return Request(tuple(prompt), rng.choice([1, 3, 20]), cache_salt=rng.choice(salts), session=session)


def run_with_tiers(seed):
    rng = random.Random(seed)
    speeds = CopySpeeds(1e-4, rng.choice([1e-4, 1e-3]), rng.choice([1e-4, 1e-3]))
    tiers = TierLimits(
        rng.choice([3, 8, 12, 25, 200]), rng.choice([0, 10, 200, 200]), rng.choice([1, 4, 50]), speeds
    )
    kinds = [
        {},
        {"kv_groups": [(None, 24), (50, 16)]},
        {"kv_groups": [(None,), ()], "state_groups": 1, "state_blocks": 2},
    ]
    variant = kinds[seed % 3] | {"adaptive": seed % 5 == 0, "make_request": conversation_request}
    faults = FAULTS if seed % 2 else [Simulation.cancel_one, Simulation.drain_worker]
    return run(
        seed,
        [*POOLS, ["colocated"], ["colocated"] * 2],
        faults,
        (b"", b"", CONSTRAINED, b"yz"),
        tiers=tiers,
        **variant,
    )


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_copies_that_are_lost_delayed_or_damaged_leak_nothing_and_change_no_token(seed):
    run_with_tiers(seed)


def test_the_runs_with_tiers_reach_the_hard_cases():
    runs = [run_with_tiers(seed) for seed in range(45)]
    outcomes = set().union(*(each.copy_outcomes for each in runs))
    assert outcomes >= {(kind, failed) for kind in ("read", "write", "pull") for failed in (False, True)}
    for kind in range(3):
        assert all(
            any(each.router.totals.hit_tokens[tier] for each in runs[kind::3])
            for tier in ("host", "disk", "peer")
        )


def test_the_runs_reach_the_hard_cases():
    runs = [run(seed, POOLS, [Simulation.cancel_one]) for seed in range(60)]
    workers = [worker for each in runs for worker in each.workers.values()]
    crowded = [worker for seed in range(8) for worker in run_short_of_blocks(seed).workers.values()]
    assert any(worker.policy.decode.preemptions for worker in crowded)
    assert any(sequence.cached_tokens for worker in workers for sequence in worker.admitted)
    assert any(each.router.totals.transfers_failed for each in runs)
    assert all(each.router.totals.transfers_completed for each in runs)
    mixed = [run(seed, MIXED, [Simulation.change_role], adaptive=True).router.totals for seed in range(20)]
    assert any(each.role_changes and each.transfers_completed and each.routes["local"] for each in mixed)
    drafting = [run_with_drafts(seed).router.totals for seed in range(10)]
    assert (
        0 < sum(each.accepted_draft_tokens for each in drafting) < sum(each.draft_tokens for each in drafting)
    )
    faulty = [run_with_faults(seed) for seed in range(40)]
    causes = {cause for each in faulty for cause in each.router.totals.resumes}
    assert causes == {"death", "drain", "handoff", "quarantine", "slow_client"}
    assert any(each.failed - each.excused for each in faulty)
