import pytest

from cluster.control.layout import Node, plan_layout
from cluster.topology import TopologyConfig
from engine.errors import SetupError


def nodes(*gpus, cores=8):
    return [
        Node(f"n{index}", f"127.0.0.{index + 1}", cores, count, index == 0)
        for index, count in enumerate(gpus)
    ]


@pytest.mark.parametrize(
    ("topology", "found", "fill", "slots"),
    [
        (TopologyConfig(), nodes(4), False, "colocated-0@n0"),
        (TopologyConfig(), nodes(2), True, "colocated-0@n0 colocated-1@n0"),
        (TopologyConfig(), nodes(0, 0, 0), True, "prefill-0@n0 decode-0@n1 decode-1@n2"),
        (TopologyConfig(), nodes(0, 1, 1), True, "prefill-0@n1 decode-0@n2"),
        (TopologyConfig(workers=2), nodes(1, 2), True, "colocated-0@n1 colocated-1@n1"),
        (TopologyConfig("colocated"), nodes(1, 1), True, "colocated-0@n0 colocated-1@n1"),
        (TopologyConfig("disaggregated"), nodes(0), False, "prefill-0@n0 decode-0@n0"),
        (
            TopologyConfig("disaggregated", workers=3, decode_workers=1),
            nodes(0),
            False,
            "prefill-0@n0 prefill-1@n0 decode-0@n0",
        ),
        (
            TopologyConfig("disaggregated", decode_workers=2),
            nodes(0),
            False,
            "prefill-0@n0 decode-0@n0 decode-1@n0",
        ),
        (
            TopologyConfig(prefill_workers=1, decode_workers=1),
            nodes(0),
            False,
            "colocated-0@n0 colocated-1@n0",
        ),
        (TopologyConfig(prefill_workers=1, decode_workers=1), nodes(0, 0), True, "prefill-0@n0 decode-0@n1"),
        (TopologyConfig(device="cpu", workers=2), nodes(1), False, "colocated-0@n0 colocated-1@n0"),
    ],
)
def test_slots(topology, found, fill, slots):
    layout = plan_layout(topology, found, fill)
    assert " ".join(f"{slot.worker_id}@{slot.node.id}" for slot in layout.slots) == slots


def test_workers_that_outnumber_the_gpus_share_them():
    layout = plan_layout(TopologyConfig("disaggregated", workers=3), found := nodes(2), False)
    assert layout.ranks_on_gpu(found[0]) == 2 and "3 workers share 2 GPU(s)" in layout.reason


def test_auto_says_why():
    assert "on one node" in plan_layout(TopologyConfig(), nodes(2), True).reason
    assert "span 2 nodes" in plan_layout(TopologyConfig(), nodes(1, 1), True).reason
    assert (
        "pass --mode disaggregated" in plan_layout(TopologyConfig(prefill_workers=1), nodes(0), False).reason
    )


@pytest.mark.parametrize(
    ("topology", "found", "cause"),
    [
        (TopologyConfig(device="cuda"), nodes(0), "no node has a GPU"),
        (TopologyConfig(), nodes(0, cores=0), "no node has a CPU"),
    ],
)
def test_what_cannot_be_placed_is_refused(topology, found, cause):
    with pytest.raises(SetupError, match=cause):
        plan_layout(topology, found, False)


def labelled(*labels, gpus=0):
    return [Node(f"n{index}", f"10.0.0.{index}", 8, gpus, False, label) for index, label in enumerate(labels)]


def slots(layout):
    return " ".join(f"{slot.worker_id}@{slot.node and slot.node.id}" for slot in layout.slots)


def test_labels_decide_the_pools_and_the_slots_follow_the_nodes():
    found = labelled("", "decode", "prefill", "decode", gpus=2)
    layout = plan_layout(TopologyConfig("disaggregated"), found[:2], True)
    assert plan_layout(TopologyConfig(), found[:2], True).slots == layout.slots
    assert (layout.mode, slots(layout)) == ("disaggregated", "decode-0@n1 decode-1@n1")
    assert layout.missing_resources() == [
        "a free GPU for 1 prefill worker(s), labelled twinpool/role=prefill"
    ]
    layout = layout.with_nodes(found)
    assert slots(layout) == "decode-0@n1 decode-1@n1 prefill-0@n2 prefill-1@n2 decode-2@n3 decode-3@n3"
    assert layout.with_nodes(found) == layout and not layout.missing_resources()
    assert slots(layout.with_nodes(found[2:])) == "prefill-0@n2 prefill-1@n2 decode-2@n3 decode-3@n3"


