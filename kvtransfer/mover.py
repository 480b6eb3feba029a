"""Runs a worker's links, each on a thread of its own, beside the step loop."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from queue import SimpleQueue

import torch

from engine.errors import first_line
from kvtransfer.channel import CONNECT_TIMEOUT_S, Channel, open_rendezvous
from kvtransfer.packing import Packer
from kvtransfer.protocol import Connect, LinkDown, LinkUp, Transfer, TransferEnded

Report = Callable[[LinkUp | LinkDown | TransferEnded], None]


class Mover:
    """Its methods never block. `report` is called from the links' threads."""

    def __init__(self, storage: torch.Tensor, host: str, report: Report) -> None:
        self._storage, self._host, self._report = storage, host, report
        self.rendezvous = open_rendezvous(host)
        self._links: dict[int, _LinkThread] = {}

    def connect(self, order: Connect) -> None:
        link = self._links[order.link_id] = _LinkThread(order, self._storage, self._host, self._report)
        link.start()

    def disconnect(self, link_id: int) -> None:
        if link := self._links.pop(link_id, None):
            link.cut.set()
            link.queue.put(None)

    def start(self, transfer: Transfer) -> bool:
        """False if the link is gone, and no `TransferEnded` will be reported."""
        if link := self._links.get(transfer.link_id):
            link.queue.put(transfer)
        return link is not None


class _LinkThread(threading.Thread):
    def __init__(self, order: Connect, storage: torch.Tensor, host: str, report: Report) -> None:
        super().__init__(name=f"link-{order.link_id}", daemon=True)
        self._order, self._storage, self._host, self._report = order, storage, host, report
        self.queue: SimpleQueue[Transfer | None] = SimpleQueue()
        self.cut = threading.Event()
        self._current: Transfer | None = None

    def run(self) -> None:
        try:
            with ExitStack() as stack:
                self._carry(stack)
        except Exception as error:  # Whatever broke the link, its requests can be recomputed.
            self._report(LinkDown(self._order.link_id, first_line(error)))
        else:
            if self._current is None:
                return
        transfer = self._current or self.queue.get()
        while transfer:
            self._report(TransferEnded(transfer.request_id, None))
            transfer = self.queue.get()

    def _carry(self, stack: ExitStack) -> None:
        device, stream = self._storage.device, None
        if device.type == "cuda":
            torch.cuda.set_device(device)
            stream = torch.cuda.Stream(device)
            stack.enter_context(torch.cuda.stream(stream))
            stack.callback(stream.synchronize)
        channel = Channel(self._order, self._host, device, self.cut)
        stack.callback(channel.close)
        packer = Packer(self._storage)
        # NCCL connects at the first send, which should not be a request's.
        channel.move(self._storage.new_zeros(1), CONNECT_TIMEOUT_S)
        self._report(LinkUp(self._order.link_id))
        while True:
            transfer = self._current = self.queue.get()
            if transfer is None or self.cut.is_set():
                return
            (packer.send if self._order.sending else packer.receive)(transfer, channel.move)
            if stream:
                stream.synchronize()
            self._current = None
            self._report(TransferEnded(transfer.request_id, transfer.block_count * packer.block_bytes))
