"""Computes each row's LoRA update, which the product then adds before its activation."""

import numpy as np

from engine.kernels.cpu import simd, team
from engine.kernels.cpu.jit import routine
from engine.kernels.cpu.norm import normalize
from engine.kernels.cpu.simd import Array
from engine.kernels.lora import LoraStack

NONE = np.empty(0, np.int64)
_WIDTH = 64
_PREFETCH_BYTES = 2048
# A description's fields. The bounds of the parts' outputs follow them.
_DOWN, _UP, _RANKS, _MOST_RANK, _PARTS, _OUTPUTS, _BOUNDS = range(7)


def describe(stack: LoraStack) -> Array:
    """The stack as integers, which a graph can hold by one address."""
    addresses = (stack.down.data_ptr(), stack.up.data_ptr(), stack.ranks.ctypes.data)
    _, parts, most_rank, _ = stack.down.shape
    return np.array([*addresses, most_rank, parts, stack.bounds[-1], *stack.bounds], np.int64)


def room_for_a_row(description: Array, inputs: int) -> int:
    """The update, what a vector overruns it by, the normalised input and the low-rank vector."""
    return int(description[_OUTPUTS] + _WIDTH + inputs + description[_MOST_RANK]) if description.size else 0


def by_slot(slots: Array) -> Array:
    """[2, rows]: the rows, and their slots. An adapter's rows are together, and so share a thread's cache."""
    order = slots.argsort(kind="stable")
    return np.stack((order, slots[order])) if slots.any() else np.empty((2, 0), np.int64)


@routine
def _dot(weights: Array, at: int, x: Array) -> float:
    sums, whole = simd.broadcast(0.0, _WIDTH), len(x) // _WIDTH * _WIDTH
    for k in range(0, whole, _WIDTH):
        for byte in range(0, 4 * _WIDTH, 64):
            simd.prefetch(weights, 4 * (at + k) + _PREFETCH_BYTES + byte)
        sums = simd.fma(simd.load(weights, at + k, sums), simd.load(x, k, sums), sums)
    total = simd.lane_sum(sums)
    for k in range(whole, len(x)):
        total += weights[at + k] * x[k]
    return float(total)


@routine
def _update_row(description: Array, index: int, x: Array, norm: Array, eps: float, room: Array) -> None:
    """`index` is the adapter's in the stack, or -1."""
    most_rank, parts, outputs = description[_MOST_RANK], description[_PARTS], description[_OUTPUTS]
    down, up = simd.array_at(description[_DOWN], (1,), x), simd.array_at(description[_UP], (1,), x)
    ranks = simd.array_at(description[_RANKS], (1,), description)
    normalized = simd.array_at(simd.address(room) + 4 * (outputs + _WIDTH), (len(x),), x)
    low = simd.array_at(simd.address(normalized) + 4 * len(x), (most_rank,), x)
    if norm.size:
        normalize(x, 0, norm, eps, normalized)
    for part in range(parts):
        rank = ranks[index * parts + part] if index >= 0 else 0
        for r in range(rank):
            low[r] = _dot(
                down, ((index * parts + part) * most_rank + r) * len(x), normalized if norm.size else x
            )
        # A part's last vector spills into the next part, which then overwrites that.
        for column in range(description[_BOUNDS + part], description[_BOUNDS + part + 1], _WIDTH):
            sums = simd.broadcast(0.0, _WIDTH)
            for r in range(rank):
                at = (index * most_rank + r) * outputs + column
                for byte in range(0, 4 * _WIDTH, 64):
                    simd.prefetch(up, 4 * (at + _WIDTH) + byte)
                sums = simd.fma(simd.load(up, at, sums), low[r], sums)
            simd.store(room, column, sums)


@routine
def compute_updates(
    thread: team.TeamThread,
    description: Array,
    adapters: Array,  # From `by_slot`.
    x: Array,  # [rows, inputs]
    norm: Array,
    eps: float,
    updates: Array,  # [rows, at least `room_for_a_row`]
) -> None:
    while team.take(thread, adapters.shape[1], team.size(thread)):
        row, slot = adapters[0, team.taken(thread)], adapters[1, team.taken(thread)]
        _update_row(description, slot - 1, x[row], norm, eps, updates[row])
