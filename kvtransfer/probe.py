"""A real link to a second process, for checking a machine without a model."""

import os
import subprocess
import sys
import time
from queue import Empty, SimpleQueue
from typing import Self

import torch

from engine import host
from engine.kernels.reference import ReferenceKernels
from engine.kv_cache import KVCache
from engine.models.spec import ModelSpec
from kvtransfer.carrier import LinkSettings
from kvtransfer.channel import CONNECT_TIMEOUT_S, prepare_process
from kvtransfer.mover import Mover
from kvtransfer.protocol import Connect, LinkDown, LinkUp, Transfer, TransferEnded

_HOST = "127.0.0.1"
_SPEC = ModelSpec("llama", "bfloat16", 1, 1, 1, 8, 8, 128, 0.0, False, 1, (None,) * 32, ())
_BLOCKS = 32  # With as many again to receive into. They are Llama-3.1-8B's, of 2 MiB each.
_OUT, _BACK = 1, 2


class _End:
    def __init__(self, device: torch.device, piece_timeout_s: float = 30.0) -> None:
        self.cache = KVCache(_SPEC, 2 * _BLOCKS, torch.bfloat16, device)
        self.expected = (torch.arange(self.cache.storage[:, :, :_BLOCKS].numel()) % 251).to(
            self.cache.storage
        )
        self.cache.storage.zero_()[:, :, :_BLOCKS] = self.expected.view_as(self.cache.storage[:, :, :_BLOCKS])
        self.cache.storage.sum().item()  # Written before another stream reads it.
        self._reports: SimpleQueue[LinkUp | LinkDown | TransferEnded] = SimpleQueue()
        settings = LinkSettings(_HOST, "probe", ReferenceKernels(device, torch.bfloat16), piece_timeout_s)
        self.mover = Mover(self.cache, settings, self._reports.put)

    def connect(self, sends_on: int, peer_port: int) -> None:
        """One after the other, so that both processes create their communicators in the same order."""
        for link_id in (_OUT, _BACK):
            port = peer_port if link_id == sends_on else self.mover.rendezvous.port
            self.mover.connect(Connect(link_id, link_id == sends_on, _HOST, port))
            self.wait(1)

    def exchange(self, sends_on: int) -> None:
        for link_id in (_OUT, _BACK):
            first = 0 if link_id == sends_on else _BLOCKS
            self.mover.start(Transfer(link_id, link_id, _BLOCKS, tuple(range(first, first + _BLOCKS))))
        self.wait(2)

    def wait(self, reports: int) -> None:
        for _ in range(reports):
            try:
                report = self._reports.get(timeout=CONNECT_TIMEOUT_S + 10)
            except Empty:
                raise ConnectionError("the link neither worked nor failed in time") from None
            if isinstance(report, LinkDown):
                raise ConnectionError(report.reason)


class Probe:
    """Two links to a child process, one each way. It takes the second GPU if there is one."""

    def __init__(self, device: torch.device, piece_timeout_s: float = 30.0) -> None:
        gpus = torch.cuda.device_count() if device.type == "cuda" else 0
        self.shares_gpu = gpus == 1
        prepare_process(self.shares_gpu)
        self._end = _End(device, piece_timeout_s)
        peer_device = f"cuda:{min(1, gpus - 1)}" if gpus else "cpu"
        self.peer = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, peer_device, str(self._end.mover.rendezvous.port)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=host.child_environment(),
        )

    def __enter__(self) -> Self:
        try:
            if not (port := self.peer.stdout and self.peer.stdout.readline()):
                raise ConnectionError("the second process did not start")
            self._end.connect(_OUT, int(port))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.peer.kill()
        self.peer.communicate()
        self._end.mover.close()

    def exchange(self) -> float:
        """Both processes send at once. Returns the bytes per second of each way."""
        arrived = self._end.cache.storage[:, :, _BLOCKS : 2 * _BLOCKS]
        arrived.zero_().sum().item()
        start = time.perf_counter()
        if self.peer.stdin and self.peer.poll() is None:
            self.peer.stdin.write(b"\n")
        self._end.exchange(_OUT)
        seconds = time.perf_counter() - start
        if not torch.equal(arrived.flatten(), self._end.expected):
            raise ConnectionError("the blocks arrived changed")
        return arrived.nbytes / seconds


def _be_the_peer(device: torch.device, port: int) -> None:
    prepare_process(shares_gpu=device == torch.device("cuda:0"))
    end = _End(device)
    print(end.mover.rendezvous.port, flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # NCCL logs to standard output.
    end.connect(_BACK, port)
    for _ in sys.stdin:
        end.exchange(_BACK)
    os._exit(0)


if __name__ == "__main__":
    _be_the_peer(torch.device(sys.argv[1]), int(sys.argv[2]))
