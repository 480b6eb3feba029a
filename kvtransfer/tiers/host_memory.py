"""One rank's blocks in host memory, and their way to and from the KV pool."""

import threading
from collections.abc import Iterator, Sequence
from itertools import cycle

import numpy as np
import torch
from numpy.typing import NDArray

from engine.kernels.interface import Kernels
from engine.platforms import host
from engine.platforms.device import mark, to_device
from kvtransfer.packing import PIECE_BYTES

Block = NDArray[np.uint8]  # [keys and values of each layer, kv_heads, bytes]


class HostMemory:
    """The policy says which slot a key is in. Peers ask by key and at any time, so that is kept here too.

    The memory is pageable, and so is committed only as it fills.
    """

    def __init__(self, slots: int, storage: torch.Tensor) -> None:
        """`storage` is the KV pool's."""
        one = storage[:, :, 0]
        self.blocks: Block = host.allocate(slots * one.nbytes).reshape(
            slots, 2 * one.shape[1], one.shape[2], -1
        )
        self.tensor = torch.from_numpy(self.blocks).view(storage.dtype).view(slots, *one.shape)
        self._lock = threading.Lock()
        self._slot_of: dict[bytes, int] = {}
        self._contents: dict[int, tuple[bytes]] = {}  # By slot. Each filling has a tuple of its own.

    def __contains__(self, key: bytes) -> bool:
        return key in self._slot_of

    def begin_filling(self, slots: Sequence[int]) -> None:
        with self._lock:
            for slot in slots:
                (key,) = self._contents.pop(slot, (b"",))
                if self._slot_of.get(key) == slot:
                    del self._slot_of[key]

    def filled(self, key: bytes, slot: int) -> None:
        with self._lock:
            self._slot_of[key], self._contents[slot] = slot, (key,)

    def copy_of(self, key: bytes, heads: slice) -> Block | None:
        """None if it is not here, or its slot was filled anew while it was being copied."""
        with self._lock:
            if (slot := self._slot_of.get(key)) is None:
                return None
            content = self._contents[slot]
        block: Block = self.blocks[slot, :, heads].copy()
        return block if self._contents.get(slot) is content else None


class PoolPort:
    """Copies between the pool and host memory, on the calling thread's stream. The caller waits for that.

    On an accelerator, blocks cross in pieces through two pinned buffers, so that the host fills or empties
    one while the other is on the bus.
    """

    def __init__(self, storage: torch.Tensor, memory: HostMemory, kernels: Kernels) -> None:
        self._storage, self._memory, self._kernels = storage, memory.tensor, kernels
        self._piece_blocks = max(1, PIECE_BYTES // self._memory[0].nbytes)
        values = 0 if storage.is_cpu else self._piece_blocks * self._memory[0].numel()
        self._on_device = storage.new_empty(values)
        self._pinned = [torch.empty(values, dtype=storage.dtype, pin_memory=bool(values)) for _ in range(2)]

    def store(self, blocks: Sequence[int], slots: Sequence[int]) -> None:
        if self._storage.is_cpu:
            return self._unpack(self._storage, blocks, slots)
        arriving = None
        for ids, own_slots, on_device, pinned in self._pieces(blocks, slots):
            self._kernels.copy_blocks(self._storage, ids, on_device, gather=True)
            pinned.copy_(on_device, non_blocking=True)
            before, arriving = arriving, (mark(self._storage.device), pinned, own_slots)
            if before:
                self._unpack_arrived(*before)
        return self._unpack_arrived(*arriving) if arriving else None

    def load(self, blocks: Sequence[int], slots: Sequence[int]) -> None:
        if self._storage.is_cpu:
            return self._pack(self._storage, blocks, slots)
        sent: list[torch.Event | None] = [None, None]
        for ids, own_slots, on_device, pinned in self._pieces(blocks, slots):
            if last_use := sent.pop(0):
                last_use.synchronize()
            self._pack(pinned, range(len(ids)), own_slots)
            on_device.copy_(pinned, non_blocking=True)
            sent.append(mark(self._storage.device))
            self._kernels.copy_blocks(self._storage, ids, on_device, gather=False)
        return None

    def _pieces(
        self, blocks: Sequence[int], slots: Sequence[int]
    ) -> Iterator[tuple[torch.Tensor, Sequence[int], torch.Tensor, torch.Tensor]]:
        storage, size = self._storage, self._piece_blocks
        for start, pinned in zip(range(0, len(blocks), size), cycle(self._pinned)):
            ids = to_device(blocks[start : start + size], torch.int64, storage.device)
            shape, values = (
                (*storage.shape[:2], len(ids), *storage.shape[3:]),
                len(ids) * self._memory[0].numel(),
            )
            yield (
                ids,
                slots[start : start + size],
                self._on_device[:values].view(shape),
                pinned[:values].view(shape),
            )

    def _unpack_arrived(
        self, arrived: torch.Event | None, pinned: torch.Tensor, slots: Sequence[int]
    ) -> None:
        assert arrived
        arrived.synchronize()
        self._unpack(pinned, range(len(slots)), slots)

    def _unpack(self, piece: torch.Tensor, blocks: Sequence[int], slots: Sequence[int]) -> None:
        for block, slot in zip(blocks, slots, strict=True):
            self._memory[slot].copy_(piece[:, :, block])

    def _pack(self, piece: torch.Tensor, blocks: Sequence[int], slots: Sequence[int]) -> None:
        for block, slot in zip(blocks, slots, strict=True):
            piece[:, :, block].copy_(self._memory[slot])
