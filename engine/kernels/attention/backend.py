"""The interface of an attention back end, and the layouts in which one may keep keys and values."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch

from engine.execution.kv_cache import KVCache
from engine.kernels.attention.metadata import AttentionMetadata, Bucket, Chunks, IntArray
from engine.kernels.fp8 import narrow
from engine.platforms.device import to_device
from engine.scheduling.blocks import BLOCK_SIZE


@dataclass(frozen=True)
class BlockLayout:
    """The order of one head's values in a block. Blocks cross a link as they lie, so its ends must agree."""

    name: str
    block_size: int
    transposed_keys: bool

    def views(self, storage: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """[2, ..., block_size * head_dim] -> keys and values, each [..., block_size, head_dim]."""
        values = storage[1].unflatten(-1, (self.block_size, -1))
        if self.transposed_keys:
            return storage[0].unflatten(-1, (-1, self.block_size)).mT, values
        return storage[0].unflatten(-1, (self.block_size, -1)), values


# [blocks, heads, tokens, head_dim], which FlashAttention and FlashInfer read. Every GPU back end uses it.
HND = BlockLayout("HND", BLOCK_SIZE, transposed_keys=False)
# The CPU's: one vector load gives the same component of all the keys in a block.
TRANSPOSED_KEYS = BlockLayout("transposed keys", BLOCK_SIZE, transposed_keys=True)


@dataclass(frozen=True)
class AttentionLayer:
    """Where one layer keeps its KV, and how it weighs it."""

    index: int  # In the layer dimension of the cache's storage.
    window: int | None = None  # A token sees this many tokens, itself included.
    group: int = 0  # Its KV group, whose slots and block tables it uses.
    scale: float | None = None  # Multiplies the scores. By default, 1 / sqrt(head_dim).
    soft_cap: float | None = None  # A scaled score s becomes soft_cap * tanh(s / soft_cap).
    sinks: torch.Tensor | None = None  # [heads], float32: a further score in each softmax, with no value.
    chunked: bool = False  # Windows do not slide, but begin at multiples of their size, as in Llama 4.
    kv_scales: tuple[float, float] = (1.0, 1.0)  # Keys and values are stored divided by these, to suit FP8.
    two_way: bool = False  # A tile's tokens also attend to its later ones; see `attend_within_tiles`.

    def scale_for(self, head_dim: int) -> float:
        return head_dim**-0.5 if self.scale is None else self.scale


class AttentionBackend(ABC):
    """Causal attention over a paged KV cache. RoPE and head norms are applied before it is called."""

    name: str
    layout: BlockLayout
    supports_graphs: bool

    @abstractmethod
    def work_list_size(self, bucket: Bucket) -> int:
        """How many int32 `plan` writes. A larger bucket never needs fewer."""

    @abstractmethod
    def plan(self, chunks: Chunks, bucket: Bucket, out: IntArray) -> None:
        """Fills `out`, on the host, with what the kernels must know of the step's real lengths."""

    def eager_metadata(
        self, chunks: Chunks, slots: torch.Tensor, block_tables: torch.Tensor, bucket: Bucket | None = None
    ) -> AttentionMetadata:
        """Plans a step that no graph replays, and copies its work list to the device."""
        bucket = bucket or chunks.bucket()
        work_list = np.empty(self.work_list_size(bucket), np.int32)
        self.plan(chunks, bucket, work_list)
        on_device = to_device(work_list, torch.int32, slots.device)
        return AttentionMetadata(bucket, chunks, on_device, slots, block_tables)

    def write_kv(
        self,
        key: torch.Tensor,  # [tokens, kv_heads, head_dim]
        value: torch.Tensor,  # The same.
        layer: AttentionLayer,
        cache: KVCache,
        metadata: AttentionMetadata,
    ) -> None:
        """Stores the step's keys and values. A caller that knows the layout may fuse this into its RoPE."""
        keys, values = self.layout.views(cache.storage[:, layer.index])
        slots = metadata.slots[layer.group]
        blocks, offsets = slots // self.layout.block_size, slots % self.layout.block_size
        keys[blocks, :, offsets] = narrow(key / layer.kv_scales[0], keys.dtype)
        values[blocks, :, offsets] = narrow(value / layer.kv_scales[1], values.dtype)

    @abstractmethod
    def attend(
        self, query: torch.Tensor, layer: AttentionLayer, cache: KVCache, metadata: AttentionMetadata
    ) -> torch.Tensor:
        """[tokens, heads, head_dim] -> the same, once the step's KV is stored. Padding rows are undefined.

        With latent attention, [tokens, heads, 2 * head_dim] -> [tokens, heads, latent_rank]. A query and a
        token's KV are each two halves, and a half is half of the latent and then half of the rotated key.
        """
