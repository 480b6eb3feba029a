"""Makes one rank's copies beside its steps. The pool, the disk and the peers each have their threads."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue

import torch

from engine.distributed.parallel import Shard
from engine.errors import first_line
from engine.kernels.interface import Kernels
from engine.platforms.device import LayerProgress, own_stream
from engine.scheduling.tiers.copies import Copy, CopyEnded
from kvtransfer.routes import routes_between
from kvtransfer.tiers import peers
from kvtransfer.tiers.disk import Disk
from kvtransfer.tiers.host_memory import HostMemory, PoolPort

Report = Callable[[CopyEnded], None]
_Job = tuple[Copy, Report, LayerProgress | None]
_Outcome = tuple[set[int], str]  # The indices that failed, and why.

_PEER_THREADS = 2
_FILES_AT_ONCE = 4  # A checksum is slower than a good disk.


class Copier:
    def __init__(
        self,
        storage: torch.Tensor,
        shard: Shard,
        kernels: Kernels,
        slots: int,
        disk: Disk | None,
        host: str,
        secret: bytes,
    ) -> None:
        self._storage, self._shard, self._kernels = storage, shard, kernels
        self._memory, self._disk, self._secret = HostMemory(slots, storage), disk, secret
        self.lender = peers.Lender(host, secret, self._memory, disk)
        self._files = ThreadPoolExecutor(_FILES_AT_ONCE, "kv-files")
        pool, disk_queue, peer = (SimpleQueue[_Job | None]() for _ in range(3))
        self._queues = {
            "store": pool,
            "load": pool,
            "write": disk_queue,
            "read": disk_queue,
            "probe": peer,
            "pull": peer,
        }
        lanes = [(pool, self._serve_pool), (disk_queue, self._serve), *[(peer, self._serve)] * _PEER_THREADS]
        self._threads = [
            (queue, threading.Thread(target=serve, args=(queue,), name="kv-copies", daemon=True))
            for queue, serve in lanes
        ]
        for _, thread in self._threads:
            thread.start()

    def start(self, copy: Copy, report: Report, after: LayerProgress | None = None) -> None:
        """A copy that touches the pool first waits for the step of `after`."""
        self._queues[copy.kind].put((copy, report, after))

    def close(self) -> None:
        self.lender.close()
        for queue, _ in self._threads:
            queue.put(None)
        for _, thread in self._threads:
            thread.join()

    def _serve_pool(self, queue: "SimpleQueue[_Job | None]") -> None:
        with own_stream(self._storage.device) as wait_for_stream:
            port = PoolPort(self._storage, self._memory, self._kernels)
            for copy, report, after in iter(queue.get, None):
                if after:
                    after.wait(1)
                began_s = self._begin(copy)
                (port.store if copy.kind == "store" else port.load)(copy.blocks, copy.slots)
                wait_for_stream()
                report(self._end(copy, began_s, set(), ""))

    def _serve(self, queue: "SimpleQueue[_Job | None]") -> None:
        for copy, report, _ in iter(queue.get, None):
            began_s = self._begin(copy)
            outcome = self._borrow(copy) if copy.peer else self._use_disk(copy)
            report(self._end(copy, began_s, *outcome))

    def _begin(self, copy: Copy) -> float:
        if _fills_slots(copy):
            self._memory.begin_filling(copy.slots)
        return time.monotonic()

    def _end(self, copy: Copy, began_s: float, failed: set[int], problem: str) -> CopyEnded:
        for index, slot in enumerate(copy.slots if _fills_slots(copy) else ()):
            if index not in failed:
                self._memory.filled(copy.keys[index], slot)
        return CopyEnded(copy.id, tuple(sorted(failed)), time.monotonic() - began_s, problem)

    def _use_disk(self, copy: Copy) -> _Outcome:
        disk, blocks = self._disk, self._memory.blocks
        assert disk is not None

        def one(index: int) -> str:
            key, block = copy.keys[index], blocks[copy.slots[index]]
            try:
                if copy.kind == "read":
                    disk.read(key, block)
                    return ""
                for evicted in copy.deleted[index :: len(copy.keys)]:
                    disk.delete(evicted)
                disk.write(key, copy.marks[index], block)
            except OSError as error:
                return f"cannot {copy.kind}: {error.strerror or first_line(error)}"
            return ""

        problems = list(self._files.map(one, range(len(copy.keys))))
        return {index for index, each in enumerate(problems) if each}, next(filter(None, problems), "")

    def _borrow(self, copy: Copy) -> _Outcome:
        """From each rank of the peer that has some of this rank's heads."""
        peer, shard, failed = copy.peer, self._shard, set[int]()
        assert peer
        for route in routes_between(shard.whole, peer.parallel, shard.parallel):
            if route.receiver.rank != shard.rank:
                continue
            (_, theirs), (_, own) = route.within(sending=True), route.within(sending=False)
            into = [self._memory.blocks[slot, :, own.start : own.stop] for slot in copy.slots]
            address = (peer.hosts[route.sender.rank], peer.ports[route.sender.rank])
            found: list[bool] = []
            try:
                found.extend(
                    peers.borrow(address, self._secret, copy.keys, theirs if into else range(0), into)
                )
            except OSError as error:
                return set(range(len(copy.keys))), first_line(error)
            failed.update(index for index, has_it in enumerate(found) if not has_it)
        return failed, ""


class WorkerCopies:
    """On the leader rank: has every rank make a copy, and reports it once all have."""

    def __init__(self, copier: Copier, ranks: int, relay: Callable[[Copy], None], report: Report) -> None:
        self._copier, self._ranks, self._relay, self._report = copier, ranks, relay, report
        self._lock = threading.Lock()
        self._heard: dict[int, list[CopyEnded]] = {}

    def start(self, copy: Copy) -> None:
        self._relay(copy)
        self._copier.start(copy, self.hear)

    def hear(self, ended: CopyEnded) -> None:
        with self._lock:
            (heard := self._heard.setdefault(ended.id, [])).append(ended)
            if len(heard) < self._ranks:
                return
            del self._heard[ended.id]
        failed = tuple({index for each in heard for index in each.failed})
        seconds, problem = max(each.seconds for each in heard), max(each.problem for each in heard)
        self._report(replace(ended, failed=failed, seconds=seconds, problem=problem))


def _fills_slots(copy: Copy) -> bool:
    return copy.kind in ("store", "read", "pull")
