"""Vectors of float32 as a Numba type, so that a kernel can keep a tile in registers.

All but the bfloat16 dot product is LLVM's portable vector code: one 16-lane vector becomes one AVX-512
register, two AVX2 registers or four NEON registers. A *tile* is a tuple of vectors, one for each row.

Arrays are addressed by flat offset and are not bounds-checked. Their types are those of `formats`.
"""

import operator
from collections.abc import Callable
from itertools import accumulate as running
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import overload

from engine.kernels.cpu.emitter import Emitter, VectorType, instruction
from engine.kernels.cpu.formats import (
    BFLOAT16,
    BFLOAT16_PAIRS,
    BFLOAT16_TERMS,
    FLOAT16,
    FP8,
    INT8_TERMS,
    INT16_TERMS,
)

Vector = Any
Tile = Any
Array = Any

_F32, _I64, _I32, _I16 = ir.FloatType(), ir.IntType(64), ir.IntType(32), ir.IntType(16)


def _like_first(first: Any, *others: Any) -> Any:
    return first


def _nothing(*kinds: Any) -> Any:
    return types.none


@instruction(lambda rows, width: types.UniTuple(VectorType(width.literal_value), rows.literal_value))
def zero_tile(e: Emitter, rows: Any, width: Any) -> Any:
    return [ir.VectorType(_F32, e.result.dtype.width)(None)] * e.result.count


@instruction(lambda value, width: VectorType(width.literal_value))
def broadcast(e: Emitter, value: Any, width: Any) -> Any:
    return e.spread(value, e.result.width)


