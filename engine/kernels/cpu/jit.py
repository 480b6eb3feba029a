"""How the CPU kernels are compiled, and where the machine code is kept."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import UserWideCacheLocator
from numba.extending import register_jitable

from engine.cache_home import cache_home

_Function = TypeVar("_Function", bound=Callable[..., Any])

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_CACHE = cache_home() / "kernels" / hashlib.sha256(_SOURCES).hexdigest()[:16]


class SourceHashLocator(UserWideCacheLocator):
    """Names the cache after the text of this whole package.

    Numba's own locators watch a single file, so they miss a change to an intrinsic, and they name
    the cache after the install path, which is new for every Ray job.
    """

    def get_cache_path(self) -> str:
        return str(_CACHE)


def kernel(function: _Function) -> _Function:
    """An entry point. It releases the GIL, may use `prange`, and is cached on disk."""
    parallel = "prange" in function.__code__.co_names
    compiled = numba.njit(function, nogil=True, parallel=parallel, error_model="numpy")
    try:
        _CACHE.mkdir(parents=True, exist_ok=True)
    except OSError:
        return cast(_Function, compiled)  # A read-only home costs a compile at each start.
    if os.access(_CACHE, os.W_OK):
        usual = numba.config.CACHE_LOCATOR_CLASSES
        numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.{SourceHashLocator.__name__}"
        compiled.enable_caching()
        numba.config.CACHE_LOCATOR_CLASSES = usual
    return cast(_Function, compiled)


def allocator(function: _Function) -> _Function:
    """Makes arrays for a kernel, which hands them to its routines."""
    return cast(_Function, register_jitable(function))


def routine(function: _Function) -> _Function:
    """Part of a kernel. It cannot allocate, so threads do not contend on reference counts."""
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(_Function, numba.njit(function, error_model="numpy", **options))
