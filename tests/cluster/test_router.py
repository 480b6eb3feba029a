from cluster.messages import Cancel, Ready, Reserve, Submit
from cluster.router import Deliver, Router, Send
from engine.scheduling.request import Request, Sample, Token
from kvtransfer.protocol import Announce, Connect, HandoffFailed, LinkDown, LinkUp, Received


def router_of(*worker_ids):
    router = Router()
    for worker_id in worker_ids:
        role = {"p": "prefill", "d": "decode", "c": "colocated"}[worker_id[0]]
        router.add_worker(worker_id, role, Ready(1, 1, "", 0, ""))
    confirm_links(router)
    return router


def confirm_links(router):
    for worker_id, command in sent(router):
        assert isinstance(command, Connect)
        router.handle(worker_id, LinkUp(command.link_id), 0)


def sent(router):
    return [(each.worker_id, each.command) for each in router.drain() if isinstance(each, Send)]


def place(router, length, max_tokens=5):
    router.submit(Request((1,) * length, max_tokens))
    return dict(sent(router))


def test_a_burst_is_spread_by_tokens():
    router = router_of("c0", "c1")
    assert [[*place(router, length)] for length in (100, 10, 10, 90, 10)] == [
        ["c0"],
        ["c1"],
        ["c1"],
        ["c1"],
        ["c0"],
    ]


def test_each_pool_is_balanced_and_prefill_load_ends_with_the_transfer():
    router = router_of("p0", "p1", "d0", "d1")
    first, second = place(router, 100), place(router, 10)
    assert isinstance(first["d0"], Reserve) and first["d0"].link_id == first["p0"].link_id
    assert [*second] == ["d1", "p1"]
    router.handle("d0", Received(first["d0"].request.id, 64), 0)
    assert [*place(router, 10)] == ["d1", "p0"]
    assert (router.transfers.completed, router.transfers.bytes) == (1, 64)


def test_one_token_needs_no_decode_worker():
    placed = place(router_of("p0", "d0"), 10, max_tokens=1)
    assert [*placed] == ["p0"] and placed["p0"].link_id is None


def test_a_failed_hand_off_is_recomputed_with_the_token_already_sent():
    router = router_of("p0", "d0")
    old = place(router, 10)["p0"].request
    router.handle("p0", Token(old.id, Sample(42)), 0)
    router.handle("p0", HandoffFailed(old.id, "reasons"), 0)
    *cancels, (worker_id, submit) = sent(router)
    assert sorted(cancels) == [("d0", Cancel(old.id)), ("p0", Cancel(old.id))]
    assert (worker_id, submit.link_id, submit.request.output) == ("d0", None, (42,))
    assert submit.request.id != old.id and submit.request.arrival == old.arrival
    router.handle("d0", HandoffFailed(old.id, "the same, from the other end"), 0)
    router.handle("d0", Token(old.id, Sample(43)), 0)
    assert router.drain() == [] and router.transfers.failed == 1


def test_an_announcement_is_passed_on_after_its_request_has_gone():
    router = router_of("p0", "d0")
    submit = place(router, 10)["p0"]
    router.cancel(submit.request.arrival)
    router.drain()
    router.handle("p0", announce := Announce(submit.request.id, submit.link_id, 1, 0), 0)
    assert sent(router) == [("d0", announce)]


def test_a_cut_link_is_bypassed_then_replaced_under_a_new_id():
    router = router_of("p0", "d0")
    old = place(router, 10)["p0"].link_id
    router.handle("d0", LinkDown(old, "reasons"), 0)
    router.drain()
    assert [type(command) for command in place(router, 10).values()] == [Submit]
    assert router.transfers.failed == 2
    router.links.reconnect(5)
    confirm_links(router)
    assert place(router, 10)["p0"].link_id not in (old, None)


def test_one_pool_does_both_phases_and_with_no_worker_requests_fail():
    router = router_of("p0", "d0")
    handle = place(router, 10)["p0"].request.arrival
    router.remove_worker("d0")
    worker_id, submit = sent(router)[-1]
    assert (worker_id, submit.link_id) == ("p0", None)
    router.remove_worker("p0")
    assert router.drain() == [Deliver(handle, None)]