def widen(e: Emitter, data: Any, offset: Any, width: int, stored: Any = None) -> Any:
    """Loads a vector of float32. Unless `stored` names a format, it is that of the first argument."""
    stored, real = np.dtype(stored or e.kinds[0].dtype.name), ir.VectorType(_F32, width)
    if stored == FP8:  # As float16, these bits mean the value over 256, subnormals included.
        shorts = ir.VectorType(_I16, width)
        bits = e.ir.sext(e.ir.load(e.at(data, offset, ir.IntType(8), width), align=1), shorts)
        bits = e.ir.and_(e.ir.shl(bits, shorts(7)), shorts(~0x4000))
        return e.ir.fmul(
            e.ir.fpext(e.ir.bitcast(bits, ir.VectorType(ir.HalfType(), width)), real), real(256.0)
        )
    if stored in (np.float32, BFLOAT16_TERMS):
        return e.ir.load(e.at(data, offset, _F32, width), align=4)
    if stored == INT8_TERMS:
        terms = e.at(e.ir.bitcast(data, _I16.as_pointer()), offset, ir.IntType(8), 2 * width)
        return e.ir.bitcast(e.ir.sext(e.ir.load(terms, align=2), ir.VectorType(_I16, 2 * width)), real)
    if stored == np.int8:
        return e.ir.sitofp(e.ir.load(e.at(data, offset, ir.IntType(8), width), align=1), real)
    if stored == FLOAT16:
        return e.ir.fpext(e.ir.load(e.at(data, offset, ir.HalfType(), width), align=2), real)
    if stored == BFLOAT16:
        wide = ir.VectorType(_I32, width)
        words = e.ir.zext(e.ir.load(e.at(data, offset, _I16, width), align=2), wide)
        return e.ir.bitcast(e.ir.shl(words, wide(16)), real)
    halves = e.ir.bitcast(data, _I16.as_pointer())
    return e.widen_pairs(e.ir.load(e.at(halves, offset, _I32, width // 2), align=4))


@instruction(lambda array, offset, like: like)
def load(e: Emitter, data: Any, offset: Any, like: Any) -> Any:
    """A vector as wide as `like`, widened to float32. `offset` counts lanes. Terms stay as they are."""
    return widen(e, data, offset, like.type.count)


@instruction(lambda array, starts, offset, like: like)
def load_parts(e: Emitter, data: Any, starts: Any, offset: Any, like: Any) -> Any:
    """Like `load`, with 16 lanes from `offset` past each of `starts`, for as many as it takes."""
    return e.joined(
        [widen(e, data, e.ir.add(start, offset), 16) for start in starts[: like.type.count // 16]]
    )


def bytes_of_lane(array: Any) -> int:
    stored = np.dtype(array.dtype.name)
    return 2 if stored in (BFLOAT16_PAIRS, INT8_TERMS) else stored.itemsize


@instruction(lambda array: types.int64)
def lane_bytes(e: Emitter, data: Any) -> Any:
    return _I64(bytes_of_lane(e.kinds[0]))


@instruction(lambda array: types.int64)
def holds_terms(e: Emitter, data: Any) -> Any:
    """Of an array of inputs."""
    return _I64(int(not e.holds(0, np.float32)))


@instruction(lambda array: types.int64)
def holds_integers(e: Emitter, data: Any) -> Any:
    return _I64(int(e.holds(0, INT16_TERMS)))


def _to_fp8(e: Emitter, vector: Any) -> Any:
    """It saturates."""
    real, wide = vector.type, ir.VectorType(_I32, vector.type.count)
    signed = e.ir.bitcast(vector, wide)
    size = e.ir.bitcast(e.ir.and_(signed, wide(0x7FFFFFFF)), real)
    size = e.ir.select(e.ir.fcmp_ordered("<", size, real(448.0)), size, real(448.0))
    bits = e.ir.bitcast(size, wide)
    odd = e.ir.and_(e.ir.lshr(bits, wide(20)), wide(1))
    normal = e.ir.lshr(e.ir.add(bits, e.ir.add(odd, wide(0x7FFFF - (120 << 23)))), wide(20))
    # Beside 2**14, the last bit of a float32 is worth a subnormal's step.
    subnormal = e.ir.and_(e.ir.bitcast(e.ir.fadd(size, real(2.0**14)), wide), wide(15))
    code = e.ir.select(e.ir.fcmp_ordered("<", size, real(2.0**-6)), subnormal, normal)
    sign = e.ir.and_(e.ir.lshr(signed, wide(24)), wide(0x80))
    return e.ir.trunc(e.ir.or_(code, sign), ir.VectorType(ir.IntType(8), real.count))


def _narrow(e: Emitter, vector: Any) -> Any:
    """Rounds to the nearest value, ties to even, in the format of the first argument."""
    stored, width = np.dtype(e.kinds[0].dtype.name), vector.type.count
    if stored == np.float32:
        return vector
    shorts, wide = ir.VectorType(_I16, width), ir.VectorType(_I32, width)
    if stored == FLOAT16:
        return e.ir.bitcast(e.ir.fptrunc(vector, ir.VectorType(ir.HalfType(), width)), shorts)
    if stored == INT16_TERMS:  # Beside 1.5 * 2**23, the last bit of a float32 is worth 1.
        return e.ir.trunc(e.ir.bitcast(e.ir.fadd(vector, vector.type(12582912.0)), wide), shorts)
    if stored == FP8:
        return _to_fp8(e, vector)
    bits = e.ir.bitcast(vector, wide)
    odd = e.ir.and_(e.ir.lshr(bits, wide(16)), wide(1))
    return e.ir.trunc(e.ir.lshr(e.ir.add(bits, e.ir.add(odd, wide(0x7FFF))), wide(16)), shorts)


@instruction(_nothing)
def store(e: Emitter, data: Any, offset: Any, vector: Any) -> None:
    """`offset` counts values, also in terms."""
    narrow = _narrow(e, vector)
    data = e.ir.bitcast(data, narrow.type.element.as_pointer())
    e.ir.store(narrow, e.at(data, offset, narrow.type.element, narrow.type.count), align=1)


@instruction(_nothing)
def store_tile(e: Emitter, data: Any, tile: Any) -> None:
    """Row after row, as the bits are."""
    for row, vector in enumerate(tile):
        e.ir.store(vector, e.at(data, _I64(row * vector.type.count), _F32, vector.type.count), align=4)


@instruction(_nothing)
def store_one(e: Emitter, data: Any, offset: Any, value: Any) -> None:
    narrow = e.ir.extract_element(_narrow(e, e.spread(value, 1)), _I32(0))
    e.ir.store(narrow, e.ir.gep(data, [offset]))


@instruction(_like_first)
def accumulate(e: Emitter, tile: Any, data: Any, offset: Any, stride: Any, vector: Any) -> Any:
    """`tile[row] + data[offset + row * stride] * vector` for each row: one outer product."""
    return e.outer_product(tile, data, offset, stride, vector)


@instruction(_like_first)
def finished(e: Emitter, sums: Any, data: Any, scale_at: Any) -> Any:
    """Sums as float32. Those of integer inputs are multiplied by the float32 at word `scale_at` of them."""
    if not e.holds(1, INT16_TERMS):
        return sums
    scale = e.ir.bitcast(e.ir.load(e.ir.gep(data, [scale_at])), _F32)
    integers = e.ir.bitcast(sums, ir.VectorType(_I32, sums.type.count))
    return e.ir.fmul(e.ir.sitofp(integers, sums.type), e.spread(scale, sums.type.count))


@instruction(_like_first)
def fma(e: Emitter, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, where `b` and `c` may be scalars."""
    return e.fma(a, e.spread(b, a.type.count), e.spread(c, a.type.count))


@instruction(_like_first)
def maximum(e: Emitter, a: Any, b: Any) -> Any:
    return e.larger(a, e.spread(b, a.type.count))


@instruction(_like_first)
def keep_lanes(e: Emitter, vector: Any, start: Any, stop: Any, fill: Any) -> Any:
    """Replaces the lanes outside `start:stop` by `fill`."""
    width = vector.type.count
    index = ir.VectorType(_I32, width)(list(range(width)))
    start, stop = (e.spread(e.ir.trunc(bound, _I32), width) for bound in (start, stop))
    kept = e.ir.and_(e.ir.icmp_signed(">=", index, start), e.ir.icmp_signed("<", index, stop))
    return e.ir.select(kept, vector, e.spread(fill, width))


@instruction(lambda vector: types.UniTuple(VectorType(vector.width // 2), 2))
def halves(e: Emitter, vector: Any) -> Any:
    half = vector.type.count // 2
    return [e.lanes(vector, vector, range(start, start + half)) for start in (0, half)]


@instruction(lambda vector, index: types.float32)
def lane(e: Emitter, vector: Any, index: Any) -> Any:
    return e.ir.extract_element(vector, index)


@instruction(lambda vector: types.float32)
def lane_sum(e: Emitter, vector: Any) -> Any:
    return e.fold(vector, e.ir.fadd)


@instruction(lambda vector: types.float32)
def lane_max(e: Emitter, vector: Any) -> Any:
    return e.fold(vector, e.larger)


@instruction(_like_first)
def exp(e: Emitter, x: Any) -> Any:
    """e ** x to 3e-7 of its value; exactly 1 at 0, exactly 0 below -88, and flat above 88."""
    real, whole = x.type, ir.VectorType(_I32, x.type.count)
    x = e.larger(real(-88.0), x)
    x = e.ir.select(e.ir.fcmp_ordered("<", real(88.0), x), real(88.0), x)
    # Adding 1.5 * 2**23 rounds x / ln 2 to an integer n, and leaves n + 127 in the low bits.
    shifter = real(12582912.0 + 127.0)
    shifted = e.fma(x, real(1.4426950408889634), shifter)
    n = e.ir.fsub(shifted, shifter)
    rest = e.fma(n, real(2.1219444005469057e-4), e.fma(n, real(-0.693359375), x))
    series = real(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = e.fma(series, rest, real(coefficient))
    two_to_n = e.ir.bitcast(e.ir.shl(e.ir.bitcast(shifted, whole), whole(23)), real)
    return e.ir.fmul(series, two_to_n)


@instruction(_nothing)
def prefetch(e: Emitter, data: Any, byte_offset: Any) -> None:
    """Asks for a line into the L2 cache, which can wait for more of them at once than L1.

    An address past the array is harmless.
    """
    e.prefetch(data, byte_offset)


@instruction(lambda array: types.int64)
def address(e: Emitter, data: Any) -> Any:
    return e.ir.ptrtoint(data, _I64)


@instruction(lambda count: types.int64)
def on_stack(e: Emitter, count: Any) -> Any:
    """The address of room for a constant number of float32, on a cache line, until the routine returns."""
    with e.ir.goto_entry_block():
        room = e.ir.alloca(_F32, e.kinds[0].literal_value)
        room.align = 64
    return e.ir.ptrtoint(room, _I64)


@instruction(lambda address, shape, like: types.Array(like.dtype, len(shape), "C"))
def array_at(e: Emitter, address: Any, shape: Any, like: Any) -> Any:
    """An array of the type of `like`, over memory that somebody else keeps alive."""
    array, size = e.context.make_array(e.result)(e.context, e.ir), _I64(e.result.dtype.bitwidth // 8)
    strides = [*running(reversed(shape[1:]), e.ir.mul, initial=size)][::-1]
    e.context.populate_array(
        array,
        data=e.ir.inttoptr(address, like.type),
        shape=shape,
        strides=strides,
        itemsize=size,
        meminfo=None,
    )
    return array._getvalue()


def _define_operator(python: Callable[..., Any], llvm: str) -> None:
    def emit(e: Emitter, a: Any, b: Any) -> Any:
        return getattr(e.ir, llvm)(a, e.spread(b, a.type.count))

    emit.__name__ = llvm
    compiled = instruction(_like_first)(emit)

    def choose(a, b):  # type: ignore[no-untyped-def]  # Numba compares the two signatures.
        return (lambda a, b: compiled(a, b)) if isinstance(a, VectorType) else None

    overload(python, jit_options={"_nrt": False})(choose)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
