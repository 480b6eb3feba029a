"""A TCP connection that carries lists of messages, each list in a frame that begins with its length."""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

import msgspec

from cluster.protocol.wire import Codec

_Message = TypeVar("_Message")

_HEADER_BYTES = 4
_LONGEST_HANDSHAKE_BYTES = 4096  # All that a stranger can make a process hold.
_HANDSHAKE_TIMEOUT_S = 30.0
_FRAME_BYTES = 1 << 18  # Messages are joined into frames of about this size, so that none stalls the loop.
# The kernel closes a connection within a minute of its peer's being cut off.
_SOCKET_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class Connection(asyncio.Protocol):
    """It begins with a handshake, by `say` and `hear`. After `start`, messages flow both ways."""

    def __init__(self, on_accepted: Callable[["Connection"], object] = lambda connection: None) -> None:
        self._on_accepted = on_accepted
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self.heard_s = time.monotonic()
        self._buffer = bytearray()
        self._arrived = asyncio.Event()
        self._on_frame: Callable[[bytearray], None] | None = None
        self._unsent: deque[Any] = deque()
        self._is_flush_due = self._is_full = False

    @property
    def local_host(self) -> str:
        return cast(str, self._transport.get_extra_info("sockname")[0])

    def say(self, message: object) -> None:
        self._write(msgspec.msgpack.encode(message))

    async def hear(self, cls: type[_Message]) -> _Message:
        """Raises `OSError` if something else comes, or nothing."""
        async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
            while (frame := self._take_frame()) is None:
                if self.closed.done() or len(self._buffer) > _LONGEST_HANDSHAKE_BYTES:
                    raise ConnectionResetError("the handshake was broken off")
                self._arrived.clear()
                await self._arrived.wait()
        try:
            return msgspec.msgpack.decode(frame, type=cls)
        except msgspec.DecodeError:
            raise ConnectionResetError("that is no process of this version of Twinpool") from None

    def start(
        self, incoming: Codec[_Message], outgoing: Codec[Any], on_messages: Callable[[list[_Message]], None]
    ) -> None:
        self._outgoing = outgoing
        self._on_frame = lambda frame: on_messages(incoming.decode(frame))
        self.data_received(b"")

    def send(self, message: object) -> None:
        """What is sent in one turn of the loop goes out together. It is encoded only then."""
        self._unsent.append(message)
        if not self._is_flush_due:
            self._is_flush_due = True
            self._loop.call_soon(self._flush)

    def limit_stall(self, seconds: float) -> None:
        """Has the kernel close it if what was sent is not acknowledged for so long."""
        self._set_option("TCP_USER_TIMEOUT", round(1000 * seconds))

    def close(self) -> None:
        """Nothing more is heard from it, and what has not been sent is lost."""
        self._on_frame = None
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _SOCKET_OPTIONS.items():
            self._set_option(name, value)
        self._on_accepted(self)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        self.heard_s = time.monotonic()
        if not self._on_frame:
            self._arrived.set()
        while self._on_frame and (frame := self._take_frame()) is not None:
            self._on_frame(frame)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)
        self._arrived.set()

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        self._flush()

    def _take_frame(self) -> bytearray | None:
        buffer = self._buffer
        end = _HEADER_BYTES + int.from_bytes(buffer[:_HEADER_BYTES])
        if len(buffer) < end:
            return None
        frame = buffer[_HEADER_BYTES:end]
        del buffer[:end]
        return frame

    def _flush(self) -> None:
        unsent, messages, size_bytes = self._unsent, [], 0
        while unsent and not self._is_full and size_bytes < _FRAME_BYTES:
            messages.append(message := unsent.popleft())
            size_bytes += getattr(message, "bulk_bytes", 0)
        if messages:
            self._write(self._outgoing.encode(messages))
        self._is_flush_due = bool(messages and unsent)
        if self._is_flush_due:
            self._loop.call_soon(self._flush)

    def _write(self, frame: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(len(frame).to_bytes(_HEADER_BYTES) + frame)

    def _set_option(self, name: str, value: int) -> None:
        if hasattr(socket, name):  # Linux has them all.
            self._transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, getattr(socket, name), value
            )


async def connect(address: str, timeout_s: float) -> Connection:
    async with asyncio.timeout(timeout_s):
        _, connection = await asyncio.get_running_loop().create_connection(Connection, *split(address))
    return connection


class Listener:
    """Runs a task for each connection to a socket, and closes the connection when that ends."""

    def __init__(self, port: socket.socket, serve: Callable[[Connection], Awaitable[None]]) -> None:
        self._port, self._serve = port, serve
        self._tasks: set[asyncio.Task[None]] = set()
        self._server: asyncio.Server | None = None

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(
            lambda: Connection(self._accept), sock=self._port, backlog=socket.SOMAXCONN
        )

    def close(self) -> None:
        (self._server or self._port).close()
        for task in self._tasks:
            task.cancel()

    def _accept(self, connection: Connection) -> None:
        async def run() -> None:
            try:
                await self._serve(connection)
            except OSError:
                pass  # A probe of the port, or a peer that has given up.
            finally:
                connection.close()

        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._tasks.discard)


def listen(host: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)


def address_of(port: socket.socket) -> str:
    host, number = port.getsockname()[:2]
    return f"[{host}]:{number}" if ":" in host else f"{host}:{number}"


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)
