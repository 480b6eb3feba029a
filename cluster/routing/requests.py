"""What the router knows of each request, and the states that a request may be in. Pure.

submit -> Placed <-> Parked     no worker can take it
                 <-> Paused     its client is not reading
                 <-> Suspect    workers died under it, and it waits to run alone

A request whose tokens were diverted to its front end is not placed again until that has sent them back.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from cluster.protocol.messages import Outlet
from cluster.routing.links import Link
from cluster.routing.load import RequestLoad
from cluster.routing.workers import WorkerState
from cluster.timeline import Timeline
from engine.scheduling.request import Request


@dataclass(slots=True)
class Placed:
    """On one worker, or on two during a hand-off."""

    load: RequestLoad
    link: Link | None  # Until its KV has crossed.
    outlet: Outlet | None = None
    prefill_ended_s: float = 0.0


@dataclass(slots=True)
class Parked:
    outage_began_s: float | None = None  # Since when the cluster has had no worker at all.


@dataclass(slots=True)
class Suspect:
    outage_began_s: float | None = None


@dataclass(slots=True)
class Paused:
    pass


State = Placed | Parked | Suspect | Paused


@dataclass(slots=True)
class Diverted:
    """A worker sends the request's tokens straight to its front end, so the router's `output` lacks them."""

    worker: WorkerState
    tokens: int = 0  # That it has reported.


@dataclass(eq=False)
class TrackedRequest:
    """Enough to place the request again, on any worker."""

    request: Request  # As last placed.
    timeline: Timeline
    state: State = field(default_factory=Parked)  # Only `RequestTable` changes it.
    output: list[int] = field(default_factory=list)
    scored_tokens: int = 1  # The prompt's logprobs have been delivered up to this position.
    deaths: int = 0  # Of workers, while it was on them.
    outlet: Outlet | None = None
    diverted: Diverted | None = None
    was_placed: bool = False
    handoff_failed: bool = False  # So its next placement has none.

    @property
    def handle(self) -> int:
        """Its name towards the client's stream. Unlike `request.id`, it outlives a placement."""
        return self.request.arrival

    @property
    def resumed(self) -> Request:
        """The request, continued from the tokens that it has had so far."""
        return replace(self.request, output=tuple(self.output), scored_tokens=self.scored_tokens)

    @property
    def link(self) -> Link | None:
        return self.state.link if isinstance(self.state, Placed) else None

    @property
    def worker_ids(self) -> list[str]:
        """The workers that know of it."""
        return [worker.id for worker in self.state.load.tokens_on] if isinstance(self.state, Placed) else []


class RequestTable:
    """Every unfinished request, by its handle, by its state and, while it is placed, by its id."""

    def __init__(self) -> None:
        self.by_handle: dict[int, TrackedRequest] = {}
        self.placed: dict[int, TrackedRequest] = {}  # By the id that the workers know.
        self._unplaced: dict[int, TrackedRequest] = {}  # By handle, in the order of their last move.

    def add(self, tracked: TrackedRequest) -> None:
        self.by_handle[tracked.handle] = self._unplaced[tracked.handle] = tracked

    def remove(self, tracked: TrackedRequest) -> None:
        self._unlist(tracked)
        del self.by_handle[tracked.handle]

    def move(self, tracked: TrackedRequest, state: State) -> None:
        self._unlist(tracked)
        tracked.state = state
        if isinstance(state, Placed):
            self.placed[tracked.request.id] = tracked
        else:
            self._unplaced[tracked.handle] = tracked

    def waiting_as(self, state: type[Parked | Suspect]) -> list[TrackedRequest]:
        """The requests in that state, in the order in which they entered it."""
        return [each for each in self._unplaced.values() if isinstance(each.state, state)]

    def on_workers(self, worker_ids: Collection[str]) -> list[TrackedRequest]:
        if not worker_ids:
            return []
        return [each for each in self.placed.values() if any(name in worker_ids for name in each.worker_ids)]

    def on_link(self, link: Link) -> list[TrackedRequest]:
        return [each for each in self.placed.values() if each.link is link]

    def _unlist(self, tracked: TrackedRequest) -> None:
        if isinstance(tracked.state, Placed):
            del self.placed[tracked.request.id]
        else:
            del self._unplaced[tracked.handle]
