"""Root-mean-square normalisation."""

import numpy as np
from numba import prange

from engine.kernels.cpu import simd
from engine.kernels.cpu.jit import kernel, routine
from engine.kernels.cpu.simd import Array

_LANES = 16
# Below this many rows, waking the other threads costs more than it saves.
PARALLEL_ROWS = 32


@routine
def normalize(x: Array, offset: int, weight: Array, eps: float, out: Array) -> None:
    """Normalises `len(weight)` values of `x` from `offset` into the same place in `out`."""
    squares = simd.broadcast(0.0, _LANES)
    for at in range(offset, offset + len(weight), _LANES):
        values = simd.load(x, at, squares)
        squares = simd.fma(values, values, squares)
    scale = 1.0 / np.sqrt(simd.lane_sum(squares) / len(weight) + eps)
    for at in range(0, len(weight), _LANES):
        scaled = simd.load(x, offset + at, squares) * scale
        simd.store(out, offset + at, scaled * simd.load(weight, at, squares))


@kernel
def rms_norm(x: Array, weight: Array, eps: float, out: Array) -> None:
    if len(x) < PARALLEL_ROWS:
        for row in range(len(x)):
            normalize(x, row * len(weight), weight, eps, out)
    else:
        for row in prange(len(x)):
            normalize(x, np.int64(row) * len(weight), weight, eps, out)
