"""`twinpool serve`, from the first check to the last process."""

import asyncio
import contextlib
import gc
import json
import logging
import os
import shlex
import signal
import socket
from typing import TYPE_CHECKING

from aiohttp import web

from cluster.cluster import Cluster
from cluster.launchers import Launcher
from cluster.layout import Layout, Wishes, plan_layout
from cluster.worker_config import Knobs
from engine.errors import SetupError
from engine.models.files import fetch_weights
from twinpool.http.app import build_app
from twinpool.service import Service
from twinpool.settings import Settings

if TYPE_CHECKING:
    from twinpool.model import Model

log = logging.getLogger("twinpool")


def run(settings: Settings) -> None:
    """Checks what is quick to check first, and downloads weights only for a model it can serve."""
    with _listen(settings.host, settings.port) as listener:
        from twinpool.model import describe_model  # It imports transformers, which takes seconds.

        model = describe_model(settings)
        wishes, ray_address = settings.part(Wishes), os.environ.get("RAY_ADDRESS")
        with contextlib.closing(_launcher(settings, wishes, ray_address)) as launcher:
            layout = plan_layout(
                wishes, launcher.nodes(), fill=bool(ray_address) and settings.launcher != "local"
            )
            log.info(
                "%s on %d %s worker(s): %s", layout.mode, len(layout.seats), layout.device, layout.reason
            )
            if settings.load_format != "dummy" and any(node.is_here for node in layout.nodes):
                fetch_weights(settings.model)  # Once, and with a progress bar.
            asyncio.run(_serve(settings, listener, layout, launcher, model))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).split(" (while")[0]
        raise SetupError(
            f"cannot listen on {host}:{port}: {reason}; choose another --host or --port"
        ) from None


def _launcher(settings: Settings, wishes: Wishes, ray_address: str | None) -> Launcher:
    several = wishes.count > 1 if wishes.count else ray_address or settings.mode == "disaggregated"
    if settings.launcher == "ray" or (settings.launcher is None and several):
        from cluster.launchers.ray_actors import RayLauncher

        log.info(
            "%s", f"joining the Ray cluster at {ray_address}" if ray_address else "starting an embedded Ray"
        )
        return RayLauncher(ray_address)
    from cluster.launchers.local import LocalLauncher

    return LocalLauncher()


async def _serve(
    settings: Settings, listener: socket.socket, layout: Layout, launcher: Launcher, model: "Model"
) -> None:
    cluster = Cluster(layout, launcher)
    service = Service(
        settings.model, model.spec.vocab_size, settings.max_input_tokens, model.tokenizer, cluster
    )
    all_here = all(node.is_here for node in layout.nodes)
    source = str(model.folder) if model.folder and all_here else settings.model
    app = build_app(service, settings.max_concurrent_requests)
    # Cancelling the handler is how a client that leaves cancels its request.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.5)
    await runner.setup()

    async def work() -> None:
        await web.SockSite(runner, listener, backlog=2048).start()
        await cluster.start(source, model.spec, settings.part(Knobs))
        gc.freeze()  # A full collection over the libraries' own objects would stall every stream.
        _announce(settings, listener, model.tokenizer.has_chat_template)
        await cluster.supervise()
        raise SetupError("every worker has died")

    task = asyncio.create_task(work())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        await task
    except asyncio.CancelledError:
        log.info("stopping")
    finally:
        cluster.end_requests()
        await runner.cleanup()
        await cluster.stop()


def _announce(settings: Settings, listener: socket.socket, chat: bool) -> None:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    question = "What is the capital of France?"
    fields = {"messages": [{"role": "user", "content": question}]} if chat else {"prompt": question}
    body = shlex.quote(json.dumps({"model": settings.model, **fields, "max_tokens": 64}))
    route = "chat/completions" if chat else "completions"
    log.info(
        "serving %s at %s to %d requests at once. Try:\n\n"
        "curl %s/v1/%s -H 'Content-Type: application/json' -d %s\n",
        settings.model, url, settings.max_concurrent_requests, url, route, body,
    )  # fmt: skip
