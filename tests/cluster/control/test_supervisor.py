from dataclasses import replace

import pytest

from cluster.control.admin import Admin, NotNowError
from cluster.control.layout import Node, plan_layout
from cluster.control.role_balancer import RoleBalancer
from cluster.control.rollout import Rollout
from cluster.control.supervisor import End, Launch, Supervisor
from cluster.protocol.messages import Heartbeat, Hello, Leaving, Notice, StartFailed, Starting
from cluster.routing.router import Router
from cluster.timeline import Timeline
from cluster.topology import TopologyConfig
from engine.scheduling.request import Request
from tests.support.policy import ready

NODES = [Node(f"n{index}", f"10.0.0.{index}", 8, 0, index == 0) for index in range(3)]
READY = ready(summary="limits")
A, B = "colocated-0", "colocated-1"


class Rig:
    def __init__(self, nodes=2, start=True, topology=None, launches_may_wait=True):
        self.router, self.now, self.said = Router(), 0.0, []
        self.supervisor = Supervisor(
            self.router, worker_timeout_s=10, grace_s=25, launches_may_wait=launches_may_wait
        )
        self.supervisor.follow(plan_layout(topology or TopologyConfig("colocated"), NODES[:nodes], True), 0)
        for _, worker_id in self.wait(0.25):
            self.tell(worker_id, Hello(1), *[READY] * start)

    def tell(self, worker_id, *events, rank=0):
        for event in events:
            self.supervisor.handle(worker_id, event, self.now, rank)

    def wait(self, seconds, beating=(), tick_s=0.25):
        """Returns what was launched and ended meanwhile."""
        for _ in range(round(seconds / tick_s)):
            self.now += tick_s
            self.supervisor.tick(self.now)
            for worker_id in beating:
                for rank in self.supervisor.slot_states[worker_id].pids:
                    self.tell(worker_id, Heartbeat(), rank=rank)
        effects = self.supervisor.take_outbox()
        self.said += [each.text for each in effects if isinstance(each, Notice)]
        orders = [each for each in effects if not isinstance(each, Notice)]
        return [
            (type(each), each.worker_id if isinstance(each, End) else each.slot.worker_id) for each in orders
        ]

    @property
    def states(self):
        return [slot_state.state for slot_state in self.supervisor.slot_states.values()]


def test_a_dead_worker_is_fenced_and_replaced_at_once():
    rig = Rig()
    rig.supervisor.closed(A, rig.now)
    assert [*rig.router.workers] == [B]
    assert rig.wait(0.25) == [(End, A), (Launch, A)]
    rig.tell(A, Hello(2), READY)
    assert rig.states == ["ready", "ready"] and rig.router.totals.restarts == {"colocated": 1}
    rig.wait(0.25)
    assert sum("limits" in text for text in rig.said) == 1


def test_silence_is_fatal_after_the_timeout_and_not_before():
    rig = Rig()
    assert rig.wait(10, beating=[B]) == []
    assert rig.wait(0.25, beating=[B]) == [(End, A), (Launch, A)]
    assert "frozen or cut off" in rig.supervisor.slot_states[A].error


def test_a_front_end_that_stood_still_does_not_blame_its_workers():
    assert Rig().wait(600, tick_s=600) == []


def test_loading_may_be_silent_for_longer_and_a_missing_process_is_only_reported():
    rig = Rig(nodes=1, start=False)
    assert rig.wait(120) == [] and rig.wait(2) == [(End, A), (Launch, A)]
    assert rig.wait(1000) == [] and rig.said[-1].startswith(f"waiting for a process for {A} on 10.0.0.0")


def test_a_worker_that_hangs_before_it_is_ready_is_replaced_and_its_stage_is_named():
    rig = Rig(nodes=1, start=False)
    rig.tell(A, Starting("loading weights"))
    for _ in range(30):  # Slow, but it advances.
        assert rig.wait(120, beating=[A]) == []
        rig.tell(A, Starting())
    assert rig.wait(122, beating=[A]) == [(End, A), (Launch, A)]
    assert f"tried again in 1 s: {A} hung while loading weights: no progress in 120 s" in rig.said[-1]
    for _ in range(2):
        assert not rig.supervisor.reason_to_give_up
        rig.tell(A, Hello(2), Starting("importing torch"))
        rig.wait(123, beating=[A])
    assert "hung while importing torch" in rig.supervisor.reason_to_give_up


