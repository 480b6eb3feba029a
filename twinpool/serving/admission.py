"""A request's context, and the concurrency limits that refuse it before anything is spent on it."""

import asyncio
import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field

from cluster.timeline import PlacementReport, Timeline
from twinpool.errors import RequestError
from twinpool.serving.options import MAX_BODY_BYTES
from twinpool.serving.tenants import ANYONE, Tenant

_REQUEST_ID = re.compile(r"[A-Za-z0-9._:/+=@-]{1,200}")
_REASON_CHARS = 300
_MAX_BYTES_IN_FLIGHT = 32 * MAX_BODY_BYTES  # Of all bodies, since a prompt is kept until its request ends.
_SMALL_BODY_BYTES = 64 << 10  # Never refused for that limit, so large bodies cannot shut small ones out.


@dataclass(eq=False)
class RequestContext:
    """The front end's state of one client request, from its arrival to its line in the log."""

    route: str
    id: str
    tenant: Tenant = ANYONE
    trace_headers: dict[str, str] = field(default_factory=dict)
    reply_id: str | None = None
    adapter: str | None = None
    arrived_s: float = field(default_factory=time.monotonic)
    status: int = 499  # "Client closed request", unless it ends in another way.
    code: str | None = None
    reason: str | None = None  # Why it was refused, or failed.
    choice_count: int = 0  # This and `size_bytes` are what it has acquired from the limiter.
    size_bytes: int = 0
    tile_bytes: int = 0  # Of its images, as the workers get them.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    longest_itl_s: float = 0.0
    missed_slo: bool = False
    has_prompt_logprobs: bool = False  # Then even one event of its reply can be large.
    timelines: list[Timeline] = field(default_factory=list)
    refusal: PlacementReport | None = None  # The best that could be found, if that was too late.
    ended_s: float | None = None

    @classmethod
    def of_headers(cls, route: str, headers: Mapping[str, str]) -> "RequestContext":
        trace = {name: headers[name][:512] for name in ("traceparent", "tracestate") if name in headers}
        return cls(route, request_id(headers.get("x-request-id")), trace_headers=trace)

    def fail(self, error: RequestError) -> None:
        self.status, self.code, self.reason = error.status, error.code, error.reason[:_REASON_CHARS]

    @property
    def ttft_s(self) -> float | None:
        """The TTFT of the earliest choice."""
        firsts = [each.first_token_s for each in self.timelines if each.first_token_s]
        return min(firsts) - self.arrived_s if firsts else None


def request_id(given: str | None) -> str:
    """The client's id if it is fit for a header and a log, or a new one. The cluster has ids of its own."""
    return given if given and _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex


class ConcurrencyLimiter:
    """Bounds the choices and the bytes of bodies in flight. A request keeps both until it ends."""

    def __init__(self, max_choices: int) -> None:
        self._max_choices = max_choices
        self.choices_in_flight = self._bytes_in_flight = 0
        self.choices_elsewhere = 0  # On the other front ends.
        self._emptied = asyncio.Event()

    def require_room(self, tenant: Tenant, choice_count: int) -> None:
        """A tenant has its share of the limit even if others have taken all of it."""
        tenant.require_room(choice_count)
        is_assured = tenant.all_choices + choice_count <= tenant.assured_fraction * self._max_choices
        if (
            self.choices_in_flight + self.choices_elsewhere + choice_count > self._max_choices
            and not is_assured
        ):
            raise _overloaded(f"{self._max_choices} concurrent requests")

    def acquire_choices(self, context: RequestContext, choice_count: int) -> None:
        tenant, total = context.tenant, context.choice_count + choice_count
        if total > (most := min(self._max_choices, tenant.config.max_concurrent_requests or total)):
            raise RequestError(f"The request has {total} choices, and the server takes {most} at once.", "n")
        if choice_count:
            self.require_room(tenant, choice_count)
        context.choice_count = total
        self.choices_in_flight += choice_count
        tenant.choices_in_flight += choice_count

    def acquire_bytes(self, context: RequestContext, size_bytes: int) -> None:
        """Counts a piece of the request's body when it arrives."""
        is_small = context.size_bytes + size_bytes <= _SMALL_BODY_BYTES
        if self._bytes_in_flight + size_bytes > _MAX_BYTES_IN_FLIGHT and not is_small:
            raise _overloaded(f"{_MAX_BYTES_IN_FLIGHT} bytes of requests")
        context.size_bytes += size_bytes
        self._bytes_in_flight += size_bytes

    def release(self, context: RequestContext) -> None:
        self.choices_in_flight -= context.choice_count
        context.tenant.choices_in_flight -= context.choice_count
        self._bytes_in_flight -= context.size_bytes
        if not self.choices_in_flight:
            self._emptied.set()

    async def wait_until_empty(self) -> None:
        while self.choices_in_flight:
            self._emptied.clear()
            await self._emptied.wait()


def _overloaded(limit: str) -> RequestError:
    return RequestError(f"The server is at its limit of {limit}.", code="overloaded", status=429)
