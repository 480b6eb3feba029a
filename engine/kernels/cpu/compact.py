"""A second copy of bfloat16 weights, in 12 bits each and with no loss, for steps of a few rows.

Such a step is bound by memory, and so gains from reading a quarter less. A larger one is bound by arithmetic,
and would lose by decoding, so it reads the plain panels. Both give the same bits.

Nearly all of a column's exponents lie within 16 of its largest, so four bits do for an exponent. A panel
begins with a vector of each column's least exponent. Then come its *groups*, which each hold four inputs in
three vectors of 16-bit lanes. A lane has its own weight's sign, short exponent and mantissa, and four spare
bits. The three lanes' spare bits give the fourth input's weight.

A group with a smaller weight, or a zero, is *patched*: it holds only a marker, and the address of its four
vectors as they are. That is about one group in a hundred.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange

from engine.kernels.cpu import formats, simd
from engine.kernels.cpu.emitter import Emitter, instruction
from engine.kernels.cpu.jit import kernel, routine
from engine.kernels.cpu.simd import Array
from engine.kernels.cpu.tiles import PANEL_WIDTH

NONE = np.empty(0, formats.BFLOAT16_PAIRS)
MOST_ROWS = 4  # With more, decoding and the sums would not fit in AVX2's registers together.
GROUP_INPUTS = 4
WORDS = PANEL_WIDTH // 2  # In a vector.
GROUP_WORDS = 3 * WORDS
_OWN_BITS, _SPARE_BITS, _EXPONENT_BITS = 0x87FF, 0x7800, 0x7F80
_EXPONENT_RANGE = 15 << 7
_MARKER = -1  # A patched group's first 64 bits. The address follows.
_MOST_PATCHED = 0.15  # Of the groups. Beyond, as in a pruned model, it would save too little.
_PATCH_PREFETCH_BYTES = 1024
_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)


def pack(panels: Array, allocate: Callable[[int], Array]) -> Array:
    """The compact panels and then the patches, which must not move. `NONE` if it would not pay."""
    plain = panels.view(np.uint16)
    count, inputs, _ = plain.shape
    if inputs % GROUP_INPUTS:
        return NONE
    least = np.zeros((count, PANEL_WIDTH), np.uint16)
    is_patched = np.zeros((count, inputs // GROUP_INPUTS), np.bool_)
    _survey(plain, least, is_patched)
    patches = is_patched.sum(1)
    if patches.sum() > _MOST_PATCHED * is_patched.size:
        return NONE
    vectors = count + 3 * is_patched.size
    memory = allocate(2 * PANEL_WIDTH * (vectors + GROUP_INPUTS * int(patches.sum())))
    first_patches = vectors + GROUP_INPUTS * (patches.cumsum() - patches)
    _encode(plain, least, is_patched, first_patches, memory.view(np.uint16).reshape(-1, PANEL_WIDTH))
    return memory.view(formats.BFLOAT16_PAIRS)


@kernel
def _survey(plain: Array, least: Array, is_patched: Array) -> None:
    for panel in prange(len(plain)):
        _survey_panel(plain[panel], least[panel], is_patched[panel])


@routine
def _survey_panel(plain: Array, least: Array, is_patched: Array) -> None:
    for vector in plain:
        for lane in range(PANEL_WIDTH):
            least[lane] = max(least[lane], np.uint16(vector[lane] & _EXPONENT_BITS))
    for lane in range(PANEL_WIDTH):
        least[lane] = max(0, np.int64(least[lane]) - _EXPONENT_RANGE)
    for k, vector in enumerate(plain):
        too_small = False
        for lane in range(PANEL_WIDTH):
            too_small |= np.uint16(vector[lane] & _EXPONENT_BITS) < least[lane]
        may_read_as_marker = k % GROUP_INPUTS == 0
        for lane in range(4):
            may_read_as_marker &= np.uint16(vector[lane] - least[lane]) == _OWN_BITS
        is_patched[k // GROUP_INPUTS] |= too_small | may_read_as_marker


@kernel
def _encode(plain: Array, least: Array, is_patched: Array, first_patches: Array, out: Array) -> None:
    """`out` is [vectors, PANEL_WIDTH], and `first_patches` has the vector of each panel's."""
    for panel in prange(len(plain)):
        at, patch = np.int64(panel) * (1 + 3 * is_patched.shape[1]), first_patches[panel]
        for lane in range(PANEL_WIDTH):
            out[at, lane] = least[panel, lane]
        for group in range(is_patched.shape[1]):
            k, own = GROUP_INPUTS * group, at + 1 + 3 * group
            _encode_group(plain[panel], k, least[panel], out, own)
            if is_patched[panel, group]:
                _patch(plain[panel], k, out, own, patch, first_patches)
                patch += GROUP_INPUTS


