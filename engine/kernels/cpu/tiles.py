"""The size of a register tile on this processor."""

from collections.abc import Callable

import numba
from llvmlite import binding

from engine.kernels.cpu.jit import inlined
from engine.kernels.cpu.simd import zero_tile

_FEATURES = numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()

# 6 x 64 fills 24 of AVX-512's 32 registers; 6 x 16 fills 12 of AVX2's 16 and 24 of NEON's 32.
TILE_ROWS = 6
HAS_AVX2 = "+avx2" in _FEATURES
HAS_AVX512 = "+avx512f" in _FEATURES
PANEL_WIDTH = 64 if HAS_AVX512 else 16
# AMD's, known by SSE4a, runs at twice the rate of float32. Intel's is listed as slower than float32.
HAS_FAST_BFLOAT16 = "+avx512bf16" in _FEATURES and "+sse4a" in _FEATURES


def for_any_rows(body: Callable[..., None], width: int) -> Callable[..., None]:
    """Returns `call(rows, *args)`, which runs `body(tile, *args)` on a zero tile of that height.

    A tile's height is part of its type, so `body` is compiled once for each.
    """

    @inlined
    def call(rows: int, *args: object) -> None:
        if rows >= 6:
            body(zero_tile(6, width), *args)
        elif rows == 5:
            body(zero_tile(5, width), *args)
        elif rows == 4:
            body(zero_tile(4, width), *args)
        elif rows == 3:
            body(zero_tile(3, width), *args)
        elif rows == 2:
            body(zero_tile(2, width), *args)
        else:
            body(zero_tile(1, width), *args)

    return call
