"""A task of a matrix product: some rows times some panels, in each format of weight."""

from typing import Any

from numba import types
from numba.extending import overload

from engine.kernels.cpu import compact, formats, quantized, simd
from engine.kernels.cpu.emitter import Emitter, instruction
from engine.kernels.cpu.jit import inlined, routine
from engine.kernels.cpu.simd import Array, Tile, Vector
from engine.kernels.cpu.tiles import PANEL_WIDTH, TILE_ROWS, for_any_rows

# What to do with a finished sum.
STORE, ADD, GATE = range(3)

PANELS_PER_TASK = 64 // PANEL_WIDTH
_PREFETCH_BYTES = 8192
_UNROLL = 4
_TILE_SUMS = TILE_ROWS * PANEL_WIDTH
_QUANTIZED_SUMS = quantized.MOST_ROWS * quantized.COLUMNS

# What becomes of the sums: the output, `Weight.affine`, the ending, each row's LoRA update or no rows, and
# the column of those at which a gated weight's up half begins.
Target = tuple[Array, Array, int, Array, int]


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
    """A turn's outer products, which LLVM would leave as a loop. Meanwhile it fetches from byte `ahead`."""
    input_bytes = PANEL_WIDTH * simd.bytes_of_lane(e.kinds[4])
    for k in range(1 if e.holds(1, formats.INT16_TERMS) else _UNROLL):
        for byte in range(-k * input_bytes % 64, input_bytes, 64):  # In a burst they would stall.
            e.prefetch(weight, e.ir.add(ahead, ahead.type(k * input_bytes + byte)))
        column = simd.widen(
            e, weight, e.ir.add(at, at.type(k * PANEL_WIDTH)), PANEL_WIDTH, e.kinds[4].dtype.name
        )
        tile = e.outer_product(tile, x, e.ir.add(source, source.type(k)), words, column)
    return tile


@inlined
def _inputs_in_a_turn(x: Array) -> int:
    """LLVM would reorder several turns' integer sums, and run out of registers."""
    return 1 if simd.holds_integers(x) else _UNROLL


@inlined
def _tile(
    sums: Tile, x: Array, weight: Array, row: int, panel: int, ahead: int, stride: int, raw: Array
) -> None:
    """Leaves its sums in `raw`. Meanwhile it fetches from byte `ahead`, `stride` further at each turn."""
    depth, words = weight.shape[1], x.shape[1]
    source, at = row * words, panel * depth * PANEL_WIDTH
    turn = _inputs_in_a_turn(x)
    for _ in range(depth // turn):
        sums = _add_inputs(sums, x, source, words, weight, at, ahead)
        source, at, ahead = source + turn, at + turn * PANEL_WIDTH, ahead + stride
    for k in range(depth % turn):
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
    stride = -(-_inputs_in_a_turn(x) * weight.strides[1] // tiles)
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
def _compact_row(x: Array, words: Array, target: Target, row: int, panel: int, following: int) -> None:
    """As `_single_row`. Decoding slows the loads down, so here it pays to ask for the next four panels."""
    inputs = x.shape[1]
    step = compact.panel_words(inputs)
    start = panel * step
    at = start + compact.WORDS
    ahead = following - simd.address(words) if following else 4 * (start + 4 * step)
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
    weight: Array, coding: int, words: Array, panels: range, x: Array, start: int, stop: int, target: Target,
    following: int,
) -> None:  # fmt: skip
    if stop - start == 1 and len(panels) == 4:
        _single_row(x, weight, target, start, panels.start)
        return
    for panel in panels:
        _panel(x, weight, target, start, stop, panel)


@routine
def _bfloat16_task(
    weight: Array, coding: int, words: Array, panels: range, x: Array, start: int, stop: int, target: Target,
    following: int,
) -> None:  # fmt: skip
    rows = stop - start
    if rows > compact.MOST_ROWS or not words.size:
        _plain_task(weight, coding, words, panels, x, start, stop, target, following)
    elif rows == 1 and len(panels) == 4:
        _compact_row(x, words, target, start, panels.start, following)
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
    weight: Array, coding: int, words: Array, panels: range, x: Array, start: int, stop: int, target: Target,
    following: int,
) -> None:  # fmt: skip
    sums, like = simd.array_at(simd.on_stack(_QUANTIZED_SUMS), (1,), x), simd.broadcast(0.0, PANEL_WIDTH)
    for begin in range(start, stop, quantized.MOST_ROWS):
        end = min(begin + quantized.MOST_ROWS, stop)
        quantized.multiply_task(weight, coding, panels.start, x, begin, end, sums)
        for row in range(begin, end):
            for index in range(PANELS_PER_TASK):
                at = (row - begin) * quantized.COLUMNS + index * PANEL_WIDTH
                _finish(simd.load(sums, at, like), target, row, panels.start + index)


def run_task(weight: Array, *args: object) -> None:
    """Rows `start:stop` times some panels: one of the three above, chosen at compile time.

    `following` is the address that the thread will read next, or 0 if that is the panels after these.
    """


@overload(run_task, jit_options={"_nrt": False})
def _choose_task(weight, *args):  # type: ignore[no-untyped-def]  # Numba compares the two signatures.
    chosen = {types.uint8: _quantized_task, types.uint32: _bfloat16_task}.get(weight.dtype, _plain_task)
    return lambda weight, *args: chosen(weight, *args)
