"""Serves twinpool.proto, with standard health checking and reflection."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from engine.errors import SetupError
from engine.scheduling.request import Sample
from twinpool.errors import RequestError
from twinpool.frontends.openai.translation import translate_plain
from twinpool.rpc import twinpool_pb2 as proto
from twinpool.serving.admission import RequestContext
from twinpool.serving.choices import Delta
from twinpool.serving.options import MAX_BODY_BYTES, MAX_BODY_VALUES
from twinpool.serving.service import Service, write_off_loop
from twinpool.serving.validation import Translation, Validator

if TYPE_CHECKING:
    from twinpool.serving.model import Model

SERVICE_NAME = proto.DESCRIPTOR.services_by_name["Twinpool"].full_name

_HEALTH_EVERY_S = 0.1
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_REASONS = {
    None: proto.FINISH_REASON_UNSPECIFIED,
    "stop": proto.FINISH_REASON_STOP,
    "length": proto.FINISH_REASON_LENGTH,
}


@asynccontextmanager
async def serving(
    service: Service,
    host: str,
    port: int,
    client_timeout_s: float,
    key_and_certificate: tuple[bytes, bytes] | None = None,
    shares_port: bool = False,
) -> AsyncIterator[int]:
    """Runs the gRPC server, over TLS if given a PEM key and certificate, and gives its port."""
    timeout_ms = min(round(1000 * client_timeout_s), 2**31 - 1)
    options = [
        ("grpc.max_receive_message_length", MAX_BODY_BYTES),
        ("grpc.so_reuseport", int(shares_port)),
        ("grpc.server_handshake_timeout_ms", timeout_ms),
        ("grpc.max_connection_idle_ms", timeout_ms),
    ]
    server = grpc.aio.server(interceptors=[_ReflectionNeedsKey(service)], options=options)
    checks = health.aio.HealthServicer()
    server.add_generic_rpc_handlers([_Servicer(service, client_timeout_s).handler()])
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        if key_and_certificate:
            port = server.add_secure_port(address, grpc.ssl_server_credentials([key_and_certificate]))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise SetupError(f"cannot listen on {host}:{port}; choose another --grpc-port") from None

    async def report_health() -> None:
        reported, statuses = None, health_pb2.HealthCheckResponse
        while True:
            if (now := service.cluster.serving) != reported:
                for name in ("", SERVICE_NAME):
                    await checks.set(name, statuses.SERVING if now else statuses.NOT_SERVING)
                reported = now
            await asyncio.sleep(_HEALTH_EVERY_S)

    reporter = asyncio.create_task(report_health())
    await server.start()
    try:
        yield port
    finally:
        reporter.cancel()
        await server.stop(grace=0.5)


class _ReflectionNeedsKey(grpc.aio.ServerInterceptor):
    def __init__(self, service: Service) -> None:
        self._tenants = service.tenants

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        try:
            if handler_call_details.method.startswith("/grpc.reflection."):
                self._tenants.of_key(dict(handler_call_details.invocation_metadata).get("authorization"))
        except RequestError as error:
            message = str(error)

            async def refuse(requests: Any, rpc: Any) -> None:
                await rpc.abort(grpc.StatusCode.UNAUTHENTICATED, message)

            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(handler_call_details)


class _Servicer:
    def __init__(self, service: Service, client_timeout_s: float) -> None:
        self._service, self._client_timeout_s = service, client_timeout_s

    def handler(self) -> grpc.GenericRpcHandler:
        """Unlike the generated handler, this leaves a request as bytes, to be decoded off the event loop."""
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Generate": grpc.unary_unary_rpc_method_handler(self._generate),
            "GenerateStream": grpc.unary_stream_rpc_method_handler(self._generate_stream),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    async def _generate(self, body: bytes, rpc: Any) -> bytes:
        async with self._serve("Generate", body, rpc) as (context, batches):
            deltas = [delta async for batch in batches for delta in batch]
            return await write_off_loop(partial(_whole_response, context), deltas)

    async def _generate_stream(self, body: bytes, rpc: Any) -> None:
        async with self._serve("GenerateStream", body, rpc) as (context, batches):
            unfinished = context.choice_count
            async for deltas in batches:
                for delta in deltas:
                    unfinished -= delta.finish_reason is not None
                    response = proto.GenerateResponse(
                        choices=[_choice([delta])], usage=None if unfinished else _usage(context)
                    )
                    try:
                        await asyncio.wait_for(
                            rpc.write(response.SerializeToString()), self._client_timeout_s
                        )
                    except (TimeoutError, asyncio.InvalidStateError, grpc.aio.InternalError):
                        raise ConnectionError("the client does not read") from None

    @asynccontextmanager
    async def _serve(
        self, method: str, body: bytes, rpc: Any
    ) -> AsyncIterator[tuple[RequestContext, AsyncGenerator[list[Delta], None]]]:
        service, metadata = self._service, dict(rpc.invocation_metadata())
        context = RequestContext.of_headers(f"/{SERVICE_NAME}/{method}", metadata)
        rpc.set_trailing_metadata([("x-request-id", context.id)])
        try:
            service.authenticate(context, metadata.get("authorization"))
            with service.admit(context, len(body)):
                validated, _ = await service.prepare(context, _translate, body)
                async with aclosing(service.generate(context, validated)) as batches:
                    yield context, batches
        except RequestError as error:
            await rpc.abort(_CODES.get(error.status, grpc.StatusCode.INTERNAL), str(error))
        except ConnectionError:
            raise asyncio.CancelledError from None


def _translate(model: "Model", validator: Validator, body: bytes) -> Translation[None]:
    try:
        message = proto.GenerateRequest.FromString(body)
    except DecodeError as error:
        raise RequestError(f"The request cannot be decoded: {error}.") from None
    if sum(map(bool, (message.prompt, message.token_ids, message.messages))) != 1:
        raise RequestError("Give exactly one of prompt, token_ids and messages.")
    lists = (message.token_ids, message.messages, message.logit_bias, message.stop, message.stop_token_ids)
    if sum(map(len, (*lists, message.structured_outputs.choice))) > MAX_BODY_VALUES:
        raise RequestError(f"The request has over {MAX_BODY_VALUES} values.", status=413)
    return Translation(translate_plain(model, validator, _fields(message)), reply_options=None)


def _fields(message: Message) -> dict[str, Any]:
    """The message's fields that are set. Protobuf's own JSON would make a 64-bit seed a string."""
    fields: dict[str, Any] = {}
    for field, value in message.ListFields():
        if field.message_type and field.message_type.GetOptions().map_entry:
            value = {str(key): item for key, item in value.items()}
        elif field.message_type:
            value = list(map(_fields, value)) if field.is_repeated else _fields(value)
        elif field.is_repeated:
            value = list(value)
        fields[field.name] = value
    return fields


def _whole_response(context: RequestContext, deltas: list[Delta]) -> bytes:
    by_choice = defaultdict(list)
    for delta in deltas:
        by_choice[delta.index].append(delta)
    choices = [_choice(by_choice[index]) for index in sorted(by_choice)]
    return proto.GenerateResponse(choices=choices, usage=_usage(context)).SerializeToString()


def _choice(deltas: list[Delta]) -> proto.Choice:
    return proto.Choice(
        index=deltas[0].index,
        text="".join(delta.text for delta in deltas),
        tokens=[_token(delta.sample) for delta in deltas],
        finish_reason=_REASONS[deltas[-1].finish_reason],
        prompt_tokens=map(_token, deltas[0].prompt),
    )


def _token(sample: Sample) -> proto.Token:
    return proto.Token(
        id=sample.token_id,
        logprob=sample.logprob,
        top_ids=sample.top_token_ids,
        top_logprobs=sample.top_logprobs,
    )


def _usage(context: RequestContext) -> proto.Usage:
    return proto.Usage(
        prompt_tokens=context.prompt_tokens,
        cached_tokens=context.cached_tokens,
        completion_tokens=context.completion_tokens,
    )