def test_a_rank_may_wait_for_as_long_as_another_advances():
    rig = Rig(nodes=1, start=False, topology=TopologyConfig("colocated", tensor_parallel_size=2))
    rig.tell(A, Starting("warming up"))
    rig.tell(A, Hello(2), rank=1)
    for _ in range(3):
        rig.tell(A, Starting("downloading weights"), rank=1)
        assert rig.wait(120, beating=[A]) == []
    assert rig.wait(0.25, beating=[A]) == [(End, A)]
    assert (
        "hung while warming up (rank 0), downloading weights (rank 1)" in rig.supervisor.slot_states[A].error
    )


def test_on_a_machine_of_its_own_a_process_that_never_calls_is_replaced():
    rig = Rig(nodes=1, launches_may_wait=False)
    rig.supervisor.closed(A, rig.now)
    assert rig.wait(120) == [(End, A), (Launch, A)]
    assert rig.wait(2) == [(End, A), (Launch, A)]
    assert "hung while being launched" in rig.supervisor.slot_states[A].error


def test_a_worker_that_cannot_start_is_retried_with_back_off_and_reported():
    rig, waits = Rig(), []
    rig.supervisor.closed(A, rig.now)
    rig.wait(0.25)
    for _ in range(8):
        rig.tell(A, Hello(2), StartFailed("no room"))
        failed_s = rig.now
        while (Launch, A) not in rig.wait(0.25, beating=[B]):
            assert rig.states == ["dead", "ready"]
        waits.append(rig.now - failed_s)
    assert waits == [1, 2, 4, 8, 16, 32, 60, 60] and not rig.supervisor.reason_to_give_up
    assert rig.said[-1] == f"{A} did not start, and is tried again in 60 s: no room"


def test_a_late_worker_whose_pool_is_too_small_for_the_agreed_context_is_refused():
    rig = Rig(start=False)
    rig.tell(A, replace(READY, max_model_len=4096))
    rig.supervisor.max_model_len = 4096
    rig.tell(B, replace(READY, max_model_len=4080))
    assert [*rig.router.workers] == [A] and rig.wait(1) == [(End, B), (Launch, B)]
    assert "holds 4080 tokens, and the cluster's context is 4096" in rig.said[-1]
    rig.tell(B, Hello(2), replace(READY, max_model_len=4096))
    assert rig.states == ["ready", "ready"]


def test_the_first_start_is_given_up_only_when_every_worker_has_failed():
    rig = Rig(start=False)
    rig.tell(A, StartFailed("no room"))
    for _ in range(3):
        assert not rig.supervisor.reason_to_give_up
        rig.supervisor.closed(B, rig.now)
        rig.wait(2)
    assert rig.supervisor.reason_to_give_up == "no room"


def test_a_leaving_worker_is_ended_when_empty_and_the_last_one_after_its_grace():
    rig = Rig()
    rig.router.submit(Request((1,), 5), Timeline(0))
    rig.tell(A, Leaving())
    assert rig.wait(0.25) == [(End, A), (Launch, A)]
    rig.tell(B, Leaving())
    assert rig.wait(24.75, beating=[B]) == [] and rig.states == ["starting", "draining"]
    assert rig.wait(0.25) == [(End, B), (Launch, B)] and rig.router.unplaced == 1


def test_workers_come_and_go_with_their_nodes():
    rig = Rig()
    rig.supervisor.follow(rig.supervisor.layout.with_nodes(NODES[::2]), rig.now)
    assert rig.wait(0.25) == [(End, B), (Launch, B)] and rig.supervisor.slot_states[B].slot.node == NODES[2]
    rig.supervisor.follow(rig.supervisor.layout.with_nodes([]), rig.now)
    assert rig.wait(1) == [(End, A), (End, B)] and rig.states == []
    assert rig.said[-1] == "waiting for a free node with a CPU for 1 colocated worker(s)"


