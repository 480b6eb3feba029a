"""Paged attention that reads the KV blocks where they lie.

The query heads that share a KV head are the rows of a tile, so a block is read once for all of
them. A context is cut into segments, which are merged in order, and within one the softmax is carried from
span to span. Both start at fixed positions. So a token's result depends neither on how its prompt was cut
into chunks, nor on whether several threads shared its segments.
"""

import numpy as np
from numba import prange

from engine.kernels.attention.backend import TRANSPOSED_KEYS
from engine.kernels.cpu import simd, team
from engine.kernels.cpu.jit import allocator, kernel, routine
from engine.kernels.cpu.norm import normalize
from engine.kernels.cpu.simd import Array, Tile
from engine.kernels.cpu.tiles import PANEL_WIDTH, TILE_ROWS, for_any_rows

BLOCK_SIZE = TRANSPOSED_KEYS.block_size  # Also the width of a vector.
TASK_TOKENS = 48  # Query tokens that share one pass over the context.
_HALF_VECTOR = BLOCK_SIZE // 2
_SPAN = 128  # Context tokens whose keys and values stay in cache while those queries pass.
_SEGMENT = 4 * _SPAN
_MOST_SPLIT_TOKENS = 16  # A step with more has enough tasks without sharing out their segments.
_BLOCKS_AT_ONCE = PANEL_WIDTH // BLOCK_SIZE
_SCORES = _SPAN + PANEL_WIDTH  # Under a window a span may start at any block.
_STORED_AT_ONCE = 8

Step = tuple[Array, Array, Array, Array, Array, Array, Array]  # The same for every layer; see `attention`.
# The window, the scale, the soft cap or 0, any sinks, and what stored keys and values are multiplied by.
Weighing = tuple[int, float, float, Array, float, float]
Sums = tuple[Array, Array]  # For each row: its weighted values, and the state of its softmax.
Scratch = tuple[Array, Array, Sums, Sums]  # A thread's queries and scores, a segment's sums, and merged ones.


@routine
def _base(keys: Array, block: int, head: int) -> int:
    return int((block * keys.shape[1] + head) * BLOCK_SIZE * keys.shape[2])


@routine
def _first_seen(position: int, window: int) -> int:
    """A negative window is a chunked one: it begins at multiples of its size."""
    return position - position % -window if window < 0 else position - window + 1


@routine
def _cap(scores: Array, count: int, soft_cap: float) -> None:
    """tanh(x) is 2 / (1 + exp(-2x)) - 1."""
    one = simd.broadcast(1.0, BLOCK_SIZE)
    for at in range(0, count, BLOCK_SIZE):
        falling = simd.exp(simd.load(scores, at, one) * (-2 / soft_cap))
        simd.store(scores, at, ((one + one) / (one + falling) - one) * soft_cap)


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
def _soften(scores: Array, count: int, seen_from: int, seen_to: int, softmax: Array) -> float:
    """Turns one row's scores into weights, and returns the factor for what was summed before.

    `softmax` holds the row's largest score so far and the sum of its weights.
    """
    largest = simd.broadcast(softmax[0], BLOCK_SIZE)
    for at in range(0, count, BLOCK_SIZE):
        vector = simd.load(scores, at, largest)
        if at < seen_from or at + BLOCK_SIZE > seen_to:
            vector = simd.keep_lanes(vector, seen_from - at, seen_to - at, -np.inf)
            simd.store(scores, at, vector)
        largest = simd.maximum(largest, vector)
    top = simd.lane_max(largest)
    total = simd.broadcast(0.0, BLOCK_SIZE)
    for at in range(0, count, BLOCK_SIZE):
        weights = simd.exp(simd.load(scores, at, total) - top)
        simd.store(scores, at, weights)
        total = total + weights
    rescale = simd.lane(simd.exp(simd.broadcast(softmax[0] - top, 1)), 0)
    softmax[0], softmax[1] = top, softmax[1] * rescale + simd.lane_sum(total)
    return float(rescale)


