"""Runs a function on every thread of a team.

Numba optimises all that a parallel loop calls several times over. So the loop here calls only an address.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from engine.kernels.cpu import team
from engine.kernels.cpu.emitter import Emitter, instruction
from engine.kernels.cpu.jit import kernel, part

_I64 = ir.IntType(64)
_ENTRY = ir.FunctionType(ir.VoidType(), [_I64, _I64])  # It takes the address of the arguments, and a rank.


def team_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Makes `kernel(threads, *args)` of `function(rank, team, args)`, which may allocate."""
    body = part(function)

    def launch(threads: int, *args: object) -> int:
        shared = team.new_team(threads)
        entry, arguments = _prepare_call(body, (shared, args))
        for rank in prange(threads):
            _call(entry, arguments, rank)
        return int(shared[0])  # Only so that Numba frees it no earlier.

    launch.__module__, launch.__qualname__ = function.__module__, f"{function.__qualname__}_on_team"
    return kernel(launch)  # type: ignore[return-value]


@intrinsic  # type: ignore[untyped-decorator]  # Numba has no types.
def _prepare_call(typing: Any, body: Any, arguments: Any) -> Any:
    """The addresses of an `_ENTRY` that calls `body`, and of the arguments' copy on the caller's stack."""
    signature = typing.resolve_function_type(body, (types.int64, *arguments), {})

    def generate(context: Any, builder: Any, outer: Any, values: Any) -> Any:
        stored = cgutils.alloca_once_value(builder, values[1])
        compiled = body.dispatcher.overloads[signature.args]
        context.add_linking_libs([compiled.library])
        entry = ir.Function(builder.module, _ENTRY, f"{compiled.fndesc.mangled_name}_entry")
        entry.linkage = "internal"
        inner = ir.IRBuilder(entry.append_basic_block())
        unpacked = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(entry.args[0], stored.type)))
        callee = context.declare_function(builder.module, compiled.fndesc)
        context.call_conv.call_function(
            inner, callee, signature.return_type, signature.args, [entry.args[1], *unpacked]
        )
        inner.ret_void()
        return context.make_tuple(
            builder, outer.return_type, [builder.ptrtoint(each, _I64) for each in (entry, stored)]
        )

    return types.UniTuple(types.int64, 2)(body, arguments), generate


@instruction(lambda *kinds: types.none)
def _call(e: Emitter, entry: Any, arguments: Any, rank: Any) -> None:
    e.ir.call(e.ir.inttoptr(entry, _ENTRY.as_pointer()), [arguments, rank])
