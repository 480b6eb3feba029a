"""The TCP connection beside a shard route's process group.

It carries what NCCL cannot say: which transfer comes next, that both ends are ready for a piece, and that the
peer has gone, which NCCL does not notice over NVLink or shared memory.
"""

import select
import socket
import threading
from contextlib import suppress

import torch.distributed as dist

from kvtransfer.groups import CONNECT_TIMEOUT_S, listen

_ADDRESS_KEY = "control address"


class ControlSocket:
    """One thread uses a control socket. Any may call `cut`, which makes that thread's calls raise."""

    def __init__(self) -> None:
        self._socket = socket.socket()
        self._lock = threading.Lock()
        self.is_cut = False

    def open(self, store: dist.Store, host: str, sending: bool) -> None:
        """The receiver listens, and leaves its address in the store."""
        if sending:
            peer_host, port = store.get(_ADDRESS_KEY).decode().split()
            self._use(socket.create_connection((peer_host, int(port)), CONNECT_TIMEOUT_S))
        else:
            self._use(listen(host))
            store.set(_ADDRESS_KEY, f"{host} {self._socket.getsockname()[1]}")
            self._socket.settimeout(CONNECT_TIMEOUT_S)
            self._use(self._socket.accept()[0])
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def write(self, data: bytes) -> None:
        try:
            self._socket.sendall(data)
        except BrokenPipeError:
            raise ConnectionError("the peer has gone") from None

    def read(self, size: int, timeout_s: float | None) -> bytes:
        self._socket.settimeout(timeout_s)
        data = b""
        while len(data) < size:
            try:
                more = self._socket.recv(size - len(data))
            except TimeoutError:
                raise TimeoutError("the peer did not answer") from None
            if not more:
                raise ConnectionError("the peer has gone")
            data += more
        return data

    def require_open(self) -> None:
        """Raises if either end has closed the socket, without reading or waiting. Needs Linux."""
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        if poller.poll(0):
            raise ConnectionError("the peer has gone")

    def cut(self) -> None:
        with self._lock, suppress(OSError):
            self.is_cut = True
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            self._socket.close()

    def _use(self, successor: socket.socket) -> None:
        with self._lock:
            self._socket.close()
            self._socket = successor
            if self.is_cut:
                raise ConnectionError("the link was closed")
