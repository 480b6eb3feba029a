"""The products of all of a layer's experts in one launch, whose size does not depend on the routing."""

import torch
import triton
import triton.language as tl

from engine.kernels.cuda.quantized import arguments_of, load_weights
from engine.kernels.experts import Routing
from engine.kernels.linear.quantized import QuantizedWeight

_FEW_ROWS, _MANY_ROWS = 16, 64  # In a tile. The first suits decodes, where an expert has few choices.
_COLUMNS = 64
_DEPTH_BYTES = 128


@triton.jit
def find_tile(bounds, EXPERTS: tl.constexpr, EXPERTS_PADDED: tl.constexpr, ROWS: tl.constexpr):
    """Each expert's choices are cut into tiles, and the programs take all the tiles in order.

    Returns this program's expert, which is past the last if it has none, and where its tile begins.
    """
    experts = tl.arange(0, EXPERTS_PADDED)
    starts = tl.load(bounds + experts, experts < EXPERTS, other=0)
    tiles = tl.cdiv(tl.load(bounds + experts + 1, experts < EXPERTS, other=0) - starts, ROWS)
    is_earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int64))
    tile = tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles, 0))
    return expert, tl.sum(tl.where(experts == expert, starts, 0)) + tile * ROWS


def most_tiles(choices: int, rows: int, experts: int) -> int:
    return min(choices, choices // rows + experts)


@triton.jit(do_not_specialize=["choices_per_row"])
def _multiply_grouped(
    x, biases, order, bounds, out, choices_per_row, values, scales, zeros, row_scales,
    EXPERTS: tl.constexpr, EXPERTS_PADDED: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, SCALED: tl.constexpr, BIASED: tl.constexpr, INPUTS: tl.constexpr,
    DEPTH: tl.constexpr, CODE: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, ZEROS: tl.constexpr,
) -> None:  # fmt: skip
    expert, first = find_tile(bounds, EXPERTS, EXPERTS_PADDED, ROWS)
    if expert >= EXPERTS:
        return
    ranks = first + tl.arange(0, ROWS)
    is_row = ranks < tl.load(bounds + expert + 1)
    choice = tl.load(order + ranks, is_row, other=0)

    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_column, weight_row = column < OUTPUTS, expert * OUTPUTS + column
    x += (choice // choices_per_row * INPUTS)[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)
        inputs = tl.load(x + k[None, :], is_row[:, None] & (k < INPUTS)[None, :], other=0.0)
        weights = load_weights(
            values, scales, zeros, weight_row[:, None], is_column[:, None], start,
            INPUTS, DEPTH, CODE, GROUP, RUN, ZEROS,
        )  # fmt: skip
        sums = tl.dot(inputs, tl.trans(weights.to(inputs.dtype)), sums, input_precision="ieee")
    if SCALED:
        sums *= tl.load(row_scales + weight_row, is_column, other=0.0)[None, :]
    if BIASED:
        sums += tl.load(biases + weight_row, is_column, other=0.0).to(tl.float32)[None, :]
    tl.store(out + choice[:, None] * OUTPUTS + column[None, :], sums, is_row[:, None] & is_column[None, :])


def multiply_grouped(
    x: torch.Tensor,  # [tokens or choices, inputs]
    routing: Routing,
    weights: QuantizedWeight | torch.Tensor,  # Stacked. Floats are [experts, outputs, inputs].
    biases: torch.Tensor | None,  # [experts, outputs]
    many_rows: bool | None = None,
) -> torch.Tensor:
    experts, choices, outputs = len(routing.bounds) - 1, len(routing.order), weights.shape[-2]
    if many_rows is None:
        many_rows = choices > _FEW_ROWS * experts
    rows = _MANY_ROWS if many_rows else _FEW_ROWS
    out = x.new_empty(choices, outputs)
    _multiply_grouped[(most_tiles(choices, rows, experts), triton.cdiv(outputs, _COLUMNS))](
        x.contiguous(), out if biases is None else biases, routing.order, routing.bounds, out,
        choices // len(x), EXPERTS=experts, EXPERTS_PADDED=triton.next_power_of_2(experts), OUTPUTS=outputs,
        ROWS=rows, COLUMNS=_COLUMNS, SCALED=isinstance(weights, QuantizedWeight), BIASED=biases is not None,
        **arguments_of(weights, _DEPTH_BYTES // x.element_size()),
    )  # fmt: skip
    return out
