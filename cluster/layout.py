"""Decides the mode, and which worker runs on which node. Pure."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from cluster.messages import Role
from engine.errors import SetupError

Mode = Literal["colocated", "disaggregated"]


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cores: int
    gpus: int
    is_here: bool  # The front end runs on it.


@dataclass(frozen=True)
class Wishes:
    mode: Literal["auto", "colocated", "disaggregated"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    workers: int | None = None
    prefill_workers: int | None = None
    decode_workers: int | None = None

    @property
    def count(self) -> int | None:
        """How many workers were asked for, if the settings say."""
        if self.workers or not (self.prefill_workers or self.decode_workers):
            return self.workers
        return (self.prefill_workers or 1) + (self.decode_workers or 1)


@dataclass(frozen=True)
class Seat:
    worker_id: str
    role: Role
    node: Node


@dataclass(frozen=True)
class Layout:
    mode: Mode
    reason: str
    device: Literal["cpu", "cuda"]
    seats: tuple[Seat, ...]

    @property
    def nodes(self) -> Counter[Node]:
        return Counter(seat.node for seat in self.seats)

    def workers_on_gpu(self, node: Node) -> int:
        return -(-self.nodes[node] // node.gpus) if self.device == "cuda" else 1

    def links_of(self, seat: Seat) -> int:
        return sum(other.role != seat.role for other in self.seats)


def plan_layout(wishes: Wishes, nodes: list[Node], fill: bool) -> Layout:
    """With `fill`, an unstated count is a worker for each GPU, or else for each node."""
    on_gpus = wishes.device == "cuda" or (wishes.device == "auto" and any(node.gpus for node in nodes))
    usable = [node for node in nodes if (node.gpus if on_gpus else node.cores)]
    usable.sort(key=lambda node: (-node.gpus if on_gpus else 0, not node.is_here, node.address))
    if not usable:
        raise SetupError(f"no node has a {'GPU' if on_gpus else 'CPU'} for a worker")
    # GPU workers fill a node before the next, where links are fastest. CPU workers share a node's
    # cores, so they spread.
    places = [node for node in usable for _ in range(node.gpus if on_gpus else 1)]
    count = wishes.count or max(len(places) if fill else 1, 2 if wishes.mode == "disaggregated" else 1)
    hosts = [places[index % len(places)] for index in range(count)]
    mode, reason = _choose_mode(wishes, len(set(hosts)))
    if on_gpus and count > len(places):
        reason += f". {count} workers share {len(places)} GPU(s), which works but is slower than one on each"
    roles: list[Role] = ["colocated"] * count
    if mode == "disaggregated":
        prefill = wishes.prefill_workers or (
            count - wishes.decode_workers if wishes.decode_workers else count // 2
        )
        roles = ["prefill" if index < prefill else "decode" for index in range(count)]
    seats = tuple(
        Seat(f"{role}-{roles[:index].count(role)}", role, node)
        for index, (role, node) in enumerate(zip(roles, hosts, strict=True))
    )
    return Layout(mode, reason, "cuda" if on_gpus else "cpu", seats)


def _choose_mode(wishes: Wishes, nodes: int) -> tuple[Mode, str]:
    if wishes.mode != "auto":
        return wishes.mode, f"--mode {wishes.mode} was given"
    if nodes > 1:
        return "disaggregated", f"the workers span {nodes} nodes, so each phase gets workers of its own"
    reason = "the workers are on one node, where chunked prefill keeps streams smooth with no KV transfer"
    if wishes.prefill_workers or wishes.decode_workers:
        reason += "; for pools of the sizes given, pass --mode disaggregated"
    return "colocated", reason
