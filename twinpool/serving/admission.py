"""API keys and concurrency limits, which refuse a request before anything is spent on it."""

import asyncio
import hashlib
import re
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field

from cluster.timeline import PlacementReport, Timeline
from twinpool.errors import RequestError
from twinpool.serving.options import MAX_BODY_BYTES

_REQUEST_ID = re.compile(r"[A-Za-z0-9._:/+=@-]{1,200}")
_MAX_BYTES_IN_FLIGHT = 32 * MAX_BODY_BYTES  # Of all bodies, since a prompt is kept until its request ends.
_SMALL_BODY_BYTES = 64 << 10  # Never refused for that limit, so large bodies cannot shut small ones out.


@dataclass
class RequestContext:
    """The front end's state of one client request, from its arrival to its line in the log."""

    route: str
    id: str
    tenant: bytes = b""  # The hash of its API key. Cached prefixes are shared only within a tenant.
    adapter: str | None = None
    arrived_s: float = field(default_factory=time.monotonic)
    status: int = 499  # "Client closed request", unless it ends in another way.
    code: str | None = None
    choice_count: int = 0  # This and `size_bytes` are what it has acquired from the limiter.
    size_bytes: int = 0
    tile_bytes: int = 0  # Of its images, as the workers get them.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    longest_itl_s: float = 0.0
    has_prompt_logprobs: bool = False  # Then even one event of its reply can be large.
    timelines: list[Timeline] = field(default_factory=list)
    refusal: PlacementReport | None = None  # The best that could be found, if that was too late.
    ended_s: float | None = None

    @property
    def ttft_s(self) -> float | None:
        """The TTFT of the earliest choice."""
        firsts = [each.first_token_s for each in self.timelines if each.first_token_s]
        return min(firsts) - self.arrived_s if firsts else None


def request_id(given: str | None) -> str:
    """The client's id if it is fit for a header and a log, or a new one. The cluster has ids of its own."""
    return given if given and _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex


class ApiKeys:
    def __init__(self, keys: Iterable[str], admin_keys: Iterable[str] = ()) -> None:
        self._hashes, self._admin_hashes = set(map(_hash, keys)), set(map(_hash, admin_keys))

    def tenant(self, authorization: str | None, api_key: str | None = None) -> bytes:
        """The tenant of a valid key, from the header `Authorization` or else from `x-api-key`.

        Hashes are compared, so the time taken says nothing about a key.
        """
        if not self._hashes:
            return b""
        for tenant in (_bearer(authorization), _hash(api_key.strip()) if api_key else b""):
            if tenant in self._hashes or tenant in self._admin_hashes:
                return tenant
        message = "The API key is missing or wrong; send `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise RequestError(message, code="invalid_api_key", status=401)

    def require_admin(self, authorization: str | None) -> None:
        if _bearer(authorization) not in self._admin_hashes:
            why = "this is not one" if self._admin_hashes else "the server was started with no --admin-key"
            raise RequestError(f"That needs an admin key, and {why}.", code="not_admin", status=403)


def _bearer(authorization: str | None) -> bytes:
    scheme, _, key = (authorization or "").partition(" ")
    return _hash(key.strip()) if scheme.lower() == "bearer" else b""


def _hash(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()


class ConcurrencyLimiter:
    """Bounds the choices and the bytes of bodies in flight. A request keeps both until it ends."""

    def __init__(self, max_choices: int) -> None:
        self._max_choices = max_choices
        self.choices_in_flight = self._bytes_in_flight = 0
        self._emptied = asyncio.Event()

    def require_room(self, choice_count: int) -> None:
        if self.choices_in_flight + choice_count > self._max_choices:
            raise _overloaded(f"{self._max_choices} concurrent requests")

    def acquire_choices(self, context: RequestContext, choice_count: int) -> None:
        total = context.choice_count + choice_count
        if total > self._max_choices:
            message = f"The request has {total} choices, and the server takes {self._max_choices} at once."
            raise RequestError(message, "n")
        self.require_room(choice_count)
        context.choice_count = total
        self.choices_in_flight += choice_count

    def acquire_bytes(self, context: RequestContext, size_bytes: int) -> None:
        """Counts a piece of the request's body when it arrives."""
        is_small = context.size_bytes + size_bytes <= _SMALL_BODY_BYTES
        if self._bytes_in_flight + size_bytes > _MAX_BYTES_IN_FLIGHT and not is_small:
            raise _overloaded(f"{_MAX_BYTES_IN_FLIGHT} bytes of requests")
        context.size_bytes += size_bytes
        self._bytes_in_flight += size_bytes

    def release(self, context: RequestContext) -> None:
        self.choices_in_flight -= context.choice_count
        self._bytes_in_flight -= context.size_bytes
        if not self.choices_in_flight:
            self._emptied.set()

    async def wait_until_empty(self) -> None:
        while self.choices_in_flight:
            self._emptied.clear()
            await self._emptied.wait()


def _overloaded(limit: str) -> RequestError:
    return RequestError(f"The server is at its limit of {limit}.", code="overloaded", status=429)
