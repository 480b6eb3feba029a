"""A running cluster: launches the workers, and carries out what the router decides."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import AsyncGenerator
from typing import Any, Literal

from cluster.gateway import Gateway
from cluster.launchers import Launcher
from cluster.layout import Layout, Seat
from cluster.messages import Event, Hello, Notice, Ready, StartFailed, Status
from cluster.router import Deliver, Router, Send
from cluster.worker_config import Knobs, WorkerConfig
from engine.errors import SetupError
from engine.models.spec import ModelSpec
from engine.scheduling.request import Request, Token

log = logging.getLogger("twinpool")

_LOOPBACK = "127.0.0.1"
_TICK_S = 0.25
_LINKS_TIMEOUT_S = 150.0
_REMIND_EVERY_S = 30.0


class UnavailableError(Exception):
    """No worker can take or finish the request."""


@dataclasses.dataclass
class _Process:
    seat: Seat
    state: Literal["starting", "ready", "dead"] = "starting"
    pid: int | None = None


class Cluster:
    """Lives on one event loop."""

    def __init__(self, layout: Layout, launcher: Launcher) -> None:
        self._layout, self._launcher = layout, launcher
        self._router = Router()
        self._processes = {seat.worker_id: _Process(seat) for seat in layout.seats}
        self._streams: dict[int, asyncio.Queue[Token | None]] = {}
        self._started = self._stopping = False
        self._start_failure: str | None = None
        self._changed = asyncio.Event()
        self.max_model_len = 0  # Known once the workers have sized their pools.
        nodes = layout.nodes
        remote = any(not node.is_here for node in nodes)
        host = next(node.address for node in launcher.nodes() if node.is_here) if remote else _LOOPBACK
        self._gateway = Gateway(host, self._on_events, self._on_closed)

    @property
    def serving(self) -> bool:
        return self._started and not self._stopping and bool(self._router.members)

    async def start(self, model: str, spec: ModelSpec, knobs: Knobs) -> None:
        """Returns when every worker is ready and every link is warm."""
        await self._gateway.start()
        nodes = self._layout.nodes
        for seat in self._layout.seats:
            config = WorkerConfig(
                id=seat.worker_id,
                role=seat.role,
                model=model,
                spec=spec,
                knobs=knobs,
                device=self._layout.device,
                cores=seat.node.cores // nodes[seat.node],
                workers_on_node=nodes[seat.node],
                workers_on_gpu=self._layout.workers_on_gpu(seat.node),
                links=self._layout.links_of(seat),
                host=seat.node.address if len(nodes) > 1 else _LOOPBACK,
                router_address=self._gateway.address,
                router_token=self._gateway.token,
            )
            self._launcher.launch(config, seat.node)
        await self._wait_for_workers()
        deadline = time.monotonic() + _LINKS_TIMEOUT_S
        while not self._router.links.all_up:
            if time.monotonic() > deadline:
                raise SetupError("the workers cannot connect to each other; the warnings above say why")
            await self._tick()
        self.max_model_len = min(each.ready.max_model_len for each in self._router.members.values())
        self._started = True

    async def supervise(self) -> None:
        """Returns when no worker is left."""
        while self._router.members:
            await self._tick()

    def end_requests(self) -> None:
        """Refuses new requests, and ends those under way with an error."""
        self._stopping = True
        for stream in self._streams.values():
            stream.put_nowait(None)

    async def stop(self) -> None:
        self.end_requests()
        self._launcher.close()
        await self._gateway.stop()

    async def generate(self, request: Request) -> AsyncGenerator[Token, None]:
        """Closing the generator cancels the request, wherever it is."""
        if not self.serving:
            raise UnavailableError("no worker is ready")
        handle = self._router.submit(request)
        stream = self._streams[handle] = asyncio.Queue()
        self._carry_out()
        try:
            while token := await stream.get():
                yield token
                if token.finish_reason:
                    return
            raise UnavailableError(
                "the server is shutting down" if self._stopping else "every worker has died"
            )
        finally:
            del self._streams[handle]
            self._router.cancel(handle)
            self._carry_out()

    def describe(self) -> dict[str, Any]:
        workers = []
        for worker_id, process in self._processes.items():
            member = self._router.members.get(worker_id)
            workers.append(
                {
                    "id": worker_id,
                    "role": process.seat.role,
                    "state": process.state,
                    "pid": process.pid,
                    "node": process.seat.node.address,
                    "device": self._layout.device,
                    "kv_blocks_total": member.ready.kv_blocks_total if member else 0,
                    **dataclasses.asdict(member.status if member else Status()),
                }
            )
        transfers = dataclasses.asdict(self._router.transfers)
        return {"mode": self._layout.mode, "workers": workers, "kv_transfers": transfers}

    async def _wait_for_workers(self) -> None:
        remind_at = time.monotonic() + _REMIND_EVERY_S
        while starting := {name: each for name, each in self._processes.items() if each.state == "starting"}:
            for worker_id, process in starting.items():
                if process.pid is None and (reason := self._launcher.exit_reason(worker_id)):
                    raise SetupError(f"{worker_id} did not start: {reason}")
            if time.monotonic() > remind_at:
                remind_at += _REMIND_EVERY_S
                if absent := [name for name, each in starting.items() if each.pid is None]:
                    log.warning(
                        "no process yet for %s; is something else using the node's CPUs or GPUs?",
                        ", ".join(absent),
                    )
            await self._tick()

    async def _tick(self) -> None:
        timer = asyncio.get_running_loop().call_later(_TICK_S, self._changed.set)
        await self._changed.wait()
        self._changed.clear()
        timer.cancel()
        if self._start_failure:
            raise SetupError(self._start_failure)
        self._router.links.reconnect(time.monotonic())
        self._carry_out()

    def _on_events(self, worker_id: str, events: tuple[Event, ...]) -> None:
        process, now = self._processes[worker_id], time.monotonic()
        for event in events:
            match event:
                case Hello(pid=pid):
                    process.pid = pid
                case Ready():
                    self._log_ready(process, event)
                    process.state = "ready"
                    self._router.add_worker(worker_id, process.seat.role, event)
                case StartFailed(reason):
                    self._start_failure = self._start_failure or reason
                case Notice(text, warning):
                    log.log(logging.WARNING if warning else logging.INFO, "%s: %s", worker_id, text)
                case _:
                    self._router.handle(worker_id, event, now)
        self._carry_out()
        if not self._started:
            self._changed.set()

    def _on_closed(self, worker_id: str) -> None:
        self._processes[worker_id].state = "dead"
        if not self._started:
            self._start_failure = self._start_failure or f"{worker_id} died while starting; is memory short?"
        elif not self._stopping:
            log.error("%s has died; its requests move to the other workers", worker_id)
        self._router.remove_worker(worker_id)
        self._carry_out()
        self._changed.set()

    def _log_ready(self, process: _Process, ready: Ready) -> None:
        """The limits are shown once for each role."""
        shown = any(each.role == process.seat.role for each in self._router.members.values())
        log.info(
            "%s is ready, pid %s%s",
            process.seat.worker_id,
            process.pid,
            "" if shown else f"\n{ready.summary}",
        )

    def _carry_out(self) -> None:
        for effect in self._router.drain():
            match effect:
                case Deliver(handle, token):
                    self._streams[handle].put_nowait(token)
                case Send(worker_id, command):
                    self._gateway.send(worker_id, command)
                case Notice(text):
                    log.warning("%s", text)
