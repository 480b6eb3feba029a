"""Rotates queries and keys, and writes keys and values to the cache, in one pass."""

import torch
import triton
import triton.language as tl

from engine.kernels.interface import AttentionLayer
from engine.scheduling.blocks import BLOCK_SIZE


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


@triton.jit
def _rotate_and_store(
    qkv, rope, slots, keys, values, query_norm, key_norm, eps,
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
    base, within = (slot // BLOCK * KV_HEADS + kv_head) * BLOCK * DIM, slot % BLOCK
    tl.store(keys + base + d * BLOCK + within, key_low, kept)
    tl.store(keys + base + (DIM // 2 + d) * BLOCK + within, key_high, kept)
    value, target = key + KV_HEADS * DIM, values + base + within * DIM + d
    tl.store(target, tl.load(value, kept), kept)
    tl.store(target + DIM // 2, tl.load(value + DIM // 2, kept), kept)


def rotate_and_store(
    qkv: torch.Tensor,  # [tokens, (heads + 2 * kv_heads) * dim]; its queries are rotated in place
    rope: torch.Tensor,  # [tokens, dim]
    slots: torch.Tensor,  # [tokens]
    keys: torch.Tensor,  # [blocks, kv_heads, dim, BLOCK_SIZE]
    values: torch.Tensor,  # [blocks, kv_heads, BLOCK_SIZE, dim]
    layer: AttentionLayer,
) -> None:
    _, kv_heads, dim, _ = keys.shape
    heads, query, key = qkv.shape[1] // dim - 2 * kv_heads, layer.query_norm, layer.key_norm
    norms = (query.weight, key.weight, query.eps) if query and key else (qkv, qkv, 0.0)
    padded = map(triton.next_power_of_2, (heads, kv_heads, dim // 2))
    _rotate_and_store[(len(qkv),)](
        qkv, rope, slots, keys, values, *norms, heads, kv_heads, dim, BLOCK_SIZE, bool(query and key), *padded
    )
