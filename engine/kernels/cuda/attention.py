"""The Triton attention back end: paged, for a step's decodes and prefill chunks.

A program runs one task of the work list for one KV head. The rows of its tile are that head's query heads,
for each of the task's tokens, so keys and values are read once for all of them. All lengths come from the
work list, on the device.

With latent attention all query heads share one KV head. They are too many for a tile, so they are cut into
groups, which the kernel treats as KV heads that lie at the same address.
"""

import math

import torch
import triton
import triton.language as tl

from engine.execution.kv_cache import KVCache
from engine.kernels.attention import work_list
from engine.kernels.attention.backend import HND, AttentionBackend, AttentionLayer
from engine.kernels.attention.metadata import AttentionMetadata, Bucket, Chunks, IntArray
from engine.kernels.attention.work_list import WorkPlanner
from engine.kernels.cuda.fp8 import load_kv
from engine.kernels.cuda.tiles import Architecture, Tile, attention_tiles
from engine.models.spec import ModelSpec

_NO_WINDOW = 1 << 30
_LATENT_GROUP = 16  # The most query heads in a tile of latent attention.
_MERGES_AT_ONCE = 64  # Programs for each head. They take further merges in turn.
_LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are kept in base 2, since exp2 is one instruction.
_TASK_FIELDS = tl.constexpr(len(work_list.TASK_FIELDS))
_MERGE_FIELDS = tl.constexpr(len(work_list.MERGE_FIELDS))


