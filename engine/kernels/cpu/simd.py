"""Vectors of float32 as a Numba type, so that a kernel can keep a tile in registers.

Everything here is LLVM's portable vector code: one 16-lane vector becomes one AVX-512 register,
two AVX2 registers or four NEON registers. A *tile* is a tuple of vectors, one for each row.

Arrays are addressed by flat offset and are not bounds-checked. NumPy has no bfloat16 and Numba has
no float16, so an array's integer type says which 16-bit format it holds.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

BFLOAT16 = np.uint16
FLOAT16 = np.int16
# Word i of a vector holds lanes i and i + width / 2, so one shift and one mask widen it.
BFLOAT16_PAIRS = np.uint32

Vector = Any
Tile = Any
Array = Any

_F32, _I32, _I16 = ir.FloatType(), ir.IntType(32), ir.IntType(16)


class VectorType(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(name=f"float32x{width}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(_F32, vector.width))


class _Emitter:
    """An IR builder, with the few idioms that the instructions below share."""

    def __init__(self, context: Any, builder: Any, signature: Any) -> None:
        self.ir, self.kinds, self.result = builder, signature.args[0], signature.return_type
        self.context = context

    def argument(self, kind: Any, value: Any) -> Any:
        if isinstance(kind, types.Array):
            return self.context.make_array(kind)(self.context, self.ir, value).data
        if isinstance(kind, types.Float):
            return self.context.cast(self.ir, value, kind, types.float32)
        if isinstance(kind, types.BaseTuple):
            return cgutils.unpack_tuple(self.ir, value)
        return value

    def at(self, data: Any, offset: Any, element: Any, count: int) -> Any:
        pointer = self.ir.gep(data, [offset])
        return self.ir.bitcast(pointer, ir.VectorType(element, count).as_pointer())

    def lanes(self, first: Any, second: Any, chosen: range | list[int]) -> Any:
        return self.ir.shuffle_vector(first, second, ir.VectorType(_I32, len(chosen))(list(chosen)))

    def spread(self, value: Any, width: int) -> Any:
        if isinstance(value.type, ir.VectorType):
            return value
        one = self.ir.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, _I32(0))
        return self.lanes(one, one, [0] * width)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        name, kind = f"llvm.fmuladd.v{c.type.count}f32", ir.FunctionType(c.type, [c.type] * 3)
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, kind, name), [a, b, c])

    def larger(self, a: Any, b: Any) -> Any:
        return self.ir.select(self.ir.fcmp_ordered(">", a, b), a, b)

    def fold(self, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
        while (half := vector.type.count // 2) > 0:
            low, high = range(half), range(half, 2 * half)
            vector = combine(self.lanes(vector, vector, low), self.lanes(vector, vector, high))
        return self.ir.extract_element(vector, _I32(0))


def _instruction(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Makes a Numba intrinsic of a function that emits LLVM code.

    `result` maps the argument types to the result type. The function is given an `_Emitter`, then
    the arguments: an array as a pointer to its data, a float as float32 and a tile as a list.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            e = _Emitter(context, builder, signature)
            made = emit(e, *map(e.argument, e.kinds, cgutils.unpack_tuple(builder, packed[0])))
            if isinstance(made, list):
                return context.make_tuple(builder, e.result, made)
            return context.get_dummy_value() if made is None else made

        def typed(typing: Any, *kinds: Any) -> Any:
            return result(*kinds)(types.StarArgTuple.from_types(kinds)), generate

        typed.__name__ = typed.__qualname__ = emit.__name__
        return intrinsic(prefer_literal=True)(typed)

    return define


def _like_first(first: Any, *others: Any) -> Any:
    return first


def _nothing(*kinds: Any) -> Any:
    return types.none


@_instruction(lambda rows, width: types.UniTuple(VectorType(width.literal_value), rows.literal_value))
def zero_tile(e: _Emitter, rows: Any, width: Any) -> Any:
    return [ir.VectorType(_F32, e.result.dtype.width)(None)] * e.result.count


@_instruction(lambda value, width: VectorType(width.literal_value))
def broadcast(e: _Emitter, value: Any, width: Any) -> Any:
    return e.spread(value, e.result.width)


@_instruction(lambda array, offset, like: like)
def load(e: _Emitter, data: Any, offset: Any, like: Any) -> Any:
    """A vector as wide as `like`, widened to float32. `offset` counts values, also in pairs."""
    stored, width = np.dtype(e.kinds[0].dtype.name), like.type.count
    if stored == np.float32:
        return e.ir.load(e.at(data, offset, _F32, width), align=4)
    if stored == FLOAT16:
        return e.ir.fpext(e.ir.load(e.at(data, offset, ir.HalfType(), width), align=2), like.type)
    if stored == BFLOAT16:
        wide = ir.VectorType(_I32, width)
        words = e.ir.zext(e.ir.load(e.at(data, offset, _I16, width), align=2), wide)
        return e.ir.bitcast(e.ir.shl(words, wide(16)), like.type)
    halves = e.ir.bitcast(data, _I16.as_pointer())
    words = e.ir.load(e.at(halves, offset, _I32, width // 2), align=4)
    low, high = e.ir.shl(words, words.type(16)), e.ir.and_(words, words.type(-(1 << 16)))
    return e.ir.bitcast(e.lanes(low, high, range(width)), like.type)


def _narrow(e: _Emitter, vector: Any) -> Any:
    """Rounds to the nearest value, ties to even, in the format of the first argument."""
    stored, width = np.dtype(e.kinds[0].dtype.name), vector.type.count
    if stored == np.float32:
        return vector
    shorts, wide = ir.VectorType(_I16, width), ir.VectorType(_I32, width)
    if stored == FLOAT16:
        return e.ir.bitcast(e.ir.fptrunc(vector, ir.VectorType(ir.HalfType(), width)), shorts)
    bits = e.ir.bitcast(vector, wide)
    odd = e.ir.and_(e.ir.lshr(bits, wide(16)), wide(1))
    return e.ir.trunc(e.ir.lshr(e.ir.add(bits, e.ir.add(odd, wide(0x7FFF))), wide(16)), shorts)


@_instruction(_nothing)
def store(e: _Emitter, data: Any, offset: Any, vector: Any) -> None:
    narrow = _narrow(e, vector)
    e.ir.store(narrow, e.at(data, offset, narrow.type.element, narrow.type.count), align=2)


@_instruction(_nothing)
def store_one(e: _Emitter, data: Any, offset: Any, value: Any) -> None:
    narrow = e.ir.extract_element(_narrow(e, e.spread(value, 1)), _I32(0))
    e.ir.store(narrow, e.ir.gep(data, [offset]))


@_instruction(_like_first)
def accumulate(e: _Emitter, tile: Any, data: Any, offset: Any, stride: Any, vector: Any) -> Any:
    """`tile[row] + data[offset + row * stride] * vector` for each row: one outer product."""
    sums = []
    for row, total in enumerate(tile):
        index = e.ir.add(offset, e.ir.mul(stride, stride.type(row)))
        factor = e.spread(e.ir.load(e.ir.gep(data, [index])), vector.type.count)
        sums.append(e.fma(factor, vector, total))
    return sums


@_instruction(_like_first)
def fma(e: _Emitter, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, where `b` and `c` may be scalars."""
    return e.fma(a, e.spread(b, a.type.count), e.spread(c, a.type.count))


