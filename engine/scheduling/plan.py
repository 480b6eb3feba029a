"""One step, as plain data. A runner executes it, and a simulator prices it."""

from dataclasses import dataclass, replace
from itertools import accumulate

from engine.scheduling.request import SamplingParams, Tile
from engine.scheduling.sequence import Sequence

# In a step that is planned ahead, this stands for the token that the running step is sampling.
PENDING = -1


@dataclass(frozen=True, slots=True)
class Scoring:
    """Asks for the prompt logprobs of a chunk's rows."""

    token_ids: tuple[int, ...]  # For each row of the chunk, the prompt token that follows it.
    top_count: int


@dataclass(frozen=True, slots=True)
class EncoderSlice:
    """A part of the vision encoder's work on one tile. The output is kept under the tile's digest."""

    tile: Tile  # It has its inputs in its first slice, which ends the work on any other tile.
    until_flops: float  # Counted from the tile's start.
    evicted: tuple[bytes, ...] = ()  # The outputs to free first.


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A decode is a chunk of one token, and of any draft tokens.

    `block_tables` are the sequence's own lists, not copies. During one admission a table only grows at
    its end, so a runner that has seen `(batch_slot, admission)` before needs only the new entries.
    Entries behind a group's sliding window are stale, and attention must not use what they point to.
    """

    request_id: int
    token_ids: list[int]
    position: int  # Of the first token, and so the number of tokens before it.
    block_tables: list[list[int]]  # One for each KV group. Their lengths may differ.
    sampling: SamplingParams | None  # Set when the chunk reaches the end of the sequence.
    batch_slot: int = 0  # Below `max_num_seqs`. It is not reused until the steps that name it have ended.
    admission: int = 0  # A new number each time a sequence is admitted. 0 if no scheduler made the chunk.
    history: Sequence | None = None  # Set when a logits processor needs the tokens so far.
    scoring: Scoring | None = None
    draft_tokens: int = (
        0  # So many of its last tokens are drafts, each of what the one before it will sample.
    )
    # In the tables of groups that keep a state, the entries at which it reads one and at which it writes one.
    state_entries: tuple[int, int] = (0, 0)
    adapter_slot: int = 0
    encoder_slice: EncoderSlice | None = None  # Such a chunk has no tokens, and runs before all others.
    tiles: tuple[Tile, ...] = ()  # Those that have some of its tokens, with no inputs.
    rope_shift: int = 0  # At its first token; see `Request.rope_shift`.

    @property
    def drafts(self) -> list[int]:
        return self.token_ids[len(self.token_ids) - self.draft_tokens :]

    @property
    def samples(self) -> int:
        """How many of its last tokens get logits."""
        return 1 + self.draft_tokens if self.sampling else 0


Plan = list[Chunk]


def sampling_chunks(plan: Plan) -> list[Chunk]:
    """A chunk for each of a step's samples. One with draft tokens stands for each of its prefixes."""
    chunks = []
    for chunk in plan:
        if chunk.draft_tokens:
            chunks += [
                replace(chunk, token_ids=chunk.token_ids[: 1 + count], draft_tokens=count)
                for count in range(chunk.draft_tokens)
            ]
        if chunk.sampling:
            chunks.append(chunk)
    return chunks


def sampled_rows(plan: Plan) -> list[int]:
    """For each of a step's samples, the place of its token among all the step's."""
    ends = accumulate(len(chunk.token_ids) for chunk in plan)
    return [row for chunk, end in zip(plan, ends, strict=True) for row in range(end - chunk.samples, end)]
