"""Paged attention that reads the KV blocks where they lie.

The query heads that share a KV head are the rows of a tile, so a block is read once for all of
them. A context is cut into segments, which are merged in order, and within one the softmax is carried from
span to span. Both start at fixed positions. So a token's result depends neither on how its prompt was cut
into chunks, nor on whether several threads shared its segments.
"""

from typing import Any

import numpy as np

from engine.kernels.cpu import simd, team
from engine.kernels.cpu.attention_span import BLOCK_SIZE, SCORES, SPAN, attend_any_span, first_seen
from engine.kernels.cpu.jit import allocator, routine
from engine.kernels.cpu.launch import team_kernel
from engine.kernels.cpu.norm import normalize
from engine.kernels.cpu.simd import Array
from engine.kernels.cpu.tiles import PANEL_WIDTH, TILE_ROWS

TASK_TOKENS = 48  # Query tokens that share one pass over the context.
_HALF_VECTOR = BLOCK_SIZE // 2
_SEGMENT = 4 * SPAN
_MOST_SPLIT_TOKENS = 16  # A step with more has enough tasks without sharing out their segments.
_STORED_AT_ONCE = 8

# What is the same for every layer:
#   rope      [tokens, dim]: cosines, then sines
#   slots     [KV groups, tokens]
#   tables    [KV groups, rows, blocks]
#   tasks     [tasks, 4]: table row, first row of `qkv`, tokens, position of the first
#   keys      [layers, blocks, kv_heads, dim, BLOCK_SIZE]
#   values    [layers, blocks, kv_heads, BLOCK_SIZE, dim]
#   partials  of `partials_shape`
Step = tuple[Array, Array, Array, Array, Array, Array, Array]
# The window, the scale, the soft cap or 0, any sinks, and what stored keys and values are multiplied by.
Weighing = tuple[int, float, float, Array, float, float]
Sums = tuple[Array, Array]  # For each row: its weighted values, and the state of its softmax.
Scratch = tuple[Array, Array, Sums, Sums]  # A thread's queries and scores, a segment's sums, and merged ones.


