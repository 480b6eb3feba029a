"""Decides what becomes of each request as clients, the supervisor and the workers report events. Pure.

Whatever goes wrong, the remedy is the same: cancel the request where it is and submit it anew, under
a new id, with the tokens that its client already has.

Say that a decode worker dies in mid-transfer. The supervisor calls `remove_workers`, which cancels the
request on its prefill worker and places it again. If the prefill worker notices first, its `HandoffFailed`
has the same effect. Either way the later report names an old id, and is ignored.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

from cluster.calls import Divert, Fail
from cluster.errors import Why
from cluster.protocol.messages import (
    ConfirmIdle,
    Event,
    Generated,
    LimitStepTokens,
    Notice,
    Outlet,
    PrefillProgress,
    PrefillStarted,
    Role,
    SpeedReport,
    Status,
    Undelivered,
)
from cluster.routing.adapters import Adapters
from cluster.routing.delivery import Delivery
from cluster.routing.dispatch import Dispatcher, Effect
from cluster.routing.load import Placement
from cluster.routing.quarantine import Quarantine
from cluster.routing.requests import Diverted, Parked, Paused, Placed, Suspect, TrackedRequest
from cluster.routing.workers import WorkerState
from cluster.timeline import Timeline
from decode_worker.reservations import ReservationPreempted
from engine.scheduling.kv.holdings import Held
from engine.scheduling.request import PromptScores, Request, Token
from kvtransfer.protocol import FirstToken, Grant, HandoffFailed, LinkDown, LinkUp, Received

_RequestEvent = PrefillStarted | PrefillProgress | PromptScores | Grant | FirstToken | Received
_PlacementFailure = HandoffFailed | ReservationPreempted | Undelivered


class Router:
    """Every method only records effects. The caller carries out what `take_outbox` returns."""

    def __init__(self, outage_timeout_s: float = math.inf, adapter_slots: int = 0, first_id: int = 1) -> None:
        """`first_id` is above every id of a request or a link that an earlier router has used."""
        self._dispatcher = dispatcher = Dispatcher(first_id)
        self.workers, self.links, self.placer = dispatcher.workers, dispatcher.links, dispatcher.placer
        self.totals = dispatcher.totals
        self.adapters = Adapters(dispatcher, adapter_slots)
        self._requests = dispatcher.requests
        self._delivery = Delivery(dispatcher)
        self._quarantine = Quarantine(dispatcher)
        self._outage_timeout_s = outage_timeout_s

    def take_outbox(self) -> list[Effect]:
        effects = self._dispatcher.outbox.copy()
        self._dispatcher.outbox.clear()
        return effects

    @property
    def has_worker(self) -> bool:
        return any(not worker.leaving for worker in self.workers.values())

    @property
    def unplaced(self) -> int:
        return len(self._requests.by_handle) - len(self._requests.placed)

    def count_requests(self) -> tuple[int, int]:
        """How many are running, and how many wait."""
        running = sum(each.timeline.started_s is not None for each in self._requests.placed.values())
        return running, len(self._requests.by_handle) - running

    def tick(self, now_s: float) -> None:
        self._dispatcher.now_s = now_s
        self.placer.tick(now_s)
        self.links.reconnect(now_s)
        self._dispatcher.recompute_all_on(self.links.close_retired())
        self._delivery.tick(now_s)
        if not self.has_worker:
            self._fail_after_outage(now_s)

    # From clients

    def refuse(self, placement: Placement) -> None:
        """Counts an early refusal. The role balancer still sees the request as demand."""
        self.totals.refusals += 1
        self.placer.arrivals.append(placement)

    def submit(
        self,
        request: Request,
        timeline: Timeline,
        placement: Placement | None = None,
        turn: int = 0,
        outlet: Outlet | None = None,
    ) -> int:
        """Returns the request's handle. A placement that is given must be the placer's latest."""
        handle = next(self._dispatcher.ids)
        tracked = TrackedRequest(
            replace(request, turn=turn, arrival=handle, id=handle),
            timeline,
            output=list(request.output),
            scored_tokens=request.scored_tokens,
            outlet=outlet,
        )
        self._requests.add(tracked)
        self._dispatcher.place(tracked, placement)
        return tracked.handle

    def cancel(self, handle: int) -> None:
        if not (tracked := self._requests.by_handle.get(handle)):
            return
        if isinstance(tracked.state, Placed):
            self._dispatcher.withdraw(tracked)
        self._requests.remove(tracked)
        self._delivery.forget(tracked)
        if self._quarantine.is_on_trial(tracked):
            self._end_trial_turn()

    def close(self, handle: int, tokens: int, has_finished: bool) -> None:
        """Cancels a request of which its front end has had so many tokens."""
        if (tracked := self._requests.by_handle.get(handle)) and (diverted := tracked.diverted):
            self._count_unreported(tracked, diverted, tokens)
            if has_finished and isinstance(tracked.state, Placed):
                self.placer.learn_output(tracked.request, tracked.state.load)
        self.cancel(handle)

    def recalled(self, handle: int, output: tuple[int, ...]) -> None:
        """Takes a front end's answer to `Recall`."""
        if not ((tracked := self._requests.by_handle.get(handle)) and (diverted := tracked.diverted)):
            return
        self._count_unreported(tracked, diverted, len(output))
        tracked.output, tracked.diverted = list(output), None
        if isinstance(tracked.state, Parked):
            self._dispatcher.place(tracked)
        elif isinstance(tracked.state, Suspect):
            self._move_requests()

    def pause(self, handle: int) -> None:
        """Frees the request's batch slot and blocks until `unpause`. A suspect on trial just goes on."""
        tracked = self._requests.by_handle.get(handle)
        if tracked and isinstance(tracked.state, Placed) and not self._quarantine.is_on_trial(tracked):
            self._dispatcher.interrupt(tracked, "slow_client")
            self._requests.move(tracked, Paused())

    def unpause(self, handle: int) -> None:
        tracked = self._requests.by_handle.get(handle)
        if tracked and isinstance(tracked.state, Paused):
            self._requests.move(tracked, Parked())
            self._dispatcher.place(tracked)

    # From the supervisor and the role balancer

    def add_worker(self, worker: WorkerState) -> None:
        self.workers[worker.id] = worker
        self.adapters.send_all(worker.id)
        self._dispatcher.recompute_all_on(self.links.add_worker(worker.id))
        self._move_requests()

    def set_role(self, worker_id: str, role: Role) -> None:
        """The role decides what the worker is given next. It finishes the requests that it has."""
        worker = self.workers[worker_id]
        changes_pool = (worker.role == "prefill") != (role == "prefill")
        worker.role = role
        if changes_pool:
            self.totals.role_changes += 1
            self._dispatcher.recompute_all_on(self.links.follow_role(worker))

    def limit_steps(self, worker_id: str, tokens: int | None) -> None:
        self.workers[worker_id].step_tokens = tokens
        self._dispatcher.send(worker_id, LimitStepTokens(tokens))

    def drain_worker(self, worker_id: str) -> None:
        """Moves its requests as soon as another worker can take them. Until then they run on."""
        self.workers[worker_id].leaving = True
        self._quarantine.on_drain(worker_id)
        self._move_requests()

    def remove_workers(self, worker_ids: Iterable[str]) -> None:
        """Resumes their requests elsewhere. Workers that go together count as one death."""
        dispatcher = self._dispatcher
        gone = [worker_id for worker_id in dict.fromkeys(worker_ids) if worker_id in self.workers]
        died = {worker_id for worker_id in gone if not self.workers[worker_id].leaving}
        displaced, at_a_death = self._requests.on_workers(set(gone)), set(self._requests.on_workers(died))
        for worker_id in gone:
            del self.workers[worker_id]
        for tracked in displaced:
            dispatcher.interrupt(tracked, "death" if tracked in at_a_death else "drain")
        dispatcher.recompute_all_on([link for each in gone for link in self.links.remove_worker(each)])
        if culprit := self._quarantine.on_death(set(gone)):
            dispatcher.outbox.append(Notice("failing a request: a worker died under it for the third time"))
            self._fail(culprit, "poison")
        for tracked in displaced:
            if tracked in at_a_death and tracked is not culprit:
                self._quarantine.blame(tracked)
        self._move_requests()

    # From workers

    def handle(self, worker_id: str, event: Event, now_s: float) -> None:
        if not (worker := self.workers.get(worker_id)):
            return
        self._dispatcher.now_s = now_s
        if isinstance(event, Token):
            if tracked := self._requests.placed.get(event.request_id):
                self._on_token(worker, tracked, event, now_s)
        elif isinstance(event, _RequestEvent):
            if isinstance(event, Received):
                self.totals.transfers_completed += 1
                self.totals.transfer_bytes += event.size_bytes
            if tracked := self._requests.placed.get(event.request_id):
                self._on_progress(tracked, event, now_s)
        elif isinstance(event, _PlacementFailure):
            if tracked := self._requests.placed.get(event.request_id):
                self._on_failure(tracked, event)
        else:
            self._on_worker_event(worker, event, now_s)

    def count_tokens(self, request_id: int, tokens: int) -> None:
        """For a simulator, which adds up a steady stream's tokens in place of sending them."""
        _placed(self._requests.placed[request_id]).load.add_tokens(tokens)

    def _on_token(self, worker: WorkerState, tracked: TrackedRequest, token: Token, now_s: float) -> None:
        placed, timeline = _placed(tracked), tracked.timeline
        load, estimate = placed.load, placed.load.estimate
        load.add_tokens(1)
        tracked.output.append(token.sample.token_id)
        self.totals.tokens[worker.role] += 1
        worker.generated_tokens += 1
        if not (attempt := timeline.attempts[-1]).prefilled_s:
            attempt.prefilled_s = now_s
        # After a hand-off, the decode worker's first token is the request's second.
        first_of_decode_worker = 1 if estimate.link_id is None else 2
        if len(tracked.output) == first_of_decode_worker and not timeline.resumes:
            self.placer.learn_start(estimate, now_s - timeline.arrived_s)
        self._delivery.token(tracked, token, estimate, now_s)
        if token.finish_reason:
            self.placer.learn_output(tracked.request, load)
            load.leave(worker)  # It has dropped the request already, and needs no `Cancel`.
            self.cancel(tracked.handle)
        elif placed.outlet and worker is estimate.decode_worker:
            tracked.diverted = Diverted(worker)
            self._dispatcher.outbox.append(Divert(tracked.handle, token.request_id))
        elif worker.isolated and self._quarantine.has_cleared(tracked):
            self._end_trial_turn()

    def _count_unreported(self, tracked: TrackedRequest, diverted: Diverted, total: int) -> None:
        """Its front end has had `total` tokens, which may be more than its worker has reported."""
        if (tokens := total - len(tracked.output) - diverted.tokens) > 0:
            self._count_generated(diverted.worker, tokens)
            if isinstance(tracked.state, Placed):
                tracked.state.load.add_tokens(tokens)

    def _count_generated(self, worker: WorkerState, tokens: int) -> None:
        worker.generated_tokens += tokens
        self.totals.tokens[worker.role] += tokens

    def _on_progress(self, tracked: TrackedRequest, event: _RequestEvent, now_s: float) -> None:
        """Follows a prefill and its hand-off, and relays the hand-off's messages between its two ends."""
        placed, timeline = _placed(tracked), tracked.timeline
        attempt = timeline.attempts[-1]
        match event:
            case PrefillProgress(_, tokens):
                placed.load.prefilled_to(tokens)
            case PrefillStarted():
                timeline.started_s = timeline.started_s or now_s
                attempt.started_s = attempt.started_s or now_s
            case PromptScores():
                self._delivery.prompt_scores(tracked, event)
            case Grant(_, link_id) if link := self.links.get(link_id):
                self._dispatcher.send(link.sender, event)
            case FirstToken() if placed.link:
                self._dispatcher.send(placed.link.receiver, event)
                placed.prefill_ended_s = now_s
            case Received() if placed.link:
                placed.link.observe(now_s - placed.prefill_ended_s, len(tracked.request.prompt))
                placed.load.leave(placed.load.estimate.prefill_worker)
                timeline.received_s = timeline.received_s or now_s
                attempt.received_s = now_s
                self._dispatcher.leave_link(placed)

    def _on_failure(self, tracked: TrackedRequest, event: _PlacementFailure) -> None:
        dispatcher = self._dispatcher
        if isinstance(event, ReservationPreempted):
            tracked.timeline.resumes += 1
            dispatcher.withdraw(tracked, "preemption")
            dispatcher.place(tracked)
        elif isinstance(event, Undelivered):
            tracked.outlet = None  # From now on its tokens pass through here.
            dispatcher.interrupt(tracked, "connection")
            dispatcher.place(tracked)
        elif tracked.link:
            dispatcher.outbox.append(Notice(f"recomputing a prompt, because {event.reason}"))
            dispatcher.recompute(tracked)

    def _on_worker_event(self, worker: WorkerState, event: Event, now_s: float) -> None:
        match event:
            case Status():
                # A worker's counters run from its own start, so the totals take the differences.
                previous, worker.status, totals = worker.status, event, self.totals
                totals.preemptions[worker.role] += event.preemptions - previous.preemptions
                totals.draft_tokens += event.draft_tokens - previous.draft_tokens
                totals.accepted_draft_tokens += event.accepted_draft_tokens - previous.accepted_draft_tokens
                totals.encoded_tiles += event.encoded_tiles - previous.encoded_tiles
                hits = totals.hit_tokens
                hits["pool"] += event.pool_hit_tokens - previous.pool_hit_tokens
                hits["host"] += event.host_hit_tokens - previous.host_hit_tokens
                hits["disk"] += event.disk_hit_tokens - previous.disk_hit_tokens
                hits["peer"] += event.peer_hit_tokens - previous.peer_hit_tokens
            case Held() if worker.ready.capacity.prefix_caching:
                worker.prefixes.report(event)
            case Generated(request_ids, counts):
                counted = 0
                for request_id, tokens in zip(request_ids, counts, strict=True):
                    if (tracked := self._requests.placed.get(request_id)) and tracked.diverted:
                        tracked.diverted.tokens += tokens
                        _placed(tracked).load.add_tokens(tokens)
                        counted += tokens
                self._count_generated(worker, counted)
            case SpeedReport():
                worker.speed = event
            case LinkUp(link_id):
                self.links.confirm(link_id, worker.id)
            case LinkDown(link_id, reason) if link := self.links.cut(link_id, now_s):
                self._dispatcher.outbox.append(
                    Notice(f"link {link.sender} to {link.receiver} failed: {reason}")
                )
                self._dispatcher.recompute_all_on([link])
            case ConfirmIdle(ticket):
                self._quarantine.on_idle(ticket)
                self._move_requests()

    def _move_requests(self) -> None:
        """After a change of workers, moves requests off those that are leaving, and places the parked."""
        staying = [worker for worker in self.workers.values() if not worker.leaving]
        self._quarantine.open_if_needed(staying)
        if any(worker.is_open for worker in staying):
            leaving = {worker.id for worker in self.workers.values() if worker.leaving}
            self._dispatcher.evict(leaving, "drain")
            self._dispatcher.place_parked()

    def _end_trial_turn(self) -> None:
        self._quarantine.end_turn()
        self._move_requests()

    def _fail_after_outage(self, now_s: float) -> None:
        for tracked in self._requests.waiting_as(Parked) + self._requests.waiting_as(Suspect):
            waiting = tracked.state
            assert isinstance(waiting, Parked | Suspect)
            if waiting.outage_began_s is None:
                waiting.outage_began_s = now_s
            if now_s - waiting.outage_began_s >= self._outage_timeout_s:
                self._fail(tracked, "no_worker")

    def _fail(self, tracked: TrackedRequest, why: Why) -> None:
        self.cancel(tracked.handle)
        self._dispatcher.outbox.append(Fail(tracked.handle, why))


def _placed(tracked: TrackedRequest) -> Placed:
    assert isinstance(tracked.state, Placed)
    return tracked.state
