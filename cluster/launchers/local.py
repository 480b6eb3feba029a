"""Workers as child processes on this node."""

import signal
import socket
import subprocess
from contextlib import suppress
from dataclasses import replace
from typing import IO, cast

from cluster.control.layout import Node
from cluster.launchers.processes import RankProcess, end_waiting, start_rank_process
from cluster.protocol.worker_config import WorkerConfig
from cluster.worker import process as worker_process
from engine.platforms import host
from engine.platforms.accelerators import ACCELERATORS
from engine.platforms.registry import given_accelerators

_REAP_TIMEOUT_S = 10.0  # A process that is stuck in a device driver may never go.


class LocalLauncher:
    nodes_may_change = False

    def __init__(self, waiting: list[RankProcess] | None = None) -> None:
        """`waiting` is from `started_early`."""
        self._waiting = [] if waiting is None else waiting
        self._processes: dict[str, list[RankProcess]] = {}
        self._device_indices: dict[tuple[str, int], int] = {}  # By worker id and rank.
        self._accelerators = given_accelerators()
        self._records: dict[str, bytes] = {}

    def nodes(self) -> list[Node]:
        node = Node(socket.gethostname(), "127.0.0.1", host.usable_cores(), gpus=0, is_here=True)
        if given := self._accelerators:
            node = replace(node, gpus=len(given.ids), accelerator=given.kind.name)
        return [node]

    def launch(self, ranks: list[tuple[WorkerConfig, Node]]) -> None:
        processes = self._processes[ranks[0][0].id] = []
        for config, _ in ranks:
            if variables := self._visible_device(config):  # One that has started could not be given them.
                end_waiting(self._waiting)
            process = self._waiting.pop() if self._waiting else start_rank_process(variables)
            processes.append(process)
            with cast(IO[bytes], process.stdin) as pipe:
                pipe.write(worker_process.CONFIG_JSON.dump_json(config))

    def _visible_device(self, config: WorkerConfig) -> dict[str, str]:
        """The variable that shows a rank its own accelerator alone. Its replacement gets the same one."""
        if config.device == "cpu" or not self._accelerators:
            return {}
        index = self._device_indices.setdefault((config.id, config.rank), len(self._device_indices))
        ids = self._accelerators.ids
        return {ACCELERATORS[config.device].visible_devices_variable: ids[index % len(ids)]}

    def ask_for(self, bundles: list[dict[str, int]]) -> None:
        """Does nothing, since there is only this node."""

    def exit_reason(self, worker_id: str) -> str | None:
        for process in self._processes[worker_id]:
            if (code := process.poll()) is not None:
                return f"exit status {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"
        return None

    def end(self, worker_id: str) -> None:
        _kill(self._processes.get(worker_id, []))

    def end_all(self) -> None:
        _kill([process for ranks in self._processes.values() for process in ranks])

    def save(self, key: str, record: bytes) -> None:
        self._records[key] = record

    def load(self, key: str) -> bytes:
        return self._records.get(key, b"")

    def close(self) -> None:
        self.end_all()


def _kill(processes: list[RankProcess]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_REAP_TIMEOUT_S)
