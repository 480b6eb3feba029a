"""`--quantization`: rounds float weights as they are loaded, with no calibration data."""

from collections.abc import Callable
from typing import Literal

import torch

from engine.kernels.fp8 import LARGEST, to_fp8
from engine.kernels.linear.method import LinearWeight
from engine.kernels.linear.quantized import SMALLEST_GROUP, Code, QuantizedWeight, fuse, pack_nibbles
from engine.kernels.linear.unquantized import FloatWeight

Quantization = Literal[
    "none", "int8", "fp8", "int4", "checkpoint"
]  # The last only insists on a quantised one.

INT4_GROUP = 32
_VALUES_AT_ONCE = {"cpu": 1 << 17}  # The float32 copies stay in a core's cache.
_TINY = torch.finfo(torch.float32).tiny
# What a group's value of the largest size may become. Beyond -8 it is clipped, and the others are finer.
_INT4_EXTREMES = (-8.6, -8.0, -7.4, -6.9)


def quantize(weight: LinearWeight, quantization: Quantization, is_output_layer: bool = False) -> LinearWeight:
    """int8 stands in for the output layer's 4 bits, which cost much accuracy, and for an odd width."""
    if quantization in ("none", "checkpoint") or not isinstance(weight, FloatWeight):
        return weight
    inputs = weight.shape[1]
    rounding: Callable[[torch.Tensor], QuantizedWeight] = _int8
    if quantization == "fp8" and not inputs % SMALLEST_GROUP:
        rounding = _fp8
    elif quantization == "int4" and not inputs % INT4_GROUP and not is_output_layer:
        rounding = _int4
    rows = max(1, _VALUES_AT_ONCE.get(weight.values.device.type, 1 << 24) // inputs)
    return fuse([rounding(slab.float()) for slab in weight.values.split(rows)])


def _int8(weight: torch.Tensor) -> QuantizedWeight:
    scales = weight.abs().amax(1).div_(127).clamp_(min=_TINY)
    codes = (weight / scales[:, None]).round_().to(torch.int8)
    return QuantizedWeight(Code.INT8, codes.view(torch.uint8), scales)


def _fp8(weight: torch.Tensor) -> QuantizedWeight:
    scales = weight.abs().amax(1).div_(LARGEST).clamp_(min=_TINY)
    return QuantizedWeight(Code.E4M3, to_fp8(weight / scales[:, None]), scales)


def _int4(weight: torch.Tensor) -> QuantizedWeight:
    """Each group takes the scale with the least squared error, of a few. A scale may be negative."""
    groups: torch.Tensor = weight.unflatten(1, (-1, INT4_GROUP))
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    extreme = torch.where(high > -low, high, low)

    def rounded(scales: torch.Tensor) -> torch.Tensor:
        return (groups / torch.where(scales == 0, 1.0, scales)).round_().clamp_(-8, 7)

    best, best_gain = torch.zeros_like(extreme), torch.zeros_like(extreme)
    for target in _INT4_EXTREMES:
        codes = rounded(extreme / target)
        overlap = (codes * groups).sum(2, keepdim=True)
        fitted = overlap / codes.square_().sum(2, keepdim=True).clamp_(min=1)
        gain = fitted * overlap  # By how much the squared error is less than that of all zeros.
        best, best_gain = torch.where(gain > best_gain, fitted, best), torch.maximum(gain, best_gain)
    scales = best.bfloat16()
    codes = rounded(scales.float()).add_(8).to(torch.uint8).flatten(1)
    return QuantizedWeight(Code.INT4, pack_nibbles(codes), weight.new_ones(len(weight)), scales[..., 0])
