"""Puts requests on workers and takes them off again, and collects the effects of that. Pure.

Each placement gives the request a new id. So once a request has been withdrawn, whatever a worker still says
about the old id matches nothing.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import count

from cluster.calls import Divert, Fail, Recall
from cluster.protocol.messages import Cancel, Command, Notice, Reserve, Submit
from cluster.routing.links import Link, Links
from cluster.routing.load import Placement, RequestLoad
from cluster.routing.placement import Placer
from cluster.routing.requests import Parked, Placed, RequestTable, TrackedRequest
from cluster.routing.workers import WorkerState
from cluster.snapshot import Totals
from cluster.timeline import Attempt, Interruption, ResumeCause
from engine.scheduling.request import PromptScores, Token


@dataclass(frozen=True, slots=True)
class Send:
    worker_id: str
    command: Command


@dataclass(slots=True)
class Deliver:
    handle: int
    item: Token | PromptScores


Effect = Send | Deliver | Divert | Recall | Fail | Notice


class Dispatcher:
    def __init__(self, first_id: int = 1) -> None:
        self.workers: dict[str, WorkerState] = {}
        self.links = Links(self.workers, self.send, first_id)
        self.placer = Placer(self.workers, self.links)
        self.requests = RequestTable()
        self.totals = Totals()
        self.outbox: list[Effect] = []
        self.ids = count(first_id)  # For handles, request ids and tickets.
        self.now_s = 0.0  # Of the latest event or tick.

    def send(self, worker_id: str, command: Command) -> None:
        if worker_id in self.workers:
            self.outbox.append(Send(worker_id, command))

    def place(self, tracked: TrackedRequest, placement: Placement | None = None) -> None:
        """Sends a parked request to the placer's choice of workers. With no open worker it stays parked."""
        if tracked.diverted:
            return
        request = replace(tracked.resumed, id=next(self.ids)) if tracked.was_placed else tracked.request
        choose = self.placer.after_failed_handoff if tracked.handoff_failed else self.placer.choose
        placement, tracked.handoff_failed = placement or choose(request), False
        if not placement:
            return
        estimate, timeline = placement.estimate, tracked.timeline
        link = self.links.get(estimate.link_id) if estimate.link_id else None
        if placement.marks is not request.marks:
            request = replace(request, marks=placement.marks)
        tracked.request, tracked.was_placed = request, True
        outlet = None if estimate.decode_worker.isolated else tracked.outlet  # A trial watches each token.
        lender = estimate.reuse.lender.ready.peer if estimate.reuse.lender else None
        self.requests.move(tracked, Placed(RequestLoad(placement), link, outlet))
        timeline.workers = tracked.worker_ids
        timeline.attempts.append(Attempt(estimate.prefill_worker.id, estimate.decode_worker.id))
        if not timeline.placement:
            timeline.placement = placement.report()
            self.placer.arrivals.append(placement)
        self.totals.transfers_failed += placement.lacks_link
        self.totals.routes[estimate.route] += 1
        if link:
            link.handoffs += 1
            self.send(link.receiver, Reserve(request.without_pixels(), link.id, outlet))
            self.send(link.sender, Submit(request, link.id, lender))
        else:
            self.send(estimate.decode_worker.id, Submit(request, None, lender, outlet))

    def place_parked(self) -> None:
        """Places the parked requests, in their order of arrival."""
        for tracked in sorted(self.requests.waiting_as(Parked), key=lambda each: each.handle):
            self.place(tracked)

    def withdraw(self, tracked: TrackedRequest, cause: Interruption | None = None) -> None:
        """Cancels a placed request on the workers that are still alive, and parks it."""
        placed = tracked.state
        assert isinstance(placed, Placed)
        attempt = tracked.timeline.attempts[-1]
        attempt.ended_s, attempt.interrupted_by = self.now_s, cause
        self.leave_link(placed)
        for worker in list(placed.load.tokens_on):
            placed.load.leave(worker)
            self.send(worker.id, Cancel(tracked.request.id))
        self.requests.move(tracked, Parked())
        if tracked.diverted and cause:
            self.outbox.append(Recall(tracked.handle))

    def interrupt(self, tracked: TrackedRequest, cause: ResumeCause) -> None:
        """Withdraws a request that will have to resume, and counts that."""
        self.totals.transfers_failed += tracked.link is not None
        self.totals.resumes[cause] += 1
        tracked.timeline.resumes += 1
        self.withdraw(tracked, cause)

    def evict(self, worker_ids: Collection[str], cause: ResumeCause) -> None:
        for tracked in self.requests.on_workers(worker_ids):
            self.interrupt(tracked, cause)

    def recompute(self, tracked: TrackedRequest) -> None:
        """After a failed hand-off, places the request on one worker that does both phases."""
        self.interrupt(tracked, "handoff")
        tracked.handoff_failed = True
        self.place(tracked)

    def recompute_all_on(self, closed_links: list[Link]) -> None:
        for link in closed_links:
            for tracked in self.requests.on_link(link):
                self.recompute(tracked)

    def leave_link(self, placed: Placed) -> None:
        if placed.link:
            placed.link.handoffs -= 1
            placed.link = None
