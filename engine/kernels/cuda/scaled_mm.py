"""torch's FP8 product, for large steps. It also rounds the activations to FP8, with scales found on the way.

Which scalings it takes depends on the GPU, the CUDA version and the shape. So each kind of weight tries it
once at load time, and uses it only if it runs and agrees with the product in 16 bits.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch.nn import functional

from engine.kernels.cuda.fp8 import to_fp8
from engine.kernels.cuda.tiles import Architecture
from engine.kernels.linear.quantized import Code, QuantizedWeight

_FIRST_CAPABILITY = 89
_BLOCK = 128
_ROW_MULTIPLE = 4  # cuBLAS needs it of the activations' block scales.
_TRIAL_ROWS = 67
_TOLERANCE = 0.06  # Of the result's norm. Rounding the activations costs about 0.03.

Product = Callable[[torch.Tensor], torch.Tensor]

_verdicts: dict[object, bool] = {}


@triton.jit(do_not_specialize=["rows"])
def _round_activations(
    x, codes, scales, rows, INPUTS: tl.constexpr, RUN: tl.constexpr, PADDED: tl.constexpr
) -> None:
    """One run of one row. `scales` is [runs, padded rows], and the padding becomes zeros."""
    row, run, k = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED)
    at = row * INPUTS + run * RUN + k
    values = tl.load(x + at, (k < RUN) & (row < rows), other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-12) / 448
    tl.store(codes + at, to_fp8(values / scale), k < RUN)
    tl.store(scales + run * tl.num_programs(0) + row, scale)


def product(
    weight: QuantizedWeight, placed: QuantizedWeight, dtype: torch.dtype, expected: Product
) -> Product | None:
    """`placed` is the weight on the device."""
    device, (outputs, inputs) = placed.values.device, weight.shape
    is_able = device.type == "cuda" and Architecture.of(device).capability >= _FIRST_CAPABILITY
    if not is_able or weight.code != Code.E4M3 or (found := _weight_scales(weight)) is None:
        return None
    weight_scales, run = found.to(device), weight.group_size
    transposed = placed.values.view(torch.float8_e4m3fn).T
    weight_scales = weight_scales[None] if weight.scales is None else weight_scales[:, : inputs // run].T

    def multiply(x: torch.Tensor) -> torch.Tensor:
        rows = -(-len(x) // _ROW_MULTIPLE) * _ROW_MULTIPLE
        codes = x.new_empty(rows, inputs, dtype=torch.uint8)
        scales = x.new_empty(inputs // run, rows, dtype=torch.float32)
        _round_activations[(rows, inputs // run)](
            x.contiguous(), codes, scales, len(x), inputs, run, triton.next_power_of_2(run)
        )
        by_row = scales.view(rows, 1) if run == inputs else scales.T
        out = torch._scaled_mm(
            codes.view(transposed.dtype), transposed, by_row, weight_scales, out_dtype=dtype
        )
        return out[: len(x)]

    kind = (device, dtype, outputs, inputs, run)
    if kind not in _verdicts:
        trial = torch.randn(_TRIAL_ROWS, inputs, generator=torch.Generator().manual_seed(0))
        _verdicts[kind] = _agree(multiply, expected, trial.to(device, dtype))
    return multiply if _verdicts[kind] else None


def _weight_scales(weight: QuantizedWeight) -> torch.Tensor | None:
    """One for each row, or for each square block. None if the weight has others."""
    if weight.scales is None:
        return weight.row_scales
    if weight.group_size != _BLOCK or weight.shape[0] % _BLOCK:
        return None
    by_block = (weight.scales.float() * weight.row_scales[:, None]).unflatten(0, (-1, _BLOCK))
    if not (by_block == by_block[:, :1]).all():
        return None
    return functional.pad(by_block[:, 0], (0, -by_block.shape[2] % _ROW_MULTIPLE))


def _agree(multiply: Product, expected: Product, x: torch.Tensor) -> bool:
    try:
        ours, theirs = multiply(x).float(), expected(x).float()
    except (RuntimeError, ValueError):
        return False
    return bool((ours - theirs).norm() < _TOLERANCE * theirs.norm())
