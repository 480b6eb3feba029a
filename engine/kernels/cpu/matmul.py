"""Matrix products that add in float32, over weights that stay in their own format.

A weight is packed once into panels of `PANEL_WIDTH` output columns, contiguous along the input, so
a thread reads memory in order and a tile of sums stays in registers for a whole panel. Each sum
adds its terms in the same order whatever the batch, so a row's result does not depend on the rest.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange, types
from numba.extending import overload

from engine.kernels.cpu import compact, lora, quantized, simd, staging, team
from engine.kernels.cpu.jit import inlined, kernel, routine
from engine.kernels.cpu.simd import Array, Emitter, Tile, Vector, instruction
from engine.kernels.cpu.tiles import PANEL_WIDTH, TILE_ROWS, for_any_rows

# What to do with a finished sum.
STORE, ADD, GATE = range(3)

DESCRIPTION_FIELDS = 7
_PREFETCH_BYTES = 8192
PANELS_PER_TASK = 64 // PANEL_WIDTH
_UNROLL = 4
_ROW_BLOCK_BYTES = 192 * 1024  # Input rows that stay in a core's L2 cache while panels pass.
_TILE_SUMS = TILE_ROWS * PANEL_WIDTH
_QUANTIZED_SUMS = quantized.MOST_ROWS * quantized.COLUMNS

# What becomes of the sums: the output, `Weight.affine`, the ending, each row's LoRA update or no rows, and
# the column of those at which a gated weight's up half begins.
Target = tuple[Array, Array, int, Array, int]


class Weight(NamedTuple):
    panels: Array  # From `pack`, or as bytes from `quantized.pack`.
    coding: int  # Of the latter.
    compact: Array  # From `compact.pack`, or empty.
    affine: Array  # Each column's factor and bias, from `pack` and flat; or empty.
    norm: Array  # [inputs]: the weight of an RMSNorm that comes first, or empty.
    eps: float
    lora_stack: Array  # From `lora.describe`, or empty.


def describe(weight: Weight) -> tuple[int, ...]:
    """The weight, apart from its norm and adapters, as integers for `at_address`."""
    panels = weight.panels
    return (*map(address_of, (panels, weight.compact, weight.affine)), *panels.shape, weight.coding)


def address_of(array: Array) -> int:
    return int(array.ctypes.data) if array.size else 0


@routine
def at_address(description: Array, panels_like: Array, floats_like: Array) -> tuple[Array, int, Array, Array]:
    """A weight's panels, coding, compact words and affine, from `describe`."""
    panels_at, compact_at, affine_at = description[0], description[1], description[2]
    count, depth, width, coding = description[3], description[4], description[5], description[6]
    return (
        simd.array_at(panels_at, (count, depth, width), panels_like),
        coding,
        simd.array_at(compact_at, (int(compact_at != 0),), compact.NONE),  # Only its being empty is asked.
        simd.array_at(affine_at, (count * 2 * PANEL_WIDTH * (affine_at != 0),), floats_like),
    )


