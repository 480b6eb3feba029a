"""Forecasts, routes and refusals, on a real router."""

import random
from dataclasses import replace

import pytest

from cluster.protocol.messages import PrefillProgress, SpeedReport, Submit
from cluster.routing.dispatch import Deliver, Send
from cluster.routing.placement import PlacementConfig
from cluster.routing.prefix_index import PrefixIndex
from cluster.routing.router import Router
from cluster.routing.workers import WorkerState
from cluster.timeline import Timeline
from engine.distributed.parallel import WHOLE
from engine.scheduling.kv.holdings import IN_HOST, IN_POOL, ON_DISK, Held
from engine.scheduling.kv.keys import marks_of, marks_up_to
from engine.scheduling.request import Request, Sample, Token
from engine.scheduling.tiers.copies import CopySpeeds, Peer
from kvtransfer.protocol import Connect, Disconnect, HandoffFailed, LinkUp, Received
from tests.support.policy import Bench, ready

LIMITS = {"itl_slo_ms": 100, "kv_blocks": 4096, "long_prefill_token_threshold": 10_000}


class Rig:
    def __init__(self, roles, ttft_s=10, adaptive=True, max_links=8, **limits):
        self.router, self.stems = Router(), iter(range(1, 10_000))
        self.router.placer.config = PlacementConfig(ttft_s, adaptive, delays_first_token=True)
        for index, role in enumerate(roles.split()):
            self.router.add_worker(
                WorkerState(f"{role[0]}{index}", role, ready(max_links, **LIMITS | limits))
            )
        self.effects()

    def effects(self):
        effects = self.router.take_outbox()
        for each in effects:
            if isinstance(each, Send) and isinstance(each.command, Connect):
                self.router.handle(each.worker_id, LinkUp(each.command.link_id), 0)
        return effects

    def request(self, prompt, max_tokens=500, **more):
        return Request(
            (next(self.stems),) * prompt if isinstance(prompt, int) else prompt, max_tokens, **more
        )

    def offer(self, prompt, **more):
        return self.router.placer.choose(self.request(prompt, **more))

    def place(self, prompt, **more):
        self.router.submit(self.request(prompt, **more), Timeline(0))
        (self.id,) = [e.command.request.id for e in self.effects() if isinstance(e.command, Submit)]
        return self.router.placer.arrivals[-1]

    def token(self, worker_id, finish_reason=None, at_s=0.1):
        self.router.handle(worker_id, Token(self.id, Sample(7), finish_reason), at_s)
        return [each for each in self.effects() if isinstance(each, Deliver)]


def workers(placement):
    return placement.estimate.prefill_worker.id, placement.estimate.decode_worker.id


@pytest.mark.parametrize(
    ("streams", "ahead", "length"), [(0, 0, 100), (0, 900, 700), (20, 0, 600), (20, 900, 50)]
)
def test_the_forecast_is_what_a_worker_then_takes(streams, ahead, length):
    rig, bench = Rig("colocated"), Bench(**LIMITS)
    rig.router.placer.output_tokens = 1e9
    for id in range(streams):
        rig.place(100), rig.token("c0"), bench.submit(id, 100, 5000)
    while bench.policy.prefill.waiting or bench.policy.prefill.running:
        bench.step()
    if ahead:
        rig.place(ahead), bench.submit(100, ahead, 5000)
    predicted, start_s = rig.offer(length).estimate, bench.now
    bench.submit(101, length)
    while not bench.tokens(101):
        bench.step()
    assert predicted.ttft_s == pytest.approx(bench.now - start_s, rel=0.12)
    assert (predicted.queue_s > 0) == bool(ahead)


def test_progress_shortens_the_queue_and_a_slow_worker_is_avoided():
    rig = Rig("colocated colocated")
    rig.place(1000), rig.place(900)
    assert workers(rig.offer(10)) == ("c1", "c1")
    rig.router.handle("c0", PrefillProgress(rig.id - 1, 500), 0)
    assert workers(rig.offer(10)) == ("c0", "c0")
    rig.router.handle("c0", SpeedReport(3, 3), 0)
    assert workers(rig.offer(10)) == ("c1", "c1")


