"""What the cluster reports about one request: where it was placed, why, and when it reached each stage."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

# "local" prefills on the worker that decodes. "handoff" prefills elsewhere and transfers the KV.
Route = Literal["local", "handoff"]
KVSource = Literal["none", "pool", "host", "disk", "peer"]
ResumeCause = Literal["death", "drain", "handoff", "quarantine", "slow_client", "controller", "connection"]
Interruption = ResumeCause | Literal["preemption"]
StageName = Literal["queue", "prefill", "transfer", "decode"]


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


@dataclass(slots=True)
class Attempt:
    """One placement of a request, and when it reached each stage there."""

    prefill_worker_id: str
    decode_worker_id: str
    started_s: float | None = None
    prefilled_s: float | None = None
    received_s: float | None = None
    ended_s: float | None = None
    interrupted_by: Interruption | None = None


@dataclass(slots=True)
class Stage:
    name: StageName
    worker_id: str  # Empty while the request waits for any worker at all.
    start_s: float
    end_s: float
    interrupted_by: Interruption | None = None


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
    attempts: list[Attempt] = field(default_factory=list)

    def shift(self, by_s: float) -> None:
        """Moves it onto another machine's clock."""
        records: list[Timeline | Attempt] = [self, *self.attempts]
        for record in records:
            for name in record.__dataclass_fields__:
                if name.endswith("_s") and (at_s := getattr(record, name)) is not None:
                    setattr(record, name, at_s + by_s)

    def stages(self, end_s: float) -> Iterator[Stage]:
        """Its life as stages with no gaps between them. One that has not ended lasts until `end_s`."""
        at_s = self.arrived_s
        for attempt in self.attempts:
            prefill, decode = attempt.prefill_worker_id, attempt.decode_worker_id
            marks: list[tuple[StageName, str, float | None]] = [
                ("queue", prefill, attempt.started_s),
                ("prefill", prefill, attempt.prefilled_s),
                ("transfer", decode, attempt.received_s),
                ("decode", decode, None),
            ]
            for name, worker_id, reached_s in marks:
                if name == "transfer" and prefill == decode:
                    continue
                start_s, at_s = at_s, max(at_s, reached_s or attempt.ended_s or end_s)
                yield Stage(name, worker_id, start_s, at_s, None if reached_s else attempt.interrupted_by)
                if not reached_s:
                    break
        if not self.attempts or self.attempts[-1].interrupted_by:
            yield Stage("queue", "", at_s, max(at_s, end_s))
