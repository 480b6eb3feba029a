import pytest

from cluster.layout import Node, Wishes, plan_layout
from engine.errors import SetupError


def nodes(*gpus, cores=8):
    return [
        Node(f"n{index}", f"127.0.0.{index + 1}", cores, count, index == 0)
        for index, count in enumerate(gpus)
    ]


@pytest.mark.parametrize(
    ("wishes", "found", "fill", "seats"),
    [
        (Wishes(), nodes(4), False, "colocated-0@n0"),
        (Wishes(), nodes(2), True, "colocated-0@n0 colocated-1@n0"),
        (Wishes(), nodes(0, 0, 0), True, "prefill-0@n0 decode-0@n1 decode-1@n2"),
        (Wishes(), nodes(0, 1, 1), True, "prefill-0@n1 decode-0@n2"),
        (Wishes(workers=2), nodes(1, 2), True, "colocated-0@n1 colocated-1@n1"),
        (Wishes("colocated"), nodes(1, 1), True, "colocated-0@n0 colocated-1@n1"),
        (Wishes("disaggregated"), nodes(0), False, "prefill-0@n0 decode-0@n0"),
        (
            Wishes("disaggregated", workers=3, decode_workers=1),
            nodes(0),
            False,
            "prefill-0@n0 prefill-1@n0 decode-0@n0",
        ),
        (Wishes("disaggregated", decode_workers=2), nodes(0), False, "prefill-0@n0 decode-0@n0 decode-1@n0"),
        (Wishes(prefill_workers=1, decode_workers=1), nodes(0), False, "colocated-0@n0 colocated-1@n0"),
        (Wishes(prefill_workers=1, decode_workers=1), nodes(0, 0), True, "prefill-0@n0 decode-0@n1"),
        (Wishes(device="cpu", workers=2), nodes(1), False, "colocated-0@n0 colocated-1@n0"),
    ],
)
def test_seats(wishes, found, fill, seats):
    layout = plan_layout(wishes, found, fill)
    assert " ".join(f"{seat.worker_id}@{seat.node.id}" for seat in layout.seats) == seats


def test_workers_that_outnumber_the_gpus_share_them():
    layout = plan_layout(Wishes("disaggregated", workers=3), found := nodes(2), False)
    assert layout.workers_on_gpu(found[0]) == 2 and "3 workers share 2 GPU(s)" in layout.reason


def test_auto_says_why():
    assert "on one node" in plan_layout(Wishes(), nodes(2), True).reason
    assert "span 2 nodes" in plan_layout(Wishes(), nodes(1, 1), True).reason
    assert "pass --mode disaggregated" in plan_layout(Wishes(prefill_workers=1), nodes(0), False).reason


@pytest.mark.parametrize(
    ("wishes", "found", "cause"),
    [
        (Wishes(device="cuda"), nodes(0), "no node has a GPU"),
        (Wishes(), nodes(0, cores=0), "no node has a CPU"),
    ],
)
def test_what_cannot_be_placed_is_refused(wishes, found, cause):
    with pytest.raises(SetupError, match=cause):
        plan_layout(wishes, found, False)
