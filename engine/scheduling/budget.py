"""How much one step may hold, in tokens and in time."""

import math
from dataclasses import dataclass

from engine.scheduling.blocks import BLOCK_SIZE, blocks_for
from engine.scheduling.cost import CostModel, Drift

# Prompts advance by this much in a step even when the decodes leave no time for it.
MIN_CHUNK_TOKENS = BLOCK_SIZE
# The fraction of the ITL SLO that a step may be planned to take. The rest is for noise and delivery.
_SLO_FRACTION = 0.9


@dataclass(frozen=True)
class EncoderLimits:
    flop_s: float  # The vision encoder's time for each of a tile's flops.
    cache_tokens: int  # Of the outputs that it keeps. No tile has more.
    whole_tile_tokens: int = 0  # Of the largest tile, if a chunk may not end inside one.


@dataclass(frozen=True)
class StepLimits:
    max_num_batched_tokens: int
    max_batch_prefill_tokens: int
    itl_slo_ms: float
    chunking: bool = True
    dynamic_chunking_smooth_factor: float = 0.75
    stages: int = 1  # Pipeline stages. As many steps run at once, and the streams are split among them.
    speculative_tokens: int = 0  # The most draft tokens for one stream in a step.
    encoder: EncoderLimits | None = None  # None unless images are served.

    @property
    def step_budget_s(self) -> float:
        return _SLO_FRACTION * self.itl_slo_ms / 1000

    @property
    def longest_chunk(self) -> int:
        """A tile that must be whole may pass the limit. It may also begin anywhere in a block."""
        whole = self.encoder.whole_tile_tokens if self.encoder else 0
        return max(self.max_batch_prefill_tokens, whole and whole + BLOCK_SIZE)

    def most_rows(self, max_num_seqs: int) -> int:
        """The most rows that a step samples. Drafts use spare rows, but a lone stream gets all its own."""
        return max(max_num_seqs, 1 + self.speculative_tokens)


@dataclass(frozen=True)
class StepCost:
    """What a planned step holds, and how long the cost model says that it will take."""

    streams: int
    prefill_tokens: int
    predicted_s: float
    encoder_s: float = 0.0  # The vision encoder's part of that.
    draft_tokens: int = 0

    @property
    def has_prefill(self) -> bool:
        return bool(self.prefill_tokens or self.encoder_s)

    @property
    def is_minimal(self) -> bool:
        """Whether the step has so few prompt tokens that no smaller one would have been planned."""
        return self.prefill_tokens <= MIN_CHUNK_TOKENS


