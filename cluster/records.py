"""What the router knows of each worker and each request. Pure."""

from collections import Counter
from dataclasses import dataclass, field

from cluster.messages import Ready, Role, Status
from engine.scheduling.request import Request


@dataclass
class Member:
    """A worker as the router sees it."""

    id: str
    role: Role
    ready: Ready
    node: str = ""
    status: Status = field(default_factory=Status)
    # Tokens of the requests placed here. The router counts them itself, since a status is a step
    # old and a burst would go to one worker.
    load_tokens: int = 0
    leaving: bool = False
    isolated: bool = False  # Kept for requests that must run alone.

    @property
    def is_open(self) -> bool:
        return not (self.leaving or self.isolated)


@dataclass
class Timeline:
    """When a request first reached each stage, on the router's clock."""

    arrived_s: float
    started_s: float | None = None
    first_token_s: float | None = None
    received_s: float | None = None  # Its KV had crossed.
    resumes: int = 0
    workers: list[str] = field(default_factory=list)  # Those it was last placed on.


@dataclass(eq=False)
class Record:
    """Enough to place the request again, on any worker."""

    request: Request  # As last placed.
    timeline: Timeline
    output: list[int] = field(default_factory=list)
    scored_tokens: int = 1
    charged: dict[str, int] = field(default_factory=dict)  # Load on each worker that knows of it.
    link_id: int | None = None  # Until its KV has crossed.
    deaths: int = 0  # Of workers, while it was on them.
    stranded_s: float | None = None  # Since when there has been no worker for it.

    @property
    def handle(self) -> int:
        return self.request.arrival


@dataclass
class Totals:
    """Since the front end started."""

    transfers_completed: int = 0
    transfers_failed: int = 0
    transfer_bytes: int = 0
    resumes: Counter[str] = field(default_factory=Counter)  # By cause.
    # By role.
    preemptions: Counter[str] = field(default_factory=Counter)
    tokens: Counter[str] = field(default_factory=Counter)
    restarts: Counter[str] = field(default_factory=Counter)