@routine
def _patch(raw: Array, k: int, out: Array, at: int, patch: int, int64_like: Array) -> None:
    for index in range(GROUP_INPUTS):
        for lane in range(PANEL_WIDTH):
            out[patch + index, lane] = raw[k + index, lane]
    head = simd.array_at(simd.address(out[at]), (2,), int64_like)
    head[0], head[1] = _MARKER, simd.address(out[patch])


@routine
def _encode_group(raw: Array, k: int, least: Array, out: Array, at: int) -> None:
    """Solves for the spare bits that make `_fourth` right, beginning with those that depend on no others."""
    for lane in range(PANEL_WIDTH):
        base = np.int32(least[lane])
        a, b = (np.int32(raw[k, lane]) - base) & _OWN_BITS, (np.int32(raw[k + 1, lane]) - base) & _OWN_BITS
        c, d = (np.int32(raw[k + 2, lane]) - base) & _OWN_BITS, np.int32(raw[k + 3, lane]) - base
        wrong = d ^ a >> 11 ^ b >> 7 ^ c >> 3 ^ c << 1
        out[at, lane] = a | (wrong & 0xF) << 11
        out[at + 1, lane] = b | (wrong & 0xF0) << 7
        out[at + 2, lane] = c | (wrong & 0x700) << 3 | (wrong & 0x8000) >> 1


def _fourth(e: Emitter, a: Any, b: Any, c: Any) -> Any:
    """Shifts the spare bits into place. Packing allowed for the bits that come along, which saves masks."""
    lanes, shift = a.type, e.ir.lshr
    low = e.ir.xor(shift(a, lanes(11)), shift(b, lanes(7)))
    return e.ir.xor(low, e.ir.xor(shift(c, lanes(3)), e.ir.shl(c, lanes(1))))


@routine
def panel_words(inputs: int) -> int:
    return WORDS + inputs // GROUP_INPUTS * GROUP_WORDS


@instruction(lambda tile, *others: tile)
def accumulate_group(
    e: Emitter, tile: Any, x: Any, offset: Any, stride: Any, data: Any, panel_at: Any, at: Any
) -> Any:
    """As `simd.accumulate`, for four inputs. The group is at word `at`, and its panel at word `panel_at`."""

    def vector(pointer: Any, start: Any, index: int) -> Any:
        return e.ir.load(e.at(pointer, e.ir.add(start, _I64(index * WORDS)), _I16, PANEL_WIDTH), align=4)

    def decoded(index: int) -> Any:
        again = e.opaque(data)
        stored = (
            vector(data, at, index) if index < 3 else _fourth(e, *(vector(again, at, i) for i in range(3)))
        )
        return e.ir.add(e.ir.and_(stored, stored.type(_OWN_BITS)), vector(data, panel_at, 0))

    def added(inputs: Any, lanes_of: Callable[[int], Any]) -> tuple[list[Any], Any]:
        sums = tile
        for index in range(GROUP_INPUTS):
            weights = e.widen_pairs(e.ir.bitcast(lanes_of(index), ir.VectorType(_I32, WORDS)))
            sums = e.outer_product(sums, inputs, e.ir.add(offset, _I64(index)), stride, weights)
        return sums, e.ir.block

    head = e.ir.bitcast(e.ir.gep(data, [at]), _I64.as_pointer())
    is_patched = e.ir.icmp_signed("==", e.ir.load(head, align=4), _I64(_MARKER))
    with e.ir.if_else(is_patched, likely=False) as (then, otherwise):
        with then:
            patch = e.ir.inttoptr(e.ir.load(e.ir.gep(head, [_I64(1)]), align=4), data.type)
            for byte in range(0, 2 * GROUP_INPUTS * PANEL_WIDTH, 64):
                e.prefetch(patch, _I64(_PATCH_PREFETCH_BYTES + byte))
            patched = added(e.opaque(x), lambda index: vector(patch, _I64(0), index))
        with otherwise:
            usual = added(x, decoded)
    results = [e.ir.phi(each.type) for each in tile]
    for sums, block in (patched, usual):
        for result, total in zip(results, sums, strict=True):
            result.add_incoming(total, block)
    return results
