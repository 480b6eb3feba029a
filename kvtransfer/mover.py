"""Runs a worker's links, each on a thread of its own, beside the step loop.

A link goes one way and shares no thread, stream or communicator with another, so two workers can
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
from kvtransfer.channel import Channel, open_rendezvous
from kvtransfer.packing import Packer
from kvtransfer.protocol import Connect, LinkDown, LinkUp, Transfer, TransferEnded

Report = Callable[[LinkUp | LinkDown | TransferEnded], None]
_Job = tuple[Transfer, LayerProgress | None]


@dataclass(frozen=True)
class LinkSettings:
    host: str  # The address that this worker's sockets listen on.
    secret: str  # Only a peer that has it is linked to.
    kernels: Kernels  # They copy blocks.
    piece_timeout_s: float = 30.0


class Mover:
    """Its methods never block. `report` is called from the links' threads."""

    def __init__(self, cache: KVCache, settings: LinkSettings, report: Report) -> None:
        self._cache, self._settings, self._report = cache, settings, report
        self.rendezvous = open_rendezvous(settings.host)
        self._links: dict[int, _LinkThread] = {}

    def connect(self, order: Connect) -> None:
        link = self._links[order.link_id] = _LinkThread(order, self._cache, self._settings, self._report)
        link.start()

    def disconnect(self, link_id: int) -> None:
        if link := self._links.pop(link_id, None):
            link.cut.set()
            link.queue.put(None)

    def close(self) -> None:
        """Cuts every link and, unlike the rest, waits until their threads have ended."""
        for link_id, link in list(self._links.items()):
            self.disconnect(link_id)
            link.join()

    def start(self, transfer: Transfer, progress: LayerProgress | None = None) -> bool:
        """False if the link is gone, and no `TransferEnded` will be reported."""
        if link := self._links.get(transfer.link_id):
            link.queue.put((transfer, progress))
        return link is not None


class _LinkThread(threading.Thread):
    def __init__(self, order: Connect, cache: KVCache, settings: LinkSettings, report: Report) -> None:
        super().__init__(name=f"link-{order.link_id}", daemon=True)
        self._order, self._cache, self._settings, self._report = order, cache, settings, report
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

    def _carry(self, stack: ExitStack) -> None:
        settings, device, stream = self._settings, self._settings.kernels.device, None
        if device.type == "cuda":
            torch.cuda.set_device(device)
            stream = torch.cuda.Stream(device)
            stack.enter_context(torch.cuda.stream(stream))
            stack.callback(stream.synchronize)
        channel = Channel(self._order, settings.host, device, self.cut, settings.piece_timeout_s)
        stack.callback(channel.close)
        packer = Packer(self._cache, settings.kernels)
        channel.greet(settings.secret)  # NCCL connects at the first send, which should not be a request's.
        self._report(LinkUp(self._order.link_id))
        while True:
            job = self._current = self.queue.get()
            if job is None or self.cut.is_set():
                return
            transfer, progress = job
            if self._order.sending:
                packer.send(transfer, channel.move, progress)
            else:
                packer.receive(transfer, channel.move)
            if stream:
                stream.synchronize()
            self._current = None
            self._report(TransferEnded(transfer.request_id, transfer.block_count * packer.block_bytes))
