"""Stands in for the copies between a worker's tiers. Each takes its blocks at the speeds first assumed."""

from collections import defaultdict

from engine.scheduling.tiers.copies import Copy, CopyEnded
from engine.scheduling.tiers.store import TierStore


class SimulatedCopies:
    def __init__(self) -> None:
        self.stores: dict[str, TierStore] = {}  # By worker id, which is also a simulated peer's host.
        self._free_s = defaultdict[tuple[str, str], float](float)  # When a worker's bus, disk or port is.

    def start(self, worker_id: str, copy: Copy, now_s: float) -> tuple[float, CopyEnded]:
        """When it ends, and how."""
        speeds, blocks = self.stores[worker_id].limits.speeds, len(copy.keys)
        if not copy.peer:
            is_disk = copy.kind in ("read", "write")
            seconds = blocks * (speeds.read_s if is_disk else speeds.load_s)
            return self._occupy(worker_id, "disk" if is_disk else "bus", seconds, now_s), CopyEnded(
                copy.id, (), seconds
            )
        lender = self.stores[lender_id := copy.peer.hosts[0]]
        not_in_host = [index for index, key in enumerate(copy.keys) if key not in lender.host.slot_of]
        failed = tuple(index for index in not_in_host if copy.keys[index] not in lender.disk.slot_of)
        if copy.kind == "probe":
            return now_s, CopyEnded(copy.id, failed)
        seconds = blocks * speeds.pull_s
        ends_s = max(self._occupy(each, "port", seconds, now_s) for each in (worker_id, lender_id))
        if on_disk := len(not_in_host) - len(failed):
            ends_s = max(ends_s, self._occupy(lender_id, "disk", on_disk * speeds.read_s, now_s))
        return ends_s, CopyEnded(copy.id, failed, seconds)

    def _occupy(self, worker_id: str, lane: str, seconds: float, now_s: float) -> float:
        ends_s = self._free_s[worker_id, lane] = max(self._free_s[worker_id, lane], now_s) + seconds
        return ends_s
