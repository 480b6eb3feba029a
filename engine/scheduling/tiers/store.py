"""Copies cached blocks to host memory and on to the disk, and loads them back into the pool.

A block is copied as soon as it is cached, and not when it is evicted: by then a step waits for its place.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count

from engine.scheduling.kv.holdings import IN_HOST, ON_DISK
from engine.scheduling.kv.pool import BlockPool
from engine.scheduling.tiers.copies import Copy, CopyEnded, TierLimits
from engine.scheduling.tiers.index import TierIndex

OnEnd = Callable[[CopyEnded], None]

_SPEED_OF = {"load": "load_s", "read": "read_s", "pull": "pull_s"}
_FEWEST_TIMED_BLOCKS = 8  # The time of fewer is mostly overhead.
_SPEED_WEIGHT = 0.25  # Of the latest copy.


class TierStore:
    def __init__(self, limits: TierLimits, pool: BlockPool, warn: Callable[[str], None]) -> None:
        """`warn` is told of each problem with the disk."""
        self.limits, self.speeds = limits, limits.speeds
        self.host = TierIndex(limits.host_blocks, pool.holdings, IN_HOST)
        self.disk = TierIndex(limits.disk_blocks, pool.holdings, ON_DISK)
        self.warn = warn
        self._pool = pool
        self._ids = count(1)
        self._ordered: list[Copy] = []
        self._running: dict[int, tuple[Copy, OnEnd]] = {}
        # What waits to be copied, oldest first, with whether its conversation is expected back.
        self._to_store: dict[bytes, bool] = {}
        self._to_write: dict[bytes, bool] = {}
        self._storing: list[int] = []  # The pool's blocks that the store under way has a reference to.
        self._is_writing = False
        self._came_from: dict[int, str] = {}  # By host slot, for blocks that were fetched and not yet loaded.

    def restore(self, files: list[tuple[bytes, int]]) -> None:
        """Takes the key and the mark of each file that an earlier worker left, most recently used first."""
        keys = [key for key, _ in files]
        self.disk.fill(keys, self.disk.reserve(len(keys))[0], (), expected_back=False)
        for key, mark in files:
            if mark:
                self._pool.holdings.anchor(key, [mark])

    # From the pool

    def keep(self, keys: list[bytes], expected_back: bool) -> None:
        in_host, on_disk = self.host.slot_of, self.disk.slot_of
        for key in keys:
            if key not in in_host:
                self._to_store[key] = expected_back
            elif self.disk.capacity and key not in on_disk:
                self._to_write[key] = expected_back

    def used(self, keys: list[bytes], expected_back: bool) -> None:
        self.host.use(keys, expected_back)
        if self.disk.capacity:
            self.disk.use(keys, expected_back)
        self.keep(keys, expected_back)

    def demote(self, keys: list[bytes]) -> None:
        self.host.demote(keys)
        self.disk.demote(keys)

    @property
    def will_free_blocks(self) -> bool:
        """Whether some of the pool's blocks are taken only until a store has ended."""
        return any(map(self._pool.has_one_user, self._storing))

    def load(self, blocks: dict[bytes, int], then: Callable[[], None]) -> Counter[str]:
        """Fills the pool's blocks from host memory. Returns how many had come from where."""
        keys = tuple(blocks)
        slots = tuple(map(self.host.slot_of.__getitem__, keys))
        self.host.pin(keys)

        def end(ended: CopyEnded) -> None:
            self.host.unpin(keys)
            then()

        self.order(Copy(0, "load", keys, slots, tuple(blocks.values())), end)
        return Counter(self._came_from.pop(slot, "host") for slot in slots)

    def fetched(self, copy: Copy, failed: Iterable[int]) -> None:
        """Ends a read or a pull."""
        self.host.fill(copy.keys, copy.slots, failed, expected_back=True)
        self._came_from.update(dict.fromkeys(copy.slots, "disk" if copy.kind == "read" else "peer"))

    # Copies

    def order(self, copy: Copy, on_end: OnEnd) -> None:
        copy = replace(copy, id=next(self._ids))
        self._running[copy.id] = (copy, on_end)
        self._ordered.append(copy)

    def take_copies(self) -> list[Copy]:
        if self._to_store and not self._storing:
            self._store_some()
        if self._to_write and not self._is_writing:
            self._write_some()
        copies, self._ordered = self._ordered, []
        return copies

    def copy_ended(self, ended: CopyEnded) -> None:
        copy, on_end = self._running.pop(ended.id)
        if ended.problem and not copy.peer:
            self.warn(ended.problem)
        if (name := _SPEED_OF.get(copy.kind)) and len(copy.keys) >= _FEWEST_TIMED_BLOCKS and not ended.failed:
            self.observe(name, ended.seconds / len(copy.keys), _SPEED_WEIGHT)
        on_end(ended)

    def observe(self, speed: str, seconds: float, weight: float) -> None:
        known = getattr(self.speeds, speed)
        self.speeds = replace(self.speeds, **{speed: known + weight * (seconds - known)})

    def _store_some(self) -> None:
        block_of, in_host = self._pool.block_of, self.host.slot_of
        keys, expected_back = self._next(self._to_store, lambda key: key in block_of and key not in in_host)
        slots, _ = self.host.reserve(len(keys))
        if not (keys := keys[: len(slots)]):
            return
        self._storing = self._pool.take(0, [block_of[key] for key in keys]) or []
        for slot in slots:
            self._came_from.pop(slot, None)

        def end(ended: CopyEnded) -> None:
            self._pool.release_blocks(self._storing, expected_back)
            self._storing = []
            self.host.fill(keys, slots, (), expected_back)
            self.keep(keys, expected_back)

        self.order(Copy(0, "store", tuple(keys), tuple(slots), tuple(self._storing)), end)

    def _write_some(self) -> None:
        in_host, on_disk = self.host.slot_of, self.disk.slot_of
        keys, expected_back = self._next(self._to_write, lambda key: key in in_host and key not in on_disk)
        places, deleted = self.disk.reserve(len(keys))
        if not (keys := keys[: len(places)]):
            return
        self.host.pin(keys)
        self._is_writing = True

        def end(ended: CopyEnded) -> None:
            self.host.unpin(keys)
            self._is_writing = False
            self.disk.fill(keys, places, ended.failed, expected_back)

        slots = tuple(map(in_host.__getitem__, keys))
        marks = tuple((self._pool.holdings.marks_of(key) or (0,))[-1] for key in keys)
        self.order(Copy(0, "write", tuple(keys), slots, marks=marks, deleted=tuple(deleted)), end)

    def _next(self, waiting: dict[bytes, bool], is_due: Callable[[bytes], bool]) -> tuple[list[bytes], bool]:
        """Takes the next keys that still need the copy, and that are all expected back or all not."""
        keys, seen, kind = list[bytes](), [], False
        for key, expected_back in waiting.items():
            if keys and (expected_back != kind or len(keys) == self.limits.blocks_at_once):
                break
            seen.append(key)
            if is_due(key):
                keys.append(key)
                kind = expected_back
        for key in seen:
            del waiting[key]
        return keys, kind
