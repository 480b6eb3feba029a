"""The state of a cluster at one moment, as plain data. `/v1/cluster` and the metrics are made from it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from cluster.protocol.messages import Ready, Role, Status
from engine.distributed.parallel import Parallel
from engine.platforms.accelerators import DeviceName

Mode = Literal["colocated", "disaggregated"]
Lifecycle = Literal["off", "waiting", "starting", "ready", "draining", "dead"]
RolloutState = Literal["complete", "updating", "rolling_back", "rolled_back"]


@dataclass
class Totals:
    """Counters since the controller started."""

    transfers_completed: int = 0
    transfers_failed: int = 0
    transfer_bytes: int = 0
    refusals: int = 0
    role_changes: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    encoded_tiles: int = 0
    hit_tokens: Counter[str] = field(default_factory=Counter)  # Not computed, by the tier of their KV.
    routes: Counter[str] = field(default_factory=Counter)  # Placements, by `Route`.
    resumes: Counter[str] = field(default_factory=Counter)  # By `ResumeCause`.
    preemptions: Counter[str] = field(default_factory=Counter)  # By role.
    tokens: Counter[str] = field(default_factory=Counter)  # Generated, by role.
    restarts: Counter[str] = field(default_factory=Counter)  # By role.


@dataclass(frozen=True)
class RoleChange:
    at_s: float
    worker_id: str
    role: Role
    reason: str


@dataclass(frozen=True)
class Death:
    """The end of a worker that was not drained, or a launch that failed."""

    at_s: float
    worker_id: str
    reason: str


@dataclass(frozen=True)
class WorkerSnapshot:
    """A worker slot, and the worker that fills it."""

    id: str
    role: Role
    state: Lifecycle
    parallel: Parallel
    node_address: str | None
    rank_pids: list[int | None]
    restarts: int
    last_error: str | None
    revision: int
    # The rest keep their defaults unless the worker is ready or draining.
    ready: Ready | None = None  # The limits that it reported when it started.
    status: Status = field(default_factory=Status)
    role_is_pinned: bool = False
    queued_prefill_s: float = 0.0
    links: int = 0
    generated_tokens: int = 0

    @property
    def pid(self) -> int | None:
        """The leader rank's process id."""
        return self.rank_pids[self.parallel.leader]

    @property
    def kv_blocks_total(self) -> int:
        return self.ready.kv_blocks_total if self.ready else 0


@dataclass(frozen=True)
class WeightsSnapshot:
    """The weights that new workers load. Revision 0 is what the server started with."""

    revision: int
    name: str
    commit: str | None
    state: RolloutState
    error: str | None


@dataclass(frozen=True)
class ClusterSnapshot:
    taken_s: float
    mode: Mode
    adaptive: bool  # Roles may change.
    device: DeviceName
    wanted_workers: int
    workers: list[WorkerSnapshot]
    role_changes: list[RoleChange]  # The most recent ones, oldest first.
    totals: Totals
    weights: WeightsSnapshot
    running_requests: int  # Their prefill has begun.
    waiting_requests: int
    unplaced_requests: int  # The waiting requests that are on no worker.
    adapters: tuple[str, ...] = ()
    adapter_slots: int = 0
    deaths: tuple[Death, ...] = ()  # The most recent ones, oldest first.
    controller_pid: int = 0
    epoch: int = 0


@dataclass(frozen=True)
class PlannedWorkers:
    """The workers that a cluster would start with."""

    device: DeviceName
    roles: list[Role]
