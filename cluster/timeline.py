"""What the cluster reports about one request: where it was placed, why, and when it reached each stage."""

from dataclasses import dataclass, field
from typing import Literal

# "local" prefills on the worker that decodes. "handoff" prefills elsewhere and transfers the KV.
Route = Literal["local", "handoff"]
KVSource = Literal["none", "pool", "host", "disk", "peer"]


@dataclass(slots=True)
class RoutePrediction:
    """One way to serve a request, with the latencies that the router predicted for it."""

    route: Route
    prefill_worker_id: str
    decode_worker_id: str
    queue_s: float
    ttft_s: float
    itl_s: float
    cached_tokens: int
    kv_source: KVSource = "none"  # The slowest place that any of those come from.
    kv_reason: str = ""


@dataclass(slots=True)
class PlacementReport:
    chosen: RoutePrediction
    reason: str
    alternative: RoutePrediction | None  # The best choice by the other route.


@dataclass
class Timeline:
    """When a request first reached each stage, by `time.monotonic`. The router fills it in."""

    arrived_s: float
    started_s: float | None = None  # Its prefill began.
    first_token_s: float | None = None
    received_s: float | None = None  # Its KV had reached the decode worker.
    resumes: int = 0
    workers: list[str] = field(default_factory=list)  # Of its latest placement.
    placement: PlacementReport | None = None  # Its first placement.
