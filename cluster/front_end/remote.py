"""A front end's connections to a controller in another process, and from the workers."""

import asyncio
import hmac
import logging
import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from cluster.calls import CALLS, REPLIES, Call, Generate, Reply
from cluster.protocol import wire
from cluster.protocol.connection import Connection, Listener, address_of, listen
from cluster.protocol.joining import HEARTBEAT_EVERY_S, Join, RefusedError, Uplink
from cluster.protocol.messages import Direct, Heartbeat, TokenPort

log = logging.getLogger("twinpool")

_AFTER_REFUSAL_S = 1.0
_WAIT_TO_MENTION_S = 2.0


@dataclass(frozen=True)
class RemoteConfig:
    address: str
    key: str = field(repr=False)
    settings_digest: str
    silence_timeout_s: float
    outage_timeout_s: float
    port_id: str = ""  # See `FrontEndInfo`.
    label: str = ""


@dataclass(frozen=True)
class Callbacks:
    on_joined: Callable[[TokenPort], None]
    on_replies: Callable[[list[Reply]], None]
    on_tokens: Callable[[list[Direct]], None]
    on_outage: Callable[[], None]  # No controller is to be expected soon.


class Remote:
    def __init__(self, config: RemoteConfig, callbacks: Callbacks) -> None:
        self._config, self._callbacks = config, callbacks
        join = Join(config.key, CALLS.digest + REPLIES.digest, config.settings_digest)
        self._uplink = Uplink(config.address, join, config.silence_timeout_s)
        self._port: TokenPort | None = None
        self._listener: asyncio.Future[Listener] = asyncio.get_running_loop().create_future()
        self._refusal = ""

    @property
    def is_answering(self) -> bool:
        return self._uplink.is_open and self._uplink.silent_s < 3 * HEARTBEAT_EVERY_S

    def send(self, call: Call) -> None:
        self._uplink.send(call.packed() if isinstance(call, Generate) else call)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._follow())
                tasks.create_task(self._watch())
                await (await asyncio.shield(self._listener)).start()
        finally:
            self._uplink.close()
            if self._listener.done():
                self._listener.result().close()

    async def _follow(self) -> None:
        while True:
            try:
                await self._uplink.follow(self._on_joined, patience_s=math.inf)
            except RefusedError as error:
                if str(error) != self._refusal:
                    log.warning(
                        "the controller at %s refuses this front end: %s", self._config.address, error
                    )
                self._refusal = str(error)
                self._callbacks.on_outage()
            await asyncio.sleep(_AFTER_REFUSAL_S)

    async def _watch(self) -> None:
        absent_s = 0.0
        while True:
            await asyncio.sleep(HEARTBEAT_EVERY_S)
            self.send(Heartbeat())
            is_there = self._uplink.is_open and self._uplink.silent_s < self._config.silence_timeout_s
            absent_s = 0.0 if is_there else absent_s + HEARTBEAT_EVERY_S
            if absent_s == _WAIT_TO_MENTION_S:
                log.warning("waiting for the controller at %s", self._config.address)
            if absent_s > max(self._config.outage_timeout_s, _WAIT_TO_MENTION_S):
                self._uplink.close()
                self._callbacks.on_outage()

    def _on_joined(self, connection: Connection) -> None:
        if not self._port:  # Workers are on the network by which the controller is reached.
            port = listen(connection.local_host)
            self._port = TokenPort(address_of(port), secrets.token_hex(16))
            self._listener.set_result(Listener(port, self._serve_worker))
        self._refusal = ""
        self._callbacks.on_joined(self._port)
        connection.start(REPLIES, CALLS, self._callbacks.on_replies)

    async def _serve_worker(self, connection: Connection) -> None:
        join = await connection.hear(Join)
        if self._port and hmac.compare_digest(join.token.encode(), self._port.token.encode()):
            connection.start(wire.DIRECT, wire.DIRECT, self._callbacks.on_tokens)
            await connection.closed
