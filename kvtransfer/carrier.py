"""Runs one rank's lanes, each on a thread of its own, beside the step loop.

A lane goes one way and shares no thread, stream or communicator with another, so two workers can
send to each other at once.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from queue import SimpleQueue

import torch

from engine.device import LayerProgress
from engine.errors import first_line
from engine.kernels.interface import Kernels
from engine.kv_cache import KVCache
from engine.parallel import Share
from kvtransfer.channel import Channel
from kvtransfer.lanes import Lane, lanes_between
from kvtransfer.packing import Packer
from kvtransfer.protocol import Connect, LaneReport, LinkDown, LinkUp, Transfer, TransferEnded

_Job = tuple[Transfer, LayerProgress | None]


@dataclass(frozen=True)
class LinkSettings:
    host: str  # The address that this worker's sockets listen on.
    secret: str  # Only a peer that has it is linked to.
    kernels: Kernels  # They copy blocks.
    piece_timeout_s: float = 30.0


class Carrier:
    """Its methods never block. `report` is called from the lanes' threads."""

    def __init__(
        self, cache: KVCache, settings: LinkSettings, share: Share, report: Callable[[LaneReport], None]
    ) -> None:
        self._cache, self._settings, self._share, self._report = cache, settings, share, report
        self._links: dict[int, list[_LaneThread]] = {}

    def lanes_of(self, order: Connect) -> list[Lane]:
        """Those of every rank."""
        ends = (self._share.parallel, order.peer)
        return lanes_between(self._share.whole, *(ends if order.sending else ends[::-1]))

    def connect(self, order: Connect) -> None:
        self._links[order.link_id] = []
        for index, lane in enumerate(self.lanes_of(order)):
            if lane.end(order.sending).rank == self._share.rank:
                layers, heads = lane.within(order.sending)
                storage = self._cache.storage[:, layers, :, heads]
                thread = _LaneThread(order, index, storage, layers.start, self._settings, self._report)
                self._links[order.link_id].append(thread)
                thread.start()

    def disconnect(self, link_id: int) -> None:
        for lane in self._links.pop(link_id, ()):
            lane.cut.set()
            lane.queue.put(None)

    def close(self) -> None:
        for link_id, lanes in list(self._links.items()):
            self.disconnect(link_id)
            for lane in lanes:
                lane.join()

    def start(self, transfer: Transfer, progress: LayerProgress | None) -> None:
        for lane in self._links[transfer.link_id]:
            lane.queue.put((transfer, progress))


class _LaneThread(threading.Thread):
    def __init__(
        self,
        order: Connect,
        lane: int,
        storage: torch.Tensor,
        first_layer: int,
        settings: LinkSettings,
        report: Callable[[LaneReport], None],
    ) -> None:
        super().__init__(name=f"link-{order.link_id}-{lane}", daemon=True)
        self._order, self._lane, self._storage, self._first_layer = order, lane, storage, first_layer
        self._settings, self._tell = settings, report
        self.queue: SimpleQueue[_Job | None] = SimpleQueue()
        self.cut = threading.Event()
        self._current: _Job | None = None

    def run(self) -> None:
        try:
            with ExitStack() as stack:
                self._carry(stack)
        except Exception as error:  # Whatever broke the link, its requests can be recomputed.
            self._report(LinkDown(self._order.link_id, first_line(error)))
        else:
            if self._current is None:
                return
        job = self._current or self.queue.get()
        while job:
            self._report(TransferEnded(job[0].request_id, None))
            job = self.queue.get()

    def _report(self, report: LinkUp | LinkDown | TransferEnded) -> None:
        self._tell(LaneReport(self._order.link_id, self._lane, report))

    def _carry(self, stack: ExitStack) -> None:
        settings, device, stream = self._settings, self._settings.kernels.device, None
        if device.type == "cuda":
            torch.cuda.set_device(device)
            stream = torch.cuda.Stream(device)
            stack.enter_context(torch.cuda.stream(stream))
            stack.callback(stream.synchronize)
        channel = Channel(self._order, self._lane, settings.host, device, self.cut, settings.piece_timeout_s)
        stack.callback(channel.close)
        packer = Packer(self._storage, settings.kernels)
        channel.greet(settings.secret)  # NCCL connects at the first send, which should not be a request's.
        self._report(LinkUp(self._order.link_id))
        while True:
            job = self._current = self.queue.get()
            if job is None or self.cut.is_set():
                return
            transfer, progress = job
            if self._order.sending:
                packer.send(transfer, channel.move, progress, self._first_layer)
            else:
                packer.receive(transfer, channel.move)
            if stream:
                stream.synchronize()
            self._current = None
            self._report(TransferEnded(transfer.request_id, transfer.block_count * packer.block_bytes))
