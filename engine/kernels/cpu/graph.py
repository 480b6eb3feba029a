"""Runs all the kernel calls of a model's layers as one call, with one team of threads.

Streaming the weights empties the caches, so the Python between two kernels always runs cold, and so would
the threads' start and stop. A graph is a table of addresses, and serves steps of any size.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from engine.kernels.cpu import attention, experts, lora, matmul, simd, staging, team
from engine.kernels.cpu.jit import routine
from engine.kernels.cpu.launch import team_kernel
from engine.kernels.cpu.matmul import address_of
from engine.kernels.cpu.simd import Array

_HIDDEN, _STAGED = 0, 3  # Between these are two buffers, which take turns to hold the last call's result.
_FIELDS = (
    *("source", "target", "inputs", "outputs", "norm"),  # Of every call,
    *("lora_stack", "ending"),  # of a product,
    "experts",  # of a mixture of experts,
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


Operator = Product | Attend | experts.Experts
Call = tuple[Operator, torch.Tensor, torch.Tensor]  # With what it read and what it wrote.


def weights_of(operator: Operator) -> list[matmul.Weight]:
    if isinstance(operator, experts.Experts):
        return operator.gate_ups + operator.downs
    return [operator.weight] if isinstance(operator, Product) else []


class Graph:
    """For calls that each read `hidden` or the last one's result, with weights of one format."""

    def __init__(self, hidden: torch.Tensor, calls: list[Call]) -> None:
        self._alive = [call for call, _, _ in calls]
        self._weight = next(call.weight for call in self._alive if isinstance(call, Product))
        self._calls = np.zeros(len(calls), _CALL)
        self._weights = np.zeros((len(calls), matmul.DESCRIPTION_FIELDS), np.int64)  # Of the products.
        self._experts = next((call for call in self._alive if isinstance(call, experts.Experts)), None)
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
                fields |= {"norm": address_of(call.head_norms), "eps": call.eps}
                fields |= {"scale": call.scale, "soft_cap": call.soft_cap, "sinks": address_of(call.sinks)}
                fields |= {"key_scale": call.key_scale, "value_scale": call.value_scale}
            elif isinstance(call, experts.Experts):
                fields |= {"experts": address_of(call.description), "eps": call.eps}
            else:
                weight = call.weight
                self._weights[index] = matmul.describe(weight)
                fields |= {"norm": address_of(weight.norm), "eps": weight.eps}
                fields |= {"lora_stack": address_of(weight.lora_stack), "ending": call.ending}
                self._lora_width = max(self._lora_width, lora.room_for_a_row(weight.lora_stack, x.shape[1]))
            for name, value in fields.items():
                self._calls[name][index] = value
        self._width = max(hidden.shape[1], *(out.shape[1] for _, _, out in calls))
        self._staged = staging.for_panels(np.empty((0, 0), np.float32), self._weight.panels)

    def replay(self, hidden: Array, adapters: Array, heads: int, threads: int, step: attention.Step) -> None:
        buffers = matmul.scratch(3, len(hidden) * self._width)
        room = matmul.scratch(adapters.shape[1], self._lora_width)
        experts_room = matmul.scratch(self._experts.room_for(len(hidden))) if self._experts else None
        likes = (self._weight.panels, self._staged)
        rooms = (buffers, adapters, room, experts_room)
        _replay(threads, heads, step, self._calls, self._weights, hidden, *rooms, *likes)


@routine
def _next_share(
    thread: team.TeamThread, weights: Array, index: int, weight_like: Array, hidden: Array
) -> int:
    """Where the thread begins to read in the first product after call `index`, or 0."""
    for later in range(index + 1, len(weights)):
        if weights[later, 0]:
            panels, _, words, _ = matmul.at_address(weights[later], weight_like, hidden)
            return matmul.share_address(thread, panels, words, len(hidden))
    return 0


@routine
def _run_calls(
    thread: team.TeamThread,
    scratch: attention.Scratch,
    step: attention.Step,
    calls: Array,
    weights: Array,
    hidden: Array,
    buffers: Array,
    adapters: Array,
    room: Array,
    experts_room: Array | None,
    weight_like: Array,
    staged_like: Array,
) -> None:
    rows, first, stride = len(hidden), simd.address(buffers), buffers.strides[0]
    at = (simd.address(hidden), first, first + stride, first + 2 * stride)
    for index, call in enumerate(calls):
        x = simd.array_at(at[call.source], (rows, call.inputs), hidden)
        out = simd.array_at(at[call.target], (rows, call.outputs), hidden)
        if experts_room is not None and call.experts:  # With None, Numba does not compile this.
            description = simd.array_at(call.experts, (1,), weights)
            experts.add_experts(thread, description, call.eps, hidden, experts_room, weight_like, staged_like)
            continue
        next_share = _next_share(thread, weights, index, weight_like, hidden)
        if not weights[index, 0]:
            team.fetch_when_idle(thread, next_share)
            norms = simd.array_at(call.norm, (2 * (call.norm != 0), step[4].shape[3]), hidden)
            sinks = simd.array_at(call.sinks, (call.outputs // step[4].shape[3] * (call.sinks != 0),), hidden)
            weighing = (call.window, call.scale, call.soft_cap, sinks, call.key_scale, call.value_scale)
            attention.attend(
                thread, x, call.layer, call.kv_group, norms, call.eps, weighing, out, scratch, step
            )
            continue
        panels, coding, words, affine = matmul.at_address(weights[index], weight_like, hidden)
        norm = simd.array_at(call.norm, (call.inputs * (call.norm != 0),), hidden)
        staged_at = at[_STAGED if call.norm or simd.holds_terms(staged_like) else call.source]
        staged = simd.array_at(staged_at, x.shape, staged_like)
        lora_stack = simd.array_at(call.lora_stack, (int(call.lora_stack != 0),), adapters)
        matmul.multiply(
            thread, x, staged, panels, coding, words, affine, norm, call.eps, lora_stack, adapters, room,
            out, call.ending, next_share,
        )  # fmt: skip


@team_kernel
def _replay(rank: int, shared: Array, args: Any) -> None:
    heads, step = args[0], args[1]
    _run_calls(team.join(shared, rank), attention.new_scratch(step, heads), step, *args[2:])
