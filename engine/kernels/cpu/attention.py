"""Paged attention that reads the KV blocks where they lie.

The query heads that share a KV head are the rows of a tile, so a block is read once for all of
them. The softmax is carried from one span of context to the next. Spans start at fixed positions,
so a token's result does not depend on how its prompt was cut into chunks.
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
_BLOCKS_AT_ONCE = PANEL_WIDTH // BLOCK_SIZE
_SCORES = _SPAN + PANEL_WIDTH  # Under a window a span may start at any block.
_STORED_AT_ONCE = 8

Step = tuple[Array, Array, Array, Array, Array, Array]  # What is the same for every layer; see `attention`.
# The window, the scale, the soft cap or 0, any sinks, and what stored keys and values are multiplied by.
Weighing = tuple[int, float, float, Array, float, float]
Scratch = tuple[Array, Array, Array, Array]  # A thread's queries, sums, softmax state and scores.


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
def _run_task(
    qkv: Array,
    keys: Array,
    values: Array,
    table: Array,
    task: Array,
    head: int,
    weighing: Weighing,
    out: Array,
    scratch: Scratch,
) -> None:
    queries, sums, softmax, scores = scratch
    window, scale, soft_cap, sinks, key_scale, value_scale = weighing
    dim, wide, zero = keys.shape[2], sums.shape[1], simd.broadcast(0.0, BLOCK_SIZE)
    first_token, tokens, position = task[1], task[2], task[3]
    group = out.shape[1] // dim // keys.shape[1]
    rows = tokens * group
    for row in range(rows):
        source = (first_token + row // group) * qkv.shape[1] + (head * group + row % group) * dim
        for d in range(0, dim, BLOCK_SIZE):
            simd.store(queries, row * wide + d, simd.load(qkv, source + d, zero) * (scale * key_scale))
        for d in range(0, wide, BLOCK_SIZE):
            simd.store(sums, row * wide + d, zero)
        softmax[row, 0], softmax[row, 1] = -1e30, 0.0
        if sinks.size:
            softmax[row, 0], softmax[row, 1] = max(-1e30, sinks[head * group + row % group]), 1.0
    for span in range(max(0, _first_seen(position, window)) // _SPAN * _SPAN, position + tokens, _SPAN):
        for row in range(0, rows, TILE_ROWS):
            _attend_any_span(
                rows - row, queries, sums, softmax, scores, keys, values, table,
                head, row, group, position, span, window, soft_cap,
            )  # fmt: skip
    for row in range(rows):
        target = (first_token + row // group) * out.shape[1] + (head * group + row % group) * dim
        for d in range(0, dim, BLOCK_SIZE):
            simd.store(out, target + d, simd.load(sums, row * wide + d, zero) / softmax[row, 1] * value_scale)


@allocator
def new_scratch(tokens: int, heads: int, all_keys: Array) -> Scratch:
    rows = min(tokens, TASK_TOKENS) * heads // all_keys.shape[2]
    wide = -(-all_keys.shape[3] // PANEL_WIDTH) * PANEL_WIDTH
    return _aligned(rows, wide), _aligned(rows, wide), _aligned(rows, 3), _aligned(TILE_ROWS, _SCORES)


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
    rope, all_slots, all_tables, tasks, all_keys, all_values = step
    slots, tables = all_slots[kv_group], all_tables[kv_group]
    keys, values, kv_heads = all_keys[layer], all_values[layer], all_keys.shape[2]
    while team.take(thread, -(-len(qkv) // _STORED_AT_ONCE), team.size(thread)):
        task = team.taken(thread)
        for row in range(task * _STORED_AT_ONCE, min((task + 1) * _STORED_AT_ONCE, len(qkv))):
            _rotate_and_store(qkv, row, rope[row], slots[row], keys, values, head_norms, eps, weighing)
    while team.take(thread, len(tasks) * kv_heads, 1):
        task = team.taken(thread)
        own = tasks[task // kv_heads]
        _run_task(qkv, keys, values, tables[own[0]], own, task % kv_heads, weighing, out, scratch)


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
) -> None:
    shared = team.new_team(threads)
    for rank in prange(threads):
        scratch = new_scratch(len(qkv), out.shape[1] // keys.shape[3], keys)
        step = (rope, slots, tables, tasks, keys, values)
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