@_instruction(_like_first)
def maximum(e: _Emitter, a: Any, b: Any) -> Any:
    return e.larger(a, e.spread(b, a.type.count))


@_instruction(_like_first)
def keep_lanes(e: _Emitter, vector: Any, start: Any, stop: Any, fill: Any) -> Any:
    """Replaces the lanes outside `start:stop` by `fill`."""
    width = vector.type.count
    index = ir.VectorType(_I32, width)(list(range(width)))
    start, stop = (e.spread(e.ir.trunc(bound, _I32), width) for bound in (start, stop))
    kept = e.ir.and_(e.ir.icmp_signed(">=", index, start), e.ir.icmp_signed("<", index, stop))
    return e.ir.select(kept, vector, e.spread(fill, width))


@_instruction(lambda vector: types.UniTuple(VectorType(vector.width // 2), 2))
def halves(e: _Emitter, vector: Any) -> Any:
    half = vector.type.count // 2
    return [e.lanes(vector, vector, range(start, start + half)) for start in (0, half)]


@_instruction(lambda vector, index: types.float32)
def lane(e: _Emitter, vector: Any, index: Any) -> Any:
    return e.ir.extract_element(vector, index)


@_instruction(lambda vector: types.float32)
def lane_sum(e: _Emitter, vector: Any) -> Any:
    return e.fold(vector, e.ir.fadd)


@_instruction(lambda vector: types.float32)
def lane_max(e: _Emitter, vector: Any) -> Any:
    return e.fold(vector, e.larger)


@_instruction(_like_first)
def exp(e: _Emitter, x: Any) -> Any:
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


@_instruction(_nothing)
def prefetch(e: _Emitter, data: Any, byte_offset: Any) -> None:
    """Asks for a cache line. An address past the array is harmless."""
    pointer = e.ir.gep(e.ir.bitcast(data, cgutils.voidptr_t), [byte_offset])
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(e.ir.module, kind, "llvm.prefetch.p0")
    e.ir.call(function, [pointer, _I32(0), _I32(3), _I32(1)])


@_instruction(lambda counter: types.int64)
def take_ticket(e: _Emitter, counter: Any) -> Any:
    """Atomically adds 1 to an int64 counter and returns what it held."""
    return e.ir.atomic_rmw("add", counter, ir.IntType(64)(1), "monotonic")


def _define_operator(python: Callable[..., Any], llvm: str) -> None:
    def emit(e: _Emitter, a: Any, b: Any) -> Any:
        return getattr(e.ir, llvm)(a, e.spread(b, a.type.count))

    emit.__name__ = llvm
    instruction = _instruction(_like_first)(emit)

    def choose(a, b):  # type: ignore[no-untyped-def]  # Numba compares the two signatures.
        return (lambda a, b: instruction(a, b)) if isinstance(a, VectorType) else None

    overload(python, jit_options={"_nrt": False})(choose)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
