"""Matrix products in float32 over weights that stay in the checkpoint's format.

A weight is packed once into panels of `PANEL_WIDTH` output columns, contiguous along the input, so
a thread reads memory in order and a tile of sums stays in registers for a whole panel. Each sum
adds its terms in the same order whatever the batch, so a row's result does not depend on the rest.
"""

import numpy as np
from numba import int64, prange

from engine.kernels.cpu import simd
from engine.kernels.cpu.jit import kernel, routine
from engine.kernels.cpu.norm import normalize
from engine.kernels.cpu.simd import Array, Tile, Vector
from engine.kernels.cpu.tiles import PANEL_WIDTH, TILE_ROWS, for_any_rows

# What to do with a finished sum.
STORE, ADD, GATE = range(3)

_PREFETCH_BYTES = 1024 if PANEL_WIDTH == 16 else 3072
_PANELS_PER_TASK = 4
_UNROLL = 4
_PARALLEL_NORM_ROWS = 32  # Below this, waking the other threads costs more than it saves.
_ROW_BLOCK_BYTES = 192 * 1024  # Input rows that stay in a core's L2 cache while panels pass.


def pack(weight: Array, gated: bool) -> Array:
    """[outputs, inputs] -> [panels, inputs, words], padded with zero columns.

    A gated weight is the gate's rows, then the up rows. Its panels hold half of each.
    """
    parts = weight.reshape(2 if gated else 1, -1, weight.shape[1])
    share = PANEL_WIDTH // len(parts)
    parts = np.pad(parts, ((0, 0), (0, -parts.shape[1] % (share * _PANELS_PER_TASK)), (0, 0)))
    sides = parts.reshape(len(parts), -1, share, weight.shape[1]).transpose(1, 3, 0, 2)
    panels = sides.reshape(len(sides), -1, PANEL_WIDTH)
    if weight.dtype != simd.BFLOAT16:
        return np.ascontiguousarray(panels)
    low, high = np.split(panels.astype(simd.BFLOAT16_PAIRS, order="C"), 2, axis=2)
    return low | high << 16


@routine
def _put(out: Array, row: int, column: int, values: Vector, width: int, add: bool) -> None:
    if column + width > out.shape[1]:
        for index in range(out.shape[1] - column):
            value = simd.lane(values, index)
            out[row, column + index] = out[row, column + index] + value if add else value
        return
    offset = row * out.shape[1] + column
    simd.store(out, offset, values + simd.load(out, offset, values) if add else values)


@routine
def _finish(sums: Vector, bias: Array, out: Array, row: int, panel: int, ending: int) -> None:
    if bias.size:
        sums = sums + simd.load(bias, panel * PANEL_WIDTH, sums)
    if ending == GATE:
        gate, up = simd.halves(sums)
        gated = gate / (simd.exp(gate * -1.0) + 1.0) * up
        _put(out, row, panel * (PANEL_WIDTH // 2), gated, PANEL_WIDTH // 2, False)
    else:
        _put(out, row, panel * PANEL_WIDTH, sums, PANEL_WIDTH, ending == ADD)


@routine
def _tile(
    sums: Tile, x: Array, weight: Array, bias: Array, out: Array, row: int, panel: int, ending: int
) -> None:
    depth = x.shape[1]
    value_bytes = weight.shape[2] * weight.itemsize // PANEL_WIDTH
    source, at = row * depth, panel * depth * PANEL_WIDTH
    # Unrolled, because where two threads share a core, the loop's own instructions are not free.
    for _ in range(depth // _UNROLL):
        for byte in range(0, _UNROLL * PANEL_WIDTH * 2, 64):
            simd.prefetch(weight, at * value_bytes + byte + _PREFETCH_BYTES)
        for k in range(_UNROLL):
            sums = simd.accumulate(
                sums, x, source + k, depth, simd.load(weight, at + k * PANEL_WIDTH, sums[0])
            )
        source, at = source + _UNROLL, at + _UNROLL * PANEL_WIDTH
    for k in range(depth % _UNROLL):
        sums = simd.accumulate(sums, x, source + k, depth, simd.load(weight, at + k * PANEL_WIDTH, sums[0]))
    for index, vector in enumerate(sums):
        _finish(vector, bias, out, row + index, panel, ending)


_any_tile = for_any_rows(_tile, PANEL_WIDTH)


@routine
def _single_row(x: Array, weight: Array, bias: Array, out: Array, panel: int, ending: int) -> None:
    """Four narrow panels side by side: one alone would wait for each multiply-add to finish.

    Four streams also keep the hardware prefetcher busy enough that asking for more only slows it.
    """
    depth = x.shape[1]
    step = depth * PANEL_WIDTH
    a = b = c = d = simd.zero_tile(1, PANEL_WIDTH)
    for k in range(depth):
        at = (panel * depth + k) * PANEL_WIDTH
        a = simd.accumulate(a, x, k, 0, simd.load(weight, at, a[0]))
        b = simd.accumulate(b, x, k, 0, simd.load(weight, at + step, a[0]))
        c = simd.accumulate(c, x, k, 0, simd.load(weight, at + 2 * step, a[0]))
        d = simd.accumulate(d, x, k, 0, simd.load(weight, at + 3 * step, a[0]))
    for index, vector in enumerate((a[0], b[0], c[0], d[0])):
        _finish(vector, bias, out, 0, panel + index, ending)


@routine
def _run_tasks(x: Array, weight: Array, bias: Array, out: Array, ending: int, next_task: Array) -> None:
    """Threads take tasks as they come free, so a core that is held up delays nobody."""
    rows, groups = len(x), len(weight) // _PANELS_PER_TASK
    block = TILE_ROWS * max(8, _ROW_BLOCK_BYTES // (4 * TILE_ROWS * x.shape[1]))
    while True:
        task = simd.take_ticket(next_task)
        if task >= groups * ((rows + block - 1) // block):
            return
        first_row, first_panel = task // groups * block, task % groups * _PANELS_PER_TASK
        if rows == 1 and PANEL_WIDTH == 16:
            _single_row(x, weight, bias, out, first_panel, ending)
            continue
        for panel in range(first_panel, first_panel + _PANELS_PER_TASK):
            for row in range(first_row, min(first_row + block, rows), TILE_ROWS):
                _any_tile(rows - row, x, weight, bias, out, row, panel, ending)


@kernel
def matmul(
    x: Array,  # [rows, inputs]
    scales: Array,  # [inputs]: the weight of an RMSNorm that comes first, or empty
    eps: float,
    normed: Array,  # Where the normalised rows go, or else `x` itself.
    weight: Array,  # From `pack`.
    bias: Array,  # From `pack`, flat, or empty.
    out: Array,  # [rows, outputs]
    ending: int,
    threads: int,
) -> None:
    if scales.size and len(x) < _PARALLEL_NORM_ROWS:
        for row in range(len(x)):
            normalize(x, row * len(scales), scales, eps, normed)
    elif scales.size:
        for index in prange(len(x)):
            normalize(x, int64(index) * len(scales), scales, eps, normed)
    next_task = np.empty(1, np.int64)
    next_task[0] = 0
    for _ in prange(threads):
        _run_tasks(normed, weight, bias, out, ending, next_task)