@triton.jit
def _in_halves(d, SIZE: tl.constexpr, half_stride):
    """The offsets of components `d` of a vector whose second half lies `half_stride` after its first."""
    return d % (SIZE // 2) + (d // (SIZE // 2)).to(tl.int64) * half_stride


@triton.jit
def _first_seen(position, window, CHUNKED: tl.constexpr):
    return position // window * window if CHUNKED else tl.maximum(position - window + 1, 0)


@triton.jit
def _add_span(
    state, query, rope_query, keys, values, half_stride, table, start, end, positions, window,
    scale, soft_cap, BLOCK_VALUES: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr, BLOCK: tl.constexpr,
    SPAN: tl.constexpr, SOFT_CAP: tl.constexpr, CHUNKED: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Adds the SPAN tokens of context from block `start` on to an online softmax."""
    max_score, total, sums = state
    columns, d = tl.arange(0, SPAN), tl.arange(0, query.shape[1])
    context = start * BLOCK + columns
    inside = (d < DIM)[None, :]
    if MASKED:  # Slots past the end hold another request's leftovers, which may be NaN.
        block = tl.load(table + start + columns // BLOCK, context < end, other=0)
        inside &= (context < end)[:, None]
    else:
        block = tl.load(table + start + columns // BLOCK)
    if ROPE:
        tokens = (block.to(tl.int64) * BLOCK_VALUES + columns % BLOCK * ((DIM + ROPE) // 2))[:, None]
        key = load_kv(keys + tokens + _in_halves(d, DIM, half_stride)[None, :], inside, query)
        r = tl.arange(0, rope_query.shape[1])
        rope_inside = (r < ROPE)[None, :]
        if MASKED:
            rope_inside &= (context < end)[:, None]
        rope_offsets = tokens + DIM // 2 + _in_halves(r, ROPE, half_stride)[None, :]
        rope_key = load_kv(keys + rope_offsets, rope_inside, query)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        scores = tl.dot(rope_query, tl.trans(rope_key), scores, input_precision="ieee")
    else:
        offsets = (block.to(tl.int64) * BLOCK_VALUES + columns % BLOCK * DIM)[:, None] + d[None, :]
        key = load_kv(keys + offsets, inside, query)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
    if SOFT_CAP:  # tanh(x) is 2 sigmoid(2x) - 1.
        scores = (2 * tl.sigmoid(scores * (2 * scale / soft_cap)) - 1) * (soft_cap * _LOG2_E)
    else:
        scores *= scale * _LOG2_E
    if MASKED:
        distance = positions[:, None] - context[None, :]
        reach = positions[:, None] % window + 1 if CHUNKED else window
        scores = tl.where((distance >= 0) & (distance < reach), scores, float("-inf"))
    new_max = tl.maximum(max_score, tl.max(scores, 1))
    weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(max_score - new_max)
    value = key if ROPE else load_kv(values + offsets, inside, query)
    sums = tl.dot(weights.to(value.dtype), value, sums * rescale[:, None], input_precision="ieee")
    return new_max, total * rescale + tl.sum(weights, 1), sums


@triton.jit(do_not_specialize=["tables", "work", "sinks", "first_task", "table_stride", "window"])
def _attend(
    queries, keys, values, tables, work, sinks, out, partials, log_totals,
    first_task, table_stride, query_stride, half_stride: tl.int64, window, scale, soft_cap, value_scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, DIM_PADDED: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, SOFT_CAP: tl.constexpr, SINKS: tl.constexpr,
    CHUNKED: tl.constexpr, ROPE: tl.constexpr, ROPE_PADDED: tl.constexpr,
) -> None:  # fmt: skip
    task = work + first_task + tl.program_id(0) // KV_HEADS * _TASK_FIELDS
    tokens = tl.load(task)
    if tokens == 0:
        return
    first_token, position = tl.load(task + 1).to(tl.int64), tl.load(task + 2)
    table = tables + tl.load(task + 3).to(tl.int64) * table_stride
    split, splits = tl.load(task + 4), tl.load(task + 5)
    kv_head = tl.program_id(0) % KV_HEADS
    BLOCK_VALUES: tl.constexpr = BLOCK * (DIM + ROPE) // 2 if ROPE else KV_HEADS * BLOCK * DIM

    rows, d = tl.arange(0, ROWS), tl.arange(0, DIM_PADDED)
    token, head = rows // GROUP, kv_head * GROUP + rows % GROUP
    live = (token < tokens)[:, None] & (d < DIM)[None, :]
    queries += ((first_token + token) * query_stride + head * (DIM + ROPE))[:, None]
    if ROPE:
        query = tl.load(queries + _in_halves(d, DIM, (DIM + ROPE) // 2)[None, :], live, other=0.0)
        r = tl.arange(0, ROPE_PADDED)
        rope_offsets = DIM // 2 + _in_halves(r, ROPE, (DIM + ROPE) // 2)[None, :]
        rope_query = tl.load(
            queries + rope_offsets, (token < tokens)[:, None] & (r < ROPE)[None, :], other=0.0
        )
    else:
        query = tl.load(queries + d[None, :], live, other=0.0)
        rope_query = query  # Never read.
        keys += kv_head * (BLOCK * DIM)
        values += kv_head * (BLOCK * DIM)

    # Spans are counted from the first block that the first token sees. This split has [first, last), and
    # every token sees all of [clear_from, clear_to): those are below the diagonal and inside the window.
    end = position + tokens
    first_block = _first_seen(position, window, CHUNKED) // BLOCK
    origin = first_block * BLOCK
    spans = tl.cdiv(end - origin, SPAN)
    first, last = spans * split // splits, spans * (split + 1) // splits
    seen_by_all = _first_seen(end - 1, window, CHUNKED)
    clear_from = tl.minimum(tl.maximum(tl.cdiv(seen_by_all - origin, SPAN), first), last)
    clear_to = tl.minimum(tl.maximum((position + 1 - origin) // SPAN, clear_from), last)

    max_score, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if SINKS:  # The first split counts the sink. A sink of -inf leaves no trace after the first real score.
        max_score = tl.where(split == 0, tl.maximum(tl.load(sinks + head) * _LOG2_E, -1e30), max_score)
        total += (split == 0).to(tl.float32)
    state = (max_score, total, tl.zeros([ROWS, DIM_PADDED], tl.float32))
    for span in range(clear_from, clear_to):
        state = _add_span(
            state, query, rope_query, keys, values, half_stride, table, first_block + span * (SPAN // BLOCK),
            end, position + token, window, scale, soft_cap,
            BLOCK_VALUES, DIM, ROPE, BLOCK, SPAN, SOFT_CAP, CHUNKED, False,
        )  # fmt: skip
    clear = clear_to - clear_from
    for index in tl.range(first, last - clear, num_stages=1):  # The few spans on either side of those.
        edge = tl.where(index < clear_from, index, index + clear)
        state = _add_span(
            state, query, rope_query, keys, values, half_stride, table, first_block + edge * (SPAN // BLOCK),
            end, position + token, window, scale, soft_cap,
            BLOCK_VALUES, DIM, ROPE, BLOCK, SPAN, SOFT_CAP, CHUNKED, True,
        )  # fmt: skip

    max_score, total, sums = state
    total = tl.maximum(total, 1e-30)  # A split may have had nothing to read.
    result = sums / total[:, None] * value_scale
    if splits == 1:
        out_row = (first_token + token) * (GROUP * KV_HEADS) + head
        tl.store(out + (out_row * DIM)[:, None] + d[None, :], result, live)
    else:
        partial = (tl.load(task + 6) + token) * (GROUP * KV_HEADS) + head
        tl.store(log_totals + partial, max_score + tl.log2(total), token < tokens)
        tl.store(partials + (partial * DIM)[:, None] + d[None, :], result, live)


@triton.jit(do_not_specialize=["work", "merge_offset"])
def _merge(
    partials, log_totals, work, out, merge_offset,
    HEADS: tl.constexpr, DIM: tl.constexpr, DIM_PADDED: tl.constexpr, SPLITS_AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """Averages a token's partial results, each weighted by its split's share of the softmax."""
    head, d = tl.program_id(1), tl.arange(0, DIM_PADDED)
    for index in range(tl.program_id(0), tl.load(work + merge_offset), tl.num_programs(0)):
        merge = work + merge_offset + 1 + index * _MERGE_FIELDS
        first_partial, stride, splits = tl.load(merge + 1), tl.load(merge + 2), tl.load(merge + 3)
        max_log, total = tl.full([1], -1e30, tl.float32), tl.zeros([1], tl.float32)
        sums = tl.zeros([DIM_PADDED], tl.float32)
        for start in range(0, splits, SPLITS_AT_ONCE):
            split = start + tl.arange(0, SPLITS_AT_ONCE)
            partial = (first_partial + split * stride) * HEADS + head
            logs = tl.load(log_totals + partial, split < splits, other=float("-inf"))
            inside = (split < splits)[:, None] & (d < DIM)[None, :]
            results = tl.load(partials + (partial * DIM)[:, None] + d[None, :], inside, other=0.0)
            new_max = tl.maximum(max_log, tl.max(logs))
            weights, rescale = tl.exp2(logs - new_max), tl.exp2(max_log - new_max)
            sums = sums * rescale + tl.sum(results * weights[:, None], 0)
            total = total * rescale + tl.sum(weights)
            max_log = new_max
        tl.store(out + (tl.load(merge).to(tl.int64) * HEADS + head) * DIM + d, sums / total, d < DIM)


class TritonAttention(AttentionBackend):
    name = "Triton"
    layout = HND
    supports_graphs = True

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, architecture: Architecture) -> None:
        self._kv_heads, self._group = spec.kv_heads, spec.heads // spec.kv_heads
        self._dim, self._rope_dim = spec.head_dim, 0
        if spec.latent_rank:
            self._group = max(size for size in range(1, _LATENT_GROUP + 1) if spec.heads % size == 0)
            self._kv_heads = spec.heads // self._group
            self._dim, self._rope_dim = spec.latent_rank, 2 * spec.head_dim - spec.latent_rank
        self._dim_padded = _padded(self._dim)
        self._decode_tile, self._prefill_tile = attention_tiles(
            architecture, self._group, self._dim_padded, dtype
        )
        self.planner = WorkPlanner(
            tile_tokens=self._prefill_tile.rows // self._group,
            tasks_to_fill=triton.cdiv(2 * architecture.multiprocessors, self._kv_heads),
            window=spec.sliding_window,
        )

    def work_list_size(self, bucket: Bucket) -> int:
        return self.planner.capacity(bucket).size

    def plan(self, chunks: Chunks, bucket: Bucket, out: IntArray) -> None:
        self.planner.plan(chunks, bucket, out)

    def attend(
        self, query: torch.Tensor, layer: AttentionLayer, cache: KVCache, metadata: AttentionMetadata
    ) -> torch.Tensor:
        (tokens, heads, query_dim), dim = query.shape, self._dim
        capacity = self.planner.capacity(metadata.bucket)
        keys, values = cache.storage[:, layer.index]
        tables, work = metadata.block_tables[layer.group], metadata.work_list
        half_stride = cache.storage.stride(0) if self._rope_dim else 0
        longest_context = tables.shape[1] * self.layout.block_size
        scale = float(layer.scale_for(query_dim)) * layer.kv_scales[0]
        out = query.new_empty(tokens, heads, dim)
        partials = query.new_empty(capacity.partials, heads, dim, dtype=torch.float32)
        log_totals = partials.new_empty(capacity.partials, heads)

        def launch(tile: Tile, first_task: int, tasks: int) -> None:
            _attend[(tasks * self._kv_heads,)](
                query, keys, values, tables, work, log_totals if layer.sinks is None else layer.sinks,
                out, partials, log_totals, first_task, tables.stride(0), query.stride(0), half_stride,
                layer.window or _NO_WINDOW, scale, float(layer.soft_cap or 0), layer.kv_scales[1],
                GROUP=self._group, KV_HEADS=self._kv_heads, DIM=dim, DIM_PADDED=self._dim_padded,
                BLOCK=self.layout.block_size, ROWS=tile.rows, SPAN=tile.span,
                SOFT_CAP=layer.soft_cap is not None, SINKS=layer.sinks is not None, CHUNKED=layer.chunked,
                ROPE=self._rope_dim, ROPE_PADDED=_padded(self._rope_dim),
                num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip

        # Narrow block tables bound the splits, and so spare programs that could have no task.
        if capacity.prefill_tasks:
            splits = triton.cdiv(longest_context, work_list.PREFILL_SPLIT_TOKENS)
            tasks = min(capacity.prefill_tasks, capacity.prefill_tiles * splits)
            launch(self._prefill_tile, capacity.prefill_offset, tasks)
        splits = triton.cdiv(longest_context, work_list.DECODE_SPLIT_TOKENS)
        launch(self._decode_tile, 0, min(capacity.decode_tasks, capacity.decode_tiles * splits))
        if splits > 1:
            _merge[(min(capacity.merges, _MERGES_AT_ONCE), heads)](
                partials, log_totals, work, out, capacity.merge_offset,
                HEADS=heads, DIM=dim, DIM_PADDED=self._dim_padded, SPLITS_AT_ONCE=32,
            )  # fmt: skip
        return out


def _padded(dim: int) -> int:
    """To a size that `tl.dot` takes."""
    return max(16, int(triton.next_power_of_2(dim)))
