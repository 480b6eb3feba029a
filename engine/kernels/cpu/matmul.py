"""Matrix products that add in float32, over weights that stay in their own format.

A weight is packed once into panels of `PANEL_WIDTH` output columns, contiguous along the input, so
a thread reads memory in order and a tile of sums stays in registers for a whole panel. Each sum
adds its terms in the same order whatever the batch, so a row's result does not depend on the rest.
"""

from typing import NamedTuple

import numpy as np
import torch
from numba import prange, types
from numba.extending import overload

from engine.kernels.cpu import lora, quantized, simd, team
from engine.kernels.cpu.jit import kernel, routine
from engine.kernels.cpu.norm import LANES, normalize
from engine.kernels.cpu.simd import Array, Tile, Vector
from engine.kernels.cpu.tiles import PANEL_WIDTH, TILE_ROWS, for_any_rows

# What to do with a finished sum.
STORE, ADD, GATE = range(3)

_PREFETCH_BYTES = 8192
_PANELS_PER_TASK = 64 // PANEL_WIDTH
_UNROLL = 4
_ROW_BLOCK_BYTES = 192 * 1024  # Input rows that stay in a core's L2 cache while panels pass.
_QUANTIZED_SUMS = quantized.MOST_ROWS * quantized.COLUMNS

# What becomes of the sums: the output, `Weight.affine`, the ending, each row's LoRA update or no rows, and
# the column of those at which a gated weight's up half begins.
Target = tuple[Array, Array, int, Array, int]


class Weight(NamedTuple):
    panels: Array  # From `pack`, or as bytes from `quantized.pack`.
    coding: int  # Of the latter.
    affine: Array  # Each column's factor and bias, from `pack` and flat; or empty.
    norm: Array  # [inputs]: the weight of an RMSNorm that comes first, or empty.
    eps: float
    lora_stack: Array  # From `lora.describe`, or empty.