def pack(weight: Array, gated: bool) -> Array:
    """[outputs, inputs] -> [panels, inputs, words], padded with zero columns.

    A gated weight is the gate's rows, then the up rows. Its panels hold half of each. A pair of terms
    counts as one input.
    """
    parts = weight.reshape(2 if gated else 1, -1, weight.shape[1])
    share = PANEL_WIDTH // len(parts)
    if padding := -parts.shape[1] % (share * PANELS_PER_TASK):
        parts = np.pad(parts, ((0, 0), (0, padding), (0, 0)))
    by_panel = parts.reshape(len(parts), -1, share, weight.shape[1]).transpose(1, 0, 2, 3)
    if weight.dtype != simd.BFLOAT16:
        return np.ascontiguousarray(by_panel.transpose(0, 3, 1, 2)).reshape(len(by_panel), -1, PANEL_WIDTH)
    halves = by_panel.reshape(len(by_panel), 2, PANEL_WIDTH // 2, -1)
    words = halves[:, 1].astype(simd.BFLOAT16_PAIRS)
    words <<= 16
    words |= halves[:, 0]
    return np.ascontiguousarray(words.transpose(0, 2, 1))


@inlined
def _put(out: Array, row: int, column: int, values: Vector, width: int, add: bool) -> None:
    if column + width > out.shape[1]:
        for index in range(out.shape[1] - column):
            value = simd.lane(values, index)
            out[row, column + index] = out[row, column + index] + value if add else value
        return
    offset = row * out.shape[1] + column
    simd.store(out, offset, values + simd.load(out, offset, values) if add else values)


@inlined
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


@instruction(lambda tile, *others: tile)
def _add_inputs(
    e: Emitter, tile: Any, x: Any, source: Any, words: Any, weight: Any, at: Any, ahead: Any
) -> Any:
    """`_UNROLL` outer products, which LLVM would leave as a loop. Meanwhile it fetches from byte `ahead`."""
    input_bytes = PANEL_WIDTH * simd.bytes_of_lane(e.kinds[4])
    for k in range(_UNROLL):
        for byte in range(-k * input_bytes % 64, input_bytes, 64):  # In a burst they would stall.
            e.prefetch(weight, e.ir.add(ahead, ahead.type(k * input_bytes + byte)))
        column = simd.widen(
            e, weight, e.ir.add(at, at.type(k * PANEL_WIDTH)), PANEL_WIDTH, e.kinds[4].dtype.name
        )
        tile = e.outer_product(tile, x, e.ir.add(source, source.type(k)), words, column)
    return tile


@inlined
def _tile(
    sums: Tile, x: Array, weight: Array, row: int, panel: int, ahead: int, stride: int, raw: Array
) -> None:
    """Leaves its sums in `raw`. Meanwhile it fetches from byte `ahead`, `stride` further at each turn."""
    depth, words = weight.shape[1], x.shape[1]
    source, at = row * words, panel * depth * PANEL_WIDTH
    for _ in range(depth // _UNROLL):
        sums = _add_inputs(sums, x, source, words, weight, at, ahead)
        source, at, ahead = source + _UNROLL, at + _UNROLL * PANEL_WIDTH, ahead + stride
    for k in range(depth % _UNROLL):
        sums = simd.accumulate(sums, x, source + k, words, simd.load(weight, at + k * PANEL_WIDTH, sums[0]))
    simd.store_tile(raw, sums)


_any_tile = for_any_rows(_tile, PANEL_WIDTH)


@inlined
def _finish_rows(raw: Array, x: Array, target: Target, start: int, stop: int, panel: int) -> None:
    for row in range(start, stop):
        sums = simd.load(raw, (row - start) * PANEL_WIDTH, simd.broadcast(0.0, PANEL_WIDTH))
        _finish(simd.finished(sums, x, (row + 1) * x.shape[1] - 1), target, row, panel)


@routine
def _panel(x: Array, weight: Array, target: Target, start: int, stop: int, panel: int) -> None:
    """Several tiles each fetch a part of the next panel, so that memory works while they multiply."""
    out, affine, ending = target[0], target[1], target[2]
    raw = simd.array_at(simd.on_stack(_TILE_SUMS), (1,), out)
    tiles, size = -(-(stop - start) // TILE_ROWS), weight.strides[0]
    stride = -(-_UNROLL * weight.strides[1] // tiles)
    column = panel * PANEL_WIDTH // (2 if ending == GATE else 1)
    for byte in range(0, 8 * PANEL_WIDTH if affine.size else 0, 64):
        simd.prefetch(affine, 8 * PANEL_WIDTH * panel + byte)
    for tile in range(tiles):
        row, end = start + tile * (stop - start) // tiles, start + (tile + 1) * (stop - start) // tiles
        for each in range(row, end):
            simd.prefetch(out, 4 * (each * out.shape[1] + column))
        ahead = panel * size + (_PREFETCH_BYTES if tiles == 1 else size + tile * size // tiles)
        _any_tile(end - row, x, weight, row, panel, ahead, stride, raw)
        _finish_rows(raw, x, target, row, end, panel)


@routine
def _finish_panels(sums: Tile, x: Array, target: Target, row: int, panel: int) -> None:
    """One row's, of neighbouring panels."""
    for index, vector in enumerate(sums):
        _finish(simd.finished(vector, x, (row + 1) * x.shape[1] - 1), target, row, panel + index)


@routine
def _single_row(x: Array, weight: Array, target: Target, row: int, panel: int) -> None:
    """Four narrow panels side by side: one alone would wait for each multiply-add to finish.

    Four streams also keep the hardware prefetcher busy enough that asking for more only slows it.
    """
    depth, source = weight.shape[1], row * x.shape[1]
    step = depth * PANEL_WIDTH
    a = b = c = d = simd.zero_tile(1, PANEL_WIDTH)
    for k in range(depth):
        at = (panel * depth + k) * PANEL_WIDTH
        a = simd.accumulate(a, x, source + k, 0, simd.load(weight, at, a[0]))
        b = simd.accumulate(b, x, source + k, 0, simd.load(weight, at + step, a[0]))
        c = simd.accumulate(c, x, source + k, 0, simd.load(weight, at + 2 * step, a[0]))
        d = simd.accumulate(d, x, source + k, 0, simd.load(weight, at + 3 * step, a[0]))
    _finish_panels((a[0], b[0], c[0], d[0]), x, target, row, panel)


@inlined
def _compact_tile(sums: Tile, x: Array, words: Array, row: int, panel: int, raw: Array) -> None:
    inputs = x.shape[1]
    start = panel * compact.panel_words(inputs)
    at = start + compact.WORDS
    for source in range(row * inputs, (row + 1) * inputs, compact.GROUP_INPUTS):
        for byte in range(0, 4 * compact.GROUP_WORDS, 64):
            simd.prefetch(words, 4 * at + _PREFETCH_BYTES + byte)
        sums = compact.accumulate_group(sums, x, source, inputs, words, start, at)
        at += compact.GROUP_WORDS
    simd.store_tile(raw, sums)


@routine
def _compact_row(x: Array, words: Array, target: Target, row: int, panel: int) -> None:
    """As `_single_row`. Decoding slows the loads down, so here it pays to ask for the next four panels."""
    inputs = x.shape[1]
    step = compact.panel_words(inputs)
    start = panel * step
    at, ahead = start + compact.WORDS, 4 * (start + 4 * step)
    a = b = c = d = simd.zero_tile(1, PANEL_WIDTH)
    for source in range(row * inputs, (row + 1) * inputs, compact.GROUP_INPUTS):
        for index in range(4):
            simd.prefetch(words, ahead + 4 * index * step)
            simd.prefetch(words, ahead + 4 * index * step + 64)
        a = compact.accumulate_group(a, x, source, 0, words, start, at)
        b = compact.accumulate_group(b, x, source, 0, words, start + step, at + step)
        c = compact.accumulate_group(c, x, source, 0, words, start + 2 * step, at + 2 * step)
        d = compact.accumulate_group(d, x, source, 0, words, start + 3 * step, at + 3 * step)
        at, ahead = at + compact.GROUP_WORDS, ahead + 4 * compact.GROUP_WORDS
    _finish_panels((a[0], b[0], c[0], d[0]), x, target, row, panel)


@inlined
def _plain_task(
    weight: Array, coding: int, words: Array, panels: range, x: Array, start: int, stop: int, target: Target
) -> None:
    if stop - start == 1 and len(panels) == 4:
        _single_row(x, weight, target, start, panels.start)
        return
    for panel in panels:
        _panel(x, weight, target, start, stop, panel)


@routine
def _bfloat16_task(
    weight: Array, coding: int, words: Array, panels: range, x: Array, start: int, stop: int, target: Target
) -> None:
    rows = stop - start
    if rows > compact.MOST_ROWS or not words.size:
        _plain_task(weight, coding, words, panels, x, start, stop, target)
    elif rows == 1 and len(panels) == 4:
        _compact_row(x, words, target, start, panels.start)
    else:
        raw = simd.array_at(simd.on_stack(_TILE_SUMS), (1,), x)
        for panel in panels:
            if rows == 1:
                _compact_tile(simd.zero_tile(1, PANEL_WIDTH), x, words, start, panel, raw)
            elif rows == 2:
                _compact_tile(simd.zero_tile(2, PANEL_WIDTH), x, words, start, panel, raw)
            elif rows == 3:
                _compact_tile(simd.zero_tile(3, PANEL_WIDTH), x, words, start, panel, raw)
            else:
                _compact_tile(simd.zero_tile(4, PANEL_WIDTH), x, words, start, panel, raw)
            _finish_rows(raw, x, target, start, stop, panel)


@routine
def _quantized_task(
    weight: Array, coding: int, words: Array, panels: range, x: Array, start: int, stop: int, target: Target
) -> None:
    sums, like = simd.array_at(simd.on_stack(_QUANTIZED_SUMS), (1,), x), simd.broadcast(0.0, PANEL_WIDTH)
    for begin in range(start, stop, quantized.MOST_ROWS):
        end = min(begin + quantized.MOST_ROWS, stop)
        quantized.multiply_task(weight, coding, panels.start, x, begin, end, sums)
        for row in range(begin, end):
            for index in range(PANELS_PER_TASK):
                at = (row - begin) * quantized.COLUMNS + index * PANEL_WIDTH
                _finish(simd.load(sums, at, like), target, row, panels.start + index)


def run_task(weight: Array, *args: object) -> None:
    """Rows `start:stop` times some panels: one of the three above, chosen at compile time."""


@overload(run_task, jit_options={"_nrt": False})
def _choose_task(weight, *args):  # type: ignore[no-untyped-def]  # Numba compares the two signatures.
    chosen = {types.uint8: _quantized_task, types.uint32: _bfloat16_task}.get(weight.dtype, _plain_task)
    return lambda weight, *args: chosen(weight, *args)


@routine
def block_rows(inputs: int) -> int:
    """How many rows a task takes."""
    return TILE_ROWS * max(8, _ROW_BLOCK_BYTES // (4 * TILE_ROWS * inputs))


@routine
def expect(thread: team.TeamThread, weight: Array, words: Array, rows: int) -> None:
    """Has the thread fetch the start of its share of a weight, whenever it must wait."""
    first = team.first_task(thread, len(weight) // PANELS_PER_TASK) * PANELS_PER_TASK
    if words.size and rows <= compact.MOST_ROWS:
        team.fetch_when_idle(thread, simd.address(words) + 4 * first * compact.panel_words(weight.shape[1]))
    else:
        team.fetch_when_idle(thread, simd.address(weight) + first * weight.strides[0])


@routine
def multiply(
    thread: team.TeamThread,
    x: Array,  # [rows, inputs]
    staged: Array,  # From `staging.for_panels`, or `x` itself if it needs neither a norm nor rounding.
    weight: Array,
    coding: int,
    words: Array,
    affine: Array,
    norm: Array,
    eps: float,
    lora_stack: Array,
    adapters: Array,  # From `lora.by_slot`.
    room: Array,  # [rows, at least `lora.room_for_a_row`]
    out: Array,  # [rows, outputs]
    ending: int,
) -> None:
    rows = len(x)
    expect(thread, weight, words, rows)
    stagings = -(-rows // TILE_ROWS) if simd.address(staged) != simd.address(x) else 0
    while team.take(thread, stagings, team.size(thread)):
        task = team.taken(thread)
        for row in range(task * TILE_ROWS, min((task + 1) * TILE_ROWS, rows)):
            staging.stage(x[row], norm, eps, staged[row])
    is_adapted = lora_stack.size > 0 and adapters.size > 0
    if is_adapted:
        lora.compute_updates(thread, lora_stack, adapters, x, norm, eps, room)
    updates = simd.array_at(simd.address(room), (rows * is_adapted, room.shape[1]), room)
    target = (out, affine, ending, updates, out.shape[1])
    # Single panels share out more evenly. Only a lone row and quantised weights need a whole group.
    at_once = PANELS_PER_TASK if rows == 1 or weight.itemsize == 1 else 1
    groups, tiles = len(weight) // at_once, -(-rows // TILE_ROWS)
    blocks = -(-rows // block_rows(x.shape[1] // (1 + simd.holds_terms(staged))))
    while team.take(thread, blocks * groups, team.size(thread)):
        block, group = divmod(team.taken(thread), groups)
        start, stop = (
            block * tiles // blocks * TILE_ROWS,
            min(rows, (block + 1) * tiles // blocks * TILE_ROWS),
        )
        run_task(
            weight, coding, words, range(group * at_once, (group + 1) * at_once), staged, start, stop, target
        )


@kernel
def _matmul(
    x: Array,
    staged: Array,
    weight: Array,
    coding: int,
    words: Array,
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
            thread, x, staged, weight, coding, words, affine, norm, eps, lora_stack, adapters, room,
            out, ending,
        )  # fmt: skip


def matmul(x: Array, weight: Weight, adapters: Array, out: Array, ending: int, threads: int) -> None:
    as_it_is = not weight.norm.size and staging.for_panels(x, weight.panels).dtype == x.dtype
    staged = x if as_it_is else staging.for_panels(scratch(*x.shape), weight.panels)
    room = scratch(len(x), lora.room_for_a_row(weight.lora_stack, x.shape[1])) if adapters.size else x
    _matmul(x, staged, *weight, adapters, room, out, ending, threads)


def scratch(*shape: int) -> Array:
    """From torch, which aligns it, and counts it when a step's memory is measured."""
    return torch.empty(shape).numpy()
