"""A worker's links. One is up when all its shard routes are, and a transfer ends when its lane's have."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from engine.distributed.parallel import Shard
from engine.execution.kv_cache import KVCache
from engine.platforms.device import LayerProgress
from kvtransfer.channel import LinkSettings
from kvtransfer.groups import open_rendezvous
from kvtransfer.protocol import (
    Announce,
    Connect,
    Disconnect,
    Lane,
    LinkDown,
    LinkReport,
    LinkUp,
    RouteReport,
    Transfer,
    TransferEnded,
)
from kvtransfer.transport import Transport

Report = Callable[[LinkReport], None]
Relay = Callable[[Connect | Disconnect | Transfer], None]


@dataclass
class _Link:
    ended: list[deque[TransferEnded]]  # By route, the transfers that it has ended and another has not.
    lanes: list[Lane]  # By route.
    up: set[int] = field(default_factory=set)  # The routes that have connected.
    transfers: int = 0  # Under way.
    is_down: bool = False
    is_closed: bool = False


class TransferManager:
    """Runs on the leader rank, and `relay` tells the other ranks. `report` is called from other threads."""

    def __init__(
        self,
        cache: KVCache,
        settings: LinkSettings,
        report: Report,
        shard: Shard | None = None,
        relay: Relay = lambda order: None,
    ) -> None:
        self._report, self._relay = report, relay
        self._transport = Transport(cache, settings, shard or Shard(cache.spec), self.hear)
        self.rendezvous = open_rendezvous(settings.host)
        self._links: dict[int, _Link] = {}
        self._links_lock = threading.Lock()
        self._report_lock = threading.Lock()

    def connect(self, order: Connect) -> None:
        routes = self._transport.routes_of(order)
        with self._links_lock:
            self._links[order.link_id] = _Link([deque() for _ in routes], [route.lane for route in routes])
        self._relay(order)
        self._transport.connect(order)

    def disconnect(self, link_id: int) -> None:
        with self._links_lock:
            if link := self._links.get(link_id):
                link.is_closed = True
                self._forget_if_done(link_id)
        self._relay(Disconnect(link_id))
        self._transport.disconnect(link_id)

    def disconnect_all(self) -> None:
        with self._links_lock:
            link_ids = [link_id for link_id, link in self._links.items() if not link.is_closed]
        for link_id in link_ids:
            self.disconnect(link_id)

    def close(self) -> None:
        """Cuts every link, and waits until this rank's threads have ended."""
        for link in list(self._links.values()):
            link.is_closed = True
        self._transport.close()

    def start(self, transfer: Transfer, progress: LayerProgress | None = None) -> bool:
        """Starts a transfer. False if the link is gone, and then no `TransferEnded` will be reported."""
        with self._links_lock:
            if not (link := self._links.get(transfer.link_id)) or link.is_closed:
                return False
            link.transfers += 1
        self._relay(transfer)
        self._transport.start(transfer, progress)
        return True

    def hear(self, heard: RouteReport) -> None:
        """Takes a report from a shard route of any rank."""
        with self._report_lock:  # So that transfers are reported in the order in which they ended.
            with self._links_lock:
                report = self._merge(heard)
            if report:
                self._report(report)

    def _merge(self, heard: RouteReport) -> LinkReport | None:
        """What to report of the whole link, now that one of its routes has reported."""
        if not (link := self._links.get(heard.link_id)):
            return None
        match report := heard.report:
            case LinkUp():
                link.up.add(heard.route)
                return report if len(link.up) == len(link.ended) else None
            case LinkDown():
                if link.is_down:
                    return None
                link.is_down = True
                return report
            case Announce():
                return report
            case TransferEnded():
                link.ended[heard.route].append(report)
                own_lane = link.lanes[heard.route]
                in_lane = [
                    ended for ended, lane in zip(link.ended, link.lanes, strict=True) if lane == own_lane
                ]
                if not all(in_lane):
                    return None
                sizes = [route.popleft().size_bytes for route in in_lane]
                link.transfers -= 1
                self._forget_if_done(heard.link_id)
                return TransferEnded(report.request_id, None if None in sizes else sum(filter(None, sizes)))

    def _forget_if_done(self, link_id: int) -> None:
        if self._links[link_id].is_closed and not self._links[link_id].transfers:
            del self._links[link_id]