class Budget:
    """The budget of the step being planned. Decodes are charged first and always fit. Chunks get the rest.

    A stream is a sequence that is decoding, and so has one token in the step.
    """

    def __init__(self, limits: StepLimits, cost: CostModel) -> None:
        self.limits, self.cost = limits, cost
        self.step_budget_s = limits.step_budget_s
        self.prefill_ceiling = limits.max_batch_prefill_tokens  # Lower after running out of memory.
        self.tokens_beside_streams: int | None = None  # The router's limit on a step that has decodes.
        # Decodes are bound by memory and chunks by arithmetic, so the cost model errs differently on each.
        self.decode_drift, self.chunk_drift = Drift(), Drift()
        self.drafting_s = 0.0  # What a draft model has taken of the streams' ITL, before the step.
        self.open(streams=0, context_tokens=0)

    def open(self, streams: int, context_tokens: int, more_streams: bool = False) -> None:
        """Starts a step that decodes `streams` sequences. With `more_streams`, others wait for it to end."""
        self.streams = streams
        self.prefill_tokens = 0
        self.encoder_s = 0.0
        self.draft_tokens = 0
        self._free_tokens = max(0, self.cost.free_tokens - streams)
        self._predicted_s = self._decodes_s = self.cost.decodes_s(streams, context_tokens)
        self._max_prefill_tokens = min(self.limits.max_num_batched_tokens - streams, self.prefill_ceiling)
        self._allowed_s = math.inf
        if (streams or more_streams) and self.limits.chunking:
            self._allowed_s = (self.step_budget_s - self.drafting_s) / self.chunk_drift.factor
            if self.tokens_beside_streams:
                routers_limit = max(MIN_CHUNK_TOKENS, self.tokens_beside_streams - streams)
                self._max_prefill_tokens = min(self._max_prefill_tokens, routers_limit)

    @property
    def has_prefill(self) -> bool:
        return bool(self.prefill_tokens or self.encoder_s)

    def fit(self, position: int, wanted: int, ways: int = 1) -> int:
        """How many tokens a chunk at `position` may take, if `ways` chunks split what is left."""
        wanted = min(wanted, -(-self._tokens_left // ways))
        if not self.limits.chunking:
            return wanted
        seconds = (self._allowed_s - self._predicted_s) / ways
        within_slo = self.cost.tokens_within(position, seconds, self._free_tokens / ways)
        floor = 0 if self.has_prefill else MIN_CHUNK_TOKENS
        return int(min(wanted, self._dynamic_chunk(position), max(within_slo, floor)))

    def spend(self, position: int, tokens: int) -> None:
        self._predicted_s += self.cost.chunk_s(position, tokens, self._free_tokens)
        self.prefill_tokens += tokens
        self._free_tokens = max(0, self._free_tokens - tokens)

    def encoder_room_s(self, position: int, tokens: int, ways: int = 1) -> float:
        """How long the encoder may run beside such a chunk. Its time counts as that of prompt tokens."""
        if not self.limits.chunking:
            return math.inf
        by_tokens = self.cost.chunk_s(0, self._tokens_left) - self.encoder_s
        seconds = min(by_tokens, self._allowed_s - self._predicted_s) / ways
        if tokens:
            return seconds - self.cost.chunk_s(position, tokens, self._free_tokens)
        return seconds if self.has_prefill else max(seconds, self.cost.chunk_s(0, MIN_CHUNK_TOKENS))

    def spend_on_encoder(self, seconds: float) -> None:
        self._predicted_s += seconds
        self.encoder_s += seconds

    def draft_overhead(self, position: int) -> float:
        """The fraction by which one more draft token would lengthen the ITL. Infinite if it does not fit."""
        if self.streams + self.draft_tokens >= self.limits.max_num_batched_tokens:
            return math.inf
        draft_s = self.decode_drift.factor * self.cost.draft_token_s(position, self._free_tokens)
        itl_s = self.decode_drift.factor * self._predicted_s + self.drafting_s
        return draft_s / itl_s if itl_s + draft_s <= self.step_budget_s else math.inf

    def spend_on_draft(self, position: int) -> None:
        self._predicted_s += self.cost.draft_token_s(position, self._free_tokens)
        self.draft_tokens += 1
        self._free_tokens = max(0, self._free_tokens - 1)

    def spent(self) -> StepCost:
        return StepCost(
            self.streams, self.prefill_tokens, self._predicted_s, self.encoder_s, self.draft_tokens
        )

    def observe(self, step: StepCost, observed_s: float) -> None:
        drift = self.chunk_drift if step.has_prefill else self.decode_drift
        drift.observe(step.predicted_s, observed_s)

    @property
    def affordable_streams(self) -> float:
        """How many streams like this step's would meet the ITL SLO, with no chunk beside them."""
        streams_s = self._decodes_s - self.cost.step_s
        if streams_s <= 0:
            return math.inf
        room_s = self.step_budget_s / self.decode_drift.factor - self.cost.step_s
        return self.limits.stages * self.streams * room_s / streams_s

    @property
    def _tokens_left(self) -> int:
        return max(0, self._max_prefill_tokens - self.prefill_tokens)

    def _dynamic_chunk(self, position: int) -> int:
        """Shrinks a chunk deep in a prompt towards the size that takes as long as the first chunk did."""
        base = self.prefill_ceiling
        predicted = min(base, self.cost.tokens_within(position, self.cost.chunk_s(0, base)))
        chunk = round(base + self.limits.dynamic_chunking_smooth_factor * (predicted - base))
        if chunk >= base:
            return base
        min_blocks = blocks_for(math.ceil(base / 4))
        return min(base, BLOCK_SIZE * max(chunk // BLOCK_SIZE, min_blocks))
