"""Starts workers and ends them. A launcher is never on the path of a token."""

from typing import Protocol

from cluster.layout import Node
from cluster.worker_config import WorkerConfig


class Launcher(Protocol):
    """Its methods may block, and are called from one thread at a time."""

    nodes_may_change: bool

    def nodes(self) -> list[Node]: ...

    def launch(self, config: WorkerConfig, node: Node) -> None: ...

    def ask_for(self, workers: int, resources: dict[str, int]) -> None:
        """Asks for enough nodes that so many workers fit, where nodes can be had."""

    def exit_reason(self, worker_id: str) -> str | None:
        """Why the worker has ended, or None if it has not."""

    def end(self, worker_id: str) -> None:
        """Kills the worker, even a frozen one, so that its id and its device can be used again."""

    def close(self) -> None:
        """Ends every worker, and whatever else the launcher started. May be called twice."""
