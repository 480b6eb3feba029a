"""Starts workers and ends them. A launcher is never on the path of a token."""

from typing import Protocol

from cluster.control.layout import Node
from cluster.protocol.worker_config import WorkerConfig


class Launcher(Protocol):
    """Runs workers' ranks on nodes. Its methods may block, and are called from one thread at a time."""

    nodes_may_change: bool

    def nodes(self) -> list[Node]: ...

    def launch(self, ranks: list[tuple[WorkerConfig, Node]]) -> None:
        """Starts all the ranks of one worker, each on its node."""

    def ask_for(self, bundles: list[dict[str, int]]) -> None:
        """Asks for enough nodes that these resources fit, where nodes can be had."""

    def exit_reason(self, worker_id: str) -> str | None:
        """Why one of the worker's ranks has ended, or None if none has."""

    def end(self, worker_id: str) -> None:
        """Kills the worker, even a frozen one, so that its id and its device can be used again."""

    def end_all(self) -> None:
        """Kills every worker, those of an earlier launcher too."""

    def save(self, key: str, record: bytes) -> None:
        """Keeps a record for as long as the workers could last."""

    def load(self, key: str) -> bytes:
        """Empty if there is no such record."""

    def close(self) -> None:
        """Ends all that the launcher started, unless it is for the next one to adopt. May be called twice."""


def address_of_node(launcher: Launcher, node: Node) -> str:
    """Where processes on the node listen."""
    return node.address if launcher.nodes_may_change else "127.0.0.1"
