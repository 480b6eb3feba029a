"""A layer's whole mixture of experts as one operator: norm, router, the chosen experts and their sum.

A token's choice of an expert is a *choice*. Choices are sorted by expert, so each weight is read once.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from engine.kernels.cpu import matmul, simd, staging, team
from engine.kernels.cpu.jit import routine
from engine.kernels.cpu.launch import team_kernel
from engine.kernels.cpu.matmul import DESCRIPTION_FIELDS
from engine.kernels.cpu.norm import LANES, normalize
from engine.kernels.cpu.panels import GATE, PANELS_PER_TASK, STORE, run_task
from engine.kernels.cpu.simd import Array

# A description's fields. The experts' gate-up weights follow, and then their down weights.
_NORM, _ROUTER, _COUNT, _TOP_K, _INNER, _SHARES_ADD_UP, _WEIGHTS = range(7)
_SCORED_AT_ONCE = 8  # Experts in a task of the router.


@dataclass(frozen=True)
class Experts:
    norm: Array
    eps: float
    router: Array  # [experts, hidden], in float32
    gate_ups: list[matmul.Weight]
    downs: list[matmul.Weight]
    inner: int
    top_k: int
    shares_add_up: bool

    @cached_property
    def description(self) -> Array:
        """As integers, which a graph can hold by one address."""
        addresses = map(matmul.address_of, (self.norm, self.router))
        weights = [field for each in self.gate_ups + self.downs for field in matmul.describe(each)]
        sizes = (len(self.router), self.top_k, self.inner, self.shares_add_up)
        return np.array([*addresses, *sizes, *weights], np.int64)

    def room_for(self, rows: int) -> int:
        """How many float32 `add_experts` needs."""
        count, hidden = self.router.shape
        choices = rows * self.top_k
        return int(rows * (hidden + count) + choices * (hidden + self.inner + 9) + 8 * count + 2)

    def add_to(self, hidden: Array, threads: int) -> None:
        room, panels = matmul.scratch(self.room_for(len(hidden))), self.downs[0].panels
        _add_experts(
            threads, self.description, self.eps, hidden, room, panels, staging.for_panels(hidden, panels)
        )


@routine
def _carve(address: int, rows: int, columns: int, like: Array) -> tuple[Array, int]:
    """An array at `address`, and the address after it."""
    array = simd.array_at(address, (rows, columns), like)
    return array, address + array.size * array.itemsize


@routine
def _score(x: Array, router: Array, first: int, scores: Array) -> None:
    for expert in range(first, min(first + _SCORED_AT_ONCE, len(router))):
        for row in range(len(x)):
            sums = simd.broadcast(0.0, LANES)
            for k in range(0, x.shape[1], LANES):
                sums = simd.fma(simd.load(router[expert], k, sums), simd.load(x[row], k, sums), sums)
            scores[row, expert] = simd.lane_sum(sums)


@routine
def _choose(scores: Array, shares_add_up: int, chosen: Array, shares: Array) -> None:
    """One token's likeliest experts, and their shares under a softmax. It overwrites `scores`."""
    top, total = scores[0], 0.0
    for score in scores:
        top = max(top, score)
    for expert in range(len(scores)):
        scores[expert] = np.exp(scores[expert] - top)
        total += scores[expert]
    chosen_total = 0.0
    for rank in range(len(chosen)):
        best = 0
        for expert in range(len(scores)):
            best = expert if scores[expert] > scores[best] else best
        chosen[rank], shares[rank], scores[best] = best, scores[best], -1.0
        chosen_total += shares[rank]
    for rank in range(len(chosen)):
        shares[rank] /= chosen_total if shares_add_up else total


@routine
def _sort(choices: Array, ends: Array, block_rows: int, blocks: Array) -> None:
    """Replaces each choice's expert by its sorted place, and lists their blocks: expert, start and stop."""
    for expert in range(len(ends)):
        ends[expert] = 0
    for expert in choices:
        ends[expert] += 1
    start = block = 0
    for expert in range(len(ends)):
        stop, ends[expert] = start + ends[expert], start
        for first in range(start, stop, block_rows):
            blocks[block, 0], blocks[block, 1], blocks[block, 2] = (
                expert,
                first,
                min(first + block_rows, stop),
            )
            block += 1
        start = stop
    for unused in range(block, len(blocks)):
        blocks[unused, 1] = blocks[unused, 2] = 0
    for index, expert in enumerate(choices):
        choices[index] = ends[expert]
        ends[expert] += 1


