"""Builds a `Service` from settings: for the server, for batch files and for the Python API."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from cluster.cluster import Cluster, TimeoutConfig
from cluster.launchers import Launcher
from cluster.protocol.worker_config import EngineConfig, ModelSource
from cluster.topology import TopologyConfig
from engine import collector
from engine.errors import SetupError
from engine.models.adapters.weights import AdapterWeights
from engine.models.files import fetch_weights
from twinpool.serving.adapters import read_named_adapter
from twinpool.serving.offload import Offloader
from twinpool.serving.service import Service, ServiceConfig
from twinpool.serving.tenants import Tenants
from twinpool.settings.declaration import Settings

if TYPE_CHECKING:
    from twinpool.observability.tracing import Tracing
    from twinpool.serving.model import Model

log = logging.getLogger("twinpool")

_GRACE_S = 25.0  # Kubernetes sends SIGKILL 30 s after SIGTERM, unless told otherwise.
_RAY_JOB_GRACE_S = 1.5  # `ray job stop` waits 3 s.


@dataclass(frozen=True)
class Runtime:
    settings: Settings
    model: "Model"
    launcher: Launcher
    offloader: Offloader
    tenants: Tenants
    tracing: "Tracing | None" = None
    weights_id: str | None = None  # None if this node has no weights.
    adapters: dict[str, AdapterWeights] = field(default_factory=dict)  # Those of --lora-modules.

    @property
    def shutdown_grace_s(self) -> float:
        if self.settings.shutdown_grace_s is not None:
            return self.settings.shutdown_grace_s
        return _RAY_JOB_GRACE_S if in_ray_job() else _GRACE_S

    def model_source(self) -> ModelSource:
        model = self.model
        # Another node has its own copy of a hub's model, in a folder of its own.
        by_name = self.launcher.nodes_may_change or not model.folder
        name, commit = (model.source, model.commit) if by_name else (str(model.folder), None)
        return ModelSource(
            name=name,
            spec=model.spec,
            eos_token_ids=model.tokenizer.eos_token_ids,
            commit=commit,
            weights_id=self.weights_id,
            tokenizer=model.tokenizer_source,
            tokenizer_commit=model.tokenizer_commit,
            download_dir=self.settings.download_dir,
        )

    def read_revision(self, name: str, revision: str | None) -> ModelSource:
        """Fetches other weights for the running model. It blocks, and refuses what would need a restart."""
        from twinpool.serving.model import describe_model
        from twinpool.serving.revisions import require_only_weights_differ

        if self.settings.load_format == "dummy":
            raise SetupError("the server has random weights, from --load-format dummy")
        model = describe_model(self.settings.model_copy(update={"model": name, "revision": revision}))
        require_only_weights_differ(self.model, model)
        weights_id = _fetch_weights_id(model, self.launcher, self.settings.download_dir)
        return replace(self, model=model, weights_id=weights_id).model_source()

    def service(self, for_clients: bool = False) -> Service:
        """Call it on the event loop that will run it. Its cluster has yet to be started.

        Only clients over a network are refused early: a batch file or a program has nowhere else to go.
        """
        settings, model = self.settings, self.model
        grace_s = _GRACE_S if settings.shutdown_grace_s is None else settings.shutdown_grace_s
        cluster = Cluster(
            self.launcher,
            settings.part(TopologyConfig),
            self.model_source(),
            settings.part(EngineConfig),
            TimeoutConfig(
                worker_timeout_s=settings.worker_timeout_s,
                outage_timeout_s=settings.outage_timeout_s,
                drain_grace_s=grace_s,
                ttft_slo_ms=settings.ttft_slo_ms,
            ),
        )
        for name, weights in self.adapters.items():
            cluster.add_adapter(name, settings.adapters[name], weights)
        refuses_early = for_clients and settings.refuses_early
        return Service(
            model,
            cluster,
            settings.part(ServiceConfig),
            refuses_early,
            self.offloader,
            self.tenants,
            self.read_revision,
            self.tracing,
        )


def in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


@contextmanager
def open_runtime(settings: Settings, may_fork: bool = False) -> Iterator[Runtime]:
    """Checks what is quick to check first, and downloads weights only for a model it can serve.

    `may_fork` is for a command, whose process has not yet used gRPC or Ray.
    """
    tenants = Tenants(settings.api_key, settings.admin_key, settings.tenants_file)
    with collector.paused():
        from twinpool.serving.model import describe_model  # It imports transformers, which takes seconds.

        model = describe_model(settings)
    adapters = {name: read_named_adapter(model, name, source) for name, source in settings.adapters.items()}
    with (
        closing(Offloader(model, may_fork)) as offloader,
        closing(_launcher(settings)) as launcher,
        _tracing(settings, model) as tracing,
    ):
        is_dummy = settings.load_format == "dummy"
        weights_id = None if is_dummy else _fetch_weights_id(model, launcher, settings.download_dir)
        yield Runtime(settings, model, launcher, offloader, tenants, tracing, weights_id, adapters)


def _tracing(settings: Settings, model: "Model") -> AbstractContextManager["Tracing | None"]:
    if not settings.otlp_traces_endpoint:
        return nullcontext()
    from twinpool.observability.tracing import Tracing  # OpenTelemetry is slow to import.

    return closing(Tracing(settings.otlp_traces_endpoint, settings.otlp_service_name, model.names[0]))


def _fetch_weights_id(model: "Model", launcher: Launcher, download_dir: str | None) -> str | None:
    """Downloads the weights if the workers are on this node: once, and with a progress bar."""
    from engine.models.checkpoint import Checkpoint  # It imports torch.

    has_own_weights = model.folder and not model.commit and any(model.folder.glob("*.safetensors"))
    if launcher.nodes_may_change and not has_own_weights:
        return None  # The head of a Ray cluster needs no weights.
    return Checkpoint(fetch_weights(model.source, model.commit, download_dir)).weights_id()


def _uses_ray(settings: Settings, ray_address: str | None) -> bool:
    """Unless --launcher decides, Ray runs several workers, or one whose ranks may span a Ray cluster."""
    if settings.launcher:
        return settings.launcher == "ray"
    topology = settings.part(TopologyConfig)
    if ray_address and topology.parallel("decode").ranks > 1:
        return True
    if workers := settings.max_workers or topology.count:
        return workers > 1
    return bool(ray_address) or settings.mode == "disaggregated" or topology.shapes_differ


def _launcher(settings: Settings) -> Launcher:
    ray_address = os.environ.get("RAY_ADDRESS")
    if _uses_ray(settings, ray_address):
        from cluster.launchers.ray_actors import RayLauncher

        log.info(
            "%s", f"joining the Ray cluster at {ray_address}" if ray_address else "starting an embedded Ray"
        )
        return RayLauncher(ray_address)
    from cluster.launchers.local import LocalLauncher

    return LocalLauncher()
