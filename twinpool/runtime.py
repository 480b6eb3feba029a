"""Builds a `Service` from settings: for the server, for batch files and for the Python API."""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from cluster.cluster import Cluster, RemoteConfig
from cluster.controller.config import ControllerConfig, TimeoutConfig, open_controller_port
from cluster.controller.controller import Controller
from cluster.launchers import Launcher
from cluster.launchers.processes import RankProcess, started_early
from cluster.protocol.worker_config import EngineConfig, ModelSource
from cluster.topology import TopologyConfig
from engine import collector
from engine.errors import SetupError
from engine.models.adapters.weights import AdapterWeights
from engine.models.files import fetch_weights
from twinpool import __version__
from twinpool.serving.adapters import read_named_adapter
from twinpool.serving.offload import Offloader
from twinpool.serving.service import Service, ServiceConfig
from twinpool.serving.tenants import Tenants
from twinpool.settings.declaration import Settings

if TYPE_CHECKING:
    from twinpool.observability.tracing import Tracing
    from twinpool.serving.draft_model import Draft
    from twinpool.serving.model import Model

log = logging.getLogger("twinpool")

_GRACE_S = 25.0  # Kubernetes sends SIGKILL 30 s after SIGTERM, unless told otherwise.
_RAY_JOB_GRACE_S = 1.5  # `ray job stop` waits 3 s.


@dataclass(frozen=True)
class OwnController:
    """A controller in the front end's process."""

    launcher: Launcher
    model: ModelSource
    adapters: dict[str, tuple[str, AdapterWeights]]


@dataclass(frozen=True)
class Runtime:
    settings: Settings
    model: "Model"
    controller: OwnController | RemoteConfig
    offloader: Offloader
    tenants: Tenants
    tracing: "Tracing | None" = None

    @property
    def shutdown_grace_s(self) -> float:
        if self.settings.shutdown_grace_s is not None:
            return self.settings.shutdown_grace_s
        return _RAY_JOB_GRACE_S if in_ray_job() else _GRACE_S

    def read_revision(self, name: str, revision: str | None, spans_nodes: bool) -> ModelSource:
        """Fetches other weights for the running model. It blocks, and refuses what would need a restart."""
        from twinpool.serving.model import describe_model
        from twinpool.serving.revisions import require_only_weights_differ

        if self.settings.load_format == "dummy":
            raise SetupError("the server has random weights, from --load-format dummy")
        model = describe_model(self.settings.model_copy(update={"model": name, "revision": revision}))
        require_only_weights_differ(self.model, model)
        return _model_source(self.settings, model, spans_nodes)

    def service(self, for_clients: bool = False) -> Service:
        """Call it on the event loop that will run it. Its cluster has yet to be started.

        Only clients over a network are refused early: a batch file or a program has nowhere else to go.
        """
        settings, controller = self.settings, self.controller
        if isinstance(controller, OwnController):
            port, _ = open_controller_port(controller.launcher)
            cluster = Cluster(Controller(controller.launcher, port, controller_config(settings, controller)))
        else:
            cluster = Cluster(controller)
        return Service(
            self.model,
            cluster,
            settings.part(ServiceConfig),
            refuses_early=for_clients and settings.refuses_early,
            offloader=self.offloader,
            tenants=self.tenants,
            read_revision=self.read_revision,
            tracing=self.tracing,
        )


def in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


@contextmanager
def open_runtime(settings: Settings, may_fork: bool = False) -> Iterator[Runtime]:
    """Checks what is quick to check first, and downloads weights only for a model it can serve.

    `may_fork` is for a command, which has its process to itself and has not yet used gRPC or Ray.
    """
    tenants = Tenants(settings.api_key, settings.admin_key, settings.tenants_file)
    with ExitStack() as stack:
        starts_workers = not settings.controller_address and not _uses_ray(settings)
        waiting = stack.enter_context(started_early()) if starts_workers and may_fork else []
        with collector.paused():
            from twinpool.serving.model import describe_model  # It imports transformers, which takes seconds.

            model = describe_model(settings)
            if may_fork:
                collector.freeze()
        offloader = stack.enter_context(closing(Offloader(model, may_fork)))
        controller: OwnController | RemoteConfig
        if address := settings.controller_address:
            controller = remote_config(settings, model, address, settings.cluster_key or "")
        else:
            controller = stack.enter_context(open_own_controller(settings, model, waiting=waiting))
        tracing = stack.enter_context(_tracing(settings, model))
        yield Runtime(settings, model, controller, offloader, tenants, tracing)


@contextmanager
def open_front_end(settings: Settings, model: "Model", remote: RemoteConfig) -> Iterator[Runtime]:
    """For one of a keeper's front ends."""
    tenants = Tenants(settings.api_key, settings.admin_key, settings.tenants_file)
    with closing(Offloader(model, may_fork=True)) as offloader, _tracing(settings, model) as tracing:
        yield Runtime(settings, model, remote, offloader, tenants, tracing)


