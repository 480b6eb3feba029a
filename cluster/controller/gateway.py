"""The controller's port. Each rank and each front end keeps one connection to it."""

import asyncio
import hashlib
import hmac
import secrets
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from cluster.calls import CALLS, REPLIES
from cluster.protocol import wire
from cluster.protocol.connection import Connection, Listener
from cluster.protocol.joining import Greeting, Join, Verdict
from cluster.protocol.messages import Command, Event, Heartbeat, LeaderAddress


@dataclass(frozen=True)
class Invitation:
    """It lets one process join as one rank, for one launch of its worker."""

    token_hash: bytes
    worker_id: str
    rank: int
    is_leader: bool


@dataclass(frozen=True)
class FrontEndDoor:
    key: str = field(repr=False)
    settings_digest: str
    serve: Callable[[Connection], Awaitable[None]]  # Returns when that connection has closed.


@dataclass(eq=False)
class _Rank:
    invitation: Invitation
    connection: Connection | None = None
    unsent: list[Command] = field(default_factory=list)  # Until it connects.


class Gateway:
    def __init__(
        self,
        port: socket.socket,
        epoch: int,
        on_events: Callable[[str, list[Event], int], None],
        on_closed: Callable[[str], None],
        door: FrontEndDoor | None = None,
    ) -> None:
        self.epoch, self._on_events, self._on_closed, self._door = epoch, on_events, on_closed, door
        self._listener = Listener(port, self._serve)
        self._ranks: dict[str, list[_Rank]] = {}  # By worker id, the leader rank first.
        self._invited: dict[bytes, _Rank] = {}  # By the hash of a token that this controller has not taken.

    async def start(self) -> None:
        await self._listener.start()

    def close(self) -> None:
        for worker_id in list(self._ranks):
            self.fence(worker_id)
        self._listener.close()

    def invite(self, worker_id: str, rank: int = 0, is_leader: bool = True) -> str:
        """Returns the rank's token."""
        token = secrets.token_hex(16)
        self.expect(Invitation(_hash(token), worker_id, rank, is_leader))
        return token

    def expect(self, invitation: Invitation) -> None:
        self._invited[invitation.token_hash] = rank = _Rank(invitation)
        ranks = self._ranks.setdefault(invitation.worker_id, [])
        ranks.insert(0 if invitation.is_leader else len(ranks), rank)

    def invitations(self, worker_id: str) -> list[Invitation]:
        return [rank.invitation for rank in self._ranks.get(worker_id, ())]

    def fence(self, worker_id: str) -> None:
        """Closes its connections. Nothing more is reported of those processes, not even their exit."""
        for rank in self._ranks.pop(worker_id, ()):
            self._invited.pop(rank.invitation.token_hash, None)
            if rank.connection:
                rank.connection.close()

    def send(self, worker_id: str, command: Command) -> None:
        """Sends to the leader rank. Only its own address goes to the other ranks."""
        if ranks := self._ranks.get(worker_id):
            for rank in ranks[1:] if isinstance(command, LeaderAddress) else ranks[:1]:
                if rank.connection:
                    rank.connection.send(command)
                else:
                    rank.unsent.append(command)

    def send_heartbeats(self) -> None:
        for ranks in self._ranks.values():
            for rank in ranks:
                if rank.connection:
                    rank.connection.send(Heartbeat())

    async def _serve(self, connection: Connection) -> None:
        connection.say(Greeting(self.epoch))
        join, door = await connection.hear(Join), self._door
        if rank := self._invited.pop(_hash(join.token), None):
            refusal = _other_version(join, wire.COMMANDS.digest + wire.EVENTS.digest)
        elif door and hmac.compare_digest(_hash(join.token), _hash(door.key)):
            refusal = _other_version(join, CALLS.digest + REPLIES.digest)
            if not refusal and join.settings != door.settings_digest:
                refusal = "their models, or their settings for the workers, differ"
        else:
            refusal = "it is no worker of this cluster, and has not its --cluster-key"
        connection.say(Verdict(refusal))
        if refusal:
            await asyncio.wait([connection.closed], timeout=1)  # So that it reads why.
        elif rank:
            await self._serve_rank(rank, connection)
        elif door:
            await door.serve(connection)

    async def _serve_rank(self, rank: _Rank, connection: Connection) -> None:
        worker_id, number = rank.invitation.worker_id, rank.invitation.rank
        rank.connection = connection
        while rank.unsent:
            connection.send(rank.unsent.pop(0))
        connection.start(
            wire.EVENTS, wire.COMMANDS, lambda events: self._on_events(worker_id, events, number)
        )
        await connection.closed
        if rank in self._ranks.get(worker_id, ()):
            self._on_closed(worker_id)


def _other_version(join: Join, schema: str) -> str:
    return "" if join.schema == schema else "they run different versions of Twinpool"


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
