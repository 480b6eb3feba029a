"""Root-mean-square normalisation."""

import numpy as np

from engine.kernels.cpu import simd
from engine.kernels.cpu.jit import routine
from engine.kernels.cpu.simd import Array

LANES = 16


@routine
def normalize(x: Array, offset: int, weight: Array, eps: float, out: Array) -> None:
    """Normalises `len(weight)` values of `x` from `offset` into the same place in `out`."""
    squares = simd.broadcast(0.0, LANES)
    for at in range(offset, offset + len(weight), LANES):
        values = simd.load(x, at, squares)
        squares = simd.fma(values, values, squares)
    scale = 1.0 / np.sqrt(simd.lane_sum(squares) / len(weight) + eps)
    for at in range(0, len(weight), LANES):
        scaled = simd.load(x, offset + at, squares) * scale
        simd.store(out, offset + at, scaled * simd.load(weight, at, squares))
