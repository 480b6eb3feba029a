"""The gRPC server that workers call. Each holds one stream open for its whole life."""

import asyncio
import hmac
import secrets
from collections.abc import Callable
from typing import Any

import grpc

from cluster import wire
from cluster.messages import Command, Commands, Event, Hello


class Gateway:
    def __init__(
        self,
        host: str,
        on_events: Callable[[str, tuple[Event, ...]], None],
        on_closed: Callable[[str], None],
    ) -> None:
        self._on_events, self._on_closed = on_events, on_closed
        self._outboxes: dict[str, asyncio.Queue[Command]] = {}
        self.token = secrets.token_hex(16)
        join = grpc.stream_stream_rpc_method_handler(self._join, wire.EVENTS.decode, wire.COMMANDS.encode)
        service = grpc.method_handlers_generic_handler(wire.SERVICE, {wire.METHOD: join})
        self._server = grpc.aio.server(handlers=[service], options=wire.GRPC_OPTIONS)
        host = f"[{host}]" if ":" in host else host
        self.address = f"{host}:{self._server.add_insecure_port(f'{host}:0')}"

    async def start(self) -> None:
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(grace=None)

    def send(self, worker_id: str, command: Command) -> None:
        self._outboxes[worker_id].put_nowait(command)

    async def _join(self, requests: Any, context: Any) -> None:
        headers = dict(context.invocation_metadata())
        if not hmac.compare_digest(headers.get(wire.TOKEN_HEADER, "").encode(), self.token.encode()):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "not a worker of this cluster")
        if headers.get(wire.SCHEMA_HEADER) != wire.SCHEMA_DIGEST:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it runs another version of Twinpool")
        events = await context.read()
        if events is grpc.aio.EOF or not isinstance(hello := events.items[0], Hello):
            return
        outbox = self._outboxes[hello.worker_id] = asyncio.Queue()
        writer = asyncio.create_task(self._write(outbox, context))
        try:
            while events is not grpc.aio.EOF:
                self._on_events(hello.worker_id, events.items)
                events = await context.read()
        finally:
            writer.cancel()
            self._on_closed(hello.worker_id)
            del self._outboxes[hello.worker_id]
            await asyncio.gather(writer, return_exceptions=True)

    @staticmethod
    async def _write(outbox: asyncio.Queue[Command], context: Any) -> None:
        while True:
            first = await outbox.get()
            await context.write(Commands((first, *(outbox.get_nowait() for _ in range(outbox.qsize())))))
