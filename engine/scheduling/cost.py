"""How long a step takes."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from itertools import combinations

import numpy as np

Shape = list[tuple[int, int]]  # A step's chunks as (position, tokens).
_FREE_TOKENS = (0, 4, 8, 16, 32, 64, 96, 128, 160, 192, 256, 320, 384, 512)  # `fit` tries these.


@dataclass(frozen=True)
class CostModel:
    """Seconds for each thing that a step does. A prompt's time is quadratic in its length."""

    step_s: float  # Loading the weights from memory, and fixed overhead.
    sequence_s: float  # Bookkeeping, the output layer and sampling.
    token_s: float  # Matrix products.
    context_s: float  # Loading one token's KV.
    pair_s: float  # One token attending to one other.
    free_tokens: int = 0  # A step's first tokens, whose products are hidden behind loading the weights.

    def chunk_s(self, position: float, tokens: float, free: float = 0) -> float:
        """What one more chunk adds to a step that has `free` tokens left."""
        pairs = tokens * (position + (tokens + 1) / 2)
        products_s = self.token_s * (tokens - free if tokens > free else 0)
        return self.sequence_s + products_s + self.context_s * (position + tokens) + self.pair_s * pairs

    def draft_token_s(self, position: float, free: float = 0) -> float:
        """What one more token adds to a decode, whose context is loaded anyway."""
        return self.sequence_s + self.pair_s * position + (0 if free >= 1 else self.token_s)

    def decodes_s(self, streams: float, context_tokens: float) -> float:
        """A whole step of one-token chunks, whose lengths add up to `context_tokens`."""
        attention = (self.context_s + self.pair_s) * context_tokens
        products = self.token_s * (streams - self.free_tokens) if streams > self.free_tokens else 0
        return self.step_s + self.sequence_s * streams + products + attention

    def shape_s(self, shape: Shape) -> float:
        hidden = min(self.free_tokens, sum(tokens for _, tokens in shape))
        return self.step_s + sum(self.chunk_s(*chunk) for chunk in shape) - self.token_s * hidden

    def tokens_within(self, position: float, seconds: float, free: float = 0) -> float:
        """The tokens of a chunk at `position` that adds this much time: the inverse of `chunk_s`."""
        left = seconds - self.chunk_s(position, 0)
        if left <= 0:
            return 0.0
        linear = self.context_s + self.pair_s * (position + 0.5)
        if left >= free * (linear + self.pair_s * free / 2):
            left += self.token_s * free
            linear += self.token_s
        if math.isinf(left) or not linear:
            return math.inf
        return 2 * left / (linear + math.sqrt(linear**2 + 2 * self.pair_s * left))

    @classmethod
    def fit(cls, timings: Iterable[tuple[Shape, float]]) -> "CostModel":
        """The least relative error with no negative cost, by trying each subset of the five terms."""
        steps, best, least = list(timings), cls(0, 0, 0, 0, 0), math.inf
        for free in _FREE_TOKENS:
            units = [cls.of(row, free) for row in np.eye(5).tolist()]
            terms = np.array([[unit.shape_s(shape) / s for unit in units] for shape, s in steps])
            for chosen in (list(c) for size in range(1, 6) for c in combinations(range(5), size)):
                costs = np.zeros(5)
                costs[chosen] = np.linalg.lstsq(terms[:, chosen], np.ones(len(terms)))[0]
                error = np.square(terms @ costs - 1).sum()
                if costs.min() >= 0 and error < least - 1e-12:
                    best, least = cls.of(costs.tolist(), free), error
        return best

    @classmethod
    def of(cls, costs: list[float], free_tokens: int) -> "CostModel":
        return cls(costs[0], costs[1], costs[2], costs[3], costs[4], free_tokens)

    def is_plausible(self) -> bool:
        return all(0 <= cost < math.inf for cost in astuple(self)) and self.decodes_s(1, 1) > 0


class Drift:
    """How much slower than predicted recent steps ran.

    The ITL SLO bounds the worst step, not the mean, so this is a high quantile. It leaves out the two
    worst of the last twenty, so that a single stall does not shrink the steps after it.
    """

    def __init__(self) -> None:
        self._ratios = deque([1.0] * 20, maxlen=20)
        self.factor = 1.0

    def observe(self, predicted_s: float, observed_s: float) -> None:
        self._ratios.append(max(observed_s, 1e-6) / predicted_s)
        self.factor = sorted(self._ratios)[-3]
