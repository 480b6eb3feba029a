"""What every route shares: the key, admission, reading a body, and writing JSON or events."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from pydantic_core import to_json

from twinpool.errors import RequestError
from twinpool.frontends.anthropic import replies as anthropic
from twinpool.frontends.openai import replies as openai
from twinpool.serving.admission import RequestContext
from twinpool.serving.options import MAX_BODY_BYTES
from twinpool.serving.service import Service, internal_error

# A browser sends no key. The dashboard asks for one before it shows anything, and the last two are the same
# on every server.
OPEN_PATHS = ("/health", "/ping", "/metrics", "/dashboard", "/docs", "/openapi.json")

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
Events = AsyncGenerator[list[Any], None]

_CONTEXT = ContextVar[RequestContext]("call")  # Each request is handled in a task of its own.
_ITEMS_PER_PIECE = 256
_LARGE_REPLY_TOKENS = 500
_EVENT_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


@dataclass(frozen=True)
class EventStream:
    batches: Events
    error_events: Callable[[RequestError], list[Any]]  # What ends it if it fails after it has begun.


@dataclass(frozen=True)
class ApiFormat:
    """How an API's routes report an error, and frame the events of a stream."""

    error: Callable[[RequestError], tuple[int, Any]]  # The status and the body.
    end_of_stream: bytes = b""
    names_events: bool = False  # An `event:` line repeats each event's type.
    request_id_headers: tuple[str, ...] = ("X-Request-Id",)

    def frame(self, events: list[Any], texts: list[bytes] | None = None) -> bytes:
        """`texts` is the events' JSON, if it has been written already."""
        written = texts or map(to_json, events)
        if not self.names_events:
            return b"".join([b"data: %b\n\n" % text for text in written])
        names = [each["type"].encode() for each in events]
        return b"".join([b"event: %b\ndata: %b\n\n" % pair for pair in zip(names, written, strict=True)])


OPENAI = ApiFormat(lambda error: (error.status, openai.error_object(error)), b"data: [DONE]\n\n")
RESPONSES = ApiFormat(OPENAI.error, names_events=True)
ANTHROPIC = ApiFormat(
    lambda error: (error.status, anthropic.error_object(error)),
    names_events=True,
    request_id_headers=("X-Request-Id", "Request-Id"),
)


def json_response(value: Any, status: int = 200) -> web.Response:
    """Bytes are taken to be JSON already."""
    body = value if isinstance(value, bytes) else to_json(value)
    return web.Response(body=body, status=status, content_type="application/json")


async def _large_json(value: Any) -> bytes:
    """`to_json` holds the GIL to its end, so a thread calls it for one small piece after another."""

    def written(part: Any) -> bytes:
        if isinstance(part, dict):
            return b"{%b}" % b",".join(b"%b:%b" % (to_json(key), written(each)) for key, each in part.items())
        if not isinstance(part, list):
            return to_json(part)
        if part and isinstance(part[0], dict) and "index" in part[0]:  # Choices, each of which may be large.
            return b"[%b]" % b",".join(map(written, part))
        starts = range(0, len(part), _ITEMS_PER_PIECE)
        return b"[%b]" % b",".join(to_json(part[at : at + _ITEMS_PER_PIECE])[1:-1] for at in starts)

    return await asyncio.to_thread(written, value)


def request_context() -> RequestContext:
    """The context of the request that is being handled."""
    return _CONTEXT.get()


