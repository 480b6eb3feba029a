"""What an attention back end is told about a step. It is the same for every layer."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

IntArray = npt.NDArray[np.signedinteger[Any]]


@dataclass(frozen=True)
class Bucket:
    """Upper bounds on a step. Launch grids follow these, so one CUDA graph serves every step within them."""

    tokens: int
    chunks: int
    max_query_len: int  # The most tokens in one chunk: 1 if every chunk is a decode.


@dataclass(frozen=True)
class Chunks:
    """A step's chunks in batch order, on the host. Padding tokens follow them, and are in no chunk."""

    positions: IntArray  # Of each chunk's first token.
    lengths: IntArray
    table_rows: IntArray  # Each chunk's row of the block tables.

    def bucket(self) -> Bucket:
        """The smallest bucket that holds these chunks."""
        return Bucket(int(self.lengths.sum()), len(self.lengths), int(self.lengths.max(initial=1)))

    def as_lists(self) -> list[tuple[int, int, int]]:
        """(position, length, table row) for each chunk."""
        columns = (self.positions.tolist(), self.lengths.tolist(), self.table_rows.tolist())
        return list(zip(*columns, strict=True))


class TileSpan(NamedTuple):
    """The tokens of one chunk that stand for one tile of an image."""

    row: int  # Of the first, in the batch.
    position: int
    tokens: int
    table_row: int


@dataclass(frozen=True)
class AttentionMetadata:
    """A back end that supports graphs reads `bucket` and the tensors at launch, and never `chunks`."""

    bucket: Bucket
    chunks: Chunks
    work_list: torch.Tensor  # int32, as the back end's `plan` filled it
    slots: torch.Tensor  # [KV groups, tokens], int64: block * block size + offset, where a token's KV goes
    block_tables: torch.Tensor  # [KV groups, rows, width], int32
    tile_spans: tuple[TileSpan, ...] = ()  # A step that has any is never a graph's.
