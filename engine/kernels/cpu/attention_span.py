"""Adds one span of context to the running softmax of a tile of query rows."""

import numpy as np

from engine.kernels.attention.backend import TRANSPOSED_KEYS
from engine.kernels.cpu import simd
from engine.kernels.cpu.jit import routine
from engine.kernels.cpu.simd import Array, Tile
from engine.kernels.cpu.tiles import PANEL_WIDTH, for_any_rows

BLOCK_SIZE = TRANSPOSED_KEYS.block_size  # Also the width of a vector.
SPAN = 128  # Context tokens whose keys and values stay in cache while those queries pass.
_BLOCKS_AT_ONCE = PANEL_WIDTH // BLOCK_SIZE
SCORES = SPAN + PANEL_WIDTH  # Under a window a span may start at any block.


@routine
def _base(keys: Array, block: int, head: int) -> int:
    return int((block * keys.shape[1] + head) * BLOCK_SIZE * keys.shape[2])


@routine
def first_seen(position: int, window: int) -> int:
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
    start = max(span, first_seen(position + row // group, window) // BLOCK_SIZE * BLOCK_SIZE)
    count = min(span + SPAN, position + (row + len(zero) - 1) // group + 1) - start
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
            simd.store(scores, r * SCORES + at, vector)
    for r in range(len(zero)):
        if soft_cap:
            _cap(scores[r], count, soft_cap)
        own = position + (row + r) // group
        seen_from, seen_to = first_seen(own, window) - start, own + 1 - start
        softmax[row + r, 2] = _soften(scores[r], count, seen_from, seen_to, softmax[row + r])
    # Lanes past `dim` read on into the next token, at worst in the spare block, and are not used.
    for d in range(0, dim, PANEL_WIDTH):
        tile = zero
        for at in range(0, count, BLOCK_SIZE):
            base = _base(keys, table[first_block + at // BLOCK_SIZE], head)
            ahead = _base(keys, table[min(first_block + (at + SPAN) // BLOCK_SIZE, len(table) - 1)], head)
            # Slots past the newest token hold another request's leftovers, and are not read.
            for token in range(min(BLOCK_SIZE, count - at)):
                if row == 0:
                    for byte in range(0, PANEL_WIDTH * size, 64):
                        simd.prefetch(keys, (ahead + d * BLOCK_SIZE + token * PANEL_WIDTH) * size + byte)
                value = simd.load(values, base + token * dim + d, zero[0])
                tile = simd.accumulate(tile, scores, at + token, SCORES, value)
        for r, vector in enumerate(tile):
            before = simd.load(sums, (row + r) * wide + d, vector)
            simd.store(sums, (row + r) * wide + d, simd.fma(before, softmax[row + r, 2], vector))


attend_any_span = for_any_rows(_attend_span, PANEL_WIDTH)
