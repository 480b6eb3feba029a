"""The router's account of which prefill worker can send to which decode worker. Pure.

After a change of role, a link that points the wrong way is retired: it takes no new hand-off, and is
closed when its last one ends.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from statistics import median

from cluster.protocol.messages import Command
from cluster.routing.workers import WorkerState
from kvtransfer.protocol import Connect, Disconnect

RECONNECT_AFTER_S = 2.0
# By whether both ends are on one node. Optimistic, so that a new link gets tried.
_FIRST_LAG_S_PER_TOKEN = {True: 1e-7, False: 1e-6}
_LAGS_REMEMBERED = 9


@dataclass(eq=False)
class Link:
    id: int
    sender: str
    receiver: str
    lag_s_per_token: float  # From the end of prefill to the end of the transfer.
    confirmed_by: set[str] = field(default_factory=set)
    is_up: bool = False
    handoffs: int = 0  # Under way.

    def __post_init__(self) -> None:
        self._recent_lags = deque([self.lag_s_per_token] * _LAGS_REMEMBERED, _LAGS_REMEMBERED)

    def observe(self, lag_s: float, tokens: int) -> None:
        # A short prompt's lag is nearly all fixed, and says little about a long one's.
        self._recent_lags.append(lag_s / max(tokens, 1024))
        # A mean would let one stall rule the link out, and an unused link is not measured again.
        self.lag_s_per_token = median(self._recent_lags)


class Links:
    """Links every pair while both have room for one more, and beyond that spreads the links evenly."""

    def __init__(
        self, workers: dict[str, WorkerState], send: Callable[[str, Command], None], first_id: int
    ) -> None:
        self._workers, self._send = workers, send
        self._open: dict[int, Link] = {}
        self._pairs: dict[str, dict[str, Link]] = {}  # By one end, then the other. Cut links stay here.
        self._cut: dict[Link, float] = {}  # With when to try the pair again.
        self._retired: dict[str, dict[Link, None]] = {}  # By either end. They still take its memory.
        self._ids = count(first_id)

    def get(self, link_id: int) -> Link | None:
        return self._open.get(link_id)

    def of(self, worker_id: str) -> list[Link]:
        """The worker's links that are up."""
        return [link for link in self._pairs[worker_id].values() if link.is_up]

    @property
    def all_up(self) -> bool:
        return not self._cut and all(link.is_up for link in self._open.values())

    def add_worker(self, worker_id: str) -> list[Link]:
        """Returns the links that were closed to make room."""
        self._pairs[worker_id], self._retired[worker_id] = {}, {}
        return self._link_up(self._workers[worker_id])

    def remove_worker(self, worker_id: str) -> list[Link]:
        """Call it once the router has dropped the worker. Returns the links that were closed to make room."""
        peers = list(self._pairs[worker_id])
        for link in list(self._pairs[worker_id].values()):
            self._forget(link)
        for link in list(self._retired[worker_id]):
            peers += [link.sender, link.receiver]
            self._close(link)
        del self._pairs[worker_id], self._retired[worker_id]
        return self._link_all(peers)

    def follow_role(self, worker: WorkerState) -> list[Link]:
        """Call it once the role has changed. Returns the links that were closed to make room."""
        peers = list(self._pairs[worker.id])
        for link in list(self._pairs[worker.id].values()):
            if link.handoffs:
                self._unpair(link)
                self._retired[link.sender][link] = self._retired[link.receiver][link] = None
            else:
                self._forget(link)
        return self._link_all([worker.id, *peers])

    def close_retired(self) -> list[Link]:
        """Closes the idle retired links. Returns the links that were closed to make room for new ones."""
        idle = {link: None for links in self._retired.values() for link in links if not link.handoffs}
        for link in idle:
            self._close(link)
        return self._link_all([end for link in idle for end in (link.sender, link.receiver)])

    def confirm(self, link_id: int, worker_id: str) -> None:
        if link := self._open.get(link_id):
            link.confirmed_by.add(worker_id)
            link.is_up = len(link.confirmed_by) == 2

    def cut(self, link_id: int, now_s: float) -> Link | None:
        """Closes a failed link, unless it is retired and so closes when idle. None if already closed."""
        if (link := self._open.get(link_id)) and link not in self._retired[link.sender]:
            self._close(link)
            self._cut[link] = now_s + RECONNECT_AFTER_S
        return link

    def reconnect(self, now_s: float) -> None:
        for link in [link for link, due_s in self._cut.items() if due_s <= now_s]:
            del self._cut[link]
            self._connect(self._workers[link.sender], self._workers[link.receiver])

    def _link_all(self, worker_ids: list[str]) -> list[Link]:
        workers = [self._workers[each] for each in dict.fromkeys(worker_ids) if each in self._workers]
        return [link for worker in workers for link in self._link_up(worker)]

    def _link_up(self, worker: WorkerState) -> list[Link]:
        """Links a worker to the other pool. A full peer drops the link to its best-linked worker for it."""
        own, closed = self._pairs[worker.id], []
        peers = [
            each
            for each in self._workers.values()
            if (each.role == "prefill") != (worker.role == "prefill")
            and each.id not in own
            and each.revision == worker.revision
        ]
        peers.sort(
            key=lambda each: (self._is_full(each), each.node != worker.node, len(self._pairs[each.id]))
        )
        for peer in peers:
            if self._is_full(worker):
                break
            if self._is_full(peer):
                best_linked = max(self._pairs[peer.id], key=lambda each: len(self._pairs[each]), default=None)
                if not best_linked or len(self._pairs[best_linked]) <= len(own) + 1:
                    continue
                closed.append(self._pairs[peer.id][best_linked])
                self._forget(closed[-1])
            if worker.role == "prefill":
                self._connect(sender=worker, receiver=peer)
            else:
                self._connect(sender=peer, receiver=worker)
        return closed

    def _is_full(self, worker: WorkerState) -> bool:
        return len(self._pairs[worker.id]) + len(self._retired[worker.id]) >= worker.ready.max_links

    def _connect(self, sender: WorkerState, receiver: WorkerState) -> None:
        link = Link(
            next(self._ids), sender.id, receiver.id, _FIRST_LAG_S_PER_TOKEN[sender.node == receiver.node]
        )
        self._open[link.id] = self._pairs[sender.id][receiver.id] = self._pairs[receiver.id][sender.id] = link
        host, port = receiver.ready.rendezvous_host, receiver.ready.rendezvous_port
        for end, peer in ((receiver, sender), (sender, receiver)):
            self._send(end.id, Connect(link.id, end is sender, host, port, peer.ready.parallel))

    def _forget(self, link: Link) -> None:
        if self._cut.pop(link, None) is None:
            self._close(link)
        self._unpair(link)

    def _unpair(self, link: Link) -> None:
        del self._pairs[link.sender][link.receiver], self._pairs[link.receiver][link.sender]

    def _close(self, link: Link) -> None:
        del self._open[link.id]
        link.is_up = False
        for end in (link.receiver, link.sender):
            self._retired[end].pop(link, None)
            self._send(end, Disconnect(link.id))