def pack(weight: Array, gated: bool) -> Array:
    """[outputs, inputs] -> [panels, inputs, words], padded with zero columns.

    A gated weight is the gate's rows, then the up rows. Its panels hold half of each. A word of
    `BFLOAT16_TERMS` counts as one input.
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
def _finish(sums: Vector, target: Target, row: int, panel: int) -> None:
    out, affine, ending, updates, up_half = target
    if affine.size:
        at = 2 * panel * PANEL_WIDTH
        sums = simd.fma(sums, simd.load(affine, at, sums), simd.load(affine, at + PANEL_WIDTH, sums))
    if ending == GATE:
        gate, up = simd.halves(sums)
        if len(updates):
            at = row * updates.shape[1] + panel * (PANEL_WIDTH // 2)
            gate, up = gate + simd.load(updates, at, gate), up + simd.load(updates, at + up_half, up)
        gated = gate / (simd.exp(gate * -1.0) + 1.0) * up
        _put(out, row, panel * (PANEL_WIDTH // 2), gated, PANEL_WIDTH // 2, False)
    else:
        if len(updates):
            sums = sums + simd.load(updates, row * updates.shape[1] + panel * PANEL_WIDTH, sums)
        _put(out, row, panel * PANEL_WIDTH, sums, PANEL_WIDTH, ending == ADD)


@routine
def _tile(
    sums: Tile, x: Array, weight: Array, target: Target, row: int, panel: int, ahead: int, tiles: int
) -> None:
    """Meanwhile it fetches a panel's bytes divided by `tiles`, from byte `ahead` of the weight."""
    depth, affine = x.shape[1], target[1]
    source, at, value_bytes = row * depth, panel * depth * PANEL_WIDTH, simd.lane_bytes(weight)
    for byte in range(0, 8 * PANEL_WIDTH if affine.size else 0, 64):
        simd.prefetch(affine, 8 * PANEL_WIDTH * panel + byte)
    input_bytes = PANEL_WIDTH * value_bytes
    stride = -(-_UNROLL * input_bytes // tiles)
    # Unrolled, because where two threads share a core, the loop's own instructions are not free.
    for _ in range(depth // _UNROLL):
        for k in range(_UNROLL):
            for byte in range(-k * input_bytes % 64, input_bytes, 64):  # In a burst they would stall.
                simd.prefetch(weight, ahead + k * input_bytes + byte)
            sums = simd.accumulate(
                sums, x, source + k, depth, simd.load(weight, at + k * PANEL_WIDTH, sums[0])
            )
        source, at, ahead = source + _UNROLL, at + _UNROLL * PANEL_WIDTH, ahead + stride
    for k in range(depth % _UNROLL):
        sums = simd.accumulate(sums, x, source + k, depth, simd.load(weight, at + k * PANEL_WIDTH, sums[0]))
    for index, vector in enumerate(sums):
        _finish(vector, target, row + index, panel)


_any_tile = for_any_rows(_tile, PANEL_WIDTH)


@routine
def _panel(x: Array, weight: Array, target: Target, start: int, stop: int, panel: int) -> None:
    """Several tiles each fetch a part of the next panel, so that memory works while they multiply."""
    tiles, size = -(-(stop - start) // TILE_ROWS), weight.strides[0]
    for tile in range(tiles):
        row, end = start + tile * (stop - start) // tiles, start + (tile + 1) * (stop - start) // tiles
        ahead = panel * size + (_PREFETCH_BYTES if tiles == 1 else size + tile * size // tiles)
        _any_tile(end - row, x, weight, target, row, panel, ahead, tiles)


@routine
def _single_row(x: Array, weight: Array, target: Target, panel: int) -> None:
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
        _finish(vector, target, 0, panel + index)


@routine
def _plain_task(
    weight: Array, coding: int, first: int, x: Array, start: int, stop: int, target: Target
) -> None:
    if len(x) == 1 and PANEL_WIDTH == 16:
        _single_row(x, weight, target, first)
        return
    for panel in range(first, first + _PANELS_PER_TASK):
        _panel(x, weight, target, start, stop, panel)


@routine
def _quantized_task(
    weight: Array, coding: int, first: int, x: Array, start: int, stop: int, target: Target
) -> None:
    sums, like = simd.array_at(simd.on_stack(_QUANTIZED_SUMS), (1,), x), simd.broadcast(0.0, PANEL_WIDTH)
    for begin in range(start, stop, quantized.MOST_ROWS):
        end = min(begin + quantized.MOST_ROWS, stop)
        quantized.multiply_task(weight, coding, first, x, begin, end, sums)
        for row in range(begin, end):
            for index in range(_PANELS_PER_TASK):
                at = (row - begin) * quantized.COLUMNS + index * PANEL_WIDTH
                _finish(simd.load(sums, at, like), target, row, first + index)


def _task(weight: Array, *args: object) -> None:
    """One of the two above, chosen when a kernel is compiled."""


@overload(_task, jit_options={"_nrt": False})
def _choose_task(weight, *args):  # type: ignore[no-untyped-def]  # Numba compares the two signatures.
    chosen = _quantized_task if weight.dtype == types.uint8 else _plain_task
    return lambda weight, *args: chosen(weight, *args)


@routine
def _stage(x: Array, row: int, norm: Array, eps: float, staged: Array) -> None:
    if norm.size:
        normalize(x, row * x.shape[1], norm, eps, staged)
        return
    for at in range(row * x.shape[1], (row + 1) * x.shape[1], LANES):
        simd.store(staged, at, simd.load(x, at, simd.broadcast(0.0, LANES)))


@routine
def expect(thread: team.TeamThread, address: int, panels: int, panel_bytes: int) -> None:
    """Has the thread fetch the start of its share of a weight, whenever it must wait."""
    first = team.first_task(thread, panels // _PANELS_PER_TASK) * _PANELS_PER_TASK
    team.fetch_when_idle(thread, address + first * panel_bytes)


@routine
def multiply(
    thread: team.TeamThread,
    x: Array,  # [rows, inputs]
    staged: Array,  # From `staging`, or `x` itself if it needs neither a norm nor rounding.
    weight: Array,
    coding: int,
    affine: Array,
    norm: Array,
    eps: float,
    lora_stack: Array,
    adapters: Array,  # From `lora.by_slot`.
    room: Array,  # [rows, at least `lora.room_for_a_row`]
    out: Array,  # [rows, outputs]
    ending: int,
) -> None:
    rows, groups = len(x), len(weight) // _PANELS_PER_TASK
    expect(thread, simd.address(weight), len(weight), weight.strides[0])
    stagings = -(-rows // TILE_ROWS) if simd.address(staged) != simd.address(x) else 0
    while team.take(thread, stagings, team.size(thread)):
        task = team.taken(thread)
        for row in range(task * TILE_ROWS, min((task + 1) * TILE_ROWS, rows)):
            _stage(x, row, norm, eps, staged)
    is_adapted = lora_stack.size > 0 and adapters.size > 0
    if is_adapted:
        lora.compute_updates(thread, lora_stack, adapters, x, norm, eps, room)
    updates = simd.array_at(simd.address(room), (rows * is_adapted, room.shape[1]), room)
    target = (out, affine, ending, updates, out.shape[1])
    block = TILE_ROWS * max(8, _ROW_BLOCK_BYTES // (4 * TILE_ROWS * staged.shape[1]))
    while team.take(thread, groups * -(-rows // block), team.size(thread)):
        task = team.taken(thread)
        first_row, first_panel = task // groups * block, task % groups * _PANELS_PER_TASK
        _task(weight, coding, first_panel, staged, first_row, min(first_row + block, rows), target)


@kernel
def _matmul(
    x: Array,
    staged: Array,
    weight: Array,
    coding: int,
    affine: Array,
    norm: Array,
    eps: float,
    lora_stack: Array,
    adapters: Array,
    room: Array,
    out: Array,
    ending: int,
    threads: int,
) -> None:
    shared = team.new_team(threads)
    for rank in prange(threads):
        thread = team.join(shared, rank)
        multiply(
            thread, x, staged, weight, coding, affine, norm, eps, lora_stack, adapters, room, out, ending
        )


def staging(room: Array, panels: Array) -> Array:
    """Float32 `room` of the input's shape, in the form that these panels are multiplied with."""
    if panels.dtype != simd.BFLOAT16_TERMS:
        return room
    return room.ravel()[: room.size // 2].view(panels.dtype).reshape(len(room), room.shape[1] // 2)


def matmul(x: Array, weight: Weight, adapters: Array, out: Array, ending: int, threads: int) -> None:
    as_it_is = not weight.norm.size and weight.panels.dtype != simd.BFLOAT16_TERMS
    staged = x if as_it_is else staging(scratch(*x.shape), weight.panels)
    room = scratch(len(x), lora.room_for_a_row(weight.lora_stack, x.shape[1])) if adapters.size else x
    _matmul(x, staged, *weight, adapters, room, out, ending, threads)


def scratch(*shape: int) -> Array:
    """From torch, which aligns it, and counts it when a step's memory is measured."""
    return torch.empty(shape).numpy()
