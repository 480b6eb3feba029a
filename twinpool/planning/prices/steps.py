"""Boils a step's operators down to the few prices that the simulator adds up for each step."""

from dataclasses import replace

import numpy as np

from cluster.protocol.messages import StepTimed
from engine.least_squares import non_negative_least_squares
from engine.scheduling.cost import Shape
from twinpool.planning.prices.calls import StepCalls
from twinpool.planning.prices.gpus import Gpu
from twinpool.planning.profiles.profile import StepPrices

_KNOTS = tuple(sorted({round(2 ** (half / 2)) for half in range(29)}))  # Of a rank's tokens.
SHAPES: list[Shape] = [
    *([(context, 1)] * streams for context in (256, 1024, 4096, 16384) for streams in (1, 4, 16, 48, 128, 256)
      if context * streams <= 1 << 20),
    *([(0, tokens)] for tokens in (32, 128, 256, 1024, 2048, 8192, 16384)),  # As in the tables.
]  # fmt: skip


def rank_prices(calls: StepCalls, gpu: Gpu, network_bytes_per_s: float) -> tuple[StepPrices, StepPrices]:
    """What a data-parallel rank takes for its own chunks, and what all take together for the whole step's."""
    ranks = calls.parallel.data_ranks
    wholes_s = np.array([gpu.seconds(calls.of(shape), network_bytes_per_s) for shape in SHAPES])
    steps = [StepTimed.of(shape, 0.0) for shape in SHAPES]

    def attention(sliding: bool) -> list[float]:
        def terms(step: StepTimed) -> list[float]:
            reach = calls.window if sliding else np.inf
            seen = min(step.context_tokens, step.sequences * reach), min(step.pairs, step.tokens * reach)
            return [1, step.sequences, step.tokens, *seen]

        if sliding and not calls.window:
            return [0.0] * 5
        seconds = np.array([gpu.seconds(calls.attention(shape, sliding)) for shape in SHAPES])
        rows = np.array([*map(terms, steps)], float)  # An error counts against the whole step's time.
        return [*map(float, non_negative_least_squares(rows / wholes_s[:, None], seconds / wholes_s))]

    full, sliding = attention(False), attention(True)
    fixed_s, sequence_s, token_s = (full[term] + sliding[term] for term in range(3))
    own = StepPrices(
        _KNOTS,
        tuple(
            fixed_s + token_s * each + gpu.seconds(calls.dense(each), network_bytes_per_s) for each in _KNOTS
        ),
        sequence_s,
        context_s=full[3],
        pair_s=full[4],
    )
    if calls.window:
        own = replace(own, window=calls.window, window_context_s=sliding[3], window_pair_s=sliding[4])
    knots = tuple(sorted({*_KNOTS, *(ranks * each for each in _KNOTS)}))
    experts_s = tuple(gpu.seconds(calls.experts(each), network_bytes_per_s) for each in knots)
    head_s = tuple(gpu.seconds(calls.head(each)) for each in knots)
    return own, StepPrices(knots, experts_s, 0.0, 0.0, 0.0, head_s)


def evenly_loaded(own: StepPrices, shared: StepPrices, ranks: int) -> StepPrices:
    """The prices of one rank's chunks, while every rank has as many."""
    return replace(
        own,
        seconds=tuple(
            own_s + shared.along(shared.seconds, ranks * tokens)
            for tokens, own_s in zip(own.tokens, own.seconds, strict=True)
        ),
        sequence_s=own.sequence_s + ranks * shared.sequence_s,
        head_seconds=tuple(shared.along(shared.head_seconds, ranks * each) for each in own.tokens),
        host_s=shared.host_s,
        host_sequence_s=ranks * shared.host_sequence_s,
    )
