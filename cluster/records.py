"""What the router knows of each worker and each request. Pure."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from cluster.messages import Pace, Ready, Role, Status
from cluster.prefixes import Keys
from engine.scheduling.request import Request, Token

if TYPE_CHECKING:
    from cluster.links import Link


@dataclass(eq=False)
class Member:
    """A worker as the router sees it."""

    id: str
    role: Role
    ready: Ready
    node: str = ""
    status: Status = field(default_factory=Status)
    pace: Pace = field(default_factory=Pace)
    # The router counts the load itself, since a status is a step old and a burst would go to one worker.
    load_tokens: int = 0  # Of all requests placed here.
    streams: int = 0
    awaited: int = 0  # Requests that it will write once their prompts are read, here or elsewhere.
    awaited_tokens: int = 0
    reserved: int = 0  # Those that are read elsewhere. They take their seats and blocks at once.
    reserved_tokens: int = 0
    passing_tokens: int = 0  # Of prompts that it reads for others.
    unread_us: int = 0  # What its prompts still need, by the cost model. Whole, so that it returns to 0.
    unread_long_us: int = 0  # The long ones' part of that.
    step_tokens: int | None = None  # A limit on its steps beside streams.
    pinned: bool = False  # The operator chose its role.
    leaving: bool = False
    isolated: bool = False  # Kept for requests that must run alone.

    @property
    def is_open(self) -> bool:
        return not (self.leaving or self.isolated)


Route = Literal["local", "handoff"]


@dataclass(slots=True)
class Forecast:
    """One way to serve a request, and what would come of it."""

    reader: Member
    writer: Member
    link_id: int | None
    length: int
    cached_tokens: int  # On the reader.
    work_s: float  # To read the rest, by the cost model.
    is_long: bool
    wait_s: float  # Of `ttft_s`, what is spent behind other requests.
    ttft_s: float
    gap_s: float  # On the writer.
    fullness: float  # Of the writer, with this stream and its reservations.
    second_token_s: float  # What a hand-off may put between the first two tokens.

    @property
    def position(self) -> float:
        """The middle of what is to be read."""
        return (self.cached_tokens + self.length) / 2

    @property
    def route(self) -> Route:
        return "local" if self.link_id is None else "handoff"


@dataclass(slots=True)
class Placement:
    forecast: Forecast
    reason: str
    rival: Forecast | None = None  # The best by the other route.
    lacks_link: bool = False  # Both pools are alive, but no link joins them here.
    too_late: bool = False  # Behind the present load, it would miss its target.
    keys: Keys = field(default_factory=list)


@dataclass
class Timeline:
    """When a request first reached each stage, on the router's clock."""

    arrived_s: float
    started_s: float | None = None
    first_token_s: float | None = None
    received_s: float | None = None  # Its KV had crossed.
    resumes: int = 0
    workers: list[str] = field(default_factory=list)  # Those it was last placed on.
    placement: Placement | None = None  # The first.


class Booking:
    """A placed request's part in its workers' load."""

    __slots__ = ("_streaming", "_unread_us", "charged", "forecast", "keys")

    def __init__(self, placement: Placement) -> None:
        self.forecast, self.keys, length = placement.forecast, placement.keys, placement.forecast.length
        reader, writer = self.forecast.reader, self.forecast.writer
        self.charged = {reader: length, writer: length}  # Tokens, on each worker that knows of it.
        self._unread_us, self._streaming = 0, False
        self._set_unread(self.forecast.work_s)
        writer.load_tokens += length
        writer.awaited += 1
        writer.awaited_tokens += length
        if reader is not writer:
            reader.load_tokens += length
            reader.passing_tokens += length
            writer.reserved += 1
            writer.reserved_tokens += length

    def read_to(self, position: int) -> None:
        if not self._streaming:
            cost = self.forecast.reader.ready.abilities.cost
            self._set_unread(cost.chunk_s(position, self.forecast.length - position))

    def add_tokens(self, tokens: int) -> None:
        writer = self.forecast.writer
        if not self._streaming:
            self._begin_stream()
        self.charged[writer] += tokens
        writer.load_tokens += tokens

    def end(self, member: Member) -> None:
        if not self._streaming:
            self._begin_stream()
        member.load_tokens -= self.charged.pop(member)
        if member is self.forecast.writer:
            member.streams -= 1
        else:
            member.passing_tokens -= self.forecast.length

    def _begin_stream(self) -> None:
        writer, self._streaming = self.forecast.writer, True
        writer.awaited -= 1
        writer.awaited_tokens -= self.forecast.length
        writer.streams += 1
        if writer is not self.forecast.reader:
            writer.reserved -= 1
            writer.reserved_tokens -= self.forecast.length
        self._set_unread(0.0)

    def _set_unread(self, seconds: float) -> None:
        reader, unread_us = self.forecast.reader, int(1e6 * seconds)
        reader.unread_us += unread_us - self._unread_us
        if self.forecast.is_long:
            reader.unread_long_us += unread_us - self._unread_us
        self._unread_us = unread_us


@dataclass(eq=False)
class Record:
    """Enough to place the request again, on any worker."""

    request: Request  # As last placed.
    timeline: Timeline
    output: list[int] = field(default_factory=list)
    scored_tokens: int = 1
    booking: Booking | None = None  # While it is placed.
    held: Token | None = None  # Its first token, if that is to go out with the second.
    link: "Link | None" = None  # Until its KV has crossed.
    read_s: float = 0.0  # When the last of its KV was on its way.
    deaths: int = 0  # Of workers, while it was on them.
    stranded_s: float | None = None  # Since when there has been no worker for it.

    @property
    def handle(self) -> int:
        return self.request.arrival

    @property
    def worker_ids(self) -> list[str]:
        """Those that know of it."""
        return [member.id for member in self.booking.charged] if self.booking else []


@dataclass
class Totals:
    """Since the front end started."""

    transfers_completed: int = 0
    transfers_failed: int = 0
    transfer_bytes: int = 0
    refusals: int = 0
    role_changes: int = 0
    routes: Counter[str] = field(default_factory=Counter)
    resumes: Counter[str] = field(default_factory=Counter)  # By cause.
    # By role.
    preemptions: Counter[str] = field(default_factory=Counter)
    tokens: Counter[str] = field(default_factory=Counter)
    restarts: Counter[str] = field(default_factory=Counter)
