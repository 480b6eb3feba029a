"""Decides the mode, and which worker runs on which node, as nodes come and go. Pure."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import count

from cluster.protocol.messages import Role
from cluster.snapshot import Mode
from cluster.topology import TopologyConfig
from engine.distributed.parallel import Parallel
from engine.errors import SetupError
from engine.platforms.accelerators import ACCELERATORS, DeviceName

ROLE_LABEL = "twinpool/role"  # A Ray node label: the pool that the node is meant for.
# Each link takes device memory, so a worker has no more than this unless some peer would be left with none.
MAX_LINKS = 8
_POOLS: tuple[Role, ...] = ("prefill", "decode")


class NoNodeError(SetupError):
    """No node can run a worker. On a Ray cluster one may still join."""


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cores: int
    gpus: int
    is_here: bool  # The front end runs on it.
    label: str = ""  # Its `ROLE_LABEL`.
    accelerator: DeviceName = "cuda"  # The kind that `gpus` counts, as far as its launcher can tell.

    def can_run(self, device: DeviceName) -> bool:
        """Ray cannot always tell whose a GPU is, so kinds that it counts as one resource all pass."""
        if device == "cpu":
            return bool(self.cores)
        same_resource = ACCELERATORS[self.accelerator].ray_resource == ACCELERATORS[device].ray_resource
        return bool(self.gpus) and same_resource


@dataclass(frozen=True)
class WorkerSlot:
    """A position for one worker. A worker that dies is replaced in its slot, under the same id."""

    worker_id: str
    initial_role: Role  # The router has the present one.
    parallel: Parallel
    # For each equal run of its ranks: a pipeline stage, or a GPU if a stage may span nodes. Empty while the
    # slot waits for nodes.
    stage_nodes: tuple[Node, ...] = ()

    @property
    def node(self) -> Node | None:
        """The leader rank's node."""
        return self.rank_nodes[self.parallel.leader] if self.stage_nodes else None

    @property
    def rank_nodes(self) -> list[Node]:
        return [
            node for node in self.stage_nodes for _ in range(self.parallel.ranks // len(self.stage_nodes))
        ]


@dataclass(frozen=True)
class Layout:
    """The worker slots and their nodes. Here a "device" is one GPU, or a whole node when on CPUs."""

    mode: Mode
    reason: str  # Why this mode, for the log.
    device: DeviceName
    slots: tuple[WorkerSlot, ...]
    topology: TopologyConfig = field(default_factory=TopologyConfig)
    fills_nodes: bool = False  # Slots come and go with the nodes, so that every device is used.
    labelled: bool = False  # Only nodes with a `ROLE_LABEL` are used.
    workers_per_device: int = 1
    why_fixed: str = ""  # Why roles cannot change. If it is empty they can.
    spare_slots: int = 0  # How many slots start without a worker.

    @property
    def adaptive(self) -> bool:
        """Whether roles may change, and any worker may run either phase."""
        return not self.why_fixed

    @property
    def on_gpus(self) -> bool:
        return self.device != "cpu"

    @property
    def ranks_by_node(self) -> Counter[Node]:
        return Counter(node for slot in self.slots for node in slot.rank_nodes)

    def ranks_on_gpu(self, node: Node) -> int:
        return math.ceil(self.ranks_by_node[node] / node.gpus) if self.on_gpus else 1

    def role_for_limits(self, slot: WorkerSlot) -> Role:
        """The role that the worker derives its limits for. If roles may change, that is both phases."""
        return "colocated" if self.adaptive else slot.initial_role

    def max_links(self, slot: WorkerSlot) -> int:
        """The most links that the worker may have. It sets memory aside for them."""
        if self.adaptive:
            return MAX_LINKS if self.fills_nodes else min(MAX_LINKS, len(self.slots) - 1)
        if slot.initial_role == "colocated":
            return 0
        peers = sum(other.initial_role != slot.initial_role for other in self.slots)
        own_pool = len(self.slots) - peers
        enough = max(MAX_LINKS, math.ceil(peers / own_pool))
        return enough if self.fills_nodes else min(peers, enough)

    def missing_resources(self, workers: int | None = None) -> list[str]:
        """What it would take to run that many workers and both pools, in words for the log."""
        assigned_first = sorted(self.slots, key=lambda slot: not slot.node)
        waiting = Counter(slot.initial_role for slot in assigned_first[:workers] if not slot.node)
        if self.fills_nodes:
            roles = _POOLS if self.mode == "disaggregated" else ("colocated",)
            needed = roles[-1:] if self.adaptive else roles  # The role balancer can make a prefill pool.
            present = {slot.initial_role for slot in self.slots}
            waiting.update(role for role in needed if role not in present)
        return [self._describe_need(role, missing) for role, missing in waiting.items()]

    def with_nodes(self, nodes: list[Node]) -> "Layout":
        """The layout when `nodes` are the live ones. A slot keeps its nodes as long as all of them live."""
        alive = {node.id for node in nodes}
        slots = [
            slot if alive >= {node.id for node in slot.stage_nodes} else replace(slot, stage_nodes=())
            for slot in self.slots
        ]
        free = self._free_devices(nodes, slots)
        if not self.fills_nodes:
            slots = [slot if slot.node else self._assign_nodes(slot, free) for slot in slots]
            return replace(self, slots=tuple(slots))
        slots = [slot for slot in slots if slot.node]
        for node in free:
            while free[node] > 0:
                slot = _new_slot(self._role_for(node, slots), self.topology, slots)
                slot = self._assign_nodes(slot, free, preferred=node)
                if not slot.node:
                    break
                slots.append(slot)
        return replace(self, slots=tuple(slots))

    def packed_onto(self, nodes: list[Node]) -> "Layout":
        """Assigns nodes to every slot, with several workers to a device if need be."""
        free = {node: self._devices(node) for node in nodes}
        slots: list[WorkerSlot] = []
        workers_per_device = 1
        for slot in self.slots:
            while not (assigned := self._assign_nodes(slot, free)).node:
                free = {node: left + self._devices(node) for node, left in free.items()}
                workers_per_device += 1
            slots.append(assigned)
        return replace(self, slots=tuple(slots), workers_per_device=workers_per_device)

    def _free_devices(self, nodes: list[Node], slots: list[WorkerSlot]) -> dict[Node, int]:
        taken: Counter[str] = Counter()
        for slot in slots:
            for node in slot.stage_nodes:
                taken[node.id] += self._devices_per_stage(slot)
        free = {}
        for node in _usable(nodes, self.device, self.labelled):
            # Workers divide a node's memory when they start, so only an empty node can be shared anew.
            may_share = not taken[node.id] and not self.fills_nodes
            free[node] = self._devices(node) * (self.workers_per_device if may_share else 1) - taken[node.id]
        return free

    def _assign_nodes(
        self, slot: WorkerSlot, free: dict[Node, int], preferred: Node | None = None
    ) -> WorkerSlot:
        """Takes devices from `free` for all of the slot's pipeline stages, or for none.

        GPU workers fill one node before the next, since links are fastest within one. CPU workers spread.
        """
        width = self._devices_per_stage(slot)
        in_order = sorted(free, key=lambda node: node != preferred)
        room = [node for node in in_order if self._fits(slot, node) for _ in range(free[node] // width)]
        runs = slot.parallel.ranks // width if self.on_gpus else slot.parallel.pipeline
        if len(room) < runs:
            return slot
        if slot.parallel.is_wide:  # A node that holds it whole comes first, and otherwise the emptiest.
            room.sort(key=lambda node: -min(free[node], runs))
        stage_nodes = room[:runs]
        for node in stage_nodes:
            free[node] -= width
        return replace(slot, stage_nodes=tuple(stage_nodes))

    def _devices(self, node: Node) -> int:
        return node.gpus if self.on_gpus else 1

    def _devices_per_stage(self, slot: WorkerSlot) -> int:
        """How many must be on one node together."""
        return slot.parallel.tensor if self.on_gpus and not slot.parallel.is_wide else 1

    def _describe_need(self, role: Role, workers: int) -> str:
        parallel = self.topology.parallel(role)
        if not self.on_gpus:
            need = "a free node with a CPU"
        elif parallel.tensor == 1:
            need = "a free GPU"
        else:
            need = f"{parallel.tensor} free GPUs{'' if parallel.is_wide else ' on one node'}"
        if parallel.pipeline > 1:
            need += f", for each of {parallel.pipeline} stages,"
        need += f" for {workers} {role} worker(s)"
        if self.labelled and role in _POOLS and not self.spare_slots:
            need += f", labelled {ROLE_LABEL}={role}"
        return need

    def _fits(self, slot: WorkerSlot, node: Node) -> bool:
        return not self.labelled or bool(self.spare_slots) or slot.initial_role in ("colocated", node.label)

    def _role_for(self, node: Node, slots: list[WorkerSlot]) -> Role:
        if self.mode == "colocated":
            return "colocated"
        sizes = Counter(slot.initial_role for slot in slots)
        is_prefill = node.label == "prefill" if node.label in _POOLS else sizes["prefill"] < sizes["decode"]
        return "prefill" if is_prefill else "decode"


def _no_node_message(device: DeviceName) -> str:
    if device == "cpu":
        return "no node has a CPU for a worker"
    kind = ACCELERATORS[device]
    needed = "an NPU" if device == "npu" else "a GPU"
    return f"no node has {needed} for a worker; --device {device} needs an {kind.title} and {kind.software}"


def plan_layout(topology: TopologyConfig, nodes: list[Node], fill: bool) -> Layout:
    """The layout to start with. With `fill` and no count in the settings, every device gets a worker."""
    labelled = any(node.label in _POOLS for node in nodes)
    device = _choose_device(topology, nodes, labelled)
    usable = _usable(nodes, device, labelled)
    if not usable:
        raise NoNodeError(_no_node_message(device))
    fewest = 2 if topology.mode == "disaggregated" or topology.shapes_differ else 1
    workers = topology.count or max(_most_workers(topology, usable, device) if fill else 1, fewest)
    spare = (topology.max_workers or workers) - workers

    def unassigned(mode: Mode, reason: str, spare_slots: int) -> Layout:
        roles = _initial_roles(topology, mode, workers)
        slots: list[WorkerSlot] = []
        for role in roles + roles[-1:] * spare_slots:
            slots.append(_new_slot(role, topology, slots))
        return Layout(
            mode=mode,
            reason=reason,
            device=device,
            slots=tuple(slots),
            topology=topology,
            fills_nodes=fill and not topology.count,
            labelled=labelled,
            why_fixed="" if topology.mode == "auto" and not topology.shapes_differ else reason,
            spare_slots=spare_slots,
        )

    spanned = len(unassigned("colocated", "", 0).packed_onto(usable).ranks_by_node) if workers > 1 else 1
    layout = unassigned(*_choose_mode(topology, spanned, labelled), spare)
    # On a cluster that can grow, a worker with no device of its own waits for a new node.
    if labelled or (fill and spare):
        return layout.with_nodes(nodes)
    layout = layout.packed_onto(usable)
    if layout.on_gpus and layout.workers_per_device > 1:
        ranks = layout.ranks_by_node.total()
        gpus = sum(node.gpus for node in usable)
        sharing = f"{ranks} {'workers' if ranks == len(layout.slots) else 'ranks'} share {gpus} GPU(s)"
        reason = f"{layout.reason}. {sharing}, which works but is slower than one on each"
        return replace(layout, reason=reason)
    return layout


def _choose_device(topology: TopologyConfig, nodes: list[Node], labelled: bool) -> DeviceName:
    if topology.device != "auto":
        return topology.device
    counts: Counter[DeviceName] = Counter()
    for node in nodes:
        if _usable([node], node.accelerator, labelled):
            counts[node.accelerator] += node.gpus
    return max(counts, key=counts.__getitem__, default="cpu")  # The kind that there are most of.


def _most_workers(topology: TopologyConfig, nodes: list[Node], device: DeviceName) -> int:
    """The most workers that fit without sharing a device, if half are in each pool."""
    empty = Layout("disaggregated", "", device, (), topology, fills_nodes=True)
    return len(empty.with_nodes(nodes).slots)


def _usable(nodes: list[Node], device: DeviceName, labelled: bool) -> list[Node]:
    """The nodes that can run a worker, in the order in which they are filled."""
    on_gpus = device != "cpu"
    able = [node for node in nodes if node.can_run(device)]
    wanted = [node for node in able if node.label in _POOLS or not labelled]
    return sorted(wanted, key=lambda node: (-node.gpus if on_gpus else 0, not node.is_here, node.address))


def _initial_roles(topology: TopologyConfig, mode: Mode, workers: int) -> list[Role]:
    if mode == "colocated":
        return ["colocated"] * workers
    if topology.prefill_workers:
        prefill = topology.prefill_workers
    elif topology.decode_workers:
        prefill = workers - topology.decode_workers
    else:
        prefill = workers // 2
    return ["prefill" if index < prefill else "decode" for index in range(workers)]


def _new_slot(role: Role, topology: TopologyConfig, others: list[WorkerSlot]) -> WorkerSlot:
    taken = {slot.worker_id for slot in others}
    names = (f"{role}-{index}" for index in count())
    return WorkerSlot(next(name for name in names if name not in taken), role, topology.parallel(role))


def _choose_mode(topology: TopologyConfig, nodes: int, labelled: bool) -> tuple[Mode, str]:
    if topology.mode != "auto":
        return topology.mode, f"--mode {topology.mode} was given"
    if topology.shapes_differ:
        return "disaggregated", "the pools have different parallel sizes"
    if labelled and topology.count != 1:
        return "disaggregated", f"the nodes are labelled for pools, with {ROLE_LABEL}"
    if nodes > 1:
        return "disaggregated", f"the workers span {nodes} nodes, so each phase gets workers of its own"
    reason = "the workers are on one node, where chunked prefill keeps streams smooth with no KV transfer"
    if topology.prefill_workers or topology.decode_workers:
        reason += "; for pools of the sizes given, pass --mode disaggregated"
    return "colocated", reason
