"""What steps and transfers cost for one model on one kind of worker."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from cluster.protocol.messages import StepTimed
from engine.distributed.parallel import WHOLE, Parallel
from engine.errors import SetupError
from engine.least_squares import non_negative_least_squares
from engine.models.spec import ModelSpec
from engine.scheduling.cost import CostModel
from twinpool.planning.profiles.profile_file import (
    StoredCostModel,
    StoredModel,
    StoredParallel,
    StoredPrices,
    StoredProfile,
)

_NOISE_POINTS = 50
RESTED_AFTER_S = 0.1  # A processor that has been idle this long is slow to get going.

Load = tuple[int, int, int, float]  # Sequences, tokens, tokens of context and query-key pairs.


@dataclass(frozen=True)
class StepPrices:
    """What a simulated step takes. It is finer than the `CostModel` that workers plan by.

    A step of few tokens is bound by memory and one of many by arithmetic, so the matrix products' time is
    a piecewise linear curve.
    """

    tokens: tuple[int, ...]  # In a step, rising.
    seconds: tuple[float, ...]  # At each of those. It goes on straight beyond the last.
    sequence_s: float
    context_s: float
    pair_s: float
    # A measured profile has none of the rest. The output layer has a curve too, by the number of sequences,
    head_seconds: tuple[float, ...] = ()
    # the layers with a sliding window see no further than it,
    window: int = 0
    window_context_s: float = 0.0
    window_pair_s: float = 0.0
    # and a step lasts at least as long as the host takes to prepare the next.
    host_s: float = 0.0
    host_sequence_s: float = 0.0

    def along(self, curve: tuple[float, ...], size: float) -> float:
        at = min(max(1, bisect_left(self.tokens, size)), len(self.tokens) - 1)
        low, low_s = self.tokens[at - 1], curve[at - 1]
        return low_s + (curve[at] - low_s) * (size - low) / (self.tokens[at] - low)

    def step_s(
        self, sequences: float, tokens: float, context_tokens: float, pairs: float, more_s: float = 0.0
    ) -> float:
        more_s += self.sequence_s * sequences + self.context_s * context_tokens + self.pair_s * pairs
        if self.head_seconds:
            more_s += self.along(self.head_seconds, sequences)
        if window := self.window:
            more_s += self.window_context_s * min(context_tokens, sequences * window)
            more_s += self.window_pair_s * min(pairs, tokens * window)
        return max(self.along(self.seconds, tokens) + more_s, self.host_s + self.host_sequence_s * sequences)

    def of(self, step: StepTimed) -> float:
        return self.step_s(step.sequences, step.tokens, step.context_tokens, step.pairs)

    @classmethod
    def fit(cls, steps: list[StepTimed]) -> "StepPrices":
        """Fits non-negative prices to measured steps, with the least relative error and the right mean."""
        most = max(2, *(step.tokens for step in steps))
        knots = [
            *(each for each in (1, 2, 4, 8, 16, 32, *(4**n for n in range(3, 10))) if 2 * each <= most),
            most,
        ]

        def terms(step: StepTimed) -> list[float]:
            ramps = (
                min(max(step.tokens - low, 0), high - low) / (high - low) for low, high in pairwise(knots)
            )
            return [1, *ramps, step.sequences - 1, step.context_tokens, step.pairs]

        rows, seconds = np.array([*map(terms, steps)], float), np.array([step.seconds for step in steps])
        scales = seconds
        for _ in range(3):  # Errors count against the fitted time, or quick steps would weigh too much.
            costs = non_negative_least_squares(rows / scales[:, None], seconds / scales)
            scales = np.maximum(rows @ costs, 1e-6)
        *rises, sequence_s, context_s, pair_s = costs.tolist()
        curve = [max(0.0, each - sequence_s) for each in accumulate(rises)]
        return cls(tuple(knots), tuple(curve), sequence_s, context_s, pair_s)

    def noise_in(self, steps: list[StepTimed]) -> tuple[float, ...]:
        return _evenly_likely([step.seconds / self.of(step) for step in steps])

    def excess_in(self, steps: list[StepTimed]) -> tuple[float, ...]:
        return _evenly_likely([step.seconds - self.of(step) for step in steps]) if steps else ()


def _evenly_likely(sample: list[float]) -> tuple[float, ...]:
    return tuple(np.quantile(sample, (np.arange(_NOISE_POINTS) + 0.5) / _NOISE_POINTS).round(4).tolist())


@dataclass(frozen=True)
class Profile:
    basis: str  # Where the figures come from. Every result repeats it.
    measured: bool
    spec: ModelSpec
    gpu_bytes: int | None  # None for a CPU.
    kv_tokens: int  # In a worker's pool.
    kv_bytes_per_token: int
    prices: StepPrices
    noise: tuple[float, ...]  # Equally likely ratios of a step's time to its price.
    cost_model: CostModel  # What the workers size their steps by.
    request_s: float  # What the front end adds to TTFT.
    link_bytes_per_s: float  # Of one rank.
    parallel: Parallel = WHOLE
    wake_up_s: tuple[float, ...] = ()  # Equally likely times by which a step after a rest exceeds its price.
    # With data-parallel attention, `kv_tokens`, `prices` and `cost_model` are one rank's, while all have as
    # much to do. These are the prices of a rank's own work, and of the work that all do together.
    rank_prices: tuple[StepPrices, StepPrices] | None = None

    def step_s(self, loads: list[Load]) -> float:
        """Given each data-parallel rank's load."""
        if not self.rank_prices:
            return self.prices.step_s(*loads[0])
        own, shared = self.rank_prices
        sequences, tokens = sum(load[0] for load in loads), sum(load[1] for load in loads)
        return shared.step_s(sequences, tokens, 0, 0, max(own.step_s(*load) for load in loads))

    def fits(self, spec: ModelSpec) -> bool:
        """Whether that model's steps cost the same, as those of a fine-tune or a longer context do."""
        return StoredModel.of(spec).shape() == StoredModel.of(self.spec).shape()

    def text(self) -> str:
        prices = self.prices
        return StoredProfile(
            basis=self.basis,
            measured=self.measured,
            spec=StoredModel.of(self.spec),
            gpu_bytes=self.gpu_bytes,
            kv_tokens=self.kv_tokens,
            kv_bytes_per_token=self.kv_bytes_per_token,
            prices=StoredPrices(
                tokens=prices.tokens,
                seconds=prices.seconds,
                sequence_s=prices.sequence_s,
                context_s=prices.context_s,
                pair_s=prices.pair_s,
            ),
            noise=self.noise,
            wake_up_s=self.wake_up_s,
            belief=StoredCostModel.of(self.cost_model),
            request_s=self.request_s,
            link_bytes_per_s=self.link_bytes_per_s,
            parallel=StoredParallel(
                tensor=self.parallel.tensor, pipeline=self.parallel.pipeline, expert=self.parallel.expert
            ),
        ).text()

    @classmethod
    def read(cls, path: Path) -> "Profile":
        stored = StoredProfile.read(path)
        prices = stored.prices
        profile = cls(
            basis=stored.basis,
            measured=stored.measured,
            spec=stored.spec.restored(),
            gpu_bytes=stored.gpu_bytes,
            kv_tokens=stored.kv_tokens,
            kv_bytes_per_token=stored.kv_bytes_per_token,
            prices=StepPrices(
                prices.tokens, prices.seconds, prices.sequence_s, prices.context_s, prices.pair_s
            ),
            noise=stored.noise,
            wake_up_s=stored.wake_up_s,
            cost_model=stored.belief.restored(),
            request_s=stored.request_s,
            link_bytes_per_s=stored.link_bytes_per_s,
            parallel=Parallel(stored.parallel.tensor, stored.parallel.pipeline, stored.parallel.expert),
        )
        if not profile._is_plausible():
            raise SetupError(f"{path} has costs that cannot be right; run `twinpool profile` again")
        return profile

    def _is_plausible(self) -> bool:
        prices = self.prices
        curve = len(prices.tokens) == len(prices.seconds) > 1 and all(
            a < b for a, b in pairwise(prices.tokens)
        )
        costs = (*prices.seconds, prices.sequence_s, prices.context_s, prices.pair_s, self.request_s)
        sizes = (
            self.kv_tokens,
            self.kv_bytes_per_token,
            self.link_bytes_per_s,
            self.parallel.tensor,
            self.parallel.pipeline,
            *(self.noise or (0,)),
        )
        valid = all(0 <= each < np.inf for each in costs) and all(0 < each < np.inf for each in sizes)
        rising = all(a <= b for a, b in pairwise(prices.seconds))
        valid = valid and bool(np.isfinite(self.wake_up_s).all())
        return curve and valid and rising and prices.step_s(1, 1, 1, 1) > 0 and self.cost_model.is_plausible()
