"""LoRA updates for a step with many adapters. Tokens are sorted by adapter slot, as they are by expert."""

from itertools import pairwise

import torch
import triton
import triton.language as tl

from engine.kernels.cuda.experts import find_tile, most_tiles
from engine.kernels.experts import Routing
from engine.kernels.lora import LoraStack

_ROWS = 32
_WIDE, _NARROW = 128, 16  # A tile's extent along the model's dimension, and along the rank.


@triton.jit
def _multiply_by_slot(
    x, weights, out, order, bounds, x_stride, out_stride, slot_stride,
    OUTPUT_STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr, SLOTS: tl.constexpr, SLOTS_PADDED: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    """The rows of tokens with no adapter are neither read nor written."""
    index, first = find_tile(bounds, SLOTS, SLOTS_PADDED, ROWS)
    if index >= SLOTS:
        return
    ranks = first + tl.arange(0, ROWS)[:, None]
    is_row = ranks < tl.load(bounds + index + 1)
    row = tl.load(order + ranks, is_row, other=0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    weights += index * slot_stride + column * OUTPUT_STRIDE
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)
        inputs = tl.load(x + row * x_stride + k[None, :], is_row & (k < INPUTS)[None, :], other=0.0)
        inside = (column < OUTPUTS) & (k < INPUTS)[:, None]
        tile = tl.load(weights + k[:, None] * INPUT_STRIDE, inside, other=0.0)
        sums = tl.dot(inputs, tile, sums, input_precision="ieee")
    out += row * out_stride + column
    if ADD:
        sums += tl.load(out, is_row & (column < OUTPUTS), other=0.0).to(tl.float32)
    tl.store(out, sums, is_row & (column < OUTPUTS))


def add_updates(stack: LoraStack, x: torch.Tensor, routing: Routing, out: torch.Tensor) -> None:
    """One launch down to the rank, and one up for each part."""
    slots, parts, rank, _ = stack.down.shape

    def launch(source: torch.Tensor, weights: torch.Tensor, target: torch.Tensor, add: bool) -> None:
        """`weights` is [slots, outputs, inputs]."""
        columns, depth = (_WIDE, _NARROW) if add else (_NARROW, _WIDE)
        _multiply_by_slot[(most_tiles(len(x), _ROWS, slots), triton.cdiv(target.shape[1], columns))](
            source, weights, target, routing.order, routing.bounds, source.stride(0), target.stride(0),
            *weights.stride(), SLOTS=slots, SLOTS_PADDED=triton.next_power_of_2(slots),
            INPUTS=source.shape[1], OUTPUTS=target.shape[1], ROWS=_ROWS, COLUMNS=columns, DEPTH=depth,
            ADD=add,
        )  # fmt: skip

    low = x.new_empty(len(x), parts * rank)
    launch(x.contiguous(), stack.down.flatten(1, 2), low, add=False)
    for own, (start, stop) in zip(low.split(rank, dim=1), pairwise(stack.bounds), strict=True):
        launch(own, stack.up[..., start:stop].mT, out[:, start:stop], add=True)
