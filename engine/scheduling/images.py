"""Schedules the vision encoder, and keeps account of its outputs.

A tile can take many times the ITL SLO to encode, so the encoder runs in slices, each sized to what a step has
left. One tile is under way at a time, which bounds the encoder's memory. Its output is kept until the
prompt has passed it, and after that until the room is needed.
"""

from collections import OrderedDict
from dataclasses import dataclass, replace

from engine.scheduling.budget import Budget, EncoderLimits
from engine.scheduling.plan import EncoderSlice, Plan
from engine.scheduling.request import Tile
from engine.scheduling.sequence import Sequence

_SHORTEST_SLICE_S = 1e-6


@dataclass
class _UnderWay:
    key: bytes
    flops: float = 0.0  # Planned so far.


class EncoderSchedule:
    def __init__(self, limits: EncoderLimits, budget: Budget) -> None:
        self._limits, self._budget = limits, budget
        self.encoded_tiles = 0
        self._outputs: OrderedDict[bytes, int] = OrderedDict()  # Their tokens, least recently used first.
        self._under_way: _UnderWay | None = None  # It is among the outputs already.
        self._claims: dict[Sequence, dict[bytes, int]] = {}  # The outputs that each reads, up to a position.
        self._evicted: list[bytes] = []  # The runner is told with the next slice.

    def plan(self, sequence: Sequence, ways: int) -> tuple[list[EncoderSlice], int]:
        """The slices to run for a sequence's next chunk, and the tokens that the chunk may then have."""
        budget, position = self._budget, sequence.computed_tokens
        slices: list[EncoderSlice] = []
        ready = sequence.remaining_tokens
        for tile in sequence.request.tiles:
            if tile.end <= position:
                continue
            tokens_before = max(0, tile.position - position)
            is_reached = budget.fit(position, tokens_before + 1, ways) > tokens_before
            if not (is_reached and self._encode(sequence, tile, tokens_before, ways, slices)):
                ready = tokens_before
                break
        tokens = budget.fit(position, ready, ways)
        if not budget.has_prefill and self._limits.whole_tile_tokens:  # A tile that never fits goes alone.
            tokens = max(
                [tokens, *(tile.end - position for tile in _around(sequence, position, min(1, ready)))]
            )
        return slices, self.allowed_tokens(sequence, tokens)

    def allowed_tokens(self, sequence: Sequence, tokens: int) -> int:
        """Shortens a chunk that would end inside a tile whose tokens attend to each other both ways."""
        position = sequence.computed_tokens
        for tile in _around(sequence, position, tokens) if self._limits.whole_tile_tokens else ():
            if tile.end > position + tokens:
                return max(0, tile.position - position)
        return tokens

    def tiles_of_chunk(self, sequence: Sequence, position: int, tokens: int) -> tuple[Tile, ...]:
        """As `Chunk.tiles` has them."""
        tiles = _around(sequence, position, tokens)
        return tuple(replace(tile, digest=_key(sequence, tile), inputs=b"") for tile in tiles)

    def release(self, sequence: Sequence) -> None:
        self._claims.pop(sequence, None)

    def forget_all(self, failed: Plan) -> None:
        """After a failed step, of which it is not known how far the encoder got."""
        for work in filter(None, (chunk.encoder_slice for chunk in failed)):
            self._evicted += work.evicted
        self._evicted += self._outputs
        self._outputs.clear()
        self._under_way = None

    def _encode(
        self, sequence: Sequence, tile: Tile, tokens_before: int, ways: int, slices: list[EncoderSlice]
    ) -> bool:
        """Adds a slice if the tile needs one and it can run. True if the output is then complete."""
        key = _key(sequence, tile)
        if key not in self._outputs or (self._under_way and self._under_way.key == key):
            seconds = self._budget.encoder_room_s(sequence.computed_tokens, tokens_before, ways)
            is_new = key not in self._outputs
            if seconds < _SHORTEST_SLICE_S or (is_new and not self._begin(key, tile.tokens)):
                return False
            assert self._under_way
            until = min(tile.flops, self._under_way.flops + seconds / self._limits.flop_s)
            self._budget.spend_on_encoder((until - self._under_way.flops) * self._limits.flop_s)
            self._under_way.flops = until
            sent = replace(tile, digest=key, inputs=tile.inputs if is_new else b"")
            slices.append(EncoderSlice(sent, until, tuple(self._evicted)))
            self._evicted.clear()
            if until == tile.flops:
                self._under_way = None
                self.encoded_tiles += 1
        self._outputs.move_to_end(key)
        self._claims.setdefault(sequence, {})[key] = tile.end
        return not (self._under_way and self._under_way.key == key)

    def _begin(self, key: bytes, tokens: int) -> bool:
        """Takes the encoder and room for the output, unless other sequences need them."""
        claimed = {
            each
            for sequence, ends in self._claims.items()
            for each, end in ends.items()
            if end > sequence.written_tokens and each in self._outputs
        }
        if self._under_way and self._under_way.key in claimed:
            return False
        if sum(self._outputs[each] for each in claimed) + tokens > self._limits.cache_tokens:
            return False
        if self._under_way:  # Its request has gone.
            del self._outputs[self._under_way.key]
        excess = sum(self._outputs.values()) + tokens - self._limits.cache_tokens
        for each in list(self._outputs):
            if excess > 0 and each not in claimed:
                excess -= self._outputs.pop(each)
                self._evicted.append(each)
        self._outputs[key], self._under_way = tokens, _UnderWay(key)
        return True


def _key(sequence: Sequence, tile: Tile) -> bytes:
    """With the salt, or the time of an answer would tell a tenant what another has sent."""
    return tile.digest + sequence.request.cache_salt


def _around(sequence: Sequence, position: int, tokens: int) -> list[Tile]:
    """The tiles that have some of these tokens."""
    tiles = sequence.request.tiles if tokens else ()
    return [tile for tile in tiles if tile.position < position + tokens and tile.end > position]
