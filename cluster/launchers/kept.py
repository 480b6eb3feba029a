"""A launcher in another process, which keeps the workers while controllers come and go.

The two are joined by an unnamed socket pair, which nobody else can connect to.
"""

import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from cluster.control.layout import Node
from cluster.launchers import Launcher
from cluster.protocol.worker_config import WorkerConfig
from engine.errors import SetupError, first_line


class KeptLauncher:
    """The controller's end."""

    def __init__(self, descriptor: int, nodes_may_change: bool) -> None:
        self._keeper, self.nodes_may_change = Connection(descriptor), nodes_may_change

    def nodes(self) -> list[Node]:
        return list(self._call("nodes"))

    def launch(self, ranks: list[tuple[WorkerConfig, Node]]) -> None:
        self._call("launch", ranks)

    def ask_for(self, bundles: list[dict[str, int]]) -> None:
        self._call("ask_for", bundles)

    def exit_reason(self, worker_id: str) -> str | None:
        reason: str | None = self._call("exit_reason", worker_id)
        return reason

    def end(self, worker_id: str) -> None:
        self._call("end", worker_id)

    def end_all(self) -> None:
        self._call("end_all")

    def save(self, key: str, record: bytes) -> None:
        self._call("save", key, record)

    def load(self, key: str) -> bytes:
        return bytes(self._call("load", key))

    def close(self) -> None:
        """The workers are the keeper's to end."""

    def _call(self, method: str, *arguments: object) -> Any:
        self._keeper.send((method, arguments))
        if isinstance(result := self._keeper.recv(), SetupError):
            raise result
        return result


class LauncherServer:
    """The keeper's end. It serves one controller after another."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._thread: threading.Thread | None = None

    def serve(self, controller: Connection) -> None:
        """Begins once the last call of the controller before has ended."""
        self._thread = threading.Thread(
            target=self._serve, args=(controller, self._thread), name="launcher", daemon=True
        )
        self._thread.start()

    def join(self, timeout_s: float) -> None:
        if self._thread:
            self._thread.join(timeout_s)

    def _serve(self, controller: Connection, earlier: threading.Thread | None) -> None:
        if earlier:
            earlier.join()
        with controller, suppress(EOFError, OSError):
            while True:
                method, arguments = controller.recv()
                try:
                    result = getattr(self._launcher, method)(*arguments)
                except Exception as error:
                    result = SetupError(first_line(error))
                controller.send(result)