@pytest.mark.parametrize("adaptive", [False, True])
def test_pools_hand_off_and_only_auto_spills_prompts_over_to_the_writers(adaptive):
    rig = Rig("prefill decode", adaptive=adaptive)
    first = rig.place(3000)
    assert workers(first) == ("p0", "d1") and bool(first.alternative) == adaptive
    second = rig.place(3000)
    assert second.estimate.route == ("local" if adaptive else "handoff") and second.too_late != adaptive
    assert second.reason == ("the other route would miss the TTFT SLO" if adaptive else "the pools are fixed")


def test_a_link_that_proves_slow_is_used_less():
    rig = Rig("prefill decode")
    for _ in range(100):
        if (placement := rig.place(1000)).estimate.route == "local":
            break
        rig.token("p0"), rig.router.handle("d1", Received(rig.id, 1), 4), rig.token("d1", "stop")
    assert placement.estimate.route == "local" and placement.alternative.second_token_s > 1


def held(tokens, places):
    marks = marks_of(Request(tokens, 1), tokens, marks_up_to(len(tokens)))
    return Held(marks, (places,) * len(marks))


def test_it_stays_loads_pulls_or_computes_by_the_predicted_time():
    rig, text = Rig("colocated colocated"), tuple(range(1025))
    home, other = rig.router.workers.values()

    def chosen(places, **speeds):
        for worker in (home, other):
            worker.ready = replace(worker.ready, peer=Peer((worker.id,), (1,), WHOLE))
            worker.speed = SpeedReport(
                copies=CopySpeeds(**{"load_s": 1e-4, "read_s": 1e-3, "pull_s": 2e-3} | speeds)
            )
        rig.router.handle(home.id, held(text, places), 0)
        report = rig.offer(text).report().chosen
        return report.prefill_worker_id, report.kv_source, report.cached_tokens, report.kv_reason

    assert chosen(IN_POOL | ON_DISK)[:3] == (home.id, "pool", 1024)
    assert chosen(IN_HOST | ON_DISK)[:3] == (home.id, "host", 1024)
    assert chosen(ON_DISK)[:3] == (home.id, "disk", 1024)
    assert chosen(ON_DISK, read_s=1, pull_s=1)[1:] == (
        "none", 0, "none of its KV is reused, as more would be slower to fetch than to compute",
    )  # fmt: skip
    home.queued_prefill_us = 5_000_000
    assert chosen(IN_POOL | IN_HOST) == (other.id, "peer", 1024, f"its prefix is pulled from {home.id}")
    other.revision, home.queued_prefill_us = 1, 50_000_000
    assert chosen(IN_POOL | IN_HOST)[:3] == (other.id, "none", 0)
    assert chosen(0)[:3] == (other.id, "none", 0)


def test_a_later_turn_goes_where_its_kv_is_but_not_under_another_salt():
    rig, turn = Rig("colocated " * 12), (5,) * 500
    for _ in range(5):
        rig.place(10)
    home = workers(rig.place(turn))[0]
    for _ in range(99):
        rig.token(home)
    rig.router.handle(home, held(turn + (7,) * 99, IN_POOL), 0)
    rig.token(home, "stop")
    rig.place(10), rig.place(10)
    later = rig.offer(turn + (7,) * 100 + (6,) * 20)
    assert (workers(later)[0], later.estimate.cached_tokens) == (home, 576) and "cached" in later.reason
    assert rig.offer(turn, cache_salt=b"x").estimate.cached_tokens == 0
    rig.router.remove_workers([home])
    assert rig.offer(turn).estimate.cached_tokens == 0