@routine
def _rotate_and_store(
    qkv: Array,
    token: int,
    rope: Array,
    slot: int,
    keys: Array,
    values: Array,
    head_norms: Array,
    eps: float,
    weighing: Weighing,
) -> None:
    """Rotates one token's queries and keys in place, and writes its keys and values to `slot`."""
    kv_heads, dim = keys.shape[1], keys.shape[2]
    heads, half = qkv.shape[1] // dim - 2 * kv_heads, dim // 2
    like = simd.broadcast(0.0, _HALF_VECTOR)
    for head in range(heads + kv_heads):
        start = token * qkv.shape[1] + head * dim
        if head_norms.size:
            normalize(qkv, start, head_norms[0 if head < heads else 1], eps, qkv)
        for d in range(0, half, _HALF_VECTOR):
            cos, sin = simd.load(rope, d, like), simd.load(rope, half + d, like)
            low, high = simd.load(qkv, start + d, like), simd.load(qkv, start + half + d, like)
            simd.store(qkv, start + d, low * cos - high * sin)
            simd.store(qkv, start + half + d, high * cos + low * sin)
    per_key, per_value = np.float32(1 / weighing[4]), np.float32(1 / weighing[5])
    for head in range(kv_heads):
        base, within = (slot // BLOCK_SIZE * kv_heads + head) * BLOCK_SIZE * dim, slot % BLOCK_SIZE
        key, value = (heads + head) * dim, (heads + kv_heads + head) * dim
        for d in range(dim):
            simd.store_one(keys, base + d * BLOCK_SIZE + within, qkv[token, key + d] * per_key)
        for d in range(0, dim, _HALF_VECTOR):
            vector = simd.load(qkv, token * qkv.shape[1] + value + d, like)
            simd.store(values, base + within * dim + d, vector * per_value)


@routine
def _segments(task: Array, window: int) -> range:
    """The first positions of those that the task's tokens see."""
    return range(max(0, first_seen(task[3], window)) // _SEGMENT * _SEGMENT, task[3] + task[2], _SEGMENT)


@routine
def _load_queries(
    qkv: Array, task: Array, head: int, group: int, dim: int, scale: float, queries: Array
) -> None:
    like = simd.broadcast(0.0, BLOCK_SIZE)
    for row in range(task[2] * group):
        source = (task[1] + row // group) * qkv.shape[1] + (head * group + row % group) * dim
        for d in range(0, dim, BLOCK_SIZE):
            simd.store(queries[row], d, simd.load(qkv, source + d, like) * scale)


@routine
def _clear(state: Sums, rows: int) -> None:
    sums, softmax = state
    for row in range(rows):
        for d in range(0, sums.shape[1], BLOCK_SIZE):
            simd.store(sums[row], d, simd.broadcast(0.0, BLOCK_SIZE))
        softmax[row, 0], softmax[row, 1] = -1e30, 0.0


@routine
def _attend_segment(
    keys: Array,
    values: Array,
    table: Array,
    task: Array,
    head: int,
    group: int,
    segment: int,
    weighing: Weighing,
    scratch: Scratch,
    state: Sums,
) -> None:
    rows, position, window, soft_cap = task[2] * group, task[3], weighing[0], weighing[2]
    _clear(state, rows)
    first = max(segment, first_seen(position, window) // SPAN * SPAN)
    for span in range(first, min(segment + _SEGMENT, position + task[2]), SPAN):
        for row in range(0, rows, TILE_ROWS):
            attend_any_span(
                rows - row, scratch[0], state[0], state[1], scratch[1], keys, values, table,
                head, row, group, position, span, window, soft_cap,
            )  # fmt: skip


@routine
def _begin_merge(merged: Sums, rows: int, head: int, group: int, sinks: Array) -> None:
    _clear(merged, rows)
    for row in range(rows if sinks.size else 0):
        merged[1][row, 0], merged[1][row, 1] = max(-1e30, sinks[head * group + row % group]), 1.0


@routine
def _merge(merged: Sums, state: Sums, rows: int) -> None:
    like = simd.broadcast(0.0, BLOCK_SIZE)
    for row in range(rows):
        old, new = merged[1][row], state[1][row]
        top = max(old[0], new[0])
        old_factor = simd.lane(simd.exp(simd.broadcast(old[0] - top, 1)), 0)
        new_factor = simd.lane(simd.exp(simd.broadcast(new[0] - top, 1)), 0)
        old[0], old[1] = top, old[1] * old_factor + new[1] * new_factor
        for d in range(0, merged[0].shape[1], BLOCK_SIZE):
            added = simd.load(state[0][row], d, like) * new_factor
            simd.store(merged[0][row], d, simd.fma(simd.load(merged[0][row], d, like), old_factor, added))


@routine
def _write(merged: Sums, task: Array, head: int, group: int, dim: int, scale: float, out: Array) -> None:
    like = simd.broadcast(0.0, BLOCK_SIZE)
    for row in range(task[2] * group):
        target = (task[1] + row // group) * out.shape[1] + (head * group + row % group) * dim
        for d in range(0, dim, BLOCK_SIZE):
            simd.store(out, target + d, simd.load(merged[0][row], d, like) / merged[1][row, 1] * scale)


@routine
def _partial(memory: Array, wide: int) -> Sums:
    rows = len(memory) // (wide + BLOCK_SIZE)
    at = simd.address(memory)
    return simd.array_at(at, (rows, wide), memory), simd.array_at(at + 4 * rows * wide, (rows, 3), memory)


def partials_shape(
    chunks: list[tuple[int, int, int]], heads: int, kv_heads: int, dim: int
) -> tuple[int, ...]:
    """Of the room for each segment's sums, by task and KV head. Empty unless threads are to share them."""
    segments = -(-max(position + tokens for position, tokens, _ in chunks) // _SEGMENT)
    lengths = [tokens for _, tokens, _ in chunks]
    if segments == 1 or sum(lengths) > _MOST_SPLIT_TOKENS:
        return (0, 0, 0)
    wide = -(-dim // PANEL_WIDTH) * PANEL_WIDTH
    return (len(chunks) * kv_heads, segments, max(lengths) * heads // kv_heads * (wide + BLOCK_SIZE))


@allocator
def new_scratch(step: Step, heads: int) -> Scratch:
    tokens, all_keys = len(step[0]), step[4]
    rows = min(tokens, TASK_TOKENS) * heads // all_keys.shape[2]
    wide = -(-all_keys.shape[3] // PANEL_WIDTH) * PANEL_WIDTH
    own, merged = (_aligned(rows, wide), _aligned(rows, 3)), (_aligned(rows, wide), _aligned(rows, 3))
    return _aligned(rows, wide), _aligned(TILE_ROWS, SCORES), own, merged


@allocator
def _aligned(rows: int, columns: int) -> Array:
    """On a cache line, so that no vector straddles two."""
    memory = np.empty(rows * columns + 16, np.float32)
    start = -simd.address(memory) // 4 % 16
    return memory[start : start + rows * columns].reshape(rows, columns)


@routine
def attend(
    thread: team.TeamThread,
    qkv: Array,  # [tokens, (heads + 2 * kv_heads) * dim], overwritten
    layer: int,
    kv_group: int,
    head_norms: Array,  # [2, dim] for queries and keys, or empty
    eps: float,
    weighing: Weighing,
    out: Array,  # [tokens, heads * dim]
    scratch: Scratch,
    step: Step,
) -> None:
    rope, all_slots, all_tables, tasks, all_keys, all_values, partials = step
    slots, tables = all_slots[kv_group], all_tables[kv_group]
    keys, values, kv_heads = all_keys[layer], all_values[layer], all_keys.shape[2]
    while team.take(thread, -(-len(qkv) // _STORED_AT_ONCE), team.size(thread)):
        first = team.taken(thread) * _STORED_AT_ONCE
        for row in range(first, min(first + _STORED_AT_ONCE, len(qkv))):
            _rotate_and_store(qkv, row, rope[row], slots[row], keys, values, head_norms, eps, weighing)
    window, scale, _, sinks, key_scale, value_scale = weighing
    queries, _, own, merged = scratch
    dim, wide, segments = keys.shape[2], queries.shape[1], partials.shape[1]
    group = out.shape[1] // dim // kv_heads
    while team.take(thread, len(partials) * segments, team.size(thread)):
        index, segment = divmod(team.taken(thread), segments)
        task, head = tasks[index // kv_heads], index % kv_heads
        seen = _segments(task, window)
        if seen.start <= segment * _SEGMENT < seen.stop:
            _load_queries(qkv, task, head, group, dim, scale * key_scale, queries)
            state = _partial(partials[index, segment], wide)
            _attend_segment(
                keys, values, tables[task[0]], task, head, group, segment * _SEGMENT, weighing, scratch, state
            )
    while team.take(thread, len(tasks) * kv_heads, 1):
        index = team.taken(thread)
        task, head = tasks[index // kv_heads], index % kv_heads
        _load_queries(qkv, task, head, group, dim, scale * key_scale, queries)
        _begin_merge(merged, task[2] * group, head, group, sinks)
        for start in _segments(task, window):
            if not segments:
                _attend_segment(
                    keys, values, tables[task[0]], task, head, group, start, weighing, scratch, own
                )
            _merge(
                merged,
                _partial(partials[index, start // _SEGMENT], wide) if segments else own,
                task[2] * group,
            )
        _write(merged, task, head, group, dim, value_scale, out)


@team_kernel
def attention(rank: int, shared: Array, args: Any) -> None:
    qkv, layer, kv_group, head_norms, eps, weighing, out, step = args
    scratch = new_scratch(step, out.shape[1] // step[4].shape[3])
    attend(team.join(shared, rank), qkv, layer, kv_group, head_norms, eps, weighing, out, scratch, step)


def split_into_tasks(chunks: list[tuple[int, int, int]]) -> Array:
    """Tasks for chunks given as (first position, tokens, table row), longest context first."""
    tasks, row = [], 0
    for position, tokens, table_row in chunks:
        for done in range(0, tokens, TASK_TOKENS):
            tasks.append((table_row, row + done, min(TASK_TOKENS, tokens - done), position + done))
        row += tokens
    tasks.sort(key=lambda task: -task[2] * (task[3] + task[2]))
    return np.array(tasks, np.int64)