def test_stated_pools_wait_for_nodes_of_their_own():
    found = labelled("prefill", "prefill", "decode", "decode")
    layout = plan_layout(TopologyConfig(decode_workers=2), found[:3], True)
    assert slots(layout) == "prefill-0@n0 decode-0@n2 decode-1@None"
    assert layout.missing_resources() == [
        "a free node with a CPU for 1 decode worker(s), labelled twinpool/role=decode"
    ]
    assert slots(layout.with_nodes(found[1:])) == "prefill-0@n1 decode-0@n2 decode-1@n3"


def test_without_labels_a_late_node_keeps_the_mode_and_evens_the_pools():
    assert (
        slots(plan_layout(TopologyConfig(), nodes(0), True).with_nodes(nodes(0, 0)))
        == "colocated-0@n0 colocated-1@n1"
    )
    layout = plan_layout(TopologyConfig(), nodes(0, 0), True).with_nodes(nodes(0, 0, 0, 0))
    assert slots(layout) == "prefill-0@n0 decode-0@n1 decode-1@n2 prefill-1@n3"


def test_workers_that_shared_a_lost_node_share_its_successor():
    layout = plan_layout(
        TopologyConfig("colocated", workers=4), (found := nodes(0, 0, 0))[:2], True
    ).with_nodes(found[:1])
    assert slots(layout) == "colocated-0@n0 colocated-1@None colocated-2@n0 colocated-3@None"
    assert (
        slots(layout.with_nodes(found[::2])) == "colocated-0@n0 colocated-1@n2 colocated-2@n0 colocated-3@n2"
    )


def test_links_are_capped_unless_a_peer_would_have_none():
    for (prefill, decode), links in {(2, 3): (3, 2), (64, 64): (8, 8), (1, 20): (20, 1)}.items():
        topology = TopologyConfig("disaggregated", prefill_workers=prefill, decode_workers=decode)
        layout = plan_layout(topology, nodes(0), False)
        assert (layout.max_links(layout.slots[0]), layout.max_links(layout.slots[-1])) == links


def stages(layout):
    return " ".join(
        f"{slot.worker_id}@{'+'.join(node.id for node in slot.stage_nodes)}" for slot in layout.slots
    )


@pytest.mark.parametrize(
    ("sizes", "found", "expected"),
    [
        ({"tensor_parallel_size": 4}, nodes(8), "colocated-0@n0 colocated-1@n0"),
        ({"tensor_parallel_size": 8, "pipeline_parallel_size": 2}, nodes(8, 8), "colocated-0@n0+n1"),
        ({"tensor_parallel_size": 2}, nodes(3, 3), "prefill-0@n0 decode-0@n1"),
        (
            {"prefill_pipeline_parallel_size": 2, "decode_tensor_parallel_size": 4},
            nodes(6),
            "prefill-0@n0+n0 decode-0@n0",
        ),
        ({"pipeline_parallel_size": 2, "tensor_parallel_size": 2}, nodes(0, 0), "colocated-0@n0+n1"),
    ],
)
def test_a_stage_is_on_one_node_and_no_gpu_is_shared_unasked(sizes, found, expected):
    layout = plan_layout(TopologyConfig(**sizes), found, True)
    assert stages(layout) == expected and layout.adaptive == ("decode_tensor_parallel_size" not in sizes)
    assert layout.with_nodes(found) == layout and all(
        layout.ranks_on_gpu(node) == 1 for node in layout.ranks_by_node
    )


def test_a_pipeline_that_loses_one_node_waits_for_another():
    found = nodes(4, 4, 4)
    layout = plan_layout(
        TopologyConfig(workers=1, tensor_parallel_size=4, pipeline_parallel_size=2), found[:2], True
    ).with_nodes(found[1:2])
    assert layout.missing_resources() == [
        "4 free GPUs on one node, for each of 2 stages, for 1 colocated worker(s)"
    ]
    assert stages(layout.with_nodes(found[1:])) == "colocated-0@n1+n2"


def test_a_worker_laid_out_for_its_experts_spans_nodes_unless_one_holds_it():
    def spans(ranks, found):
        topology = TopologyConfig(
            "colocated", workers=1, tensor_parallel_size=ranks, enable_expert_parallel=True
        )
        (slot,) = plan_layout(topology, found, fill=False).slots
        return [node.id for node in slot.rank_nodes]

    assert spans(4, nodes(2, 4)) == ["n1"] * 4
    assert spans(16, nodes(8, 8)) == ["n0"] * 8 + ["n1"] * 8