def test_an_elastic_cluster_waits_for_nodes_only_while_it_wants_them_and_sheds_its_idlest_worker():
    rig = Rig(nodes=1, topology=TopologyConfig(max_workers=3))
    assert rig.states == ["ready", "off", "off"] and not any("waiting" in text for text in rig.said)
    rig.supervisor.resize(2)
    assert (
        rig.wait(1) == [] and rig.said[-1] == "waiting for a free node with a CPU for 1 colocated worker(s)"
    )
    rig.supervisor.follow(rig.supervisor.layout.with_nodes(NODES), rig.now)
    assert rig.wait(0.25) == [(Launch, B)]
    rig.router.submit(Request((1,), 5), Timeline(0))
    rig.tell(B, Hello(2), READY)
    rig.supervisor.resize(1)
    assert rig.wait(1) == [(End, B)] and rig.states == ["ready", "off", "off"]
    assert not rig.router.totals.resumes and not rig.router.totals.restarts.total()


def test_a_replacement_has_the_role_that_its_worker_had_last():
    rig = Rig(topology=TopologyConfig())
    rig.router.set_role("decode-0", "prefill")
    rig.supervisor.closed("decode-0", rig.now)
    rig.wait(0.25)
    rig.tell("decode-0", Hello(2), READY)
    assert rig.router.workers["decode-0"].role == "prefill"


def test_an_operator_cannot_drain_the_last_worker_or_change_fixed_roles():
    rig = Rig()
    admin = Admin(rig.supervisor, RoleBalancer(rig.router), None)
    with pytest.raises(NotNowError, match="--mode colocated was given"):
        admin.set_role(A, "prefill", 0)
    admin.drain_worker(A, rig.now)
    with pytest.raises(NotNowError, match="only worker"):
        admin.drain_worker(B, rig.now)
    assert rig.wait(1) == [(End, A)]
    admin.add_worker()
    assert rig.wait(1) == [(Launch, A)]


def test_removing_a_drained_workers_node_costs_no_other_worker():
    rig = Rig(nodes=3)
    Admin(rig.supervisor, RoleBalancer(rig.router), None).drain_worker(A, rig.now)
    assert rig.wait(1) == [(End, A)]
    rig.supervisor.follow(rig.supervisor.layout.with_nodes(NODES[1:]), rig.now)
    assert rig.wait(1) == [] and rig.states == ["ready", "ready"]


def roll(rig, rollout, fails=lambda slot_state: False):
    """Runs an update to its end, and returns the launches, each with its revision."""
    launches = []
    for _ in range(100):
        rollout.tick(rig.now)
        for order, worker_id in rig.wait(0.25, beating=list(rig.router.workers)):
            if order is Launch:
                slot_state = rig.supervisor.slot_states[worker_id]
                launches.append((worker_id, slot_state.revision))
                rig.tell(worker_id, Hello(1), StartFailed("no") if fails(slot_state) else READY)
        workers = rig.router.workers
        assert sum(each.is_open for each in workers.values()) >= len(rig.states) - 1
        for link in rig.router.links._open.values():
            assert workers[link.sender].revision == workers[link.receiver].revision
    return launches


def test_an_update_takes_one_worker_at_a_time_and_links_only_like_revisions():
    rig = Rig(3, topology=TopologyConfig("disaggregated"))
    (rollout := Rollout(rig.supervisor)).begin(1)
    assert roll(rig, rollout) == [(worker_id, 1) for worker_id in rig.supervisor.slot_states]
    assert rollout.state == "complete" and len(rig.router.links._open) == 2
    assert not rig.supervisor.deaths and not rig.router.totals.restarts.total()


def test_an_update_that_does_not_start_somewhere_is_undone_everywhere():
    rig = Rig(3)
    (rollout := Rollout(rig.supervisor)).begin(1)
    launches = roll(rig, rollout, fails=lambda each: (each.slot.worker_id, each.revision) == (B, 1))
    assert launches == [(A, 1), (B, 1), (B, 0), (A, 0)]
    assert (rollout.state, rollout.error, rig.states) == ("rolled_back", "no", ["ready"] * 3)
