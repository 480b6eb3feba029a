"""Gathers scattered blocks into contiguous pieces for the wire, and scatters them again."""

from collections.abc import Callable

import torch

from kvtransfer.protocol import Transfer

PIECE_BYTES = 16 << 20  # The staging memory of one link, however long the prompt.
_BLOCKS = 2  # The dimension of the cache's storage that counts blocks.


def staging_bytes(block_bytes: int) -> int:
    return max(1, PIECE_BYTES // block_bytes) * block_bytes


class Packer:
    def __init__(self, storage: torch.Tensor) -> None:
        self._storage = storage
        block = storage.select(_BLOCKS, 0)
        self.block_bytes, self._block_values = block.nbytes, block.numel()
        self._piece_blocks = staging_bytes(block.nbytes) // block.nbytes
        self._staging = storage.new_empty(self._piece_blocks * block.numel())

    def send(self, transfer: Transfer, move: Callable[[torch.Tensor], None]) -> None:
        for start in range(0, transfer.block_count, self._piece_blocks):
            piece = self._piece(transfer, start)
            move(torch.index_select(self._storage, _BLOCKS, self._ids(transfer, start), out=piece))

    def receive(self, transfer: Transfer, move: Callable[[torch.Tensor], None]) -> None:
        for start in range(0, transfer.block_count, self._piece_blocks):
            piece = self._piece(transfer, start)
            move(piece)
            if transfer.blocks is not None:
                self._storage.index_copy_(_BLOCKS, self._ids(transfer, start), piece)

    def _piece(self, transfer: Transfer, start: int) -> torch.Tensor:
        shape = list(self._storage.shape)
        shape[_BLOCKS] = min(self._piece_blocks, transfer.block_count - start)
        return self._staging[: shape[_BLOCKS] * self._block_values].view(shape)

    def _ids(self, transfer: Transfer, start: int) -> torch.Tensor:
        blocks = (transfer.blocks or ())[start : start + self._piece_blocks]
        return torch.tensor(blocks, device=self._storage.device)
