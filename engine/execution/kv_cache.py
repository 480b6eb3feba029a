"""The memory behind the block pool."""

import math

import torch

from engine.kernels.fp8 import FP8
from engine.models.spec import ModelSpec
from engine.platforms import host
from engine.scheduling.blocks import BLOCK_SIZE


def block_bytes(spec: ModelSpec, dtype: torch.dtype) -> int:
    return spec.block_values * spec.kv_value_bytes(dtype.itemsize)


def _storage_shape(spec: ModelSpec, blocks: int) -> tuple[int, ...]:
    return (2, spec.kv_layout.layers_per_block, blocks, spec.kv_heads, BLOCK_SIZE * spec.head_dim)


class KVCache:
    """`storage` is [keys and values, layers, blocks, kv_heads, one head's part of a block].

    The order within that last dimension is the attention back end's: see its `layout`.
    """

    def __init__(self, spec: ModelSpec, blocks: int, dtype: torch.dtype, device: torch.device) -> None:
        """`dtype` is the model's, which the cache has too unless the spec asks for FP8."""
        self.dtype = dtype
        dtype = FP8 if spec.fp8_kv else dtype
        self.spec = spec
        self.spare_block = blocks  # No sequence owns it, so padding may write to it.
        self.state_blocks = spec.state_blocks(dtype.itemsize)
        shape = _storage_shape(spec, blocks + 1)
        if device.type == "cpu":
            memory = torch.from_numpy(host.allocate(math.prod(shape) * dtype.itemsize))
            self.storage = memory.view(dtype).view(shape)
        else:
            self.storage = torch.empty(shape, dtype=dtype, device=device)
