import pytest

from cluster.errors import NotNowError
from cluster.protocol.messages import Submit
from cluster.routing.router import Router
from cluster.timeline import Timeline
from engine.models.adapters.weights import AdapterWeights, InstallAdapterLayer
from engine.scheduling.request import Request
from tests.cluster.routing.test_router import member, sent


def add(router, name):
    router.adapters.add(name, name, AdapterWeights((b"first", b"second"), digest=name.encode()))
    adapter = router.adapters.by_name[name]
    return Request((1, 2), 5, adapter_slot=adapter.slot, extra_keys=(adapter.key,))


def test_a_new_worker_gets_even_a_removed_adapter_before_the_request_that_waited_for_it():
    router = Router(adapter_slots=2)
    router.submit(add(router, "a"), Timeline(0))
    router.adapters.remove("a")
    router.add_worker(member("c0"))
    *layers, last = (command for _, command in sent(router))
    assert layers == [InstallAdapterLayer(1, 0, b"first"), InstallAdapterLayer(1, 1, b"second")]
    assert isinstance(last, Submit)


def test_a_slot_is_reused_only_after_its_requests_and_a_late_one_is_turned_away():
    router = Router(adapter_slots=1)
    old = add(router, "a")
    handle = router.submit(old, Timeline(0))
    router.adapters.remove("a")
    with pytest.raises(NotNowError, match="all 1 slots"):
        add(router, "b")
    router.cancel(handle)
    assert router.adapters.can_serve(old)
    assert router.adapters.can_serve(add(router, "b")) and not router.adapters.can_serve(old)
