"""How long a step takes."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from itertools import combinations

import numpy as np

Shape = list[tuple[int, int]]  # A step's chunks as (position, tokens).


@dataclass(frozen=True)
class CostModel:
    """Seconds for each thing that a step does. A prompt's time is quadratic in its length."""

    step_s: float  # Reading the weights, and fixed overhead.
    sequence_s: float  # Bookkeeping, the output layer and sampling.
    token_s: float  # Matrix products.
    context_s: float  # Reading one token's KV.
    pair_s: float  # One token attending to one other.

    def chunk_s(self, position: int, tokens: int) -> float:
        """What one more chunk adds to a step."""
        pairs = tokens * (position + (tokens + 1) / 2)
        reading = self.context_s * (position + tokens)
        return self.sequence_s + self.token_s * tokens + reading + self.pair_s * pairs

    def decodes_s(self, streams: int, context_tokens: int) -> float:
        """A whole step of one-token chunks, whose lengths add up to `context_tokens`."""
        attention = (self.context_s + self.pair_s) * context_tokens
        return self.step_s + (self.sequence_s + self.token_s) * streams + attention

    def shape_s(self, shape: Shape) -> float:
        return self.step_s + sum(self.chunk_s(*chunk) for chunk in shape)

    def tokens_within(self, position: int, seconds: float) -> float:
        """The inverse of `chunk_s`."""
        left = seconds - self.chunk_s(position, 0)
        if left <= 0:
            return 0.0
        linear = self.token_s + self.context_s + self.pair_s * (position + 0.5)
        if math.isinf(left) or not linear:
            return math.inf
        return 2 * left / (linear + math.sqrt(linear**2 + 2 * self.pair_s * left))

    @classmethod
    def fit(cls, timings: Iterable[tuple[Shape, float]]) -> "CostModel":
        """The least relative error with no negative cost, by trying each subset of the five terms."""
        units = [cls(*row) for row in np.eye(5).tolist()]
        terms = np.array([[unit.shape_s(shape) / s for unit in units] for shape, s in timings])
        best, least = np.zeros(5), math.inf
        for chosen in (list(c) for size in range(1, 6) for c in combinations(range(5), size)):
            costs = np.zeros(5)
            costs[chosen] = np.linalg.lstsq(terms[:, chosen], np.ones(len(terms)))[0]
            error = np.square(terms @ costs - 1).sum()
            if costs.min() >= 0 and error < least:
                best, least = costs, error
        return cls(*best.tolist())

    def is_plausible(self) -> bool:
        return all(0 <= cost < math.inf for cost in astuple(self)) and any(astuple(self))


class Drift:
    """How much slower than predicted recent steps ran.

    A target bounds the worst gap, not the mean, so this is a high quantile. It leaves out the two
    worst of the last twenty, so that a single stall does not shrink the steps after it.
    """

    def __init__(self) -> None:
        self._ratios = deque([1.0] * 20, maxlen=20)
        self.factor = 1.0

    def observe(self, predicted_s: float, observed_s: float) -> None:
        self._ratios.append(max(observed_s, 1e-6) / predicted_s)
        self.factor = sorted(self._ratios)[-3]
