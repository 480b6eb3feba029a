"""How the CPU kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite.binding import Linkage
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import cpu_target
from numba.extending import register_jitable

from engine.kernels.cpu.code_cache import CodeCache

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _UnoptimizedLibrary(JITCodeLibrary):
    """Numba optimises every function with all that it calls. Only a kernel needs that."""

    def _optimize_final_module(self) -> None:
        pass


class _SelfContainedLibrary(JITCodeLibrary):
    """Keeps its copies of the parts private, or the linker would call their unoptimised originals."""

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == Linkage.linkonce_odr:
                # An internal one would keep its symbol, and other code would call it by the wrong convention.
                function.linkage = Linkage.private
        super()._optimize_final_module()


class _PartCompiler(Compiler):
    library_class: type[JITCodeLibrary] = _UnoptimizedLibrary

    def define_pipelines(self) -> Any:
        self.state.library = self.library_class(self.state.targetctx.codegen(), self.library_class.__name__)
        self.state.library.enable_object_caching()
        return super().define_pipelines()


class _KernelCompiler(_PartCompiler):
    library_class = _SelfContainedLibrary


def part(function: _Function, **options: bool) -> _Function:
    """A function that only kernels call."""
    options |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(_Function, numba.njit(function, error_model="numpy", pipeline_class=_PartCompiler, **options))


def prepare() -> None:
    """Does what Numba would do before it loads the first kernel."""
    cpu_target.target_context.refresh()


def kernel(function: _Function) -> _Function:
    """An entry point. It releases the GIL, may use `prange`, and is cached on disk."""
    parallel = "prange" in function.__code__.co_names
    compiled = numba.njit(
        function, nogil=True, parallel=parallel, error_model="numpy", pipeline_class=_KernelCompiler
    )
    compiled._cache = CodeCache(f"{function.__module__}.{function.__qualname__}")
    return cast(_Function, compiled)


def allocator(function: _Function) -> _Function:
    """Makes arrays for a kernel, which hands them to its routines."""
    return cast(_Function, register_jitable(function))


def routine(function: _Function, inline: bool = False) -> _Function:
    """Part of a kernel. It cannot allocate, so threads do not contend on reference counts."""
    return part(function, _nrt=False, forceinline=inline)


def inlined(function: _Function) -> _Function:
    """A routine that is short beside its call, which passes seven words for each array."""
    return routine(function, inline=True)