class Handlers:
    """The steps that routes share."""

    def __init__(self, service: Service, client_timeout_s: float) -> None:
        self._service = service
        self._client_timeout_s = client_timeout_s
        self.formats: dict[str, ApiFormat] = {}  # By route, for those that belong to one API.

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks the key and turns errors into replies, for every route and every path that has none."""
        resource, headers = request.match_info.route.resource, request.headers
        context = RequestContext.of_headers(resource.canonical if resource else "", headers)
        _CONTEXT.set(context)
        api_format = self._format(request)
        try:
            is_preflight = request.match_info.route.method == "OPTIONS"  # A browser sends it with no key.
            if context.route not in OPEN_PATHS and not is_preflight:
                self._service.authenticate(context, headers.get("Authorization"), headers.get("X-Api-Key"))
            response = await handler(request)
        except RequestError as error:
            response = self._refuse(api_format, error)
        except web.HTTPException as error:
            message = f"{request.method} {request.path[:200]}: {error.text}"
            response = self._refuse(api_format, RequestError(message, status=error.status))
            if "Allow" in error.headers:
                response.headers["Allow"] = error.headers["Allow"]
        except ConnectionError:
            raise
        except Exception as error:
            response = self._refuse(api_format, internal_error(context, error))
        if not response.prepared:
            response.headers.update(dict.fromkeys(api_format.request_id_headers, context.id))
        return response

    def with_body(self, answer: Callable[[RequestContext, bytes], Awaitable[Any]]) -> Handler:
        """A handler that admits a request and reads its body. `answer` returns JSON or an `EventStream`."""

        async def handle(request: web.Request) -> web.StreamResponse:
            context, api_format = _CONTEXT.get(), self._format(request)
            response = None  # Set once a stream has begun.
            try:
                with self._service.admit(context):
                    result = await answer(context, await self._read(request, context))
                    if not isinstance(result, EventStream):
                        is_large = (
                            context.has_prompt_logprobs or context.completion_tokens > _LARGE_REPLY_TOKENS
                        )
                        return json_response(await _large_json(result) if is_large else result)
                    ids = dict.fromkeys(api_format.request_id_headers, context.id)
                    response = web.StreamResponse(headers=_EVENT_HEADERS | ids)
                    async with aclosing(result.batches) as batches:
                        await response.prepare(request)
                        async for events in batches:
                            texts = None
                            if context.has_prompt_logprobs:
                                texts = [await _large_json(each) for each in events]
                            if events:
                                await response.write(api_format.frame(events, texts))
                    await response.write_eof(api_format.end_of_stream)
            except RequestError as error:
                if response is None:
                    raise
                await response.write_eof(
                    api_format.frame(result.error_events(error)) + api_format.end_of_stream
                )
            except ConnectionError:
                return response or web.Response(status=499)
            return response

        return handle

    def _refuse(self, api_format: ApiFormat, error: RequestError) -> web.Response:
        context = _CONTEXT.get()
        if context.route not in OPEN_PATHS:  # A probe's 503 is an answer, and no refusal.
            self._service.record_refusal(context, error)
        return _error_response(api_format, error)

    def _format(self, request: web.Request) -> ApiFormat:
        """On a shared or unknown route, Anthropic's clients are known by their header."""
        default = ANTHROPIC if "Anthropic-Version" in request.headers else OPENAI
        return self.formats.get(_CONTEXT.get().route, default)

    async def _read(self, request: web.Request, context: RequestContext) -> bytes:
        too_large = RequestError(f"The body is over the limit of {MAX_BODY_BYTES} bytes.", status=413)
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(self._client_timeout_s):
                while piece := await request.content.readany():
                    body += piece
                    if len(body) > MAX_BODY_BYTES:
                        raise too_large
                    self._service.limiter.acquire_bytes(context, len(piece))
        except TimeoutError:
            raise RequestError(
                f"The body did not arrive in {self._client_timeout_s:g} s.", status=408
            ) from None
        except web.RequestPayloadError:
            raise RequestError("The body is not encoded as its headers say.") from None
        return bytes(body)


def _error_response(api_format: ApiFormat, error: RequestError) -> web.Response:
    status, body = api_format.error(error)
    response = json_response(body, status)
    if status in (429, 503):
        response.headers["Retry-After"] = str(error.retry_after_s)
    elif status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif error.code in ("worker_killed", "deadline_exceeded"):
        response.headers["X-Should-Retry"] = "false"  # The openai and anthropic packages obey it.
    return response
