"""What a controller is started with."""

import socket
from dataclasses import dataclass, field

from cluster.launchers import Launcher, address_of_node
from cluster.protocol.connection import address_of, listen, split
from cluster.protocol.worker_config import EngineConfig, ModelSource
from cluster.topology import TopologyConfig
from engine.errors import SetupError
from engine.models.adapters.weights import AdapterWeights


@dataclass(frozen=True)
class TimeoutConfig:
    worker_timeout_s: float
    outage_timeout_s: float
    drain_grace_s: float
    ttft_slo_ms: float | None = None


@dataclass(frozen=True)
class ApartConfig:
    """For a controller that has a process of its own, and so may have a predecessor and a successor."""

    address: str  # At which the others reach it and its successors.
    key: str = field(repr=False)  # That front ends give.
    settings_digest: str
    claim_timeout_s: float = 0.0  # See `WorkerConfig`.


@dataclass(frozen=True)
class ControllerConfig:
    topology: TopologyConfig
    model: ModelSource
    engine_config: EngineConfig
    timeouts: TimeoutConfig
    adapters: dict[str, tuple[str, AdapterWeights]] = field(default_factory=dict)  # With their sources.
    apart: ApartConfig | None = None


def open_controller_port(launcher: Launcher, address: str | None = None) -> tuple[socket.socket, str]:
    """The socket, and its address. On a Ray cluster, one that is given may be a name that leads here."""
    host, number = split(address) if address else ("", 0)
    if launcher.nodes_may_change or not host:
        host = address_of_node(launcher, next(node for node in launcher.nodes() if node.is_here))
    try:
        port = listen(host, number)
    except OSError as error:
        reason = str(error.strerror or error).split(" (while")[0]
        raise SetupError(f"the controller cannot listen on {host}:{number}: {reason}") from None
    return port, address or address_of(port)
