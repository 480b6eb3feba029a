"""Starts workers and ends them. A launcher is never on the path of a token."""

from typing import Protocol

from cluster.layout import Node
from cluster.worker_config import WorkerConfig


class Launcher(Protocol):
    def nodes(self) -> list[Node]: ...

    def launch(self, config: WorkerConfig, node: Node) -> None: ...

    def exit_reason(self, worker_id: str) -> str | None:
        """Why the worker has ended, or None if it has not."""

    def close(self) -> None:
        """Ends every worker, and whatever else the launcher started. May be called twice."""