@pytest.mark.parametrize("seed", range(20))
def test_the_index_is_never_over_and_little_under_and_forgets_what_was_pushed_out(seed):
    rng, prefixes = random.Random(seed), PrefixIndex()
    text, shared = tuple(rng.choices(range(99), k=40_000)), int(40_000 ** rng.random())
    prefixes.report(report := held(text, IN_POOL))
    assert report.marks == marks_of(Request(text, 1), text, len(report.marks), held(text[:shared], 0).marks)
    found = prefixes.depths(held(text[:shared] + (100,) * 300, 0).marks).pool
    assert shared - min(256, max(32, shared / 8)) <= found <= shared
    prefixes.report(held(text, 0))
    assert prefixes.depths(report.marks) == (0, 0, 0) and not prefixes.places


def test_only_a_queue_makes_a_request_too_late():
    rig = Rig("colocated", ttft_s=1)
    hopeless = rig.place(5000)
    assert hopeless.estimate.ttft_s > 1 and not hopeless.too_late and rig.offer(10).too_late
    assert not rig.router.placer.is_too_late(rig.offer(10).estimate, fraction_ahead=0)


@pytest.mark.parametrize("limits", [{"max_num_seqs": 4}, {"kv_blocks": 26}])
def test_no_prefill_is_spent_on_a_request_that_decode_has_no_room_for(limits):
    rig = Rig("prefill decode", ttft_s=1, adaptive=False, **limits)
    for _ in range(4):
        assert not rig.place(100).too_late
        rig.token("p0"), rig.router.handle("d1", Received(rig.id, 1), 0)
    assert not rig.offer(100).too_late  # Its steps are quick, so one of these short streams soon ends.
    rig.router.placer.output_tokens = 1000
    assert rig.offer(100).too_late and not rig.offer(100, max_tokens=1).too_late


def test_a_first_token_waits_for_the_second_only_while_it_has_the_time():
    rig = Rig("prefill decode")
    rig.place(100)
    assert rig.token("p0") == [] and len(rig.token("d1")) == 2
    rig.place(100)
    assert len(rig.token("p0", at_s=9.999)) == 1
    rig.place(100)
    assert rig.token("p0") == []
    rig.router.tick(10.1)
    assert len(rig.effects()) == 1


def test_a_link_outlives_a_change_of_role_until_its_hand_offs_end_and_keeps_its_memory():
    rig = Rig("prefill decode", max_links=1)
    rig.place(100)
    rig.router.set_role("p0", "decode"), rig.router.set_role("d1", "prefill"), rig.router.tick(1)
    assert rig.effects() == [] and rig.offer(100).estimate.route == "local"
    rig.token("p0"), rig.router.handle("d1", Received(rig.id, 1), 1), rig.router.tick(1)
    assert [type(each.command) for each in rig.effects()] == [Disconnect, Disconnect, Connect, Connect]
    assert workers(rig.offer(100)) == ("d1", "p0") and not rig.router.totals.resumes


def test_one_stalled_transfer_does_not_change_what_a_link_is_expected_to_take():
    (link,) = Rig("prefill decode").router.links.of("p0")
    for lag_s in [0.002] * 10 + [5.0]:
        link.observe(lag_s, tokens=2000)
    assert link.lag_s_per_token == pytest.approx(1e-6)


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("prompt", [50, 4000])
def test_a_hand_off_that_timed_out_on_a_full_worker_is_recomputed_on_an_idle_one(adaptive, prompt):
    rig = Rig("prefill decode", adaptive=False, max_num_seqs=4)
    for _ in range(5):
        rig.place(prompt)
        rig.token("p0")
    rig.router.placer.config = PlacementConfig(10, adaptive)
    rig.router.add_worker(WorkerState("d2", "decode", ready(**LIMITS, max_num_seqs=4)))
    rig.effects()
    rig.router.handle("p0", HandoffFailed(rig.id, "the decode worker had no room in time"), 60)
    submits = [each for each in rig.effects() if isinstance(each, Send) and isinstance(each.command, Submit)]
    assert [(each.worker_id, each.command.link_id) for each in submits] == [("d2", None)]