@routine
def _attend_span(
    zero: Tile,
    queries: Array,
    sums: Array,
    softmax: Array,
    scores: Array,
    keys: Array,
    values: Array,
    table: Array,
    head: int,
    row: int,
    group: int,
    position: int,
    span: int,
    window: int,
    soft_cap: float,
) -> None:
    """Adds one span of context to a tile of rows. Row r is the token at `position + r // group`.

    The first tile fetches this span's values while it reads the keys, and the next span's keys
    while it reads the values, so memory is never idle.
    """
    dim, size, wide = keys.shape[2], simd.lane_bytes(keys), sums.shape[1]
    start = max(span, _first_seen(position + row // group, window) // BLOCK_SIZE * BLOCK_SIZE)
    count = min(span + _SPAN, position + (row + len(zero) - 1) // group + 1) - start
    if count <= 0:
        return
    first_block, last_block = start // BLOCK_SIZE, (start + count - 1) // BLOCK_SIZE
    for at in range(0, count, PANEL_WIDTH):
        block = first_block + at // BLOCK_SIZE
        bases = (  # Past the last block it is read again, and those scores are not used.
            _base(keys, table[block], head),
            _base(keys, table[min(block + 1, last_block)], head),
            _base(keys, table[min(block + 2, last_block)], head),
            _base(keys, table[min(block + 3, last_block)], head),
        )
        tile = zero
        for d in range(dim):
            if row == 0:
                for part in range(_BLOCKS_AT_ONCE):
                    simd.prefetch(values, (bases[part] + d * BLOCK_SIZE) * size)
            column = simd.load_parts(keys, bases, d * BLOCK_SIZE, zero[0])
            tile = simd.accumulate(tile, queries, row * wide + d, wide, column)
        for r, vector in enumerate(tile):
            simd.store(scores, r * _SCORES + at, vector)
    for r in range(len(zero)):
        if soft_cap:
            _cap(scores[r], count, soft_cap)
        own = position + (row + r) // group
        seen_from, seen_to = _first_seen(own, window) - start, own + 1 - start
        softmax[row + r, 2] = _soften(scores[r], count, seen_from, seen_to, softmax[row + r])
    # Lanes past `dim` read on into the next token, at worst in the spare block, and are not used.
    for d in range(0, dim, PANEL_WIDTH):
        tile = zero
        for at in range(0, count, BLOCK_SIZE):
            base = _base(keys, table[first_block + at // BLOCK_SIZE], head)
            ahead = _base(keys, table[min(first_block + (at + _SPAN) // BLOCK_SIZE, len(table) - 1)], head)
            # Slots past the newest token hold another request's leftovers, and are not read.
            for token in range(min(BLOCK_SIZE, count - at)):
                if row == 0:
                    for byte in range(0, PANEL_WIDTH * size, 64):
                        simd.prefetch(keys, (ahead + d * BLOCK_SIZE + token * PANEL_WIDTH) * size + byte)
                value = simd.load(values, base + token * dim + d, zero[0])
                tile = simd.accumulate(tile, scores, at + token, _SCORES, value)
        for r, vector in enumerate(tile):
            before = simd.load(sums, (row + r) * wide + d, vector)
            simd.store(sums, (row + r) * wide + d, simd.fma(before, softmax[row + r, 2], vector))


_attend_any_span = for_any_rows(_attend_span, PANEL_WIDTH)


@routine
def _segments(task: Array, window: int) -> range:
    """The first positions of those that the task's tokens see."""
    return range(max(0, _first_seen(task[3], window)) // _SEGMENT * _SEGMENT, task[3] + task[2], _SEGMENT)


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
    first = max(segment, _first_seen(position, window) // _SPAN * _SPAN)
    for span in range(first, min(segment + _SEGMENT, position + task[2]), _SPAN):
        for row in range(0, rows, TILE_ROWS):
            _attend_any_span(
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
def new_scratch(tokens: int, heads: int, all_keys: Array) -> Scratch:
    rows = min(tokens, TASK_TOKENS) * heads // all_keys.shape[2]
    wide = -(-all_keys.shape[3] // PANEL_WIDTH) * PANEL_WIDTH
    own, merged = (_aligned(rows, wide), _aligned(rows, 3)), (_aligned(rows, wide), _aligned(rows, 3))
    return _aligned(rows, wide), _aligned(TILE_ROWS, _SCORES), own, merged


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


@kernel
def attention(
    qkv: Array,
    layer: int,
    kv_group: int,
    head_norms: Array,
    eps: float,
    window: int,
    scale: float,
    soft_cap: float,
    sinks: Array,
    key_scale: float,
    value_scale: float,
    out: Array,
    threads: int,
    # The rest is a `Step`.
    rope: Array,  # [tokens, dim]: cosines, then sines
    slots: Array,  # [KV groups, tokens]
    tables: Array,  # [KV groups, rows, blocks]
    tasks: Array,  # [tasks, 4]: table row, first row of `qkv`, tokens, position of the first
    keys: Array,  # [layers, blocks, kv_heads, dim, BLOCK_SIZE]
    values: Array,  # [layers, blocks, kv_heads, BLOCK_SIZE, dim]
    partials: Array,  # Of `partials_shape`
) -> None:
    shared = team.new_team(threads)
    for rank in prange(threads):
        scratch = new_scratch(len(qkv), out.shape[1] // keys.shape[3], keys)
        step = (rope, slots, tables, tasks, keys, values, partials)
        weighing = (window, scale, soft_cap, sinks, key_scale, value_scale)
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
