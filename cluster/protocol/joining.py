"""How a rank or a front end joins the controller, and finds its successor.

    controller: Greeting        then, if its epoch will do:        caller: Join        controller: Verdict

Each controller has a higher epoch than the one before it, and nobody goes back to a lower one. A caller
whose controller has gone silent keeps that connection while it looks for another, so a controller that was
only slow loses nobody.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from cluster.protocol.connection import Connection, connect
from cluster.protocol.worker_config import JOIN_ATTEMPT_S

HEARTBEAT_EVERY_S = 0.5
_RETRY_S = 0.1
# The greeting has a timeout too, since a connection may have reached a pod that then vanished.
_CONNECT_TIMEOUT_S = _GREETING_TIMEOUT_S = JOIN_ATTEMPT_S / 2


@dataclass(frozen=True, slots=True)
class Greeting:
    epoch: int


@dataclass(frozen=True, slots=True)
class Join:
    token: str
    schema: str  # A digest of the messages that the caller knows.
    settings: str = ""  # A front end's digest of the settings that it shares with the controller.


@dataclass(frozen=True, slots=True)
class Verdict:
    refusal: str = ""


class RefusedError(Exception):
    """The controller does not take this caller."""


class Uplink:
    """One process's connection to whichever controller is the current one."""

    def __init__(self, address: str, join: Join, silence_s: float) -> None:
        self._address, self._join, self._silence_s = address, join, silence_s
        self._connection: Connection | None = None
        self._epoch = 0

    @property
    def is_open(self) -> bool:
        return self._connection is not None and not self._connection.closed.done()

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._connection.heard_s if self._connection else 0.0

    def send(self, message: object) -> None:
        """With no controller it is dropped, since the next one is told everything afresh."""
        if self._connection and not self._connection.closed.done():
            self._connection.send(message)

    async def follow(self, on_joined: Callable[[Connection], None], patience_s: float) -> None:
        """Joins each controller in turn, and never returns.

        Raises `RefusedError`, or `OSError` once it has had no controller for `patience_s` and nothing
        listens at the address.
        """
        had_one_s = time.monotonic()
        while True:
            while self._connection and self.is_open and self.silent_s < self._silence_s:
                await asyncio.wait([self._connection.closed], timeout=self._silence_s - self.silent_s)
                had_one_s = time.monotonic()
            try:
                connection = await connect(self._address, _CONNECT_TIMEOUT_S)
            except OSError:
                if not self.is_open and time.monotonic() - had_one_s >= patience_s:
                    raise
            else:
                if await self._shake_hands(connection):
                    self.close()
                    self._connection = connection
                    on_joined(connection)
                    continue
            await asyncio.sleep(_RETRY_S)

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    async def _shake_hands(self, connection: Connection) -> bool:
        has_joined = False
        try:
            async with asyncio.timeout(_GREETING_TIMEOUT_S):
                epoch = (await connection.hear(Greeting)).epoch
            if epoch > self._epoch or (epoch == self._epoch and not self.is_open):
                connection.say(self._join)
                if refusal := (await connection.hear(Verdict)).refusal:
                    raise RefusedError(refusal)
                self._epoch, has_joined = epoch, True
        except OSError:
            pass  # That controller has ended too, or is frozen.
        finally:
            if not has_joined:
                connection.close()
        return has_joined
