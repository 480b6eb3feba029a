"""Counters that threads share."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.kernels.cpu.emitter import Emitter, instruction

_I64, _I32 = ir.IntType(64), ir.IntType(32)


@instruction(lambda *kinds: types.none)
def add_to_counter(e: Emitter, counters: Any, index: Any, amount: Any) -> None:
    """Counters are int64, and are changed atomically."""
    e.ir.atomic_rmw("add", e.ir.gep(counters, [index]), amount, "release")


@instruction(lambda counters, index, seen, value: types.boolean)
def replace_counter(e: Emitter, counters: Any, index: Any, seen: Any, value: Any) -> Any:
    """Only if it still holds `seen`."""
    return e.ir.extract_value(e.ir.cmpxchg(e.ir.gep(counters, [index]), seen, value, "monotonic"), 1)


@instruction(lambda counters, index: types.int64)
def read_counter(e: Emitter, counters: Any, index: Any) -> Any:
    """Whoever reads a sum also sees what was written before it."""
    return e.ir.load_atomic(e.ir.gep(counters, [index]), "acquire", 8, typ=_I64)


@instruction(lambda *kinds: types.none)
def yield_core(e: Emitter) -> None:
    e.ir.call(cgutils.get_or_insert_function(e.ir.module, ir.FunctionType(_I32, []), "sched_yield"), [])
