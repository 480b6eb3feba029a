"""The routes."""

import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from aiohttp import web
from pydantic_core import to_json

from cluster.cluster import UnavailableError
from twinpool.errors import RequestError
from twinpool.http.bodies import Body, ChatBody, CompletionBody
from twinpool.http.replies import ChatReply, CompletionReply, Json, Reply
from twinpool.service import Generation, Service

MAX_BODY_BYTES = 16 << 20

log = logging.getLogger("twinpool")

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_Body = TypeVar("_Body", bound=Body)


def build_app(service: Service, max_concurrent_requests: int) -> web.Application:
    routes = _Routes(service, max_concurrent_requests)
    app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)
    app.router.add_post("/v1/completions", routes.admitted(routes.completions))
    app.router.add_post("/v1/chat/completions", routes.admitted(routes.chat))
    app.router.add_get("/v1/models", routes.models)
    app.router.add_get("/v1/models/{name:.+}", routes.model)
    app.router.add_get("/v1/cluster", routes.cluster)
    app.router.add_get("/health", routes.health)
    return app


class _Routes:
    def __init__(self, service: Service, max_concurrent_requests: int) -> None:
        self._service, self._most, self._active = service, max_concurrent_requests, 0
        self._created = int(time.time())

    def admitted(self, handler: _Handler) -> _Handler:
        """Refuses before reading the body, so that refusing costs next to nothing."""

        async def handle(request: web.Request) -> web.StreamResponse:
            self._require_serving()
            if (request.content_length or 0) > MAX_BODY_BYTES:
                raise RequestError(
                    f"The body has {request.content_length} bytes, and the limit is {MAX_BODY_BYTES}.",
                    status=413,
                )
            if self._active >= self._most:
                raise RequestError(
                    f"The server is at its limit of {self._most} concurrent requests.",
                    code="overloaded",
                    status=429,
                )
            self._active += 1
            try:
                return await handler(request)
            finally:
                self._active -= 1

        return handle

    async def completions(self, request: web.Request) -> web.StreamResponse:
        body, service = await self._read(request, CompletionBody), self._service
        prompt = await service.encode(body.prompt, "prompt") if isinstance(body.prompt, str) else body.prompt
        return await self._answer(
            request, body, service.prepare(prompt, body.options(), "prompt"), CompletionReply
        )

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body, service = await self._read(request, ChatBody), self._service
        prompt = await service.encode_chat(body.template_messages())
        return await self._answer(
            request, body, service.prepare(prompt, body.options(), "messages"), ChatReply
        )

    async def models(self, request: web.Request) -> web.Response:
        return _json({"object": "list", "data": [self._model_card()]})

    async def model(self, request: web.Request) -> web.Response:
        self._require_model(request.match_info["name"])
        return _json(self._model_card())

    async def cluster(self, request: web.Request) -> web.Response:
        return _json(self._service.cluster.describe())

    async def health(self, request: web.Request) -> web.Response:
        self._require_serving()
        return _json({"status": "ok"})

    async def _read(self, request: web.Request, kind: type[_Body]) -> _Body:
        body = kind.parse(await request.read())
        if body.model:
            self._require_model(body.model)
        return body

    async def _answer(
        self, request: web.Request, body: Body, generation: Generation, kind: type[Reply]
    ) -> web.StreamResponse:
        service = self._service
        reply = kind(service.model, body, len(generation.request.prompt), service.tokenizer.token_bytes)
        async with aclosing(service.stream(generation)) as deltas:
            if not body.stream:
                return _json(reply.of([delta async for delta in deltas]))
            response = web.StreamResponse(
                headers={
                    "Content-Type": "text/event-stream",
                    "Cache-Control": "no-cache",
                    "X-Accel-Buffering": "no",
                }
            )
            with suppress(ConnectionError):
                await response.prepare(request)
                try:
                    async for delta in deltas:
                        await response.write(_event(reply.of([delta])))
                    last = reply.closing_chunk()
                except UnavailableError as error:
                    last = _error_object(_unavailable(error))
                await response.write_eof((_event(last) if last else b"") + b"data: [DONE]\n\n")
            return response

    def _model_card(self) -> Json:
        name, length = self._service.model, self._service.cluster.max_model_len or None
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "twinpool",
            "root": name,
            "max_model_len": length,
        }

    def _require_model(self, name: str) -> None:
        if name != self._service.model:
            message = f"The model {name[:200]!r} is not served here; {self._service.model!r} is."
            raise RequestError(message, "model", "model_not_found", status=404)

    def _require_serving(self) -> None:
        if not self._service.cluster.serving:
            raise UnavailableError("no worker is ready")


@web.middleware
async def _errors_as_json(request: web.Request, handler: _Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        refusal = error
    except UnavailableError as error:
        refusal = _unavailable(error)
    except web.HTTPException as error:
        refusal = RequestError(f"{request.method} {request.path[:200]}: {error.text}", status=error.status)
    except web.RequestPayloadError as error:
        refusal = RequestError(f"The body cannot be read: {error}")
    except ConnectionError:
        raise
    except Exception:
        log.exception("a request failed")
        refusal = RequestError("The server failed; its log has the cause.", status=500)
    response = _json(_error_object(refusal), refusal.status)
    if refusal.status in (429, 503):
        response.headers["Retry-After"] = "1"
    return response


def _unavailable(error: UnavailableError) -> RequestError:
    return RequestError(f"The request cannot be served: {error}.", code="unavailable", status=503)


def _error_object(error: RequestError) -> Json:
    kind = (
        "server_error"
        if error.status >= 500
        else "rate_limit_error"
        if error.status == 429
        else "invalid_request_error"
    )
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def _json(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=to_json(value), status=status, content_type="application/json")


def _event(value: Json) -> bytes:
    return b"data: " + to_json(value) + b"\n\n"
