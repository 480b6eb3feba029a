"""The gRPC server that workers call. Each rank keeps one stream open for its whole life."""

import asyncio
import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from cluster.protocol import wire
from cluster.protocol.messages import Command, Commands, Event, LeaderAddress, Submit
from engine.models.adapters.weights import InstallAdapterLayer


@dataclass
class _Connection:
    """The stream of one rank, for one launch of its worker."""

    worker_id: str
    rank: int
    outbox: asyncio.Queue[Command] = field(default_factory=asyncio.Queue)
    fenced: asyncio.Event = field(default_factory=asyncio.Event)


class Gateway:
    def __init__(
        self,
        host: str,
        on_events: Callable[[str, list[Event], int], None],
        on_closed: Callable[[str], None],
    ) -> None:
        self._on_events, self._on_closed = on_events, on_closed
        self._current: dict[str, list[_Connection]] = {}  # By worker id, the leader rank first.
        self._invited: dict[bytes, _Connection] = {}  # By the hash of a token that is not used yet.
        join = grpc.stream_stream_rpc_method_handler(self._join, wire.EVENTS.decode, wire.COMMANDS.encode)
        service = grpc.method_handlers_generic_handler(wire.SERVICE, {wire.METHOD: join})
        self._server = grpc.aio.server(handlers=[service], options=wire.ROUTER_OPTIONS)
        host = f"[{host}]" if ":" in host else host
        self.address = f"{host}:{self._server.add_insecure_port(f'{host}:0')}"

    async def start(self) -> None:
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(grace=0.5)  # For the streams that have just been fenced.

    def invite(self, worker_id: str, rank: int = 0, is_leader: bool = True) -> str:
        """A token that lets one process join as this rank of this worker, once."""
        token = secrets.token_hex(16)
        connection = _Connection(worker_id, rank)
        self._invited[_hash(token)] = connection
        ranks = self._current.setdefault(worker_id, [])
        ranks.insert(0 if is_leader else len(ranks), connection)
        return token

    def fence(self, worker_id: str) -> None:
        """Closes the worker's streams. Nothing more is reported of those processes, not even their exit."""
        for connection in self._current.pop(worker_id, ()):
            connection.fenced.set()
            self._invited = {key: each for key, each in self._invited.items() if each is not connection}

    def fence_all(self) -> None:
        for worker_id in list(self._current):
            self.fence(worker_id)

    def send(self, worker_id: str, command: Command) -> None:
        """Sends to the leader rank. Only its own address goes to the other ranks."""
        if ranks := self._current.get(worker_id):
            for connection in ranks[1:] if isinstance(command, LeaderAddress) else ranks[:1]:
                connection.outbox.put_nowait(command)

    async def _join(self, requests: Any, context: Any) -> None:
        headers = dict(context.invocation_metadata())
        if not (connection := self._invited.pop(_hash(headers.get(wire.TOKEN_HEADER, "")), None)):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "not a worker of this cluster")
            return
        if headers.get(wire.SCHEMA_HEADER) != wire.SCHEMA_DIGEST:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it runs another version of Twinpool")
        jobs = (self._read(connection, context), _write(connection, context), connection.fenced.wait())
        tasks = [asyncio.ensure_future(job) for job in jobs]
        try:
            await next(asyncio.as_completed(tasks))
        except asyncio.InvalidStateError:
            pass  # What gRPC raises on a write to a peer that has gone.
        finally:
            for task in tasks:
                task.cancel()
            if not connection.fenced.is_set():
                self._on_closed(connection.worker_id)
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _read(self, connection: _Connection, context: Any) -> None:
        while (events := await context.read()) is not grpc.aio.EOF and not connection.fenced.is_set():
            self._on_events(connection.worker_id, events.expanded(), connection.rank)


async def _write(connection: _Connection, context: Any) -> None:
    outbox = connection.outbox
    while True:
        commands = [await outbox.get()]
        while outbox.qsize() and not _is_large(commands[-1]):
            commands.append(outbox.get_nowait())
        await context.write(Commands(tuple(commands)))


def _is_large(command: Command) -> bool:
    """Many of these in one message would hold up the event loop while it is encoded."""
    has_pixels = isinstance(command, Submit) and bool(command.request.tiles)
    return has_pixels or isinstance(command, InstallAdapterLayer)


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
