"""Places requests on workers, and keeps what is needed to place them again. Pure.

Whatever goes wrong, the remedy is the same: cancel the request where it is and submit it anew, under
a new id, with the tokens that its client already has.
"""

from dataclasses import dataclass, field, replace
from itertools import count

from cluster.links import Link, Links
from cluster.messages import Cancel, Command, Event, Notice, Ready, Reserve, Role, Status, Submit
from engine.scheduling.request import Request, Token
from kvtransfer.protocol import Announce, FirstToken, Grant, HandoffFailed, LinkDown, LinkUp, Received


@dataclass(frozen=True, slots=True)
class Send:
    worker_id: str
    command: Command


@dataclass(frozen=True, slots=True)
class Deliver:
    handle: int
    token: Token | None  # None: no worker is left to finish the request.


Effect = Send | Deliver | Notice


@dataclass
class Member:
    """A worker as the router sees it."""

    id: str
    role: Role
    ready: Ready
    status: Status = field(default_factory=Status)
    # Tokens of the requests placed here. The router counts them itself, since a status is a step
    # old and a burst would go to one worker.
    load_tokens: int = 0


@dataclass
class TransferTotals:
    completed: int = 0
    failed: int = 0
    bytes: int = 0


@dataclass
class _Record:
    request: Request  # As last placed.
    output: list[int] = field(default_factory=list)
    charged: dict[str, int] = field(default_factory=dict)  # Load on each worker that knows of it.
    link: Link | None = None  # Until its KV has crossed.


class Router:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self.transfers = TransferTotals()
        self._effects: list[Effect] = []
        self.links = Links(self._send)
        self._records: dict[int, _Record] = {}  # By handle, which is the order of arrival.
        self._placed: dict[int, _Record] = {}  # By current id.
        self._ids = count(1)

    def drain(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects

    # From clients

    def submit(self, request: Request) -> int:
        handle = next(self._ids)
        record = self._records[handle] = _Record(replace(request, arrival=handle))
        self._place(record)
        return handle

    def cancel(self, handle: int) -> None:
        if record := self._records.pop(handle, None):
            self._withdraw(record)

    # From workers

    def add_worker(self, worker_id: str, role: Role, ready: Ready) -> None:
        self.members[worker_id] = Member(worker_id, role, ready)
        for other in self.members.values():
            if (role, other.role) == ("prefill", "decode"):
                self.links.open(worker_id, other.id, other.ready)
            elif (other.role, role) == ("prefill", "decode"):
                self.links.open(other.id, worker_id, ready)

    def remove_worker(self, worker_id: str) -> None:
        if self.members.pop(worker_id, None):
            self.links.remove_worker(worker_id)
            for record in [each for each in self._records.values() if worker_id in each.charged]:
                self._place_again(record)

    def handle(self, worker_id: str, event: Event, now_s: float) -> None:
        if worker_id not in self.members:
            return
        match event:
            case Token(request_id) if record := self._placed.get(request_id):
                self._token(worker_id, record, event)
            case Status():
                self.members[worker_id].status = event
            case Grant(request_id, link_id) if request_id in self._placed:
                if link := self.links.get(link_id):
                    self._send(link.sender, event)
            case Announce(link_id=link_id) | FirstToken(link_id=link_id) if link := self.links.get(link_id):
                self._send(link.receiver, event)  # Even for a request that has gone.
            case Received(request_id, size_bytes):
                self.transfers.completed += 1
                self.transfers.bytes += size_bytes
                if (record := self._placed.get(request_id)) and record.link:
                    self._discharge(record, record.link.sender)
                    record.link = None
            case HandoffFailed(request_id, reason):
                if (record := self._placed.get(request_id)) and record.link:
                    self._effects.append(Notice(f"recomputing a prompt, because {reason}"))
                    self._place_again(record, on=record.link.receiver)
            case LinkUp(link_id):
                self.links.confirm(link_id, worker_id)
            case LinkDown(link_id, reason) if link := self.links.cut(link_id, now_s):
                self._effects.append(Notice(f"link {link.sender} to {link.receiver} failed: {reason}"))
                for record in [each for each in self._records.values() if each.link is link]:
                    self._place_again(record, on=link.receiver)

    def _token(self, worker_id: str, record: _Record, token: Token) -> None:
        record.output.append(token.sample.token_id)
        self._effects.append(Deliver(record.request.arrival, token))
        if token.finish_reason:
            self._discharge(record, worker_id)
            self.cancel(record.request.arrival)
        else:
            self._charge(record, worker_id, 1)

    # Placement

    def _place(self, record: _Record, on: str | None = None) -> None:
        if not self.members:
            del self._records[record.request.arrival]
            self._effects.append(Deliver(record.request.arrival, None))
            return
        request = replace(record.request, id=next(self._ids), output=tuple(record.output))
        record.request, self._placed[request.id] = request, record
        length = len(request.prompt) + len(request.output)
        if on is None and request.max_tokens - len(request.output) == 1:
            on = self._least_loaded("prefill").id
        elif on is None:
            on = self._least_loaded("decode").id
            record.link = min(
                self.links.into(on), key=lambda link: self.members[link.sender].load_tokens, default=None
            )
            # Both pools are alive, but no link joins them.
            roles = {member.role for member in self.members.values()}
            self.transfers.failed += not record.link and {"prefill", "decode"} <= roles
        self._charge(record, on, length)
        if link := record.link:
            self._charge(record, link.sender, length)
            self._send(link.receiver, Reserve(request, link.id))
            self._send(link.sender, Submit(request, link.id))
        else:
            self._send(on, Submit(request))

    def _place_again(self, record: _Record, on: str | None = None) -> None:
        self.transfers.failed += record.link is not None
        self._withdraw(record)
        self._place(record, on)

    def _withdraw(self, record: _Record) -> None:
        del self._placed[record.request.id]
        record.link = None
        for worker_id in list(record.charged):
            self._discharge(record, worker_id)
            self._send(worker_id, Cancel(record.request.id))

    def _least_loaded(self, role: Role) -> Member:
        """Of that role's pool or, while it is empty, of all."""
        return min(self.members.values(), key=lambda each: (each.role != role, each.load_tokens))

    def _charge(self, record: _Record, worker_id: str, tokens: int) -> None:
        record.charged[worker_id] = record.charged.get(worker_id, 0) + tokens
        self.members[worker_id].load_tokens += tokens

    def _discharge(self, record: _Record, worker_id: str) -> None:
        tokens = record.charged.pop(worker_id)
        if member := self.members.get(worker_id):
            member.load_tokens -= tokens

    def _send(self, worker_id: str, command: Command) -> None:
        if worker_id in self.members:
            self._effects.append(Send(worker_id, command))
