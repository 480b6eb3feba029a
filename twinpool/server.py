"""`twinpool serve`, from the first check to the last process."""

import asyncio
import ipaddress
import json
import logging
import shlex
import signal
import socket
import ssl
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import uvloop
from aiohttp import web
from prometheus_client import disable_created_metrics

from engine import collector
from engine.errors import SetupError
from engine.platforms.host import raise_file_limit
from twinpool.frontends.http.app import build_app
from twinpool.frontends.http.exposure import allow_origins, strip_root_path, tls_context
from twinpool.runtime import Runtime, open_runtime
from twinpool.serving.service import Service
from twinpool.settings.declaration import Settings

log = logging.getLogger("twinpool")

_BACKLOG = 4096


def run(settings: Settings) -> None:
    tls = tls_context(settings.ssl_certfile, settings.ssl_keyfile) if settings.ssl_certfile else None
    with listen(settings) as listener, open_runtime(settings, may_fork=True) as runtime:
        disable_created_metrics()
        uvloop.run(_serve(runtime, listener, tls))


def listen(settings: Settings) -> socket.socket:
    host, port = settings.host, settings.port
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).split(" (while")[0]
        raise SetupError(
            f"cannot listen on {host}:{port}: {reason}; choose another --host or --port"
        ) from None
    # Connections inherit this, and the kernel then closes one whose client takes nothing for so long.
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):
        listener.setsockopt(socket.IPPROTO_TCP, option, round(1000 * settings.client_timeout_s))
    raise_file_limit()
    if not settings.needs_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("listening on %s with no --api-key: anyone who can reach it can use the model", host)
    return listener


async def _serve(runtime: Runtime, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
    """SIGTERM lets the requests under way finish. SIGINT, or a second SIGTERM, does not."""
    settings, service, loop = runtime.settings, runtime.service(for_clients=True), asyncio.get_running_loop()
    terminated: asyncio.Future[str] = loop.create_future()

    async def work(stack: AsyncExitStack) -> None:
        grpc_port = await open_ports(stack, settings, service, listener, tls)
        stack.callback(asyncio.create_task(service.last_hour.sample_forever()).cancel)
        await service.cluster.start()
        collector.settle()
        _announce(settings, service, listener, grpc_port)
        if reason := await next(asyncio.as_completed([terminated, service.cluster.broken])):
            raise SetupError(reason)
        await _drain(service, runtime.shutdown_grace_s)

    def on_sigterm() -> None:
        if terminated.done() or service.cluster.refusal:
            task.cancel()
        else:
            terminated.set_result("")

    async with AsyncExitStack() as stack:
        stack.push_async_callback(service.cluster.stop)
        task = asyncio.create_task(work(stack))
        loop.add_signal_handler(signal.SIGINT, task.cancel)
        loop.add_signal_handler(signal.SIGTERM, on_sigterm)
        try:
            with suppress(asyncio.CancelledError):
                await task
            log.info("stopping")
        finally:
            service.cluster.end_requests()


async def open_ports(
    stack: AsyncExitStack,
    settings: Settings,
    service: Service,
    listener: socket.socket,
    tls: ssl.SSLContext | None = None,
) -> int | None:
    quiet = logging.getLogger("twinpool.aiohttp")
    quiet.disabled = True  # Its report of a malformed request quotes the request.
    app = build_app(service, settings.client_timeout_s, settings.root_path)
    if settings.allowed_origins:
        allow_origins(app, settings.allowed_origins)
    runner = web.AppRunner(
        app,
        handler_cancellation=True,  # So a client that leaves cancels its request.
        access_log=None,
        logger=quiet,
        shutdown_timeout=0.5,
        keepalive_timeout=settings.client_timeout_s,  # For a request's whole head, the first one's too.
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    if settings.root_path and runner.server:
        strip_root_path(runner.server, settings.root_path)
    await web.SockSite(runner, listener, ssl_context=tls, backlog=_BACKLOG).start()
    if settings.grpc_port is None:
        return None
    from twinpool.rpc.server import serving

    host = listener.getsockname()[0]
    return await stack.enter_async_context(
        serving(service, host, settings.grpc_port, settings.client_timeout_s, _key_and_certificate(settings))
    )


def _key_and_certificate(settings: Settings) -> tuple[bytes, bytes] | None:
    if not settings.ssl_certfile:
        return None
    keyfile = settings.ssl_keyfile or settings.ssl_certfile
    return Path(keyfile).read_bytes(), Path(settings.ssl_certfile).read_bytes()


async def _drain(service: Service, grace_s: float) -> None:
    service.cluster.stop_admitting()
    if service.limiter.choices_in_flight:
        log.info(
            "refusing new requests; %d under way have %g s to finish",
            service.limiter.choices_in_flight,
            grace_s,
        )
    with suppress(TimeoutError):
        await asyncio.wait_for(service.limiter.wait_until_empty(), grace_s)


def _announce(settings: Settings, service: Service, listener: socket.socket, grpc_port: int | None) -> None:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if settings.ssl_certfile else "http"
    url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    name = service.model.names[0]
    chat = bool(service.model.chat.template)
    question = "What is the capital of France?"
    fields = {"messages": [{"role": "user", "content": question}]} if chat else {"prompt": question}
    body = shlex.quote(json.dumps({"model": name, **fields, "max_tokens": 64}))
    route = "chat/completions" if chat else "completions"
    key = ' -H "Authorization: Bearer $KEY"' if settings.needs_key else ""
    if defaults := service.model.sampling_defaults:
        log.info(
            "the model's sampling defaults: %s",
            ", ".join(f"{name} {value}" for name, value in defaults.items()),
        )
    log.info(
        "serving %s at %s%s to %d requests at once. Try:\n\n"
        "curl %s/v1/%s%s -H 'Content-Type: application/json' -d %s\n",
        name, url, f" and on gRPC port {grpc_port}" if grpc_port else "", settings.max_concurrent_requests,
        url, route, key, body,
    )  # fmt: skip
