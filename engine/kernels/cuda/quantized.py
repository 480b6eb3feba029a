"""Products with quantised weights. A tile is widened in registers to the activations' type."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch.nn import functional

from engine.kernels.cuda import scaled_mm
from engine.kernels.cuda.fp8 import from_fp8
from engine.kernels.linear.quantized import Code, QuantizedWeight

# Up to here a step waits for the weights, and reading fewer bytes pays. Beyond, cuBLAS's arithmetic does.
_FUSED_ROWS = 64
_FEW_ROWS = 16  # Up to here a smaller tile does. `QuantizedWeight.warm_up_rows` follows both limits.
_COLUMNS, _DEPTH = 32, 128  # Narrow tiles, so that a layer of 4,096 outputs still fills the device.
_WIDENED_VALUES = 1 << 25  # Bounds the 16-bit copy that a large step makes of a weight.
_INT8, _E4M3, _INT4, _E2M1 = (tl.constexpr(int(code)) for code in Code)
_FLOATS = tl.constexpr(-1)

Product = Callable[[torch.Tensor], torch.Tensor]


@triton.jit
def _by_group(
    table,
    rows,
    is_row,
    start,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """A scale or a zero point for each run of a tile's inputs: [rows, runs, 1]."""
    first = start + tl.arange(0, DEPTH // RUN)[None, :] * RUN
    found = tl.load(table + rows * (INPUTS // GROUP) + first // GROUP, is_row & (first < INPUTS), other=0)
    return found.to(tl.float32)[:, :, None]


@triton.jit
def load_weights(
    values, scales, zeros, rows, is_row, start, INPUTS: tl.constexpr, DEPTH: tl.constexpr,
    CODE: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, ZEROS: tl.constexpr,
):  # fmt: skip
    """[rows, DEPTH] from input `start`, before the rows' scales. `rows` and `is_row` are columns."""
    if CODE >= _INT4:
        k = start // 2 + tl.arange(0, DEPTH // 2)[None, :]
        pairs = tl.load(values + rows * (INPUTS // 2) + k, is_row & (k < INPUTS // 2), other=0)
        codes = tl.reshape(tl.join(pairs & 15, pairs >> 4), (rows.shape[0], DEPTH))
    else:
        k = start + tl.arange(0, DEPTH)[None, :]
        codes = tl.load(values + rows * INPUTS + k, is_row & (k < INPUTS), other=0)
    if CODE == _INT8:
        weights = codes.to(tl.int8, bitcast=True).to(tl.float32)
    elif CODE == _E4M3:
        weights = from_fp8(codes).to(tl.float32)
    elif CODE == _INT4:
        weights = codes.to(tl.float32) - 8
    elif CODE == _E2M1:  # As FP8, these bits mean the value over 64.
        weights = from_fp8(((codes & 7) << 2) | ((codes & 8) << 4)).to(tl.float32) * 64
    else:
        weights = codes
    if GROUP:
        runs = tl.reshape(weights, (rows.shape[0], DEPTH // RUN, RUN))
        if ZEROS:
            runs -= _by_group(zeros, rows, is_row, start, INPUTS, GROUP, RUN, DEPTH)
        runs *= _by_group(scales, rows, is_row, start, INPUTS, GROUP, RUN, DEPTH)
        weights = tl.reshape(runs, (rows.shape[0], DEPTH))
    return weights


def arguments_of(weight: QuantizedWeight | torch.Tensor, depth: int) -> dict[str, Any]:
    """What a kernel passes on to `load_weights`, and the rows' scales. Any tensor fills a gap."""
    if isinstance(weight, torch.Tensor):
        tensors = dict.fromkeys(("values", "scales", "zeros", "row_scales"), weight)
        form = {"INPUTS": weight.shape[-1], "CODE": _FLOATS.value, "GROUP": 0, "RUN": depth, "ZEROS": False}
        return tensors | form | {"DEPTH": depth}
    group = 0 if weight.scales is None else weight.group_size
    return {
        "values": weight.values,
        "scales": weight.row_scales if weight.scales is None else weight.scales,
        "zeros": weight.row_scales if weight.zeros is None else weight.zeros,
        "row_scales": weight.row_scales,
        "INPUTS": weight.shape[1],
        "DEPTH": depth,
        "CODE": int(weight.code),
        "GROUP": group,
        "RUN": math.gcd(group, depth),
        "ZEROS": weight.zeros is not None,
    }


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x, out, rows, values, scales, zeros, row_scales,
    OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INPUTS: tl.constexpr,
    DEPTH: tl.constexpr, CODE: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, ZEROS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.arange(0, ROWS)[:, None], tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    is_column = column < OUTPUTS
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)[None, :]
        inputs = tl.load(x + row * INPUTS + k, (row < rows) & (k < INPUTS), other=0.0)
        weights = load_weights(
            values, scales, zeros, column[:, None], is_column[:, None], start,
            INPUTS, DEPTH, CODE, GROUP, RUN, ZEROS,
        )  # fmt: skip
        sums = tl.dot(inputs, tl.trans(weights.to(inputs.dtype)), sums, input_precision="ieee")
    sums *= tl.load(row_scales + column, is_column, other=0.0)[None, :]
    tl.store(out + row * OUTPUTS + column[None, :], sums, (row < rows) & is_column[None, :])


@triton.jit(do_not_specialize=["first", "count"])
def _widen(
    out, first, count, values, scales, zeros, row_scales, ROWS: tl.constexpr, INPUTS: tl.constexpr,
    DEPTH: tl.constexpr, CODE: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, ZEROS: tl.constexpr,
) -> None:  # fmt: skip
    row, start = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * DEPTH
    weights = load_weights(
        values, scales, zeros, first + row, row < count, start, INPUTS, DEPTH, CODE, GROUP, RUN, ZEROS
    )
    k = start + tl.arange(0, DEPTH)[None, :]
    scaled = weights * tl.load(row_scales + first + row, row < count, other=0.0)
    tl.store(out + row * INPUTS + k, scaled, (row < count) & (k < INPUTS))


def product(weight: QuantizedWeight, device: torch.device, dtype: torch.dtype) -> Product:
    """Moves the weight to the device. The result maps [tokens, inputs] to [tokens, outputs]."""
    placed = weight.map(lambda tensor: tensor.contiguous().to(device))
    arguments, outputs = arguments_of(placed, _DEPTH), weight.shape[0]
    widened = partial(_multiply_widened, arguments, outputs)
    large = scaled_mm.product(weight, placed, dtype, expected=widened) or widened

    def multiply(x: torch.Tensor) -> torch.Tensor:
        if len(x) > _FUSED_ROWS:
            return large(x)
        out, tile_rows = x.new_empty(len(x), outputs), _FEW_ROWS if len(x) <= _FEW_ROWS else _FUSED_ROWS
        _multiply[(triton.cdiv(outputs, _COLUMNS),)](
            x.contiguous(), out, len(x), OUTPUTS=outputs, ROWS=tile_rows, COLUMNS=_COLUMNS, **arguments
        )
        return out

    return multiply


def _multiply_widened(arguments: dict[str, Any], outputs: int, x: torch.Tensor) -> torch.Tensor:
    parts, inputs = [], x.shape[1]
    slab = max(_COLUMNS, _WIDENED_VALUES // inputs // _COLUMNS * _COLUMNS)
    for first in range(0, outputs, slab):
        wide = x.new_empty(min(slab, outputs - first), inputs)
        grid = (triton.cdiv(len(wide), _COLUMNS), triton.cdiv(inputs, _DEPTH))
        _widen[grid](wide, first, len(wide), ROWS=_COLUMNS, **arguments)
        parts.append(functional.linear(x, wide))
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
