"""`twinpool serve --front-ends N`: the process that holds the ports and the workers, and serves nothing.

It starts the controller and the front ends, and replaces any that ends or freezes. Its ports stay open
meanwhile, so a connection waits and is not refused.
"""

import asyncio
import logging
import secrets
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing import Pipe
from typing import Any

from cluster.controller.config import ApartConfig, open_controller_port
from cluster.launchers.kept import LauncherServer
from engine import collector
from engine.errors import SetupError
from twinpool import runtime
from twinpool.processes import controller, front_end
from twinpool.processes.children import Child, Launch
from twinpool.server import announce, listen, tls_of
from twinpool.serving.model import Model, describe_model
from twinpool.serving.tenants import Tenants
from twinpool.settings.declaration import Settings

log = logging.getLogger("twinpool")

_LAST_CALL_TIMEOUT_S = 15.0


def run(settings: Settings) -> None:
    with ExitStack() as stack:
        tls_of(settings)  # To refuse a bad certificate now.
        listener = stack.enter_context(listen(settings)) if settings.front_ends else None
        grpc_port = _reserve_grpc_port(stack, settings) if listener else None
        Tenants(settings.api_key, settings.admin_key, settings.tenants_file)  # To refuse a bad file now.
        with collector.paused():
            model = describe_model(settings)
        address = settings.controller_address or ""
        key = settings.cluster_key or secrets.token_hex(16)
        controllers, front_ends = list[Child](), list[Child]()
        if not (address and listener):
            child, address = _controller(stack, settings, model, key)
            controllers.append(child)
        if listener:
            remote = replace(
                runtime.remote_config(settings, model, address, key), port_id=secrets.token_hex(4)
            )
            for number in range(settings.front_ends or 0):
                own = replace(remote, label=str(number) if settings.front_ends != 1 else "")
                config = front_end.FrontEndLaunch(settings, model, own, listener.fileno(), grpc_port)
                front_ends.append(_front_end(number, config))

        def on_ready() -> None:
            if listener:
                announce(settings, model, listener, grpc_port)
            else:
                log.info("the controller is ready for front ends at %s", address)

        asyncio.run(_keep(controllers, front_ends, on_ready))


def _controller(stack: ExitStack, settings: Settings, model: Model, key: str) -> tuple[Child, str]:
    # With no front end here, this process is one of several that may be replaced, and its workers are not.
    name = None if settings.front_ends else settings.controller_address
    launcher = (own := stack.enter_context(runtime.open_own_controller(settings, model, name))).launcher
    port, address = open_controller_port(launcher, settings.controller_address)
    stack.enter_context(port)
    claim_timeout_s = max(settings.outage_timeout_s, 1.0) if name and launcher.nodes_may_change else 0.0
    apart = ApartConfig(address, key, runtime.settings_digest(settings, model), claim_timeout_s)
    config = replace(runtime.controller_config(settings, own), apart=apart)
    server = LauncherServer(launcher)
    stack.callback(server.join, _LAST_CALL_TIMEOUT_S)

    def launch() -> Launch:
        ours, theirs = Pipe()
        server.serve(ours)
        descriptors = (port.fileno(), theirs.fileno())
        return Launch(
            controller.ControllerLaunch(config, *descriptors, launcher.nodes_may_change),
            descriptors,
            theirs.close,
        )

    return Child("the controller", controller.__name__, launch, settings.worker_timeout_s), address


def _front_end(number: int, config: front_end.FrontEndLaunch) -> Child:
    launch = Launch(config, (config.http_descriptor,))
    return Child(f"front end {number}", front_end.__name__, lambda: launch, config.settings.worker_timeout_s)


def _reserve_grpc_port(stack: ExitStack, settings: Settings) -> int | None:
    """gRPC takes no socket that is open already, so each front end binds this port for itself."""
    if settings.grpc_port is None:
        return None
    port = stack.enter_context(socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET))
    port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        port.bind((settings.host, settings.grpc_port))
    except OSError:
        where = f"{settings.host}:{settings.grpc_port}"
        raise SetupError(f"cannot listen on {where}; choose another --grpc-port") from None
    return int(port.getsockname()[1])


async def _keep(controllers: list[Child], front_ends: list[Child], on_ready: Callable[[], None]) -> None:
    """SIGTERM lets the front ends drain. SIGINT, or a second SIGTERM, does not."""
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()
    controlling = [asyncio.create_task(child.keep()) for child in controllers]
    serving = [asyncio.create_task(child.keep()) for child in front_ends]

    async def wait_until_ready() -> None:
        for child in (*controllers, *front_ends):
            await child.ready.wait()
        on_ready()

    def drain() -> None:
        loop.add_signal_handler(signal.SIGTERM, stopped.set)
        for child in front_ends:
            child.drain()
        if not front_ends:
            stopped.set()

    loop.add_signal_handler(signal.SIGINT, stopped.set)
    loop.add_signal_handler(signal.SIGTERM, drain)
    others = [asyncio.create_task(wait_until_ready()), asyncio.create_task(stopped.wait())]
    try:
        endings: list[asyncio.Future[Any]] = [
            *controlling,
            others[-1],
            *([asyncio.gather(*serving)] if serving else []),
        ]
        done, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        for ending in done:
            ending.result()
        log.info("stopping")
    finally:
        for tasks in (serving, controlling, others):
            for task in tasks:
                task.cancel()
            with suppress(asyncio.CancelledError):
                await asyncio.gather(*tasks, return_exceptions=True)
