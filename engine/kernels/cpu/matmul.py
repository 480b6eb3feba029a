"""Matrix products that add in float32, over weights that stay in their own format.

A weight is packed once into panels of `PANEL_WIDTH` output columns, contiguous along the input, so
a thread reads memory in order and a tile of sums stays in registers for a whole panel. Each sum
adds its terms in the same order whatever the batch, so a row's result does not depend on the rest.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from engine.kernels.cpu import compact, formats, lora, simd, staging, team
from engine.kernels.cpu.jit import routine
from engine.kernels.cpu.launch import team_kernel
from engine.kernels.cpu.panels import PANELS_PER_TASK, run_task
from engine.kernels.cpu.simd import Array
from engine.kernels.cpu.tiles import PANEL_WIDTH, TILE_ROWS

DESCRIPTION_FIELDS = 7
_ROW_BLOCK_BYTES = 192 * 1024  # Input rows that stay in a core's L2 cache while panels pass.


class Weight(NamedTuple):
    panels: Array  # From `pack`, or as bytes from `quantized.pack`.
    coding: int  # Of the latter.
    compact: Array  # From `compact.pack`, or empty.
    affine: Array  # Each column's factor and bias, from `pack` and flat; or empty.
    norm: Array  # [inputs]: the weight of an RMSNorm that comes first, or empty.
    eps: float
    lora_stack: Array  # From `lora.describe`, or empty.


def describe(weight: Weight) -> tuple[int, ...]:
    """The weight, apart from its norm and adapters, as integers for `at_address`."""
    panels = weight.panels
    return (*map(address_of, (panels, weight.compact, weight.affine)), *panels.shape, weight.coding)


def address_of(array: Array) -> int:
    return int(array.ctypes.data) if array.size else 0


@routine
def at_address(description: Array, panels_like: Array, floats_like: Array) -> tuple[Array, int, Array, Array]:
    """A weight's panels, coding, compact words and affine, from `describe`."""
    panels_at, compact_at, affine_at = description[0], description[1], description[2]
    count, depth, width, coding = description[3], description[4], description[5], description[6]
    return (
        simd.array_at(panels_at, (count, depth, width), panels_like),
        coding,
        simd.array_at(compact_at, (int(compact_at != 0),), compact.NONE),  # Only its being empty is asked.
        simd.array_at(affine_at, (count * 2 * PANEL_WIDTH * (affine_at != 0),), floats_like),
    )


def pack(weight: Array, gated: bool) -> Array:
    """[outputs, inputs] -> [panels, inputs, words], padded with zero columns.

    A gated weight is the gate's rows, then the up rows. Its panels hold half of each. A pair of terms
    counts as one input.
    """
    parts = weight.reshape(2 if gated else 1, -1, weight.shape[1])
    share = PANEL_WIDTH // len(parts)
    if padding := -parts.shape[1] % (share * PANELS_PER_TASK):
        parts = np.pad(parts, ((0, 0), (0, padding), (0, 0)))
    by_panel = parts.reshape(len(parts), -1, share, weight.shape[1]).transpose(1, 0, 2, 3)
    if weight.dtype != formats.BFLOAT16:
        return np.ascontiguousarray(by_panel.transpose(0, 3, 1, 2)).reshape(len(by_panel), -1, PANEL_WIDTH)
    halves = by_panel.reshape(len(by_panel), 2, PANEL_WIDTH // 2, -1)
    words = halves[:, 1].astype(formats.BFLOAT16_PAIRS)
    words <<= 16
    words |= halves[:, 0]
    return np.ascontiguousarray(words.transpose(0, 2, 1))


@routine
def block_rows(inputs: int) -> int:
    """How many rows a task takes."""
    return TILE_ROWS * max(8, _ROW_BLOCK_BYTES // (4 * TILE_ROWS * inputs))


@routine
def share_address(thread: team.TeamThread, weight: Array, words: Array, rows: int) -> int:
    """Where the thread begins to read a weight."""
    first = team.first_task(thread, len(weight) // PANELS_PER_TASK) * PANELS_PER_TASK
    if words.size and rows <= compact.MOST_ROWS:
        return int(simd.address(words) + 4 * first * compact.panel_words(weight.shape[1]))
    return int(simd.address(weight) + first * weight.strides[0])


@routine
def multiply(
    thread: team.TeamThread,
    x: Array,  # [rows, inputs]
    staged: Array,  # From `staging.for_panels`, or `x` itself if it needs neither a norm nor rounding.
    weight: Array,
    coding: int,
    words: Array,
    affine: Array,
    norm: Array,
    eps: float,
    lora_stack: Array,
    adapters: Array,  # From `lora.by_slot`.
    room: Array,  # [rows, at least `lora.room_for_a_row`]
    out: Array,  # [rows, outputs]
    ending: int,
    next_share: int,  # `share_address` of the weight after this one, or 0.
) -> None:
    rows = len(x)
    team.fetch_when_idle(thread, share_address(thread, weight, words, rows))
    stagings = -(-rows // TILE_ROWS) if simd.address(staged) != simd.address(x) else 0
    while team.take(thread, stagings, team.size(thread)):
        task = team.taken(thread)
        for row in range(task * TILE_ROWS, min((task + 1) * TILE_ROWS, rows)):
            staging.stage(x[row], norm, eps, staged[row])
    is_adapted = lora_stack.size > 0 and adapters.size > 0
    if is_adapted:
        lora.compute_updates(thread, lora_stack, adapters, x, norm, eps, room)
    updates = simd.array_at(simd.address(room), (rows * is_adapted, room.shape[1]), room)
    target = (out, affine, ending, updates, out.shape[1])
    # Single panels share out more evenly. Only a lone row and quantised weights need a whole group.
    at_once = PANELS_PER_TASK if rows == 1 or weight.itemsize == 1 else 1
    groups, tiles = len(weight) // at_once, -(-rows // TILE_ROWS)
    blocks = -(-rows // block_rows(x.shape[1] // (1 + simd.holds_terms(staged))))
    while team.take(thread, blocks * groups, team.size(thread)):
        block, group = divmod(team.taken(thread), groups)
        start, stop = (
            block * tiles // blocks * TILE_ROWS,
            min(rows, (block + 1) * tiles // blocks * TILE_ROWS),
        )
        following = 0 if team.has_more_of_its_own(thread, blocks * groups) else next_share
        panels = range(group * at_once, (group + 1) * at_once)
        run_task(weight, coding, words, panels, staged, start, stop, target, following)


@team_kernel
def _matmul(rank: int, shared: Array, args: Any) -> None:
    multiply(team.join(shared, rank), *args)


def matmul(x: Array, weight: Weight, adapters: Array, out: Array, ending: int, threads: int) -> None:
    as_it_is = not weight.norm.size and staging.for_panels(x, weight.panels).dtype == x.dtype
    staged = x if as_it_is else staging.for_panels(scratch(*x.shape), weight.panels)
    room = scratch(len(x), lora.room_for_a_row(weight.lora_stack, x.shape[1])) if adapters.size else x
    _matmul(threads, x, staged, *weight, adapters, room, out, ending, 0)


def scratch(*shape: int) -> Array:
    """From torch, which aligns it, and counts it when a step's memory is measured."""
    return torch.empty(shape).numpy()
