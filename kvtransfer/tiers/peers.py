"""Lends a rank's host memory and disk to the ranks of other workers, and borrows from theirs, over TCP.

    lender      a nonce
    borrower    a nonce, and its proof
    lender      its proof
    borrower    the heads that it wants (none in a probe), the number of keys, and the keys
    lender      for each key, whether it has it, and then those heads of its block

A lender's policy knows nothing of this, so a borrower that is slow or dead holds nothing up there.
"""

import hmac
import io
import secrets
import socket
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from kvtransfer.groups import listen
from kvtransfer.tiers.disk import Disk
from kvtransfer.tiers.host_memory import Block, HostMemory

_TIMEOUT_S = 5.0  # For each read or write.
_NONCE_BYTES, _PROOF_BYTES = 16, 32
_REQUEST = struct.Struct("<3I")


class Lender:
    def __init__(self, host: str, secret: bytes, memory: HostMemory, disk: Disk | None) -> None:
        """Only a borrower with the same `secret` is served, so it must cover the model too."""
        self._secret, self._memory, self._disk = secret, memory, disk
        self._listener = listen(host)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept_forever, name="lender", daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)

    def _accept_forever(self) -> None:
        with suppress(OSError), self._listener:
            while True:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(connection,), name="lending", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with suppress(OSError), connection, _stream_of(connection) as stream:
            _send(stream, nonce := secrets.token_bytes(_NONCE_BYTES))
            theirs = _receive(stream, _NONCE_BYTES)
            _require_proof(stream, _proof(self._secret, b"borrower", nonce))
            _send(stream, _proof(self._secret, b"lender", theirs))
            first_head, heads, count = _REQUEST.unpack(_receive(stream, _REQUEST.size))
            for key in [_receive(stream, _receive(stream, 1)[0]) for _ in range(count)]:
                if not heads:
                    stream.write(
                        bytes([key in self._memory or (self._disk is not None and key in self._disk)])
                    )
                    continue
                block = self._find(key, slice(first_head, first_head + heads))
                stream.write(bytes([block is not None]))
                if block is not None:
                    stream.write(block.data)

    def _find(self, key: bytes, heads: slice) -> Block | None:
        block = self._memory.copy_of(key, heads)
        if block is None and self._disk is not None and key in self._disk:
            with suppress(OSError):
                self._disk.read(key, whole := np.empty_like(self._memory.blocks[0]))
                block = np.ascontiguousarray(whole[:, heads])
        return block


def borrow(
    address: tuple[str, int], secret: bytes, keys: Sequence[bytes], heads: range, into: Sequence[Block]
) -> Iterator[bool]:
    """For each key, whether the lender has it. Its `heads`, if any, are then in `into`. Raises `OSError`."""
    with socket.create_connection(address, _TIMEOUT_S) as connection, _stream_of(connection) as stream:
        nonce, theirs = secrets.token_bytes(_NONCE_BYTES), _receive(stream, _NONCE_BYTES)
        _send(stream, nonce + _proof(secret, b"borrower", theirs))
        _require_proof(stream, _proof(secret, b"lender", nonce))
        request = _REQUEST.pack(heads.start, len(heads), len(keys))
        _send(stream, request + b"".join(bytes([len(key)]) + key for key in keys))
        for index in range(len(keys)):
            if (has_it := _receive(stream, 1) == b"\1") and heads:
                target = into[index]
                arrived = target if target.flags.c_contiguous else np.empty(target.shape, np.uint8)
                if stream.readinto(arrived.data) != arrived.nbytes:
                    raise ConnectionError("the peer has gone")
                if arrived is not target:
                    target[...] = arrived
            yield has_it


def _stream_of(connection: socket.socket) -> io.BufferedRWPair:
    connection.settimeout(_TIMEOUT_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return connection.makefile("rwb")


def _send(stream: io.BufferedRWPair, data: bytes) -> None:
    stream.write(data)
    stream.flush()


def _receive(stream: io.BufferedRWPair, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise ConnectionError("the peer has gone")
    return data


def _proof(secret: bytes, who: bytes, nonce: bytes) -> bytes:
    return hmac.digest(secret, who + nonce, "sha256")


def _require_proof(stream: io.BufferedRWPair, expected: bytes) -> None:
    if not hmac.compare_digest(_receive(stream, _PROOF_BYTES), expected):
        raise ConnectionError("the peer is not a worker of this cluster")
