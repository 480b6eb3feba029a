"""Takes the front ends' requests to the router, and its effects back to the right front end. Pure."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from cluster.calls import (
    Close,
    Divert,
    Fail,
    Generate,
    Pause,
    Progress,
    Recall,
    Recalled,
    Reply,
    RequestCall,
    Screened,
)
from cluster.protocol.messages import Outlet, TokenPort
from cluster.routing.dispatch import Deliver
from cluster.routing.fairness import ASSUMED_OUTPUT_TOKENS, FairQueue, Ticket, cost_of
from cluster.routing.load import Placement
from cluster.routing.router import Router
from cluster.timeline import Timeline
from engine.scheduling.request import Token


@dataclass(eq=False)
class Caller:
    """A front end, for as long as one connection to it lasts."""

    send: Callable[[Reply], None]
    port: TokenPort | None = None  # With none it is in this process, and shares its timelines.
    handles: dict[int, int] = field(default_factory=dict)  # The router's, by its own.


@dataclass(eq=False, slots=True)
class _Entry:
    caller: Caller
    handle: int  # The caller's.
    ticket: Ticket
    timeline: Timeline
    uncached_tokens: int
    tokens: int = 0  # Passed on to the caller.
    progress: object = None  # How far the timeline had come when it was last sent.


class Intake:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._fair_queue = FairQueue()
        self._entries: dict[int, _Entry] = {}  # By the router's handle.
        self._watched: dict[_Entry, None] = {}  # Those whose timelines may advance with nothing to deliver.

    def handle(self, caller: Caller, call: RequestCall, now_s: float) -> None:
        if isinstance(call, Generate):
            self._generate(caller, call, now_s)
        elif handle := caller.handles.get(call.handle):
            match call:
                case Close():
                    self._router.close(handle, call.tokens, call.has_finished)
                    self._end(handle, call.tokens)
                case Pause(is_paused=True):
                    self._router.pause(handle)
                case Pause():
                    self._router.unpause(handle)
                case Recalled():
                    self._router.recalled(handle, call.output)

    def drop(self, caller: Caller) -> None:
        """Cancels the requests of a front end that has gone."""
        for handle in list(caller.handles.values()):
            self._router.cancel(handle)
            self._end(handle, self._entries[handle].tokens)

    def pass_on(self, effect: Deliver | Divert | Recall | Fail) -> None:
        if not (entry := self._entries.get(effect.handle)):
            return
        if entry.caller.port:
            self._send_progress(entry)
        if isinstance(effect, Deliver):
            self._deliver(entry, effect)
        elif isinstance(effect, Divert):
            self._watched.pop(entry, None)
            entry.caller.send(Divert(entry.handle, effect.request_id))
        elif isinstance(effect, Recall):
            self._watched[entry] = None
            entry.caller.send(Recall(entry.handle))
        else:
            self._end(effect.handle, entry.tokens)
            entry.caller.send(Fail(entry.handle, effect.why))

    def tick(self) -> None:
        for entry in self._watched:
            self._send_progress(entry)

    def _generate(self, caller: Caller, call: Generate, now_s: float) -> None:
        router, request, timeline = self._router, call.request, call.timeline
        if call.prompt:
            request = replace(request, prompt=call.prompt.as_tuple())
        if not router.adapters.can_serve(request):
            caller.send(Fail(call.handle, "adapter_gone"))
            return
        placement = router.placer.beside_first_choice(request, call.beside) if call.beside else None
        if call.may_refuse:
            placement = router.placer.choose(request)
            if placement and self._is_too_late(placement, call):
                router.refuse(placement)
                caller.send(Screened(call.handle, placement.report()))
                return
        if caller.port:
            timeline.shift(now_s - call.sent_s)
        if timeline.attempts and timeline.attempts[-1].interrupted_by == "controller":
            router.totals.resumes["controller"] += 1
        prompt_tokens = 0 if call.repeats_prompt else len(request.prompt)
        cost = cost_of(prompt_tokens, min(request.max_tokens, ASSUMED_OUTPUT_TOKENS))
        ticket = self._fair_queue.enter(call.payer, cost)
        outlet = Outlet(caller.port, call.handle) if caller.port else None
        caller.handles[call.handle] = handle = router.submit(
            request, timeline, placement, ticket.turn, outlet
        )
        self._entries[handle] = entry = _Entry(caller, call.handle, ticket, timeline, len(request.prompt))
        if caller.port:
            self._watched[entry] = None
        if call.may_refuse:
            caller.send(Screened(call.handle, None))

    def _is_too_late(self, placement: Placement, call: Generate) -> bool:
        """It would wait for only a part of the queue, and pass the rest."""
        if not placement.too_late:
            return False
        fraction = self._fair_queue.fraction_ahead(call.payer)
        overloads = self._fair_queue.note_late_offer(call.payer)
        return self._router.placer.is_too_late(placement.estimate, fraction, with_margin=overloads)

    def _deliver(self, entry: _Entry, effect: Deliver) -> None:
        if not isinstance(token := effect.item, Token):
            entry.caller.send(replace(token, request_id=entry.handle))
            return
        if not entry.tokens:
            self._fair_queue.stop_waiting(entry.ticket)
            entry.uncached_tokens = max(0, entry.uncached_tokens - token.cached_tokens)
        entry.tokens += 1
        if token.finish_reason:
            self._end(effect.handle, entry.tokens)
        token.request_id = entry.handle
        entry.caller.send(token)

    def _send_progress(self, entry: _Entry) -> None:
        if attempts := entry.timeline.attempts:
            last = attempts[-1]
            progress = (len(attempts), last.started_s, last.prefilled_s, last.received_s, last.ended_s)
            if progress != entry.progress:
                entry.progress = progress
                entry.caller.send(Progress(entry.handle, entry.timeline))

    def _end(self, handle: int, tokens: int) -> None:
        entry = self._entries.pop(handle)
        del entry.caller.handles[entry.handle]
        self._watched.pop(entry, None)
        computed = entry.uncached_tokens if entry.timeline.started_s else 0
        self._fair_queue.leave(entry.ticket, cost_of(computed, tokens))
