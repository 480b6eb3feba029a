"""Runs one rank's shard routes, each on a thread of its own, beside the step loop.

A route goes one way and shares no thread, stream or communicator with another, so two workers can
send to each other at once.
"""

import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from queue import SimpleQueue

import torch

from engine.distributed.parallel import Shard
from engine.errors import first_line
from engine.execution.kv_cache import KVCache
from engine.platforms.device import LayerProgress, own_stream
from engine.scheduling.kv.layout import KVLayout
from kvtransfer.channel import Channel, LinkSettings, NcclChannel, NcclTurn
from kvtransfer.packing import Packer
from kvtransfer.protocol import (
    Announce,
    Connect,
    Lane,
    LinkDown,
    LinkReport,
    LinkUp,
    RouteReport,
    Transfer,
    TransferEnded,
)
from kvtransfer.routes import ShardRoute, routes_between

_Job = tuple[Transfer, LayerProgress | None]


class Transport:
    """One rank's ends of its links. Only `close` blocks. `report` is called from the routes' threads."""

    def __init__(
        self, cache: KVCache, settings: LinkSettings, shard: Shard, report: Callable[[RouteReport], None]
    ) -> None:
        self._cache, self._settings, self._shard, self._report = cache, settings, shard, report
        self._links: dict[int, list[_RouteThread]] = {}
        self._turn = NcclTurn()

    def routes_of(self, order: Connect) -> list[ShardRoute]:
        """The link's shard routes, of all this worker's ranks."""
        spec, own = self._shard.whole, self._shard.parallel
        return (
            routes_between(spec, own, order.peer) if order.sending else routes_between(spec, order.peer, own)
        )

    def connect(self, order: Connect) -> None:
        self._links[order.link_id] = []
        routes = self.routes_of(order)
        first_in_lane = {route.lane: index for index, route in reversed(list(enumerate(routes)))}
        for index, route in enumerate(routes):
            if route.end(order.sending).rank == self._shard.rank:
                layers, heads = route.within(order.sending)
                thread = _RouteThread(
                    order,
                    index,
                    lane=route.lane,
                    leads_lane=first_in_lane[route.lane] == index,
                    storage=self._cache.storage[:, :, :, heads.start : heads.stop],
                    layout=self._cache.spec.kv_layout,
                    layers=layers,
                    settings=self._settings,
                    turn=self._turn,
                    report=self._report,
                )
                self._links[order.link_id].append(thread)
                thread.start()

    def disconnect(self, link_id: int) -> None:
        for route in self._links.pop(link_id, ()):
            route.channel.control.cut()
            route.queue.put(None)

    def close(self) -> None:
        for link_id, routes in list(self._links.items()):
            self.disconnect(link_id)
            for route in routes:
                route.join()

    def start(self, transfer: Transfer, progress: LayerProgress | None) -> None:
        for route in self._links[transfer.link_id]:
            if route.lane == transfer.lane:
                route.queue.put((transfer, progress))


class _RouteThread(threading.Thread):
    """Runs one route's queued transfers, up to a None. Once the route has broken, it fails them instead."""

    def __init__(
        self,
        order: Connect,
        route: int,
        *,
        lane: Lane,
        leads_lane: bool,
        storage: torch.Tensor,
        layout: KVLayout,
        layers: range,
        settings: LinkSettings,
        turn: NcclTurn,
        report: Callable[[RouteReport], None],
    ) -> None:
        super().__init__(name=f"link-{order.link_id}-{route}", daemon=True)
        self._order, self._route = order, route
        self.lane, self._leads_lane = lane, leads_lane
        self._storage, self._layout, self._layers = storage, layout, layers
        self._kernels = settings.kernels
        self._report_to_leader = report
        self.channel = (
            Channel(order, route, settings) if storage.is_cpu else NcclChannel(order, route, settings, turn)
        )
        self.queue: SimpleQueue[_Job | None] = SimpleQueue()
        self._current: _Job | None = None

    def run(self) -> None:
        with own_stream(self._storage.device) as wait_for_stream, closing(self.channel):
            try:
                self.channel.open()
                packer = Packer(self._storage, self._kernels, self._layout, self._layers)
                self._report(LinkUp(self._order.link_id))
                while self._run_next(packer, wait_for_stream):
                    pass
                return
            except Exception as error:  # Whatever broke the link, its requests can be recomputed.
                self.channel.control.cut()
                self._report(LinkDown(self._order.link_id, first_line(error)))
            # NCCL touches only the staging buffer, so the blocks need not wait for its slow abort.
            wait_for_stream()
            if self._current:
                self._fail(self._current)
        for job in iter(self.queue.get, None):
            self._fail(job)

    def _run_next(self, packer: Packer, wait_for_stream: Callable[[], None]) -> bool:
        """Runs the next transfer. False once the link has been disconnected."""
        announced = None if self._order.sending else self.channel.next_announce()
        if announced and self._leads_lane:  # Every route of the lane has it, and the worker needs it once.
            self._report(replace(announced, lane=self.lane))
        if not (job := self.queue.get()):
            return False
        transfer, progress = self._current = job
        if self._order.sending:
            self.channel.announce(transfer.announce)
            packer.send(transfer, self.channel.move, progress)
        else:
            _require_match(announced, transfer)
            packer.receive(transfer, self.channel.move, progress)
        wait_for_stream()
        self._current = None
        self._report(TransferEnded(transfer.request_id, packer.size_bytes(transfer)))
        return True

    def _fail(self, job: _Job) -> None:
        self._report(TransferEnded(job[0].request_id, None))

    def _report(self, report: LinkReport) -> None:
        self._report_to_leader(RouteReport(self._order.link_id, self._route, report))


def _require_match(announced: Announce | None, transfer: Transfer) -> None:
    """Sends match receives by order alone, so a mix-up would give one request another's KV."""
    if not announced:
        raise ConnectionError("the peer has gone")
    if (announced.request_id, announced.block_counts) != (transfer.request_id, transfer.block_counts):
        raise ConnectionError("the two ends have their transfers in different orders")
