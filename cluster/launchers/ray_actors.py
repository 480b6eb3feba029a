"""Workers as Ray actors, on the cluster in RAY_ADDRESS or on an embedded one.

The actors belong to this driver, so Ray removes them when it ends, however it ends. Those of a launcher with
a name are detached instead, and the next launcher of that name adopts them. It also claims the name in Ray's
key-value store, after which the earlier one can neither launch nor end a worker.
"""

import contextlib
import logging
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cluster.control.layout import ROLE_LABEL, Node
from cluster.launchers.hub import hub_environment
from cluster.protocol.worker_config import WorkerConfig
from engine.errors import SetupError, first_line
from engine.platforms.accelerators import ACCELERATORS, CUDA, XPU, Accelerator

_EMBEDDED_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, keeps Ray on loopback on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
}
_EMBEDDED_OBJECT_STORE_BYTES = 80 << 20  # About the least that Ray takes. Twinpool puts nothing in it.


class TwinpoolWorker:
    def run(self, config: WorkerConfig, hub: dict[str, str]) -> None:
        """Runs one rank. `hub` is an argument, since Ray's dashboard and logs show a runtime environment."""
        os.environ.update(hub | os.environ)  # What the node has set for itself stands.
        if accelerator := ACCELERATORS.get(config.device):
            import ray

            (assigned,) = ray.get_runtime_context().get_accelerator_ids()[accelerator.ray_resource]
            show_only_device(accelerator, assigned)
        from cluster.worker.process import run_worker  # The hub's client reads its variables when imported.

        run_worker(config)


def show_only_device(accelerator: Accelerator, assigned: str) -> None:
    """Hides all but the accelerator that Ray assigned to this actor, where Ray has not done so itself.

    It has not under RAY_EXPERIMENTAL_NOSET_*, or if it lacks the vendor's library, such as Intel's dpctl,
    and so took the GPU for NVIDIA's.
    """
    variable = accelerator.visible_devices_variable
    visible = os.environ.get(variable)
    if visible == assigned:
        return
    if os.environ.get(CUDA.visible_devices_variable) == assigned:  # Ray counted the visible ones from 0.
        del os.environ[CUDA.visible_devices_variable]
        assigned = visible.split(",")[int(assigned)] if visible else assigned
    if accelerator is XPU:
        os.environ.pop("ONEAPI_DEVICE_SELECTOR", None)  # Older Rays set it, and it applies after the mask.
    os.environ[variable] = assigned


def node_accelerator(resources: Mapping[str, float], unnamed_gpu: Accelerator = CUDA) -> Accelerator:
    """The kind of accelerator that a Ray node has. Ray counts NVIDIA's, AMD's and Intel's all as "GPU"."""
    for accelerator in ACCELERATORS.values():
        if accelerator.ray_resource != "GPU" and resources.get(accelerator.ray_resource):
            return accelerator
        type_prefix = f"accelerator_type:{accelerator.ray_type_prefix}"
        if accelerator.ray_type_prefix and any(name.startswith(type_prefix) for name in resources):
            return accelerator
    return unnamed_gpu


@dataclass
class _Launched:
    placement_group: Any  # None for a worker of one rank.
    actors: list[Any] = field(default_factory=list)
    runs: list[Any] = field(default_factory=list)  # Each actor's `run` call, which ends only in failure.


def _bundle(config: WorkerConfig, node: Node) -> dict[str, float]:
    """The Ray resources of one rank. Ranks that outnumber the cores or the accelerators take fractions."""
    cpus = config.cores or _fraction(node.cores, config.ranks_on_node)
    if accelerator := ACCELERATORS.get(config.device):
        return {"CPU": min(1, cpus), accelerator.ray_resource: _fraction(1, config.ranks_on_gpu)}
    return {"CPU": cpus}


def _fraction(amount: int, takers: int) -> float:
    """An equal share, rounded down to hundredths so that all the shares fit."""
    return 100 * amount // takers / 100


def _resource_options(resources: Mapping[str, float]) -> dict[str, Any]:
    """Ray takes CPUs and GPUs as options of their own, and other resources in a dictionary."""
    others = {name: amount for name, amount in resources.items() if name not in ("CPU", "GPU")}
    return {"num_cpus": resources.get("CPU"), "num_gpus": resources.get("GPU", 0), "resources": others}


