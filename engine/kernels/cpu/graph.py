"""Records the kernel calls of a model's layers, and replays them in one call.

Streaming the weights empties the caches, so the Python between two kernels always runs cold. For a
single stream it would be a sixth of the step.
"""

from typing import Any

import numpy as np
from numba.typed import List

from engine.kernels.cpu.attention import attention
from engine.kernels.cpu.jit import kernel
from engine.kernels.cpu.matmul import matmul
from engine.kernels.cpu.simd import Array

Call = tuple[Any, ...]


class Graph:
    """Holds the arrays of the calls it was given, and computes in them again."""

    def __init__(self, hidden: Array, calls: list[tuple[bool, Call]]) -> None:
        self._hidden = hidden
        self._order = np.array([is_attention for is_attention, _ in calls])
        self._products = _typed([call for is_attention, call in calls if not is_attention])
        self._attentions = _typed([call for is_attention, call in calls if is_attention])

    def replay(self, hidden: Array, step: Call) -> None:
        self._hidden[:] = hidden
        _replay(self._order, self._products, self._attentions, *step)
        hidden[:] = self._hidden


@kernel
def _replay(order: Array, products: Any, attentions: Any, *step: Array) -> None:
    done = 0
    for index, is_attention in enumerate(order):
        if is_attention:
            attention(*(attentions[done] + step))
            done += 1
        else:
            matmul(*products[index - done])


def _typed(calls: list[Call]) -> Any:
    """Numba's own `List.append` is not cached, and would compile at every start."""
    items = _list_of(calls[0])
    for call in calls[1:]:
        _append(items, call)
    return items


@kernel
def _list_of(call: Call) -> Any:
    items = List()
    items.append(call)
    return items


@kernel
def _append(items: Any, call: Call) -> None:
    items.append(call)
