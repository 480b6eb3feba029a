"""Prepares a row of inputs for a product: applies any norm, and rounds to the weight's kind of terms."""

import numpy as np

from engine.kernels.cpu import formats, simd
from engine.kernels.cpu.jit import routine
from engine.kernels.cpu.norm import LANES, normalize
from engine.kernels.cpu.simd import Array

_TERMS_FOR = {
    np.dtype(formats.BFLOAT16_TERMS): formats.BFLOAT16_TERMS,
    np.dtype(formats.INT8_TERMS): formats.INT16_TERMS,
}
_LARGEST_TERM = 32767
_LARGEST_TOTAL = 2**31 // 128 * 0.97  # Of a row's terms, so that no weights can overflow a sum.


def for_panels(room: Array, panels: Array) -> Array:
    """Float32 `room` of the inputs' shape, as the type that these panels take. Terms fill half a row."""
    return room.view(_TERMS_FOR.get(panels.dtype, np.float32))


@routine
def stage(x: Array, norm: Array, eps: float, staged: Array) -> None:
    """One row. `staged` may be the same memory as `x`."""
    if simd.holds_integers(staged):
        floats = simd.array_at(simd.address(staged), (len(x),), x)
        if norm.size:
            normalize(x, 0, norm, eps, floats)
        floats[-1] = _to_integers(floats if norm.size else x, staged)
    elif norm.size:
        normalize(x, 0, norm, eps, staged)
    else:
        for at in range(0, len(x), LANES):
            simd.store(staged, at, simd.load(x, at, simd.broadcast(0.0, LANES)))


@routine
def _to_integers(x: Array, staged: Array) -> float:
    """Returns what 1 is then worth: a 32,767th of the largest value, unless the row is very long."""
    largest = total = simd.broadcast(0.0, LANES)
    for at in range(0, len(x), LANES):
        values = simd.load(x, at, total)
        sizes = simd.maximum(values, values * -1.0)
        largest, total = simd.maximum(largest, sizes), total + sizes
    unit = max(simd.lane_sum(total) / _LARGEST_TOTAL, simd.lane_max(largest) / _LARGEST_TERM, 1e-30)
    for at in range(0, len(x), LANES):
        simd.store(staged, at, simd.load(x, at, total) * (1 / unit))
    return float(unit)
