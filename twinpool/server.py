"""A front end's life, from opening its ports to draining."""

import asyncio
import ipaddress
import json
import logging
import shlex
import signal
import socket
import ssl
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from twinpool.serving.model import Model

log = logging.getLogger("twinpool")

_BACKLOG = 4096


@dataclass(frozen=True)
class Ports:
    http: socket.socket
    grpc: int | None
    are_shared: bool = False  # With other front ends.


def run(settings: Settings) -> None:
    """For a server with one front end, which is this process."""
    tls_of(settings)  # To refuse a bad certificate now.
    with listen(settings) as listener, open_runtime(settings, may_fork=True) as runtime:

        async def serve() -> None:
            on_ready = partial(announce, settings, runtime.model, listener)
            await FrontEnd(runtime, Ports(listener, settings.grpc_port), on_ready).run()

        uvloop.run(serve())


def tls_of(settings: Settings) -> ssl.SSLContext | None:
    return tls_context(settings.ssl_certfile, settings.ssl_keyfile) if settings.ssl_certfile else None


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


class FrontEnd:
    """SIGTERM lets the requests under way finish. SIGINT, or a second SIGTERM, does not."""

    def __init__(self, runtime: Runtime, ports: Ports, on_ready: Callable[[int | None], None]) -> None:
        """`on_ready` is given the gRPC port."""
        disable_created_metrics()
        self._runtime, self._ports, self._on_ready = runtime, ports, on_ready
        self._service = runtime.service(for_clients=True)
        self._draining: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._stack = AsyncExitStack()
        self._has_started = self._is_terminated = False
        self._task = asyncio.create_task(self._work())

    async def run(self) -> None:
        loop, cluster = asyncio.get_running_loop(), self._service.cluster
        loop.add_signal_handler(signal.SIGINT, self.stop)
        loop.add_signal_handler(signal.SIGTERM, self._on_sigterm)
        async with self._stack:
            self._stack.push_async_callback(cluster.stop)
            try:
                with suppress(asyncio.CancelledError):
                    await self._task
                if not self._ports.are_shared:
                    log.info("stopping")
            finally:
                cluster.end_requests()

    def drain(self) -> None:
        if not self._has_started:
            self.stop()
        elif not self._draining.done():
            self._draining.set_result("")

    def stop(self) -> None:
        self._task.cancel()

    def _on_sigterm(self) -> None:
        self.stop() if self._is_terminated else self.drain()
        self._is_terminated = True

    async def _work(self) -> None:
        service, stack = self._service, self._stack
        site, grpc_port = await open_ports(stack, self._runtime.settings, service, self._ports)
        for job in (service.overview.last_hour.sample_forever(), service.shared_limits.follow_forever()):
            stack.callback(asyncio.create_task(job).cancel)
        collector.freeze()
        await service.cluster.start()
        collector.settle()
        self._has_started = True
        self._on_ready(grpc_port)
        if reason := await next(asyncio.as_completed([self._draining, service.cluster.broken])):
            raise SetupError(reason)
        if self._ports.are_shared and self._is_terminated:
            await site.stop()  # The other front ends take the new connections.
        await _drain(service, self._runtime.shutdown_grace_s)


async def open_ports(
    stack: AsyncExitStack, settings: Settings, service: Service, ports: Ports
) -> tuple[web.SockSite, int | None]:
    """Also gives the gRPC port."""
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
    site = web.SockSite(runner, ports.http, ssl_context=tls_of(settings), backlog=_BACKLOG)
    await site.start()
    if ports.grpc is None:
        return site, None
    from twinpool.rpc.server import serving

    host, tls = ports.http.getsockname()[0], _key_and_certificate(settings)
    grpc = serving(service, host, ports.grpc, settings.client_timeout_s, tls, ports.are_shared)
    return site, await stack.enter_async_context(grpc)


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


def announce(settings: Settings, model: "Model", listener: socket.socket, grpc_port: int | None) -> None:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if settings.ssl_certfile else "http"
    url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    name = model.names[0]
    chat = bool(model.chat.template)
    question = "What is the capital of France?"
    fields = {"messages": [{"role": "user", "content": question}]} if chat else {"prompt": question}
    body = shlex.quote(json.dumps({"model": name, **fields, "max_tokens": 64}))
    route = "chat/completions" if chat else "completions"
    key = ' -H "Authorization: Bearer $KEY"' if settings.needs_key else ""
    if defaults := model.sampling_defaults:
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