@routine
def _multiply(
    thread: team.TeamThread,
    weights: Array,
    panels_like: Array,
    blocks: Array,
    x: Array,
    out: Array,
    ending: int,
) -> None:
    groups = len(matmul.at_address(weights[0], panels_like, out)[0]) // PANELS_PER_TASK
    while team.take(thread, len(blocks) * groups, team.size(thread)):
        block, group = divmod(team.taken(thread), groups)
        start, stop = np.int64(blocks[block, 1]), np.int64(blocks[block, 2])
        if start < stop:
            panels, coding, words, affine = matmul.at_address(weights[blocks[block, 0]], panels_like, out)
            target = (out, affine, ending, simd.array_at(0, (0, 0), out), out.shape[1])
            own = range(group * PANELS_PER_TASK, (group + 1) * PANELS_PER_TASK)
            run_task(panels, coding, words, own, x, start, stop, target, 0)


@routine
def add_experts(
    thread: team.TeamThread,
    description: Array,
    eps: float,
    hidden: Array,  # [rows, hidden_size], changed in place
    room: Array,
    panels_like: Array,
    staged_like: Array,
) -> None:
    """No phase's count of tasks may depend on the routing: a thread that lags would see a later layer's."""
    (rows, width), threads = hidden.shape, team.size(thread)
    count, top_k, inner = description[_COUNT], description[_TOP_K], description[_INNER]
    norm, no_norm = simd.array_at(description[_NORM], (width,), hidden), simd.array_at(0, (0,), hidden)
    router = simd.array_at(description[_ROUTER], (count, width), hidden)
    weights = simd.array_at(
        simd.address(description) + 8 * _WEIGHTS, (2, count, DESCRIPTION_FIELDS), description
    )
    choices, block_rows = rows * top_k, matmul.block_rows(width)
    by_expert, at = _carve(
        simd.address(room), choices, width, hidden
    )  # The experts' inputs, then their outputs.
    normalized, at = _carve(at, rows, width, hidden)
    activations, at = _carve(at, choices, inner, hidden)
    scores, at = _carve(at, rows, count, hidden)
    shares, at = _carve(at, rows, top_k, hidden)
    places, at = _carve(at + at % 8, 1, choices, description)
    ends, at = _carve(at, 1, count, description)
    blocks, at = _carve(at, min(choices, count + choices // block_rows), 3, description)
    staged = simd.array_at(simd.address(by_expert), by_expert.shape, staged_like)
    staged_activations = simd.array_at(simd.address(activations), activations.shape, staged_like)

    team.fetch_when_idle(thread, simd.address(router) + team.first_task(thread, count) * router.strides[0])
    while team.take(thread, rows, threads):
        normalize(hidden, team.taken(thread) * width, norm, eps, normalized)
    while team.take(thread, -(-count // _SCORED_AT_ONCE), threads):
        _score(normalized, router, team.taken(thread) * _SCORED_AT_ONCE, scores)
    while team.take(thread, 1, 1):
        for row in range(rows):
            _choose(
                scores[row],
                description[_SHARES_ADD_UP],
                places[0, row * top_k : (row + 1) * top_k],
                shares[row],
            )
        _sort(places[0], ends[0], block_rows, blocks)
    while team.take(thread, choices, threads):
        choice = team.taken(thread)
        staging.stage(normalized[choice // top_k], no_norm, eps, staged[places[0, choice]])
    _multiply(thread, weights[0], panels_like, blocks, staged, activations, GATE)
    while team.take(thread, choices * simd.holds_terms(staged), threads):
        staging.stage(activations[team.taken(thread)], no_norm, eps, staged_activations[team.taken(thread)])
    _multiply(thread, weights[1], panels_like, blocks, staged_activations, by_expert, STORE)
    while team.take(thread, rows, threads):
        row = team.taken(thread)
        for k in range(0, width, LANES):
            total = simd.broadcast(0.0, LANES)
            for rank in range(top_k):
                total = simd.fma(
                    simd.load(by_expert[places[0, row * top_k + rank]], k, total), shares[row, rank], total
                )
            simd.store(hidden[row], k, simd.load(hidden[row], k, total) + total)


@team_kernel
def _add_experts(rank: int, shared: Array, args: Any) -> None:
    add_experts(team.join(shared, rank), *args)
