"""Runs all the kernel calls of a model's layers as one call, with one team of threads.

Streaming the weights empties the caches, so the Python between two kernels always runs cold, and so would
the threads' start and stop. A graph is a table of addresses, and serves steps of any size.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange

from engine.kernels.cpu import attention, lora, matmul, simd, team
from engine.kernels.cpu.jit import kernel, routine
from engine.kernels.cpu.simd import Array
from engine.kernels.cpu.tiles import PANEL_WIDTH

_HIDDEN, _STAGED = 0, 3  # Between these are two buffers, which take turns to hold the last call's result.
_FIELDS = (
    *("source", "target", "inputs", "outputs", "norm"),  # Of every call,
    *("weight", "panels", "depth", "width", "coding", "affine", "lora_stack", "ending"),  # of a product,
    *("layer", "kv_group", "window", "sinks"),  # and of attention.
)
_FLOAT_FIELDS = ("eps", "scale", "soft_cap", "key_scale", "value_scale")
_CALL = np.dtype([(name, np.int64) for name in _FIELDS] + [(name, np.float64) for name in _FLOAT_FIELDS])


@dataclass(frozen=True)
class Product:
    weight: matmul.Weight
    ending: int


class Attend(NamedTuple):
    layer: int
    kv_group: int
    head_norms: Array
    eps: float
    window: int  # Negative if it is chunked.
    scale: float
    soft_cap: float
    sinks: Array
    key_scale: float
    value_scale: float


Call = tuple[Product | Attend, torch.Tensor, torch.Tensor]  # With what it read and what it wrote.


class Graph:
    """For calls that each read `hidden` or the last one's result, with weights of one format."""

    def __init__(self, hidden: torch.Tensor, calls: list[Call]) -> None:
        self._alive = [call for call, _, _ in calls]
        self._weight = next(call.weight for call in self._alive if isinstance(call, Product))
        self._calls = np.zeros(len(calls), _CALL)
        self._lora_width = 0
        for index, (call, x, out) in enumerate(calls):
            assert x is hidden or x is calls[index - 1][2]
            fields: dict[str, Any] = {
                "source": _HIDDEN if x is hidden else 2 - index % 2,
                "target": _HIDDEN if out is hidden else 1 + index % 2,
                "inputs": x.shape[1],
                "outputs": out.shape[1],
            }
            if isinstance(call, Attend):
                fields |= {"layer": call.layer, "kv_group": call.kv_group, "window": call.window}
                fields |= {"norm": _address(call.head_norms), "eps": call.eps}
                fields |= {"scale": call.scale, "soft_cap": call.soft_cap, "sinks": _address(call.sinks)}
                fields |= {"key_scale": call.key_scale, "value_scale": call.value_scale}
            else:
                panels, coding, affine, norm, eps, lora_stack = call.weight
                fields |= {"weight": _address(panels), "panels": len(panels), "depth": panels.shape[1]}
                fields |= {"affine": _address(affine), "norm": _address(norm), "eps": eps}
                fields |= {"width": panels.shape[2], "coding": coding, "ending": call.ending}
                fields["lora_stack"] = _address(lora_stack)
                self._lora_width = max(self._lora_width, lora.room_for_a_row(lora_stack, x.shape[1]))
            for name, value in fields.items():
                self._calls[name][index] = value
        self._width = max(hidden.shape[1], *(out.shape[1] for _, _, out in calls))
        self._staged = matmul.staging(np.empty((0, 0), np.float32), self._weight.panels)

    def replay(self, hidden: Array, adapters: Array, heads: int, threads: int, step: attention.Step) -> None:
        buffers = matmul.scratch(3, len(hidden) * self._width)
        room = matmul.scratch(adapters.shape[1], self._lora_width)
        likes = (self._weight.panels, self._staged)
        _replay(self._calls, hidden, buffers, adapters, room, *likes, heads, threads, *step)


def _address(array: Array) -> int:
    return int(array.ctypes.data) if array.size else 0


@routine
def _run_calls(
    thread: team.TeamThread,
    calls: Array,
    hidden: Array,
    buffers: Array,
    adapters: Array,
    room: Array,
    weight_like: Array,
    staged_like: Array,
    scratch: attention.Scratch,
    step: attention.Step,
) -> None:
    rows, first, stride = len(hidden), simd.address(buffers), buffers.strides[0]
    at = (simd.address(hidden), first, first + stride, first + 2 * stride)
    word_bytes, is_rounded = weight_like.strides[2], simd.holds_terms(weight_like)
    for index, call in enumerate(calls):
        x = simd.array_at(at[call.source], (rows, call.inputs), hidden)
        out = simd.array_at(at[call.target], (rows, call.outputs), hidden)
        if not call.weight:
            after = calls[min(index + 1, len(calls) - 1)]
            matmul.expect(thread, after.weight, after.panels, after.depth * after.width * word_bytes)
            norms = simd.array_at(call.norm, (2 * (call.norm != 0), step[4].shape[3]), hidden)
            sinks = simd.array_at(call.sinks, (call.outputs // step[4].shape[3] * (call.sinks != 0),), hidden)
            weighing = (call.window, call.scale, call.soft_cap, sinks, call.key_scale, call.value_scale)
            attention.attend(
                thread, x, call.layer, call.kv_group, norms, call.eps, weighing, out, scratch, step
            )
            continue
        panels = simd.array_at(call.weight, (call.panels, call.depth, call.width), weight_like)
        affine = simd.array_at(call.affine, (call.panels * 2 * PANEL_WIDTH * (call.affine != 0),), hidden)
        norm = simd.array_at(call.norm, (call.inputs * (call.norm != 0),), hidden)
        staged_at = at[_STAGED if call.norm or is_rounded else call.source]
        staged = simd.array_at(staged_at, (rows, call.inputs // (1 + is_rounded)), staged_like)
        lora_stack = simd.array_at(call.lora_stack, (int(call.lora_stack != 0),), adapters)
        matmul.multiply(
            thread, x, staged, panels, call.coding, affine, norm, call.eps, lora_stack, adapters, room,
            out, call.ending,
        )  # fmt: skip


@kernel
def _replay(
    calls: Array,
    hidden: Array,
    buffers: Array,
    adapters: Array,
    room: Array,
    weight_like: Array,
    staged_like: Array,
    heads: int,
    threads: int,
    rope: Array,
    slots: Array,
    tables: Array,
    tasks: Array,
    keys: Array,
    values: Array,
) -> None:
    shared = team.new_team(threads)
    for rank in prange(threads):
        scratch, step = (
            attention.new_scratch(len(hidden), heads, keys),
            (rope, slots, tables, tasks, keys, values),
        )
        thread = team.join(shared, rank)
        _run_calls(thread, calls, hidden, buffers, adapters, room, weight_like, staged_like, scratch, step)
