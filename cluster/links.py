"""The router's account of which prefill worker can send to which decode worker. Pure."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from cluster.messages import Command, Ready
from kvtransfer.protocol import Connect, Disconnect

RECONNECT_AFTER_S = 2.0


@dataclass(eq=False)
class Link:
    id: int
    sender: str
    receiver: str
    rendezvous: Ready
    confirmed_by: set[str] = field(default_factory=set)

    @property
    def is_up(self) -> bool:
        return len(self.confirmed_by) == 2


class Links:
    def __init__(self, send: Callable[[str, Command], None]) -> None:
        self._send = send
        self._open: dict[int, Link] = {}
        self._cut: list[tuple[float, Link]] = []  # With when to try the pair again.
        self._ids = count(1)

    def get(self, link_id: int) -> Link | None:
        return self._open.get(link_id)

    def into(self, receiver: str) -> list[Link]:
        return [link for link in self._open.values() if link.receiver == receiver and link.is_up]

    @property
    def all_up(self) -> bool:
        return not self._cut and all(link.is_up for link in self._open.values())

    def open(self, sender: str, receiver: str, rendezvous: Ready) -> None:
        link = Link(next(self._ids), sender, receiver, rendezvous)
        self._open[link.id] = link
        for end in (receiver, sender):
            host, port = rendezvous.rendezvous_host, rendezvous.rendezvous_port
            self._send(end, Connect(link.id, end == sender, host, port))

    def confirm(self, link_id: int, worker_id: str) -> None:
        if link := self._open.get(link_id):
            link.confirmed_by.add(worker_id)

    def cut(self, link_id: int, now_s: float) -> Link | None:
        """Closes both ends. Returns the link, unless it was closed already."""
        if link := self._open.get(link_id):
            self._close(link)
            self._cut.append((now_s + RECONNECT_AFTER_S, link))
        return link

    def reconnect(self, now_s: float) -> None:
        while self._cut and self._cut[0][0] <= now_s:
            _, link = self._cut.pop(0)
            self.open(link.sender, link.receiver, link.rendezvous)

    def remove_worker(self, worker_id: str) -> None:
        for link in list(self._open.values()):
            if worker_id in (link.sender, link.receiver):
                self._close(link)
        self._cut = [each for each in self._cut if worker_id not in (each[1].sender, each[1].receiver)]

    def _close(self, link: Link) -> None:
        del self._open[link.id]
        for end in (link.receiver, link.sender):
            self._send(end, Disconnect(link.id))
