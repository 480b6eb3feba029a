"""The front ends that have joined the controller."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from cluster.calls import CALLS, REPLIES, Answer, Call, FrontEndInfo, Introduce, Question, Reply, View
from cluster.protocol.connection import Connection
from cluster.protocol.joining import HEARTBEAT_EVERY_S
from cluster.protocol.messages import Heartbeat
from cluster.routing.intake import Caller

log = logging.getLogger("twinpool")


@dataclass(frozen=True)
class Callbacks:
    on_calls: Callable[[Caller, list[Call]], None]
    on_gone: Callable[[Caller], None]


class FrontEnds:
    def __init__(self, callbacks: Callbacks, silence_timeout_s: float) -> None:
        self._callbacks, self._silence_timeout_s = callbacks, silence_timeout_s
        self._joined: dict[Caller, FrontEndInfo] = {}
        self._view = View()
        self.may_join = asyncio.Event()

    @property
    def infos(self) -> tuple[FrontEndInfo, ...]:
        return tuple(self._joined.values())

    def publish(self, view: View) -> None:
        if view != self._view:
            self._view = view
            for caller in self._joined:
                caller.send(view)

    def handle(self, caller: Caller, call: Introduce | Question | Answer) -> None:
        if isinstance(call, Introduce):
            self._joined[caller], caller.port = call.info, call.port
            return
        for other, info in self._joined.items():
            if (info.id == call.asker) == isinstance(call, Answer):
                other.send(call)

    def attach(self, on_reply: Callable[[Reply], None]) -> Callable[[Call], None]:
        """For a front end in this process. Returns what takes its calls."""
        caller = Caller(on_reply)
        return lambda call: self._callbacks.on_calls(caller, [call])

    async def serve(self, connection: Connection) -> None:
        await self.may_join.wait()
        caller = Caller(connection.send)
        connection.start(CALLS, REPLIES, lambda calls: self._callbacks.on_calls(caller, calls))
        silent_s = 0.0  # It is counted in heartbeats, so that a stall of this process is blamed on nobody.
        while silent_s < self._silence_timeout_s and not connection.closed.done():
            heard_s = connection.heard_s
            connection.send(Heartbeat())
            await asyncio.wait([connection.closed], timeout=HEARTBEAT_EVERY_S)
            silent_s = silent_s + HEARTBEAT_EVERY_S if connection.heard_s == heard_s else 0.0
        connection.close()
        info = self._joined.pop(caller, None)
        if info and caller.handles:
            log.warning(
                "the front end with pid %d has gone, with %d request(s)", info.pid, len(caller.handles)
            )
        self._callbacks.on_gone(caller)
