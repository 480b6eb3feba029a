"""What a worker is asked for, and what it answers."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class LogitsProcessing:
    """Changes to the logits. They depend only on the tokens so far, so any worker can resume them."""

    presence_penalty: float = 0.0  # These two count the output,
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # and this one the prompt too.
    biased_token_ids: tuple[int, ...] = ()
    biases: tuple[float, ...] = ()
    min_tokens: int = 0  # No stop token is sampled before this many.
    grammar: str = ""  # In llguidance's Lark syntax.


@dataclass(frozen=True, slots=True)
class SamplingParams:
    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    seed: int = 0  # A sample's randomness depends only on this and the token's position.
    logprobs: int | None = None  # How many of the likeliest tokens to report beside the chosen one.
    min_p: float = 0.0
    logits_processing: LogitsProcessing | None = None


@dataclass(frozen=True, slots=True)
class ExtraKey:
    """Something besides the token ids that changes the KV from `position` on, and so its prefix cache keys.

    An adapter's position is 0. A tile's is that of its first placeholder token.
    """

    position: int
    digest: bytes


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter that requests may name."""

    name: str
    source: str  # A folder or a hub name.
    slot: int
    digest: bytes  # Of its weights.

    @property
    def key(self) -> ExtraKey:
        return ExtraKey(0, self.digest)


@dataclass(frozen=True, slots=True)
class Tile:
    """What the vision encoder reads in one pass: a whole image, or a part that the processor cut from one."""

    tokens: int  # The prompt has a run of so many placeholders for it.
    flops: float  # The encoder's work.
    digest: bytes  # Of `inputs`.
    inputs: bytes = field(repr=False)  # As safetensors, with one byte for a colour. Empty where not needed.
    grid_columns: int = 0  # Set under M-RoPE, where its tokens have a row and a column as their position.
    position: int = 0  # Of its first token.

    @property
    def end(self) -> int:
        return self.position + self.tokens

    @property
    def key(self) -> ExtraKey:
        return ExtraKey(self.position, self.digest)

    @property
    def rope_shift(self) -> int:
        """Under M-RoPE, it takes only as many positions as its longer side, and later tokens move up."""
        columns = self.grid_columns
        return self.tokens - max(columns, self.tokens // columns) if columns else 0


@dataclass(frozen=True, slots=True)
class Request:
    """Enough for any worker to start a generation, or to continue one from `output`."""

    prompt: tuple[int, ...]
    max_tokens: int
    sampling: SamplingParams = SamplingParams()
    stop_token_ids: tuple[int, ...] = ()
    priority: int = 0  # Lower goes first.
    cache_salt: bytes = b""  # Only requests with the same salt share cached blocks.
    prompt_logprobs: int | None = None  # Like `logprobs`, for each token of the prompt but the first.
    adapter_slot: int = 0  # 0 for the base model. With another, the first of `extra_keys` is the adapter's.
    # The router fills in the next four.
    id: int = 0  # New for each placement, so a late message about an old one matches nothing.
    arrival: int = 0  # The same for each placement, so a resumed request keeps its place in line.
    output: tuple[int, ...] = ()
    scored_tokens: int = 1  # The prompt's logprobs are wanted from this position.
    extra_keys: tuple[ExtraKey, ...] = ()
    tiles: tuple[Tile, ...] = ()  # In order. Each also has an extra key.
    session: bytes = b""  # A hash of the client's name for its conversation, if it gave one.
    marks: tuple[int, ...] = ()  # From the router, so that a worker need not hash the prompt again.
    turn: int = 0  # Its place among requests of equal priority, by its tenant's share. Lower goes first.

    @property
    def lacks_pixels(self) -> bool:
        """Whether its KV can only be received, and not computed."""
        return bool(self.tiles) and not self.tiles[0].inputs

    @property
    def bulk_bytes(self) -> int:
        """About how large it is on the wire."""
        return 4 * len(self.prompt) + sum(len(tile.inputs) for tile in self.tiles)

    def without_pixels(self) -> "Request":
        if not self.tiles:
            return self
        return replace(self, tiles=tuple(replace(tile, inputs=b"") for tile in self.tiles))

    def rope_shift(self, position: int) -> int:
        """How much less than `position` RoPE's position is there, outside a tile."""
        if not (self.tiles and self.tiles[0].grid_columns):
            return 0
        return sum(tile.rope_shift for tile in self.tiles if tile.end <= position)


@dataclass(frozen=True, slots=True)
class Sample:
    token_id: int
    logprob: float | None = None
    top_token_ids: tuple[int, ...] = ()
    top_logprobs: tuple[float, ...] = ()
    failure: str = ""  # Why the grammar allows no token. The request ends, and the token means nothing.


# A sample with no logprobs. Looking one up takes a tenth of the time of building it.
plain_sample = cache(Sample)


@dataclass(frozen=True, slots=True)
class PromptScores:
    """The logprobs of consecutive prompt tokens. They all come before the first `Token`."""

    request_id: int
    position: int
    samples: tuple[Sample, ...]


@dataclass(slots=True)  # Not frozen, which would take several times as long to construct.
class Token:
    request_id: int
    sample: Sample
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0  # What the prefix cache supplied when the worker admitted the request.
