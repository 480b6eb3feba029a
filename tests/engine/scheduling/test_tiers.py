"""The tiers' policy on one worker, with copies that end when the test says."""

import pytest

from cluster.protocol.messages import Notice, Submit
from engine.distributed.parallel import WHOLE
from engine.scheduling.kv.eviction import EvictionOrder
from engine.scheduling.tiers.copies import Copy, CopyEnded, CopySpeeds, Peer, TierLimits
from tests.support.policy import Bench, request

PROMPT = tuple(range(161))


class TieredBench(Bench):
    def __init__(self, host=100, disk=0, read_s=1e-4, kv_blocks=12, **limits):
        tiers = TierLimits(host, disk, blocks_at_once=4, speeds=CopySpeeds(1e-5, read_s, 1e-4))
        super().__init__(tiers=tiers, kv_blocks=kv_blocks, **limits)
        self._ended = set()

    def copies(self, *kinds):
        return [each for each in self.sent(Copy) if each.id not in self._ended and each.kind in kinds]

    def end(self, copy, **outcome):
        self._ended.add(copy.id)
        self.handle(CopyEnded(copy.id, **{"seconds": 1e-4} | outcome))

    def settle(self, kinds=("store", "load", "write", "read")):
        while self.step() or self.copies(*kinds):
            for copy in self.copies(*kinds):
                self.end(copy)

    def ask(self, id, prompt, **more):
        self.submit(id, prompt, **more)
        self.settle()
        return self.tokens(id)[0].cached_tokens

    def push_out(self, ids=(91,), **more):
        for id in ids:
            self.ask(id, 180, **more)


def test_a_prompt_that_was_pushed_out_is_loaded_while_streams_and_other_prompts_go_on():
    bench = TieredBench(kv_blocks=16)
    bench.ask(1, PROMPT)
    bench.push_out((91, 92))
    bench.submit(2, 5, max_tokens=9)
    bench.step()
    bench.submit(3, PROMPT), bench.submit(4, 6)
    assert [bench.step(), bench.step()] == [{2: 1, 4: 6}, {2: 1}]
    bench.end(*bench.copies("load"))
    assert bench.step() == {2: 1, 3: 1}
    bench.settle()
    assert bench.policy.scheduler.hit_tokens["host"] == 160 and bench.is_clean


def test_a_disk_that_hangs_costs_a_recompute_and_one_warning_and_holds_no_block():
    bench = TieredBench(host=12, disk=100)
    bench.ask(1, PROMPT)
    bench.push_out()
    for id in (2, 3):
        bench.submit(id, PROMPT)
        if id == 2:
            assert bench.copies("read") and not bench.step() and bench.is_clean
            bench.now = bench.policy.next_deadline_s
        bench.settle(("store", "load"))
        assert bench.tokens(id) and len(bench.copies("read")) == 1 and bench.is_clean
    assert [each.text for each in bench.sent(Notice)] == [
        "--kv-disk-path: reading is slower than computing. Prompts are computed instead; this is said once."
    ]


def test_what_comes_before_a_damaged_block_is_still_a_hit():
    bench = TieredBench(host=12, disk=100)
    bench.ask(1, PROMPT)
    bench.push_out((91, 92))
    bench.submit(2, PROMPT)
    bench.end(*bench.copies("read"), failed=(6,), problem="cannot read: a file is damaged")
    bench.settle()
    assert bench.tokens(2)[0].cached_tokens == bench.policy.scheduler.hit_tokens["disk"] == 96


def test_a_disk_that_is_slower_than_computing_is_not_read():
    bench = TieredBench(host=12, disk=100, read_s=1.0)
    bench.ask(1, PROMPT)
    bench.push_out((91, 92))
    assert bench.ask(2, PROMPT) == 0


def test_only_the_window_at_the_end_of_what_a_peer_has_is_pulled():
    bench = TieredBench(sliding_window=32)
    bench.handle(Submit(request(1, PROMPT), lender=Peer(("h",), (1,), WHOLE)))
    (probe,) = bench.copies("probe")
    bench.end(probe, failed=(8, 9))
    (pull,) = bench.copies("pull")
    assert pull.keys == probe.keys[6:8]
    bench.end(pull)
    bench.settle()
    assert bench.tokens(1)[0].cached_tokens == bench.policy.scheduler.hit_tokens["peer"] == 128


@pytest.mark.parametrize(("session", "cached"), [(b"", 0), (b"s", 160)])
def test_a_conversation_outlasts_single_prompts_but_not_for_ever(session, cached):
    bench = TieredBench(host=24)
    bench.ask(1, PROMPT, session=session)
    bench.push_out((91, 92, 93))
    assert bench.ask(2, PROMPT, session=session) == cached
    bench.push_out(range(94, 102))
    assert bench.ask(3, PROMPT) == 0


def test_a_branch_that_its_session_has_left_goes_first_but_a_subagent_demotes_nothing():
    def survives(second_turn):
        bench = TieredBench(host=1, kv_blocks=26)
        bench.ask(1, older := tuple(range(500, 661)), session=b"other")
        bench.ask(2, PROMPT, session=b"s")
        bench.ask(3, second_turn, session=b"s")
        bench.ask(4, 60, session=b"third")
        return bench.ask(5, older) == 160

    assert survives(PROMPT[:96] + (7,) * 65)
    assert not survives(PROMPT[:48] + (7,) * 65)


def test_the_eviction_order_is_least_recently_used_within_each_kind():
    order = EvictionOrder(capacity=3)
    order.use("ab", is_expected=True)
    order.use("cdefg", is_expected=False)
    order.use("d", is_expected=False), order.remove("e"), order.demote("bz")
    assert "".join(order.pop() for _ in range(len(order))) == "bcfgda"
