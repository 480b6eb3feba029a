"""Workers as Ray actors, on the cluster in RAY_ADDRESS or on an embedded one.

The actors belong to this driver, so Ray removes them when it ends, however it ends.
"""

import contextlib
import logging
import os
from pathlib import Path
from typing import Any

from cluster.layout import ROLE_LABEL, Node
from cluster.worker_config import WorkerConfig
from cluster.worker_process import run_worker
from engine.errors import SetupError, first_line

_EMBEDDED_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, keeps Ray on loopback on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
}
_EMBEDDED_OBJECT_STORE_BYTES = 80 << 20  # About the least that Ray takes. Twinpool puts nothing in it.


class TwinpoolWorker:
    def run(self, config: WorkerConfig) -> None:
        run_worker(config)


class RayLauncher:
    def __init__(self, address: str | None) -> None:
        self.nodes_may_change = bool(address)
        options: dict[str, Any] = {}
        if not address:
            os.environ.update(_EMBEDDED_ENVIRONMENT | os.environ)
            options = {"include_dashboard": False, "object_store_memory": _EMBEDDED_OBJECT_STORE_BYTES}
        elif "://" in address:
            raise SetupError(
                f"RAY_ADDRESS is {address}, but the front end must run inside the cluster: use "
                "`ray job submit`, "
                "or on one of its nodes set RAY_ADDRESS to `auto` or to the head's host:port"
            )
        import ray  # It reads the environment when imported.

        self._ray: Any = ray
        self._runs: dict[str, tuple[Any, Any]] = {}
        self._asked = False
        try:
            # Ray puts the current folder first on its workers' path, where an `engine.py` of the
            # user's would replace the package.
            with contextlib.chdir(Path(__file__).parents[2]):
                ray.init(address or "local", logging_level=logging.ERROR, **options)
        except Exception as error:
            where = f"join the Ray cluster at {address}" if address else "start Ray"
            raise SetupError(f"cannot {where}: {first_line(error)}") from error

    def nodes(self) -> list[Node]:
        here = self._ray.get_runtime_context().get_node_id()
        alive = [node for node in self._ray.nodes() if node["Alive"]]
        if not any(node["NodeID"] == here for node in alive):
            raise SetupError("the front end's own node has left the Ray cluster")
        return [
            Node(
                node["NodeID"],
                node["NodeManagerAddress"],
                int(node["Resources"].get("CPU", 0)),
                int(node["Resources"].get("GPU", 0)),
                node["NodeID"] == here,
                node["Labels"].get(ROLE_LABEL, "").lower(),
            )
            for node in alive
        ]

    def launch(self, config: WorkerConfig, node: Node) -> None:
        on_gpu = config.device == "cuda"
        # Where workers outnumber cores, each claims a fraction of one.
        cpus = config.cores or 100 * node.cores // config.workers_on_node / 100
        placed = self._ray.remote(TwinpoolWorker).options(
            num_gpus=on_gpu * (100 // config.workers_on_gpu) / 100,
            num_cpus=min(1, cpus) if on_gpu else cpus,
            label_selector={"ray.io/node-id": node.id},
        )
        actor = placed.remote()
        self._runs[config.id] = (actor, actor.run.remote(config))

    def ask_for(self, workers: int, resources: dict[str, int]) -> None:
        from ray.autoscaler.sdk import request_resources

        self._asked = bool(workers)
        request_resources(bundles=[resources] * workers)

    def exit_reason(self, worker_id: str) -> str | None:
        ended, _ = self._ray.wait([self._runs[worker_id][1]], timeout=0)
        try:
            self._ray.get(ended)
        except self._ray.exceptions.RayError as error:
            return first_line(getattr(error, "cause", None) or error)
        return None

    def end(self, worker_id: str) -> None:
        if run := self._runs.pop(worker_id, None):
            self._ray.kill(run[0])

    def close(self) -> None:
        for worker_id in list(self._runs):
            self.end(worker_id)
        if self._asked:  # A request outlives the driver that made it.
            self.ask_for(0, {})
        self._ray.shutdown()
