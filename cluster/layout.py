"""Decides the mode, and which worker runs on which node, as nodes come and go. Pure."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import count
from typing import Literal

from cluster.messages import Role
from engine.errors import SetupError

Mode = Literal["colocated", "disaggregated"]

ROLE_LABEL = "twinpool/role"  # A Ray node label: the pool that the node is meant for.
# Each link takes device memory, so a worker has no more unless some peer would be left with none.
MAX_LINKS = 8
_POOLS: tuple[Role, ...] = ("prefill", "decode")


class NoNodeError(SetupError):
    """No node can hold a worker. On a Ray cluster one may still arrive."""


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cores: int
    gpus: int
    is_here: bool  # The front end runs on it.
    label: str = ""


@dataclass(frozen=True)
class Wishes:
    mode: Literal["auto", "colocated", "disaggregated"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    workers: int | None = None
    prefill_workers: int | None = None
    decode_workers: int | None = None
    min_workers: int | None = None
    max_workers: int | None = None

    @property
    def count(self) -> int | None:
        """How many workers to start with, if the settings say."""
        if self.max_workers and not (self.workers or self.prefill_workers or self.decode_workers):
            return self.min_workers or 1
        if self.workers or not (self.prefill_workers or self.decode_workers):
            return self.workers
        return (self.prefill_workers or 1) + (self.decode_workers or 1)


@dataclass(frozen=True)
class Seat:
    worker_id: str
    role: Role
    node: Node | None  # None while it waits for one.


@dataclass(frozen=True)
class Layout:
    mode: Mode
    reason: str
    device: Literal["cpu", "cuda"]
    seats: tuple[Seat, ...]
    fills: bool = False  # There is a seat for each GPU, or else for each node, whichever nodes there are.
    labelled: bool = False  # Only labelled nodes are used.
    seats_per_place: int = 1  # How many workers may share a GPU, or a node that has none.
    why_fixed: str = ""  # Without a reason, roles may change, and any worker may do either phase.
    spare_seats: int = 0  # That many start empty.

    @property
    def adaptive(self) -> bool:
        return not self.why_fixed

    @property
    def nodes(self) -> Counter[Node]:
        return Counter(seat.node for seat in self.seats if seat.node)

    def workers_on_gpu(self, node: Node) -> int:
        return -(-self.nodes[node] // node.gpus) if self.device == "cuda" else 1

    def built_as(self, seat: Seat) -> Role:
        """The role that the worker derives its limits for."""
        return "colocated" if self.adaptive else seat.role

    def links_of(self, seat: Seat) -> int:
        """The most links that the worker may have. It sets memory aside for them."""
        if self.adaptive:
            return MAX_LINKS if self.fills else min(MAX_LINKS, len(self.seats) - 1)
        if seat.role == "colocated":
            return 0
        peers = sum(other.role != seat.role for other in self.seats)
        enough = max(MAX_LINKS, -(-peers // (len(self.seats) - peers)))
        return enough if self.fills else min(peers, enough)

    def lacking(self, workers: int | None = None) -> list[str]:
        """What it would take to have every worker that was asked for, and both pools."""
        spare = len(self.seats) - (len(self.seats) if workers is None else workers)
        waiting = Counter([seat.role for seat in self.seats if not seat.node][::-1][spare:][::-1])
        if self.fills:
            roles = _POOLS if self.mode == "disaggregated" else ("colocated",)
            waiting.update(role for role in roles if all(seat.role != role for seat in self.seats))
        place = "a free GPU" if self.device == "cuda" else "a free node with a CPU"
        return [
            f"{place} for {missing} {role} worker(s)"
            + (
                f", labelled {ROLE_LABEL}={role}"
                if self.labelled and role in _POOLS and not self.spare_seats
                else ""
            )
            for role, missing in waiting.items()
        ]

    def on(self, nodes: list[Node]) -> "Layout":
        """The layout once `nodes` are the living ones. No worker moves off a node that is still there."""
        alive = {node.id for node in nodes}
        seats = [
            seat if seat.node and seat.node.id in alive else replace(seat, node=None) for seat in self.seats
        ]
        if self.fills:
            seats = [seat for seat in seats if seat.node]
        taken = Counter(seat.node.id for seat in seats if seat.node)
        for node in _usable(nodes, self.device == "cuda", self.labelled):
            places = node.gpus if self.device == "cuda" else 1
            # Workers divide a node when they start, so nobody squeezes in beside them later.
            free = places - taken[node.id] if taken[node.id] or self.fills else places * self.seats_per_place
            for _ in range(free):
                if self.fills:
                    seats.append(_new_seat(self._role_for(node, seats), node, seats))
                elif seat := next((each for each in seats if not each.node and self._fits(each, node)), None):
                    seats[seats.index(seat)] = replace(seat, node=node)
        return replace(self, seats=tuple(seats))

    def _fits(self, seat: Seat, node: Node) -> bool:
        return not self.labelled or bool(self.spare_seats) or seat.role in ("colocated", node.label)

    def _role_for(self, node: Node, seats: list[Seat]) -> Role:
        if self.mode == "colocated":
            return "colocated"
        sizes = Counter(seat.role for seat in seats)
        is_prefill = node.label == "prefill" if node.label in _POOLS else sizes["prefill"] < sizes["decode"]
        return "prefill" if is_prefill else "decode"


def plan_layout(wishes: Wishes, nodes: list[Node], fill: bool) -> Layout:
    """With `fill`, an unstated count is a worker for each GPU, or else for each node."""
    labelled = any(node.label in _POOLS for node in nodes)
    has_gpus = bool(_usable(nodes, on_gpus=True, labelled=labelled))
    on_gpus = wishes.device == "cuda" or (wishes.device == "auto" and has_gpus)
    if not (usable := _usable(nodes, on_gpus, labelled)):
        raise NoNodeError(f"no node has a {'GPU' if on_gpus else 'CPU'} for a worker")
    # GPU workers fill a node before the next, where links are fastest. CPU workers share a node's
    # cores, so they spread.
    places = [node for node in usable for _ in range(node.gpus if on_gpus else 1)]
    least = 2 if wishes.mode == "disaggregated" else 1
    workers = wishes.count or max(len(places) if fill else 1, least)
    most = wishes.max_workers or workers
    hosts = [places[index % len(places)] for index in range(most)]
    mode, reason = _choose_mode(wishes, len(set(hosts[:workers])), labelled)
    roles = _roles(wishes, mode, workers)
    # On a cluster that can grow, a worker with no place of its own waits for a new node.
    waits = labelled or (fill and most > workers)
    seats: list[Seat] = []
    for role, node in zip(roles + roles[-1:] * (most - workers), hosts, strict=True):
        seats.append(_new_seat(role, None if waits else node, seats))
    if on_gpus and most > len(places) and not waits:
        reason += f". {most} workers share {len(places)} GPU(s), which works but is slower than one on each"
    layout = Layout(
        mode,
        reason,
        "cuda" if on_gpus else "cpu",
        tuple(seats),
        fills=fill and not wishes.count,
        labelled=labelled,
        seats_per_place=1 if waits else -(-most // len(places)),
        why_fixed="" if wishes.mode == "auto" else f"--mode {wishes.mode} was given",
        spare_seats=most - workers,
    )
    return layout.on(nodes) if waits else layout


def _usable(nodes: list[Node], on_gpus: bool, labelled: bool) -> list[Node]:
    able = [node for node in nodes if (node.gpus if on_gpus else node.cores)]
    wanted = [node for node in able if node.label in _POOLS or not labelled]
    return sorted(wanted, key=lambda node: (-node.gpus if on_gpus else 0, not node.is_here, node.address))


def _roles(wishes: Wishes, mode: Mode, workers: int) -> list[Role]:
    if mode == "colocated":
        return ["colocated"] * workers
    prefill = wishes.prefill_workers or (
        workers - wishes.decode_workers if wishes.decode_workers else workers // 2
    )
    return ["prefill" if index < prefill else "decode" for index in range(workers)]


def _new_seat(role: Role, node: Node | None, others: list[Seat]) -> Seat:
    taken = {seat.worker_id for seat in others}
    return Seat(next(name for index in count() if (name := f"{role}-{index}") not in taken), role, node)


def _choose_mode(wishes: Wishes, nodes: int, labelled: bool) -> tuple[Mode, str]:
    if wishes.mode != "auto":
        return wishes.mode, f"--mode {wishes.mode} was given"
    if labelled and wishes.count != 1:
        return "disaggregated", f"the nodes are labelled for pools, with {ROLE_LABEL}"
    if nodes > 1:
        return "disaggregated", f"the workers span {nodes} nodes, so each phase gets workers of its own"
    reason = "the workers are on one node, where chunked prefill keeps streams smooth with no KV transfer"
    if wishes.prefill_workers or wishes.decode_workers:
        reason += "; for pools of the sizes given, pass --mode disaggregated"
    return "colocated", reason
