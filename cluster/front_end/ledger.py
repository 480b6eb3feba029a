"""A front end's record of its requests, from which any of them can be submitted again. Pure.

A request's first tokens come from the controller, and after `Divert` the rest come straight from its worker.
Diverted tokens that overtake that message wait for it. After `Recall`, or with a new controller, those of the
old placement are dropped, so a resumed request goes on from exactly what its client has.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Protocol

from cluster.calls import (
    Close,
    Divert,
    Fail,
    Generate,
    Pause,
    Progress,
    Recall,
    Recalled,
    RequestCall,
    RequestReply,
    Screened,
)
from cluster.errors import Why
from cluster.protocol.messages import Direct
from cluster.timeline import PlacementReport, Timeline
from engine.scheduling.request import PromptScores, Token


class Reader(Protocol):
    def put(self, index: int, item: Token | PromptScores) -> None: ...

    def screened(self, refusal: PlacementReport | None) -> None: ...

    def fail(self, why: Why) -> None: ...


@dataclass(slots=True)
class _Entry:
    call: Generate
    reader: Reader
    index: int  # Among the reader's requests.
    output: list[int] = field(default_factory=list)
    scored_tokens: int = 1
    diverted_id: int = 0  # Of the placement whose diverted tokens count.
    early: list[Token] = field(default_factory=list)
    is_paused: bool = False


class Ledger:
    def __init__(self, send: Callable[[RequestCall], None]) -> None:
        self._send = send
        self._entries: dict[int, _Entry] = {}
        self.handles = count(1)

    def open(self, call: Generate, reader: Reader, index: int) -> None:
        self._entries[call.handle] = _Entry(call, reader, index)
        self._send(call)

    def close(self, handle: int, has_finished: bool = False) -> None:
        if entry := self._entries.pop(handle, None):
            self._send(Close(handle, len(entry.output), has_finished))

    def pause(self, handle: int, is_paused: bool) -> None:
        if entry := self._entries.get(handle):
            entry.is_paused = is_paused
            self._send(Pause(handle, is_paused))

    def fail_all(self, why: Why) -> None:
        for entry in list(self._entries.values()):
            entry.reader.fail(why)

    def submit_again(self, now_s: float) -> None:
        """For a controller that knows none of the requests."""
        for handle, entry in self._entries.items():
            entry.diverted_id, call = 0, entry.call
            if (attempts := call.timeline.attempts) and not attempts[-1].interrupted_by:
                attempts[-1].ended_s, attempts[-1].interrupted_by = now_s, "controller"
                call.timeline.resumes += 1
            request = replace(call.request, output=tuple(entry.output), scored_tokens=entry.scored_tokens)
            self._send(replace(call, request=request, sent_s=now_s))
            if entry.is_paused:
                self._send(Pause(handle, True))

    def from_controller(self, reply: RequestReply, now_s: float) -> None:
        handle = reply.request_id if isinstance(reply, Token | PromptScores) else reply.handle
        if not (entry := self._entries.get(handle)):
            return
        match reply:
            case Token():
                if not entry.output:
                    entry.call.timeline.first_token_s = now_s
                if reply.finish_reason:
                    del self._entries[handle]
                entry.output.append(reply.sample.token_id)
                entry.reader.put(entry.index, reply)
            case Progress(_, timeline):
                _update(entry.call.timeline, timeline)
            case Divert(_, request_id):
                entry.diverted_id, early, entry.early = request_id, entry.early, []
                self.from_worker([Direct(handle, token) for token in early if token.request_id == request_id])
            case Screened(_, refusal):
                entry.call.may_refuse = False
                entry.reader.screened(refusal)
            case PromptScores():
                entry.scored_tokens += len(reply.samples)
                entry.reader.put(entry.index, reply)
            case Recall():
                entry.diverted_id = 0
                self._send(Recalled(handle, tuple(entry.output)))
            case Fail(_, why):
                entry.reader.fail(why)

    def from_worker(self, tokens: list[Direct]) -> None:
        entries = self._entries
        for each in tokens:
            if not (entry := entries.get(each.handle)):
                continue
            if (token := each.token).request_id != entry.diverted_id:
                entry.early.append(token)
                continue
            entry.output.append(token.sample.token_id)
            if token.finish_reason:
                self.close(each.handle, has_finished=True)
            entry.reader.put(entry.index, token)


def _update(own: Timeline, theirs: Timeline) -> None:
    """Copies the controller's timeline, but for the first token's arrival here."""
    theirs.shift(own.arrived_s - theirs.arrived_s)
    vars(own).update(vars(theirs), first_token_s=own.first_token_s)