@contextmanager
def open_own_controller(
    settings: Settings, model: "Model", name: str | None = None, waiting: list[RankProcess] | None = None
) -> Iterator[OwnController]:
    """With a name, workers on a Ray cluster are left for the next controller of that name."""
    adapters = {
        each: (source, read_named_adapter(model, each, source)) for each, source in settings.adapters.items()
    }
    with closing(_launcher(settings, name, waiting)) as launcher:
        yield OwnController(launcher, _model_source(settings, model, launcher.nodes_may_change), adapters)


def controller_config(settings: Settings, own: OwnController) -> ControllerConfig:
    timeouts = TimeoutConfig(
        worker_timeout_s=settings.worker_timeout_s,
        outage_timeout_s=settings.outage_timeout_s,
        drain_grace_s=_GRACE_S if settings.shutdown_grace_s is None else settings.shutdown_grace_s,
        ttft_slo_ms=settings.ttft_slo_ms,
    )
    topology, engine_config = settings.part(TopologyConfig), settings.part(EngineConfig)
    return ControllerConfig(topology, own.model, engine_config, timeouts, own.adapters)


def remote_config(settings: Settings, model: "Model", address: str, key: str) -> RemoteConfig:
    digest = settings_digest(settings, model)
    return RemoteConfig(address, key, digest, settings.worker_timeout_s, settings.outage_timeout_s)


def settings_digest(settings: Settings, model: "Model") -> str:
    """Of all that a controller must share with its front ends, and with the workers that it adopts."""
    shared = (
        (__version__, settings.model, settings.revision, settings.tokenizer, settings.lora_modules),
        (settings.part(TopologyConfig), settings.part(EngineConfig), settings.worker_timeout_s, model.spec),
    )
    return hashlib.sha256(repr(shared).encode()).hexdigest()


def _tracing(settings: Settings, model: "Model") -> AbstractContextManager["Tracing | None"]:
    if not settings.otlp_traces_endpoint:
        return nullcontext()
    from twinpool.observability.tracing import Tracing  # OpenTelemetry is slow to import.

    return closing(Tracing(settings.otlp_traces_endpoint, settings.otlp_service_name, model.names[0]))


def _model_source(settings: Settings, model: "Model", spans_nodes: bool) -> ModelSource:
    return replace(
        _weights_source(settings, model, spans_nodes),
        eos_token_ids=model.tokenizer.eos_token_ids,
        tokenizer=model.tokenizer_source,
        tokenizer_commit=model.tokenizer_commit,
        draft=_weights_source(settings, model.draft, spans_nodes) if model.draft else None,
    )


def _weights_source(settings: Settings, model: "Model | Draft", spans_nodes: bool) -> ModelSource:
    # Another node has its own copy of a hub's model, in a folder of its own.
    by_name = spans_nodes or not model.folder
    name, commit = (model.source, model.commit) if by_name else (str(model.folder), None)
    is_dummy = settings.load_format == "dummy"
    return ModelSource(
        name=name,
        spec=model.spec,
        commit=commit,
        weights_id=None if is_dummy else _fetch_weights_id(model, spans_nodes, settings.download_dir),
        download_dir=settings.download_dir,
    )


def _fetch_weights_id(model: "Model | Draft", spans_nodes: bool, download_dir: str | None) -> str | None:
    """Downloads the weights if the workers are on this node: once, and with a progress bar."""
    from engine.models.checkpoint import Checkpoint  # It imports torch.

    has_own_weights = model.folder and not model.commit and any(model.folder.glob("*.safetensors"))
    if spans_nodes and not has_own_weights:
        return None  # The head of a Ray cluster needs no weights.
    return Checkpoint(fetch_weights(model.source, model.commit, download_dir)).weights_id()


def _uses_ray(settings: Settings) -> bool:
    """Unless --launcher decides, Ray runs several workers, or one whose ranks may span a Ray cluster."""
    if settings.launcher:
        return settings.launcher == "ray"
    topology, ray_address = settings.part(TopologyConfig), os.environ.get("RAY_ADDRESS")
    if ray_address and settings.front_ends == 0:  # Its workers are to outlive this process.
        return True
    if ray_address and topology.parallel("decode").ranks > 1:
        return True
    if workers := settings.max_workers or topology.count:
        return workers > 1
    return bool(ray_address) or settings.mode == "disaggregated" or topology.shapes_differ


def _launcher(settings: Settings, name: str | None, waiting: list[RankProcess] | None) -> Launcher:
    if _uses_ray(settings):
        from cluster.launchers.ray_actors import RayLauncher

        ray_address = os.environ.get("RAY_ADDRESS")
        log.info(
            "%s", f"joining the Ray cluster at {ray_address}" if ray_address else "starting an embedded Ray"
        )
        return RayLauncher(ray_address, name)
    from cluster.launchers.local import LocalLauncher

    return LocalLauncher(waiting)
