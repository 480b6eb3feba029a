"""The routes."""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from aiohttp import web
from pydantic_core import to_json

from twinpool import __version__
from twinpool.errors import unserved
from twinpool.frontends import tgi
from twinpool.frontends.anthropic.bodies import CountTokensBody, MessagesBody
from twinpool.frontends.anthropic.translation import count_tokens
from twinpool.frontends.http import admin, monitoring, openapi
from twinpool.frontends.http.exchange import (
    ANTHROPIC,
    OPENAI,
    RESPONSES,
    ApiFormat,
    EventStream,
    Handler,
    Handlers,
    json_response,
)
from twinpool.frontends.openai.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from twinpool.frontends.openai.responses.bodies import ResponsesBody
from twinpool.frontends.openai.responses.translation import count_input_tokens
from twinpool.frontends.openai.translation import detokenize, require_model, tokenize
from twinpool.frontends.routes import ROUTES
from twinpool.serving.admission import RequestContext
from twinpool.serving.options import Json
from twinpool.serving.service import Service
from twinpool.serving.validation import Validator

if TYPE_CHECKING:
    from twinpool.serving.model import Model

_Direct = Callable[["Model", Validator, bytes], Any]  # From a body straight to its reply.


def build_app(service: Service, client_timeout_s: float, root_path: str = "") -> web.Application:
    handlers = Handlers(service, client_timeout_s)
    app = web.Application(middlewares=[handlers.middleware])
    operations: list[openapi.Operation] = []
    started = int(time.time())

    def post(path: str, summary: str, body: type[Json], answer: Any, api_format: ApiFormat = OPENAI) -> None:
        app.router.add_post(path, handlers.with_body(partial(answer, service)))
        handlers.formats[path] = api_format
        operations.append(openapi.Operation("post", path, summary, body))

    def get(path: str, summary: str, handler: Handler) -> None:
        app.router.add_get(path, handler)
        operations.append(openapi.Operation("get", path.replace(":.+", ""), summary))

    def model_card(name: str) -> dict[str, Any]:
        weights = service.cluster.view.weights
        root = weights.name if weights and weights.revision else service.model.source
        facts = {"root": root, "max_model_len": service.cluster.view.max_model_len or None}
        if adapter := service.cluster.view.adapters.get(name):
            facts |= {"root": adapter.source, "parent": service.model.names[0]}
        return {"id": name, "object": "model", "created": started, "owned_by": "twinpool", **facts}

    async def models(request: web.Request) -> web.Response:
        names = (*service.model.names, *service.cluster.view.adapters)
        return json_response({"object": "list", "data": list(map(model_card, names))})

    async def model(request: web.Request) -> web.Response:
        require_model(service.model, service.validator, name := request.match_info["name"])
        return json_response(model_card(name))

    async def health(request: web.Request) -> web.Response:
        if not service.cluster.serving:
            raise unserved(service.cluster.refusal or "starting")
        return json_response({"status": "ok"})

    async def version(request: web.Request) -> web.Response:
        return json_response({"version": __version__})

    async def tokenizer_info(request: web.Request) -> web.Response:
        return json_response(service.model.tokenizer.describe())

    async def info(request: web.Request) -> web.Response:
        return json_response(tgi.info(service))

    async def document(request: web.Request) -> web.Response:
        return json_response(openapi.document(operations, root_path))

    async def page(request: web.Request) -> web.Response:
        text = openapi.page(operations, f"{request.scheme}://{request.host}{root_path}")
        return web.Response(text=text, content_type="text/html")

    post("/v1/chat/completions", "Answer messages", ChatBody, _generate)
    post("/v1/completions", "Continue prompts", CompletionBody, _generate)
    post("/v1/responses", "OpenAI's Responses API, with no stored state", ResponsesBody, _generate, RESPONSES)
    post(
        "/v1/responses/input_tokens",
        "The length of a response's prompt",
        ResponsesBody,
        partial(_direct, count_input_tokens),
    )
    post("/v1/messages", "Anthropic's Messages API", MessagesBody, _generate, ANTHROPIC)
    post(
        "/v1/messages/count_tokens",
        "The length of a message's prompt",
        CountTokensBody,
        partial(_direct, count_tokens),
        ANTHROPIC,
    )
    get("/v1/models", "The model, under each of its names, and the adapters", models)
    get("/v1/models/{name:.+}", "The model", model)
    post("/tokenize", "Text or messages as token ids", TokenizeBody, partial(_direct, tokenize))
    post("/detokenize", "Token ids as text", DetokenizeBody, partial(_direct, detokenize))
    get("/tokenizer_info", "The special tokens and the chat template", tokenizer_info)
    post("/generate", "TGI: continue a prompt", tgi.Body, partial(_tgi, stream=False), tgi.FORMAT)
    post("/generate_stream", "TGI: the same as events", tgi.Body, partial(_tgi, stream=True), tgi.FORMAT)
    post("/", "TGI: either, as `stream` says", tgi.Body, partial(_tgi, stream=None), tgi.FORMAT)
    get("/info", "TGI: the model and its limits", info)
    handlers.formats["/info"] = tgi.FORMAT
    get("/health", "200 exactly when a request would be served", health)
    get("/ping", "The same as /health, as SageMaker asks for it", health)
    app.router.add_post("/ping", health)
    get("/version", "Twinpool's version", version)
    for path, summary, handler in monitoring.routes(service):
        get(path, summary, handler)
    for path, summary, handler, body in admin.routes(service, client_timeout_s):
        app.router.add_post(path, handler)
        operations.append(openapi.Operation("post", path, summary, body))
    get("/openapi.json", "This API as an OpenAPI document", document)
    get("/docs", "This API as a page", page)
    return app


async def _generate(service: Service, context: RequestContext, raw: bytes) -> Any:
    reply = await ROUTES[context.route](service, context, raw)
    return (
        EventStream(reply.events(), reply.writer.error_events)
        if reply.writer.streamed
        else await reply.whole()
    )


async def _tgi(service: Service, context: RequestContext, raw: bytes, stream: bool | None) -> Any:
    validated, reply_options = await service.prepare(context, partial(tgi.translate, stream=stream), raw)
    return await tgi.answer(service, context, validated, reply_options)


async def _direct(reply: _Direct, service: Service, context: RequestContext, raw: bytes) -> bytes:
    answer, _ = await service.read(context, partial(_reply_as_json, reply), raw)
    return answer


def _reply_as_json(reply: _Direct, validator: Validator, model: "Model", raw: bytes) -> bytes:
    return to_json(reply(model, validator, raw))
