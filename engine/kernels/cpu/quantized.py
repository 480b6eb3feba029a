"""Products with weights that have a scale for each group of inputs.

A task has `COLUMNS` outputs, and its bytes lie in the order in which they are read. For each group: the
scales, any zero points, and the codes. Bytes of 8 bits go input by input; 4-bit codes are eight inputs of one
output to a word. One row decodes in registers. More rows decode a group once, into the L1 cache. Both add
a group's terms in order and then scale the sum, so a row's result does not depend on the rest.

Without AVX-512, decoding 4-bit integers takes longer than reading them. So there they are multiplied as they
are stored, from 0 to 15, and their zero point times the sum of the inputs is taken off each group's sum.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils

from engine.kernels.cpu import formats, simd
from engine.kernels.cpu.emitter import Emitter, VectorType, instruction
from engine.kernels.cpu.jit import routine
from engine.kernels.cpu.simd import Array, Tile
from engine.kernels.cpu.tiles import HAS_AVX512, PANEL_WIDTH, TILE_ROWS, for_any_rows
from engine.kernels.linear.quantized import E2M1_VALUES, Code, QuantizedWeight

COLUMNS = 64
MOST_ROWS = 96  # Whose sums stay in the L1 cache beside a decoded group.
_LARGEST_GROUP = 64
_DECODED = (_LARGEST_GROUP + 2) * COLUMNS + MOST_ROWS
_PREFETCH_BYTES = 4096
# A coding is a `Code`, plus these flags.
_FOUR_BITS, _HAS_ZEROS, _FLOAT16_SCALES, _FLOAT32_SCALES = 2, 4, 8, 16
_INT4 = int(Code.INT4)
_SCALE_FLAGS = {torch.bfloat16: 0, torch.float16: _FLOAT16_SCALES, torch.float32: _FLOAT32_SCALES}
_SCALE_TYPES = {0: formats.BFLOAT16, _FLOAT16_SCALES: formats.FLOAT16, _FLOAT32_SCALES: np.float32}
_CODINGS = (*Code, Code.INT8 | _HAS_ZEROS, Code.INT4 | _HAS_ZEROS)
_F32, _I32 = ir.FloatType(), ir.IntType(32)
_Step = Callable[[Any, int, Any, int], Any]


def coding_of(weight: QuantizedWeight) -> int:
    scales = 0 if weight.scales is None else _SCALE_FLAGS[weight.scales.dtype]
    return weight.code | scales | _HAS_ZEROS * (weight.zeros is not None)


def pack(weight: QuantizedWeight, into_panels: Callable[[Array], Array]) -> Array:
    """Bytes, shaped as [panels, groups, a panel's share of a group]."""
    groups = weight.shape[1] // math.gcd(weight.group_size, _LARGEST_GROUP)
    scales = torch.ones(weight.shape[0], 1, dtype=torch.bfloat16) if weight.scales is None else weight.scales
    by_group = [
        each.repeat_interleave(groups // each.shape[1], dim=1)
        for each in (scales.view(torch.int16) if scales.element_size() == 2 else scales, weight.zeros)
        if each is not None
    ]
    codes = weight.values.contiguous().view(torch.int32 if weight.code.per_byte == 2 else torch.uint8)
    parts = []
    for tensor in (*by_group, codes):
        panels = into_panels(tensor.numpy())
        by_task = panels.reshape(-1, COLUMNS // PANEL_WIDTH, *panels.shape[1:]).transpose(0, 2, 1, 3)
        parts.append(np.ascontiguousarray(by_task).reshape(len(by_task), groups, -1).view(np.uint8))
    return np.concatenate(parts, axis=2).reshape(len(panels), groups, -1)


def _switch(e: Emitter, value: Any, cases: dict[int, Callable[[], Any]]) -> Any:
    """The vector that one of the cases makes."""
    end, blocks = e.ir.append_basic_block(), {key: e.ir.append_basic_block() for key in cases}
    switch, results = e.ir.switch(value, next(iter(blocks.values()))), []
    for key, emit in cases.items():
        switch.add_case(int(key), blocks[key])
        e.ir.position_at_end(blocks[key])
        results.append((emit(), e.ir.block))
        e.ir.branch(end)
    e.ir.position_at_end(end)
    chosen = e.ir.phi(ir.VectorType(_F32, COLUMNS))
    for result in results:
        chosen.add_incoming(*result)
    return chosen


def _look_up(e: Emitter, words: Any, table: tuple[float, ...]) -> Any:
    """AVX-512's permutation reads the low four bits of each index, and ignores the others."""
    floats = ir.VectorType(_F32, 16)
    kind = ir.FunctionType(floats, [floats, ir.VectorType(_I32, 16)])
    permute = cgutils.get_or_insert_function(e.ir.module, kind, "llvm.x86.avx512.permvar.sf.512")
    parts = (e.lanes(words, words, range(start, start + 16)) for start in range(0, COLUMNS, 16))
    return e.joined([e.ir.call(permute, [floats(list(table)), part]) for part in parts])


def _low_nibbles(e: Emitter, words: Any, code: Code) -> Any:
    if HAS_AVX512:
        return _look_up(e, words, E2M1_VALUES if code == Code.E2M1 else tuple(map(float, range(-8, 8))))
    whole, real = words.type, ir.VectorType(_F32, COLUMNS)
    if code == Code.INT4:
        return e.ir.sitofp(e.ir.and_(words, whole(15)), real)
    # As float16, these bits mean the value times 2**-14, subnormals included.
    size, sign = (e.ir.shl(e.ir.and_(words, whole(mask)), whole(by)) for mask, by in ((7, 9), (8, 12)))
    halves = e.ir.trunc(e.ir.or_(size, sign), ir.VectorType(ir.IntType(16), COLUMNS))
    return e.ir.fmul(
        e.ir.fpext(e.ir.bitcast(halves, ir.VectorType(ir.HalfType(), COLUMNS)), real), real(2.0**14)
    )


def _for_eight_inputs(
    e: Emitter,
    data: Any,
    at: Any,
    coding: Any,
    zeros: Any,
    state: Any,
    step: _Step,
    may_magnify: bool = False,
) -> Any:
    """Decodes the inputs from byte `at`. For each, `state = step(state, its index, its weights, factor)`.

    The weights are `factor` times too large. That is 1 unless `may_magnify`, which saves a shift.
    """

    def case(known: int) -> Any:
        code, result, start = Code(known % _HAS_ZEROS), state, e.ir.gep(data, [at])
        is_unsigned = code == Code.INT4 and not HAS_AVX512
        for index in range(8):
            factor = 16**index if is_unsigned and may_magnify and index < 7 else 1
            if code.per_byte == 1:
                stored = np.int8 if code == Code.INT8 else formats.FP8
                weights = simd.widen(e, start, _I32(index * COLUMNS), COLUMNS, stored)
            else:
                words = e.ir.load(e.at(start, _I32(0), _I32, COLUMNS), align=4)
                if factor > 1:
                    weights = e.ir.sitofp(e.ir.and_(words, words.type(15 * factor)), zeros.type)
                else:
                    weights = _low_nibbles(e, e.ir.lshr(words, words.type(4 * index)), code)
            if known & _HAS_ZEROS and not is_unsigned:
                weights = e.ir.fsub(weights, zeros)
            result = step(result, index, weights, factor)
        return result

    cases = {known: lambda known=known: case(known) for known in _CODINGS}
    return _switch(e, e.ir.and_(coding, coding.type(2 * _HAS_ZEROS - 1)), cases)  # type: ignore[arg-type]


@instruction(lambda panels, at, coding, zeros, *rest: zeros)
def _add_eight(
    e: Emitter, data: Any, at: Any, coding: Any, zeros: Any, sums: Any, x: Any, offset: Any
) -> Any:
    def add(total: Any, index: int, weights: Any, factor: int) -> Any:
        value = e.ir.load(e.ir.gep(x, [e.ir.add(offset, offset.type(index))]))
        return e.fma(e.spread(e.ir.fmul(value, _F32(1 / factor)), COLUMNS), weights, total)

    return _for_eight_inputs(e, data, at, coding, zeros, sums, add, may_magnify=True)


@instruction(lambda panels, at, coding, zeros, *rest: zeros)
def _decode_eight(e: Emitter, data: Any, at: Any, coding: Any, zeros: Any, out: Any, offset: Any) -> Any:
    def store(unchanged: Any, index: int, weights: Any, factor: int) -> Any:
        e.ir.store(weights, e.at(out, e.ir.add(offset, offset.type(index * COLUMNS)), _F32, COLUMNS), align=4)
        return unchanged

    return _for_eight_inputs(e, data, at, coding, zeros, zeros, store)


@instruction(lambda panels, at, coding: VectorType(COLUMNS))
def _load_scales(e: Emitter, data: Any, at: Any, coding: Any) -> Any:
    def load(stored: Any) -> Callable[[], Any]:
        return lambda: simd.widen(e, data, at, COLUMNS, stored)

    cases = {flag: load(stored) for flag, stored in _SCALE_TYPES.items()}
    return _switch(e, e.ir.and_(coding, coding.type(_FLOAT16_SCALES | _FLOAT32_SCALES)), cases)


@instruction(lambda panels, at: VectorType(COLUMNS))
def _load_zeros(e: Emitter, data: Any, at: Any) -> Any:
    return simd.widen(e, data, at, COLUMNS, np.int8)


@routine
def _negated_sum(x: Array, source: int, group: int) -> float:
    total = simd.broadcast(0.0, 8)
    for k in range(0, group, 8):
        total = total - simd.load(x, source + k, total)
    return simd.lane_sum(total)  # type: ignore[no-any-return]


@routine
def _add_group(
    zero: Tile,
    x: Array,
    source: int,
    group: int,
    decoded: Array,
    column: int,
    sums: Array,
    at: int,
    is_unsigned: bool,
) -> None:
    """`decoded` holds the weights, their scales and, if unsigned, zero points and each `_negated_sum`."""
    tile = zero
    for first in range(0, group, 8):
        for k in range(first, first + 8):
            weights = simd.load(decoded, k * COLUMNS + column, zero[0])
            tile = simd.accumulate(tile, x, source + k, x.shape[1], weights)
    if is_unsigned:
        zeros = simd.load(decoded, (group + 1) * COLUMNS + column, zero[0])
        tile = simd.accumulate(tile, decoded, (group + 2) * COLUMNS + at // COLUMNS, 1, zeros)
    scales = simd.load(decoded, group * COLUMNS + column, zero[0])
    for row, vector in enumerate(tile):
        own = at + row * COLUMNS + column
        simd.store(sums, own, simd.fma(vector, scales, simd.load(sums, own, vector)))


_add_group_to_any = for_any_rows(_add_group, PANEL_WIDTH)


@routine
def multiply_task(
    panels: Array, coding: int, panel: int, x: Array, start: int, stop: int, sums: Array
) -> None:
    """Fills `sums`, [rows, COLUMNS], for some rows of `x` and the task that begins at `panel`."""
    rows, group, at = stop - start, x.shape[1] // panels.shape[1], panel * panels.strides[0]
    scale_bytes = COLUMNS * (4 if coding & _FLOAT32_SCALES else 2)
    eight_bytes = COLUMNS * (4 if coding & _FOUR_BITS else 8)
    decoded = simd.array_at(simd.on_stack(_DECODED), (1,), x)
    zeros = total = nothing = simd.broadcast(0.0, COLUMNS)
    is_unsigned = not HAS_AVX512 and coding % _HAS_ZEROS == _INT4
    for row in range(rows):
        simd.store(sums, row * COLUMNS, nothing)
    for source in range(start * x.shape[1], (start + 1) * x.shape[1], group):
        scales, partial = _load_scales(panels, at, coding), nothing
        for byte in range(0, scale_bytes, 64):
            simd.prefetch(panels, at + _PREFETCH_BYTES + byte)
        at += scale_bytes
        if coding & _HAS_ZEROS:
            zeros, at = _load_zeros(panels, at), at + COLUMNS
        for k in range(0, group, 8):
            for byte in range(0, 4 * COLUMNS, 64):
                simd.prefetch(panels, at + _PREFETCH_BYTES + byte)
                if not coding & _FOUR_BITS:
                    simd.prefetch(panels, at + _PREFETCH_BYTES + 4 * COLUMNS + byte)
            if rows == 1:
                partial = _add_eight(panels, at, coding, zeros, partial, x, source + k)
            else:
                _decode_eight(panels, at, coding, zeros, decoded, k * COLUMNS)
            at += eight_bytes
        if rows == 1:
            if is_unsigned:
                partial = simd.fma(zeros + 8.0, _negated_sum(x, source, group), partial)
            total = simd.fma(partial, scales, total)
            continue
        if is_unsigned:
            simd.store(decoded, (group + 1) * COLUMNS, zeros + 8.0)
            for row in range(rows):
                negated = _negated_sum(x, source + row * x.shape[1], group)
                simd.store_one(decoded, (group + 2) * COLUMNS + row, negated)
        simd.store(decoded, group * COLUMNS, scales)
        for row in range(0, rows, TILE_ROWS):
            for column in range(0, COLUMNS, PANEL_WIDTH):
                _add_group_to_any(
                    rows - row,
                    x,
                    source + row * x.shape[1],
                    group,
                    decoded,
                    column,
                    sums,
                    row * COLUMNS,
                    is_unsigned,
                )
    if rows == 1:
        simd.store(sums, 0, total)
