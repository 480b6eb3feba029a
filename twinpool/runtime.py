"""Builds a `Service` from settings: for the server, for batch files and for the Python API."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cluster.cluster import Cluster, Patience
from cluster.launchers import Launcher
from cluster.wishes import Wishes
from cluster.worker_config import Knobs, ModelSource
from engine import collector
from engine.models.files import fetch_weights
from twinpool.service import Service, Terms
from twinpool.settings import Settings

if TYPE_CHECKING:
    from twinpool.model import Model

log = logging.getLogger("twinpool")

_GRACE_S = 25.0  # Kubernetes sends SIGKILL 30 s after SIGTERM, unless told otherwise.
_RAY_JOB_GRACE_S = 1.5  # `ray job stop` waits 3 s.


@dataclass(frozen=True)
class Runtime:
    settings: Settings
    model: "Model"
    launcher: Launcher

    @property
    def shutdown_grace_s(self) -> float:
        if self.settings.shutdown_grace_s is not None:
            return self.settings.shutdown_grace_s
        return _RAY_JOB_GRACE_S if in_ray_job() else _GRACE_S

    def service(self, for_clients: bool = False) -> Service:
        """Call it on the event loop that will run it. Its cluster has yet to be started.

        Only clients over a network are refused early: a batch file or a program has nowhere else to go.
        """
        settings, model = self.settings, self.model
        # Another node has its own copy of a hub's model, in a folder of its own.
        name = str(model.folder) if model.folder and not self.launcher.nodes_may_change else settings.model
        cluster = Cluster(
            self.launcher,
            settings.part(Wishes),
            ModelSource(name, model.spec, model.tokenizer.eos_token_ids),
            settings.part(Knobs),
            Patience(
                settings.worker_timeout_s,
                settings.outage_timeout_s,
                settings.shutdown_grace_s or _GRACE_S,
                settings.ttft_slo_ms,
            ),
        )
        return Service(model, cluster, settings.part(Terms), for_clients and settings.refuses_early)


def in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


@contextmanager
def open_runtime(settings: Settings) -> Iterator[Runtime]:
    """Checks what is quick to check first, and downloads weights only for a model it can serve."""
    with collector.paused():
        from twinpool.model import describe_model  # It imports transformers, which takes seconds.

        model = describe_model(settings)
    with closing(_launcher(settings)) as launcher:
        if settings.load_format != "dummy" and not launcher.nodes_may_change:
            fetch_weights(settings.model)  # Once, and with a progress bar.
        yield Runtime(settings, model, launcher)


def _launcher(settings: Settings) -> Launcher:
    wishes, ray_address = settings.part(Wishes), os.environ.get("RAY_ADDRESS")
    count, in_pools = (
        settings.max_workers or wishes.count,
        settings.mode == "disaggregated" or wishes.shapes_differ,
    )
    several = count > 1 if count else ray_address or in_pools
    spreads = ray_address and wishes.parallel("decode").ranks > 1
    if settings.launcher == "ray" or (settings.launcher is None and (several or spreads)):
        from cluster.launchers.ray_actors import RayLauncher

        log.info(
            "%s", f"joining the Ray cluster at {ray_address}" if ray_address else "starting an embedded Ray"
        )
        return RayLauncher(ray_address)
    from cluster.launchers.local import LocalLauncher

    return LocalLauncher()
