"""Block tables that stay on the device from step to step, and take deltas."""

import numpy as np
import torch

from engine.execution.table_deltas import TableDelta, TableTracker
from engine.kernels.attention.metadata import Chunks, IntArray
from engine.platforms.device import to_device
from engine.scheduling.blocks import BLOCK_SIZE, blocks_for
from engine.scheduling.plan import Plan

_WIDTH_MULTIPLE = 16  # Triton would compile a second kernel for strides that are not multiples of this.


class BlockTables:
    """A row for each batch slot in each KV group, on the device and mirrored on the host.

    Deltas are written in the stream's order, so a step that is still running sees none that came after it.
    The tables grow for a step that they do not hold, and `storage` is then a new tensor.
    """

    storage: torch.Tensor  # [KV groups, rows, width], int32
    _tracker: TableTracker

    def __init__(self, kv_groups: int, device: torch.device, rows: int = 1, context_length: int = 1) -> None:
        self._kv_groups = kv_groups
        self._device = device
        self._allocate(rows, blocks_for(context_length))

    def holds(self, chunks: Chunks) -> bool:
        """Whether `update` would leave `storage` where it is."""
        rows, width = _extent(chunks)
        return rows <= self._host.shape[1] and width <= self._host.shape[2]

    def update(self, plan: Plan, chunks: Chunks) -> None:
        """Writes the entries that `plan` needs and the tables lack."""
        rows, width = _extent(chunks)
        _, own_rows, own_width = self._host.shape
        if rows > own_rows or width > own_width:
            self._allocate(max(own_rows, _power_of_two(rows)), max(own_width, _power_of_two(width)))
        deltas = self._tracker.deltas(plan, chunks.table_rows.tolist())
        if not deltas:
            return
        try:
            self._write(deltas)
        except RuntimeError:  # Out of memory. The step will be planned again, and must send them again.
            self._tracker = TableTracker()
            raise

    def slots(self, rows: IntArray, positions: IntArray) -> IntArray:
        """Where the KV of tokens goes, given each one's table row and position: [KV groups, tokens]."""
        indices, offsets = np.divmod(positions, BLOCK_SIZE)
        return self._host[:, rows, indices].astype(np.int64) * BLOCK_SIZE + offsets

    def _allocate(self, rows: int, width: int) -> None:
        shape = (self._kv_groups, rows, -(-width // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE)
        host = np.zeros(shape, np.int32)
        if self._device.type == "cpu":
            self.storage = torch.from_numpy(host)
        else:
            self.storage = torch.zeros(shape, dtype=torch.int32, device=self._device)
        self._host = host
        self._tracker = TableTracker()

    def _write(self, deltas: list[TableDelta]) -> None:
        _, rows, width = self._host.shape
        indices: list[int] = []
        values: list[int] = []
        for row, kv_group, start, blocks in deltas:
            # A sequence may own blocks far ahead of its chunk. Growing to reach those resends every table.
            within = blocks[: max(0, width - start)]
            first = (kv_group * rows + row) * width + start
            indices += range(first, first + len(within))
            values += within
        changes = np.array([indices, values], np.int64)
        self._host.reshape(-1)[changes[0]] = changes[1]
        if self._device.type != "cpu":
            on_device = to_device(changes, torch.int64, self._device)
            self.storage.view(-1).index_put_((on_device[0],), on_device[1].int())


def _extent(chunks: Chunks) -> tuple[int, int]:
    """The rows and the width of the smallest tables that hold `chunks`."""
    ends, rows = (chunks.positions + chunks.lengths).tolist(), chunks.table_rows.tolist()
    return max(rows, default=0) + 1, blocks_for(max(ends, default=0))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