class RayLauncher:
    def __init__(self, address: str | None, name: str | None = None) -> None:
        self.nodes_may_change = bool(address)
        self._name = name = name if address else None  # An embedded Ray ends with this process.
        self._unnamed_gpu = CUDA
        options: dict[str, Any] = {}
        if not address:
            # This imports torch, which an actor must not do before its variables are set.
            from engine.platforms.registry import given_accelerators

            os.environ.update(_EMBEDDED_ENVIRONMENT | os.environ)
            resources = {}
            if given := given_accelerators():
                self._unnamed_gpu = given.kind
                resources[given.kind.ray_resource] = len(given.ids)
            options = _resource_options(resources) | {
                "include_dashboard": False,
                "object_store_memory": _EMBEDDED_OBJECT_STORE_BYTES,
            }
        elif "://" in address:
            raise SetupError(
                f"RAY_ADDRESS is {address}, but the server must run inside the cluster: use `ray job "
                "submit`, or on one of its nodes set RAY_ADDRESS to `auto` or to the head's host:port"
            )
        import ray  # It reads the environment when imported.

        self._ray: Any = ray
        self._launched: dict[str, _Launched] = {}
        self._asked = False
        try:
            # Ray puts the current folder first on its workers' path, where an `engine.py` of the
            # user's would replace the package.
            with contextlib.chdir(Path(__file__).parents[2]):
                ray.init(address or "local", namespace=name, logging_level=logging.ERROR, **options)
        except Exception as error:
            where = f"join the Ray cluster at {address}" if address else "start Ray"
            raise SetupError(f"cannot {where}: {first_line(error)}") from error
        from ray.experimental import internal_kv

        self._store: Any = internal_kv
        self._namespace = f"twinpool/{name}"
        self._records: dict[str, bytes] = {}
        self._claim = secrets.token_bytes(16)
        if name:
            self._store._internal_kv_put("claim", self._claim, namespace=self._namespace)

    def _require_claim(self) -> None:
        if self._name and self.load("claim") != self._claim:
            raise SetupError("another controller has taken the workers over")

    def save(self, key: str, record: bytes) -> None:
        self._require_claim()
        if self._name:
            self._store._internal_kv_put(key, record, namespace=self._namespace)
        else:
            self._records[key] = record

    def load(self, key: str) -> bytes:
        if self._name:
            return self._store._internal_kv_get(key, namespace=self._namespace) or b""
        return self._records.get(key, b"")

    def nodes(self) -> list[Node]:
        self._require_claim()
        here = self._ray.get_runtime_context().get_node_id()
        alive = [node for node in self._ray.nodes() if node["Alive"]]
        if not any(node["NodeID"] == here for node in alive):
            raise SetupError("the controller's own node has left the Ray cluster")
        return [self._node(node, is_here=node["NodeID"] == here) for node in alive]

    def _node(self, ray_node: dict[str, Any], is_here: bool) -> Node:
        resources = ray_node["Resources"]
        accelerator = node_accelerator(resources, self._unnamed_gpu)
        return Node(
            id=ray_node["NodeID"],
            address=ray_node["NodeManagerAddress"],
            cores=int(resources.get("CPU", 0)),
            gpus=int(resources.get(accelerator.ray_resource, 0)),
            is_here=is_here,
            label=ray_node["Labels"].get(ROLE_LABEL, "").lower(),
            accelerator=accelerator.name,
        )

    def launch(self, ranks: list[tuple[WorkerConfig, Node]]) -> None:
        """Starts an actor for each rank. A placement group keeps two workers from each getting half."""
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        bundles = [_bundle(config, node) for config, node in ranks]
        selectors = [{"ray.io/node-id": node.id} for _, node in ranks]
        self._require_claim()
        worker_id, group = ranks[0][0].id, None
        if len(ranks) > 1:
            group = self._ray.util.placement_group(
                bundles, bundle_label_selector=selectors, **self._detached(worker_id, "group")
            )
        launched = self._launched[worker_id] = _Launched(group)
        for (config, _), bundle, selector in zip(ranks, bundles, selectors, strict=True):
            options = _resource_options(bundle) | self._detached(worker_id, config.rank)
            if group:
                options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, config.rank)
            else:
                options["label_selector"] = selector
            actor = self._ray.remote(TwinpoolWorker).options(**options).remote()
            launched.actors.append(actor)
            launched.runs.append(actor.run.remote(config, hub_environment()))

    def _detached(self, worker_id: str, part: int | str) -> dict[str, str]:
        """Each name is new, since Ray frees that of a killed actor only some time later."""
        name = f"{self._name}/{worker_id}/{part}/{secrets.token_hex(4)}"
        return {"name": name, "lifetime": "detached"} if self._name else {}

    def ask_for(self, bundles: list[dict[str, int]]) -> None:
        from ray.autoscaler.sdk import request_resources

        self._asked = bool(bundles)
        request_resources(bundles=bundles)

    def exit_reason(self, worker_id: str) -> str | None:
        ended, _ = self._ray.wait(self._launched[worker_id].runs, timeout=0)
        try:
            self._ray.get(ended)
        except self._ray.exceptions.RayError as error:
            return first_line(getattr(error, "cause", None) or error)
        return None

    def end(self, worker_id: str) -> None:
        self._require_claim()
        if self._name:
            self._launched.pop(worker_id, None)
            self._end_detached(f"{self._name}/{worker_id}/")
        elif launched := self._launched.pop(worker_id, None):
            for actor in launched.actors:
                self._ray.kill(actor)
            if launched.placement_group:
                self._ray.util.remove_placement_group(launched.placement_group)

    def end_all(self) -> None:
        for worker_id in list(self._launched):
            self.end(worker_id)
        if self._name:
            self._require_claim()
            self._end_detached(f"{self._name}/")

    def _end_detached(self, prefix: str) -> None:
        util = self._ray.util
        for name in util.list_named_actors():
            with contextlib.suppress(ValueError):  # It has just ended by itself.
                if name.startswith(prefix):
                    self._ray.kill(self._ray.get_actor(name))
        for group in util.placement_group_table().values():
            if group["name"].startswith(prefix) and group["state"] != "REMOVED":
                util.remove_placement_group(util.get_placement_group(group["name"]))

    def close(self) -> None:
        if not self._name:
            self.end_all()
        if self._asked:  # A request outlives the driver that made it.
            self.ask_for([])
        self._ray.shutdown()
