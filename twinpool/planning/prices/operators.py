"""The work in one call of each operator. Sizes are numbers, or arrays of them when a table is fitted."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Size = Any
_ACTIVATION_BYTES = 2
_LATENT_VALUES, _LATENT_RANK, _EXPANDED_VALUES = 576, 512, 320  # DeepSeek's, which the tables are of.


class Work(NamedTuple):
    memory_bytes: Size
    flops: Size
    # What else decides how near its ceilings a kernel comes. The fit has a surface over each pair.
    axes: tuple[tuple[Size, Size], ...]
    link_bytes: Size = 0


def product(value_bytes: float, tokens: Size, outputs: Size, inputs: Size) -> Work:
    moved = value_bytes * outputs * inputs + _ACTIVATION_BYTES * tokens * (outputs + inputs)
    return Work(
        moved, 2.0 * tokens * outputs * inputs, ((tokens, outputs), (tokens, inputs), (outputs, inputs))
    )


def experts(
    value_bytes: float, tokens: Size, hidden: Size, inner: Size, per_token: Size, count: Size, ranks: Size
) -> Work:
    """On the busiest of `ranks` that divide the experts. The fit finds how far over its share it is."""
    rows, weights = tokens * per_token / ranks, 3.0 * hidden * inner
    used = np.maximum(1.0, count / ranks * (1 - (1 - per_token / count) ** tokens))
    moved = value_bytes * used * weights + _ACTIVATION_BYTES * 4 * rows * (hidden + inner)
    load = tokens * per_token / count
    axes = (
        (load, ranks),
        (load, inner),
        (tokens, hidden),
        (hidden, count),
        (inner, count / ranks),
        (hidden, ranks),
    )
    return Work(moved, 2 * rows * weights, axes)


def decode_attention(
    value_bytes: float, streams: Size, context: Size, heads: Size, kv_heads: Size, head_dim: Size
) -> Work:
    values = 2.0 * streams * context * head_dim
    axes = ((streams * kv_heads, context), (heads / kv_heads, head_dim))
    return Work(value_bytes * values * kv_heads, 2 * values * heads, axes)


def prefill_attention(
    value_bytes: float, tokens: Size, context: Size, heads: Size, kv_heads: Size, head_dim: Size
) -> Work:
    """`context` counts the chunk's own tokens too."""
    moved = 2.0 * head_dim * (value_bytes * context * kv_heads + _ACTIVATION_BYTES * tokens * heads)
    pairs = tokens * (context - tokens / 2)
    return Work(moved, 4 * pairs * heads * head_dim, ((context, heads), (heads / kv_heads, head_dim)))


def decode_latent(value_bytes: float, streams: Size, context: Size, heads: Size) -> Work:
    flops = 2.0 * streams * context * heads * (_LATENT_VALUES + _LATENT_RANK)
    return Work(
        value_bytes * streams * context * _LATENT_VALUES, flops, ((streams, context), (streams, heads))
    )


def prefill_latent(value_bytes: float, tokens: Size, context: Size, heads: Size) -> Work:
    values = heads * _EXPANDED_VALUES
    moved = values * (value_bytes * context + _ACTIVATION_BYTES * tokens)
    return Work(moved, 2 * tokens * (context - tokens / 2) * values, ((context, heads),))


def decode_state(value_bytes: float, streams: Size, values: Size) -> Work:
    return Work(2 * 4.0 * streams * values, 6.0 * streams * values, ())


def prefill_state(value_bytes: float, tokens: Size, values: Size) -> Work:
    return Work(2 * 4.0 * values, 6.0 * tokens * values, ())


def all_gather(value_bytes: float, values: Size, ranks: Size) -> Work:
    """`values` are those of all ranks together. A reduce-scatter moves as many."""
    return Work(0, 0, ((values, ranks),), value_bytes * values * (1 - 1 / ranks))


def all_reduce(value_bytes: float, values: Size, ranks: Size) -> Work:
    return all_gather(2 * value_bytes, values, ranks)


COLLECTIVES: dict[str, Callable[..., Work]] = {
    "all_gather": all_gather,
    "reduce_scatter": all_gather,
    "all_reduce": all_reduce,
}
_ON_ONE_GPU: tuple[Callable[..., Work], ...] = (
    product,
    experts,
    decode_attention,
    prefill_attention,
    decode_latent,
    prefill_latent,
    decode_state,
    prefill_state,
)
OPERATORS = {each.__name__: each for each in _ON_ONE_GPU} | COLLECTIVES


class DataType(NamedTuple):
    value_bytes: float  # Of a weight, with its scales, or of a value of KV.
    rate: float = 1  # Of its arithmetic, against 16 bits.


DATA_TYPES = {
    "bfloat16": DataType(2),
    "fp8": DataType(1, 2),
    "fp8_block": DataType(1, 2),
    "nvfp4": DataType(0.5625, 4),
    "int8": DataType(1),
    "int4": DataType(0.53),
}


class Call(NamedTuple):
    times: float
    operator: str
    data_type: str
    sizes: tuple[float, ...]
