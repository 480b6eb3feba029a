"""Attention in plain torch, on any device and in any layout. The other back ends are checked against it."""

from functools import partial

import torch
from torch.nn import functional

from engine.execution.kv_cache import KVCache
from engine.kernels.attention.backend import AttentionBackend, AttentionLayer, BlockLayout
from engine.kernels.attention.metadata import AttentionMetadata, Bucket, Chunks, IntArray
from engine.kernels.fp8 import widen

_QUERY_TOKENS = 256  # Queries attend this many at a time, which bounds the score matrix.


class ReferenceAttention(AttentionBackend):
    name = "reference"
    supports_graphs = False

    def __init__(self, layout: BlockLayout) -> None:
        self.layout = layout

    def work_list_size(self, bucket: Bucket) -> int:
        return 0

    def plan(self, chunks: Chunks, bucket: Bucket, out: IntArray) -> None:
        """There is no work list: `attend` reads the lengths on the host."""

    def attend(
        self, query: torch.Tensor, layer: AttentionLayer, cache: KVCache, metadata: AttentionMetadata
    ) -> torch.Tensor:
        keys, values = self.layout.views(cache.storage[:, layer.index])
        tables = metadata.block_tables[layer.group]
        rank = cache.spec.latent_rank
        attend = partial(_attend, latent_rank=rank) if rank else _attend
        out, first_token = query.new_zeros(*query.shape[:2], rank or query.shape[2]), 0
        for position, length, table_row in metadata.chunks.as_lists():
            for start in range(0, length, _QUERY_TOKENS):
                rows = slice(first_token + start, first_token + min(start + _QUERY_TOKENS, length))
                out[rows] = attend(query[rows], position + start, tables[table_row], keys, values, layer)
            first_token += length
        return out


def attend_within_tiles(
    query: torch.Tensor,  # [tokens, heads, head_dim], after RoPE
    out: torch.Tensor,  # [tokens, heads * head_dim], from causal attention
    layer: AttentionLayer,
    layout: BlockLayout,
    cache: KVCache,
    metadata: AttentionMetadata,
) -> torch.Tensor:
    """In a two-way layer, computes the rows of tiles again. They are few, so no kernel needs such a mask."""
    for row, position, tokens, table_row in metadata.tile_spans if layer.two_way else ():
        keys, values = layout.views(cache.storage[:, layer.index])
        rows, table = slice(row, row + tokens), metadata.block_tables[layer.group, table_row]
        out[rows] = _attend(query[rows], position, table, keys, values, layer, causal=False).flatten(1)
    return out


def _attend(
    query: torch.Tensor,  # [tokens, heads, head_dim], of one sequence from `position` on
    position: int,
    table: torch.Tensor,
    keys: torch.Tensor,  # [blocks, kv_heads, block_size, head_dim]
    values: torch.Tensor,
    layer: AttentionLayer,
    latent_rank: int = 0,
    causal: bool = True,
) -> torch.Tensor:
    block_size, end = keys.shape[2], position + len(query)
    window = layer.window or end
    context = torch.arange(max(0, position - window + 1), end, device=query.device)
    blocks, offsets = table[context // block_size].long(), context % block_size
    positions = torch.arange(position, end, device=query.device)[:, None]
    first_seen = positions // window * window if layer.chunked else positions - window + 1
    visible = (context >= first_seen) & (context <= positions) if causal else context >= first_seen
    by_token = (query, keys[blocks, :, offsets], values[blocks, :, offsets])
    q, k, v = (widen(each, query.dtype).transpose(0, 1) for each in by_token)
    if layer.kv_scales != (1, 1):
        k, v = k * layer.kv_scales[0], v * layer.kv_scales[1]
    if latent_rank:
        k, v = torch.cat((k, v), -1), torch.cat((k[..., : latent_rank // 2], v[..., : latent_rank // 2]), -1)
    if layer.soft_cap is None and layer.sinks is None and not latent_rank:
        out = functional.scaled_dot_product_attention(
            q[None], k[None], v[None], visible, scale=layer.scale, enable_gqa=True
        )[0]
    else:
        out = _explicit_attention(q.float(), k.float(), v.float(), visible, layer)
    return out.transpose(0, 1)


def _explicit_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: torch.Tensor, layer: AttentionLayer
) -> torch.Tensor:
    """For what torch's fused operator lacks. Each of q, k and v is [its heads, its tokens, head_dim]."""
    if len(k) > 1:
        k, v = (each.repeat_interleave(len(q) // len(each), dim=0) for each in (k, v))
    scores = q @ k.mT * layer.scale_for(q.shape[-1])
    if layer.soft_cap is not None:
        scores = layer.soft_cap * torch.tanh(scores / layer.soft_cap)
    scores = scores.masked_fill(~visible, -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if layer.sinks is not None:
        log_total = torch.logaddexp(log_total, layer.sinks[:, None, None])
    return (scores - log_total).exp() @ v
