"""Rotates queries and keys, and writes keys and values to the cache, in one pass."""

import torch
import triton
import triton.language as tl

from engine.kernels.attention.backend import HND
from engine.kernels.cuda.fp8 import store_kv
from engine.kernels.interface import HeadNorms


@triton.jit
def _rotated(
    source, inside, rope, weight, eps, DIM: tl.constexpr, HALF_PADDED: tl.constexpr, NORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`source` points at the first halves of some heads: [heads, HALF_PADDED]."""
    d = tl.arange(0, HALF_PADDED)[None, :]
    low = tl.load(source, inside, other=0.0).to(tl.float32)
    high = tl.load(source + DIM // 2, inside, other=0.0).to(tl.float32)
    if NORM:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        low *= scale * tl.load(weight + d, d < DIM // 2, other=0.0).to(tl.float32)
        high *= scale * tl.load(weight + DIM // 2 + d, d < DIM // 2, other=0.0).to(tl.float32)
    cos = tl.load(rope + d, d < DIM // 2, other=0.0)
    sin = tl.load(rope + DIM // 2 + d, d < DIM // 2, other=0.0)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit(do_not_specialize=["slots"])
def _rotate_and_store(
    qkv, rope, slots, keys, values, query_norm, key_norm, eps, key_scale, value_scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, NORM: tl.constexpr,
    HEADS_PADDED: tl.constexpr, KV_PADDED: tl.constexpr, HALF_PADDED: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row, angles = qkv + token * (HEADS + 2 * KV_HEADS) * DIM, rope + token * DIM
    d = tl.arange(0, HALF_PADDED)[None, :]

    head = tl.arange(0, HEADS_PADDED)[:, None]
    query, inside = row + head * DIM + d, (head < HEADS) & (d < DIM // 2)
    low, high = _rotated(query, inside, angles, query_norm, eps, DIM, HALF_PADDED, NORM)
    tl.debug_barrier()  # Several threads may hold one value, and all must read it before any writes.
    tl.store(query, low, inside)
    tl.store(query + DIM // 2, high, inside)

    kv_head = tl.arange(0, KV_PADDED)[:, None]
    key, kept = row + (HEADS + kv_head) * DIM + d, (kv_head < KV_HEADS) & (d < DIM // 2)
    key_low, key_high = _rotated(key, kept, angles, key_norm, eps, DIM, HALF_PADDED, NORM)
    slot = tl.load(slots + token)
    stored = ((slot // BLOCK * KV_HEADS + kv_head) * BLOCK + slot % BLOCK) * DIM + d
    store_kv(keys + stored, key_low, kept, key_scale)
    store_kv(keys + stored + DIM // 2, key_high, kept, key_scale)
    value = key + KV_HEADS * DIM
    store_kv(values + stored, tl.load(value, kept), kept, value_scale)
    store_kv(values + stored + DIM // 2, tl.load(value + DIM // 2, kept), kept, value_scale)


def rotate_and_store(
    qkv: torch.Tensor,  # [tokens, (heads + 2 * kv_heads) * dim]; its queries are rotated in place
    rope: torch.Tensor,  # [tokens, dim]
    slots: torch.Tensor,  # [tokens]
    keys: torch.Tensor,  # [blocks, kv_heads, block_size * dim]
    values: torch.Tensor,  # The same.
    head_norms: HeadNorms | None,
    kv_scales: tuple[float, float],  # For FP8.
) -> None:
    kv_heads, dim = keys.shape[1], rope.shape[1]
    heads = qkv.shape[1] // dim - 2 * kv_heads
    if head_norms:
        norms = (head_norms.query.weight, head_norms.key.weight, head_norms.query.eps)
    else:
        norms = (qkv, qkv, 0.0)  # Never read.
    _rotate_and_store[(len(qkv),)](
        qkv, rope, slots, keys, values, *norms, *kv_scales,
        HEADS=heads, KV_HEADS=kv_heads, DIM=dim, BLOCK=HND.block_size, NORM=head_norms is not None,
        HEADS_PADDED=triton.next_power_of_2(heads), KV_PADDED=triton.next_power_of_2(kv_heads),
        HALF_PADDED=triton.next_power_of_2(dim // 2),
    )  # fmt: skip
