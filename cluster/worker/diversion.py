"""Decides which of a worker's tokens go straight to a front end, and which to the router. Pure.

The router gets the first token that a request has here, from which it learns that the stream has begun. If
the request came with an outlet, all later tokens are diverted to that, and the router is told only how many.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from cluster.protocol.messages import (
    Cancel,
    Command,
    Direct,
    Event,
    Generated,
    Outlet,
    Reserve,
    Reset,
    Submit,
    TokenPort,
    Undelivered,
)
from engine.scheduling.request import Token


@dataclass(slots=True)
class _Stream:
    outlet: Outlet
    has_begun: bool = False
    unreported: int = 0


class Diversion:
    def __init__(self) -> None:
        self._streams: dict[int, _Stream] = {}  # By request id.

    def note(self, commands: Iterable[Command]) -> None:
        """Call it before the worker gets them."""
        for command in commands:
            if isinstance(command, Submit | Reserve) and command.outlet:
                self._streams[command.request.id] = _Stream(command.outlet)
            elif isinstance(command, Cancel):
                self._streams.pop(command.request_id, None)
            elif isinstance(command, Reset):
                self._streams.clear()

    def split(self, events: list[Event]) -> tuple[list[Event], dict[TokenPort, list[Direct]]]:
        """What is for the router, and what is for each front end."""
        if not (streams := self._streams):
            return events, {}
        to_router: list[Event] = []
        direct: dict[TokenPort, list[Direct]] = defaultdict(list)
        for event in events:
            if not (isinstance(event, Token) and (stream := streams.get(event.request_id))):
                to_router.append(event)
                continue
            if stream.has_begun:
                direct[stream.outlet.port].append(Direct(stream.outlet.handle, event))
                stream.unreported += 1
            else:
                to_router.append(event)
                stream.has_begun = True
                if event.finish_reason:
                    del streams[event.request_id]
        return to_router, direct

    def take_report(self) -> Generated | None:
        grown = {request_id: each for request_id, each in self._streams.items() if each.unreported}
        report = Generated(tuple(grown), tuple(each.unreported for each in grown.values()))
        for stream in grown.values():
            stream.unreported = 0
        return report if grown else None

    def port_failed(self, port: TokenPort) -> list[Undelivered]:
        """Even a last token may be lost, which is why a stream is kept until its `Cancel`."""
        lost = [request_id for request_id, each in self._streams.items() if each.outlet.port == port]
        for request_id in lost:
            del self._streams[request_id]
        return list(map(Undelivered, lost))
