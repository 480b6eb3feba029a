"""Defines Numba intrinsics that emit LLVM's vector code."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from engine.kernels.cpu.formats import BFLOAT16_TERMS, INT16_TERMS

_F32, _I64, _I32, _I16 = ir.FloatType(), ir.IntType(64), ir.IntType(32), ir.IntType(16)


class VectorType(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(name=f"float32x{width}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(_F32, vector.width))


class Emitter:
    """An IR builder, with the few idioms that instructions share."""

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

    def dot(self, a: Any, b: Any, c: Any) -> Any:
        """`fma` for words of `BFLOAT16_TERMS`."""
        words, sums = ir.VectorType(_I32, 16), ir.VectorType(_F32, 16)
        kind, name = ir.FunctionType(sums, [sums, words, words]), "llvm.x86.avx512bf16.dpbf16ps.512"
        function, parts = cgutils.get_or_insert_function(self.ir.module, kind, name), []
        for start in range(0, c.type.count, 16):
            x, y, total = (self.lanes(each, each, range(start, start + 16)) for each in (a, b, c))
            parts.append(
                self.ir.call(function, [total, self.ir.bitcast(x, words), self.ir.bitcast(y, words)])
            )
        return self.joined(parts)

    def integer_dot(self, a: Any, b: Any, c: Any) -> Any:
        """`fma` for lanes of two 16-bit integers. LLVM knows this pattern as one instruction."""
        width = c.type.count
        shorts, wide = ir.VectorType(_I16, 2 * width), ir.VectorType(_I32, 2 * width)
        products = self.ir.mul(*(self.ir.sext(self.ir.bitcast(each, shorts), wide) for each in (a, b)))
        pairs = self.ir.add(*(self.lanes(products, products, range(first, 2 * width, 2)) for first in (0, 1)))
        return self.ir.bitcast(self.ir.add(self.ir.bitcast(c, pairs.type), pairs), c.type)

    def holds(self, argument: int, stored: Any) -> bool:
        return bool(self.kinds[argument].dtype.name == np.dtype(stored).name)

    def outer_product(self, tile: list[Any], data: Any, offset: Any, stride: Any, vector: Any) -> list[Any]:
        """`data` is the instruction's second argument, whose type says how to multiply."""
        add = (
            self.dot
            if self.holds(1, BFLOAT16_TERMS)
            else self.integer_dot
            if self.holds(1, INT16_TERMS)
            else self.fma
        )
        sums = []
        for row, total in enumerate(tile):
            index = self.ir.add(offset, self.ir.mul(stride, stride.type(row)))
            factor = self.spread(self.ir.load(self.ir.gep(data, [index])), vector.type.count)
            sums.append(add(factor, vector, total))
        return sums

    def widen_pairs(self, words: Any) -> Any:
        low, high = self.ir.shl(words, words.type(16)), self.ir.and_(words, words.type(-(1 << 16)))
        width = 2 * words.type.count
        return self.ir.bitcast(self.lanes(low, high, range(width)), ir.VectorType(_F32, width))

    def prefetch(self, data: Any, byte_offset: Any) -> None:
        pointer = self.ir.gep(self.ir.bitcast(data, cgutils.voidptr_t), [byte_offset])
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(self.ir.module, kind, "llvm.prefetch.p0")
        self.ir.call(function, [pointer, _I32(0), _I32(2), _I32(1)])

    def opaque(self, pointer: Any) -> Any:
        """The same address, which LLVM takes for another. So it loads again, which spares registers."""
        return self.ir.asm(
            ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False
        )

    def joined(self, parts: list[Any]) -> Any:
        while len(parts) > 1:
            both = range(2 * parts[0].type.count)
            parts = [self.lanes(parts[at], parts[at + 1], both) for at in range(0, len(parts), 2)]
        return parts[0]

    def larger(self, a: Any, b: Any) -> Any:
        return self.ir.select(self.ir.fcmp_ordered(">", a, b), a, b)

    def fold(self, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
        while (half := vector.type.count // 2) > 0:
            low, high = range(half), range(half, 2 * half)
            vector = combine(self.lanes(vector, vector, low), self.lanes(vector, vector, high))
        return self.ir.extract_element(vector, _I32(0))


def instruction(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Makes a Numba intrinsic of a function that emits LLVM code.

    `result` maps the argument types to the result type. The function is given an `Emitter`, then
    the arguments: an array as a pointer to its data, a float as float32 and a tile as a list.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            e = Emitter(context, builder, signature)
            made = emit(e, *map(e.argument, e.kinds, cgutils.unpack_tuple(builder, packed[0])))
            if isinstance(made, list):
                return context.make_tuple(builder, e.result, made)
            return context.get_dummy_value() if made is None else made

        def typed(typing: Any, *kinds: Any) -> Any:
            return result(*kinds)(types.StarArgTuple.from_types(kinds)), generate

        typed.__name__ = typed.__qualname__ = emit.__name__
        return intrinsic(prefer_literal=True)(typed)

    return define
