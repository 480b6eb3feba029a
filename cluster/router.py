"""Places requests on workers, and keeps what is needed to place them again. Pure.

Whatever goes wrong, the remedy is the same: cancel the request where it is and submit it anew, under
a new id, with the tokens that its client already has.

A request is in one of four states: placed, parked until a worker is open, paused until its client
reads, or a suspect that waits to run alone.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import count
from typing import Literal

from cluster.links import Link, Links
from cluster.messages import Cancel, Command, Event, Notice, Reserve, Started, Status, Submit, Vacate
from cluster.placement import Placement, choose
from cluster.quarantine import Quarantine, Trial
from cluster.records import Member, Record, Timeline, Totals
from engine.scheduling.request import PromptScores, Request, Token
from kvtransfer.protocol import Announce, FirstToken, Grant, HandoffFailed, LinkDown, LinkUp, Received

Cause = Literal["death", "drain", "handoff", "quarantine", "slow_client"]


@dataclass(frozen=True, slots=True)
class Send:
    worker_id: str
    command: Command


@dataclass(slots=True)
class Deliver:
    handle: int
    item: Token | PromptScores


@dataclass(frozen=True, slots=True)
class Fail:
    handle: int
    why: Literal["no_worker", "poison"]


Effect = Send | Deliver | Fail | Notice


class Router:
    def __init__(self, outage_timeout_s: float = math.inf) -> None:
        self.members: dict[str, Member] = {}
        self.links = Links(self.members, self._send)
        self.totals = Totals()
        self._outage_timeout_s = outage_timeout_s
        self._effects: list[Effect] = []
        self._records: dict[int, Record] = {}  # By handle, which is the order of arrival.
        self._placed: dict[int, Record] = {}  # By current id.
        self._parked: dict[int, Record] = {}
        self._paused: set[int] = set()
        self._quarantine = Quarantine()
        self._ids = count(1)

    def drain(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects

    @property
    def has_worker(self) -> bool:
        return any(not member.leaving for member in self.members.values())

    @property
    def unplaced(self) -> int:
        return len(self._records) - len(self._placed)

    def count_requests(self) -> tuple[int, int]:
        """How many are running, and how many wait."""
        running = sum(record.timeline.started_s is not None for record in self._placed.values())
        return running, len(self._records) - running

    def tick(self, now_s: float) -> None:
        self.links.reconnect(now_s)
        if self.has_worker:
            return
        for record in [*self._parked.values(), *self._quarantine.suspects.values()]:
            record.stranded_s = now_s if record.stranded_s is None else record.stranded_s
            if now_s - record.stranded_s >= self._outage_timeout_s:
                self._fail(record, "no_worker")

    # From clients

    def submit(self, request: Request, timeline: Timeline) -> int:
        handle = next(self._ids)
        record = self._records[handle] = Record(replace(request, arrival=handle), timeline)
        self._place(record)
        return handle

    def cancel(self, handle: int) -> None:
        if record := self._records.pop(handle, None):
            self._withdraw(record)
            self._parked.pop(handle, None)
            self._paused.discard(handle)
            self._quarantine.suspects.pop(handle, None)
            if (trial := self._quarantine.trial) and trial.record is record:
                self._next_trial(trial)

    def pause(self, handle: int) -> None:
        """Frees the request's seat and blocks until `unpause`. One that runs alone just goes on."""
        trial = self._quarantine.trial
        if (
            (record := self._records.get(handle))
            and record.charged
            and not (trial and trial.record is record)
        ):
            self._paused.add(handle)
            self._interrupt(record, "slow_client")

    def unpause(self, handle: int) -> None:
        if handle in self._paused:
            self._paused.remove(handle)
            self._place(self._records[handle])

    # From the supervisor

    def add_worker(self, member: Member) -> None:
        self.members[member.id] = member
        self._reroute(self.links.add_worker(member.id))
        self._settle()

    def drain_worker(self, worker_id: str) -> None:
        """Moves its requests as soon as another worker can take them. Until then they run on."""
        self.members[worker_id].leaving = True
        if (trial := self._quarantine.trial) and trial.member.id == worker_id:
            self._stop_trial(trial)
        self._settle()

    def remove_workers(self, worker_ids: Iterable[str]) -> None:
        """Workers that go together count as one death."""
        gone = {worker_id: self.members[worker_id] for worker_id in worker_ids if worker_id in self.members}
        trial = self._quarantine.trial
        displaced = self._records_on(gone)
        blamed = set(self._records_on({each.id for each in gone.values() if not each.leaving}))
        for worker_id in gone:
            del self.members[worker_id]
        for record in displaced:
            self._interrupt(record, "death" if record in blamed else "drain")
        self._reroute([link for worker_id in gone for link in self.links.remove_worker(worker_id)])
        if trial and trial.member.id in gone and (culprit := self._quarantine.close(trial)):
            self._effects.append(Notice("failing a request: a worker died under it for the third time"))
            displaced = self._quarantine.acquit_all() + [each for each in displaced if each is not culprit]
            self._fail(culprit, "poison")
        for record in displaced:
            if not (record in blamed and self._quarantine.blame(record)):
                self._parked[record.handle] = record
        self._settle()

    # From workers

    def handle(self, worker_id: str, event: Event, now_s: float) -> None:
        if not (member := self.members.get(worker_id)):
            return
        match event:
            case Token() if record := self._placed.get(event.request_id):
                self._token(member, record, event, now_s)
            case Status():
                self.totals.preemptions[member.role] += event.preemptions - member.status.preemptions
                member.status = event
            case Started(request_id) if record := self._placed.get(request_id):
                record.timeline.started_s = record.timeline.started_s or now_s
            case PromptScores(request_id, position, samples) if record := self._placed.get(request_id):
                if new := samples[record.scored_tokens - position :]:  # A prompt may be read twice.
                    self._effects.append(Deliver(record.handle, PromptScores(0, record.scored_tokens, new)))
                    record.scored_tokens += len(new)
            case Grant(request_id, link_id) if request_id in self._placed:
                if link := self.links.get(link_id):
                    self._send(link.sender, event)
            case Announce(link_id=link_id) | FirstToken(link_id=link_id) if link := self.links.get(link_id):
                self._send(link.receiver, event)  # Even for a request that has gone.
            case Received(request_id, size_bytes):
                self.totals.transfers_completed += 1
                self.totals.transfer_bytes += size_bytes
                if (record := self._placed.get(request_id)) and (link := self._link_of(record)):
                    self._discharge(record, link.sender)
                    record.link_id, record.timeline.received_s = None, record.timeline.received_s or now_s
            case HandoffFailed(request_id, reason):
                if (record := self._placed.get(request_id)) and (link := self._link_of(record)):
                    self._effects.append(Notice(f"recomputing a prompt, because {reason}"))
                    self._recompute(record, link)
            case LinkUp(link_id):
                self.links.confirm(link_id, worker_id)
            case LinkDown(link_id, reason) if link := self.links.cut(link_id, now_s):
                self._effects.append(Notice(f"link {link.sender} to {link.receiver} failed: {reason}"))
                self._reroute([link])
            case Vacate(ticket) if (trial := self._quarantine.trial) and trial.ticket == ticket:
                if self._quarantine.suspects:
                    self._place(self._quarantine.call_next(trial), Placement(worker_id))
                else:
                    self._next_trial(trial)

    def count_tokens(self, worker_id: str, request_id: int, tokens: int) -> None:
        """For a simulator, which adds up a steady stream's tokens in place of sending them."""
        self._charge(self._placed[request_id], worker_id, tokens)

    def _token(self, member: Member, record: Record, token: Token, now_s: float) -> None:
        if not record.output:
            record.timeline.first_token_s = now_s
        record.output.append(token.sample.token_id)
        self.totals.tokens[member.role] += 1
        self._effects.append(Deliver(record.handle, token))
        record.charged[member.id] += 1
        member.load_tokens += 1
        if token.finish_reason:
            self._discharge(record, member.id)
            self.cancel(record.handle)
        elif (
            member.isolated
            and (trial := self._quarantine.trial)
            and len(record.output) >= trial.ends_at_tokens
        ):
            self._next_trial(trial)

    # Placement

    def _place(self, record: Record, placement: Placement | None = None) -> None:
        request, output = record.request, tuple(record.output)
        length = len(request.prompt) + len(output)
        placement = placement or choose(self.members, self.links, length, request.max_tokens - len(output))
        if not placement:
            self._parked[record.handle] = record
            return
        request = replace(request, id=next(self._ids), output=output, scored_tokens=record.scored_tokens)
        record.request, record.stranded_s, self._placed[request.id] = request, None, record
        self.totals.transfers_failed += placement.lacks_link
        if link := placement.link:
            record.link_id = link.id
            self._charge(record, link.sender, length)
            self._send(link.receiver, Reserve(request, link.id))
            self._send(link.sender, Submit(request, link.id))
        else:
            self._send(placement.worker_id, Submit(request))
        self._charge(record, placement.worker_id, length)
        record.timeline.workers = list(record.charged)

    def _settle(self) -> None:
        """After a change of workers, moves whatever can or must move."""
        staying = [member for member in self.members.values() if not member.leaving]
        if staying and self._quarantine.suspects and not self._quarantine.trial:
            self._vacate(self._quarantine.open(min(staying, key=lambda each: each.load_tokens)))
        if any(member.is_open for member in staying):
            self._evict({member.id for member in self.members.values() if member.leaving}, "drain")
            parked, self._parked = self._parked, {}
            for handle in sorted(parked):
                self._place(parked[handle])

    def _next_trial(self, trial: Trial) -> None:
        if self._quarantine.suspects:
            self._vacate(trial)
        else:
            self._quarantine.close(trial)
        self._settle()

    def _vacate(self, trial: Trial) -> None:
        self._evict({trial.member.id}, "quarantine")
        trial.record, trial.ticket = None, next(self._ids)
        self._send(trial.member.id, Vacate(trial.ticket))

    def _stop_trial(self, trial: Trial) -> None:
        if record := self._quarantine.close(trial):
            self._interrupt(record, "drain")
            self._quarantine.suspects[record.handle] = record

    def _evict(self, worker_ids: set[str], cause: Cause) -> None:
        for record in self._records_on(worker_ids):
            self._interrupt(record, cause)
            self._parked[record.handle] = record

    def _reroute(self, closed: list[Link]) -> None:
        for link in closed:
            for record in [each for each in self._placed.values() if each.link_id == link.id]:
                self._recompute(record, link)

    def _recompute(self, record: Record, link: Link) -> None:
        self._interrupt(record, "handoff")
        self._place(record, Placement(link.receiver))

    def _interrupt(self, record: Record, cause: Cause) -> None:
        self.totals.transfers_failed += record.link_id is not None
        self.totals.resumes[cause] += 1
        record.timeline.resumes += 1
        self._withdraw(record)

    def _withdraw(self, record: Record) -> None:
        self._placed.pop(record.request.id, None)
        record.link_id = None
        for worker_id in list(record.charged):
            self._discharge(record, worker_id)
            self._send(worker_id, Cancel(record.request.id))

    def _fail(self, record: Record, why: Literal["no_worker", "poison"]) -> None:
        self.cancel(record.handle)
        self._effects.append(Fail(record.handle, why))

    def _records_on(self, worker_ids: Iterable[str]) -> list[Record]:
        wanted = set(worker_ids)
        return (
            [each for each in self._placed.values() if not wanted.isdisjoint(each.charged)] if wanted else []
        )

    def _link_of(self, record: Record) -> Link | None:
        return None if record.link_id is None else self.links.get(record.link_id)

    def _charge(self, record: Record, worker_id: str, tokens: int) -> None:
        record.charged[worker_id] = record.charged.get(worker_id, 0) + tokens
        self.members[worker_id].load_tokens += tokens

    def _discharge(self, record: Record, worker_id: str) -> None:
        tokens = record.charged.pop(worker_id)
        if member := self.members.get(worker_id):
            member.load_tokens -= tokens

    def _send(self, worker_id: str, command: Command) -> None:
        if worker_id in self.members:
            self._effects.append(Send(worker_id, command))
