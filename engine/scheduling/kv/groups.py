"""A KV group's rules: which blocks a sequence needs, and what counts as a prefix cache hit."""

from collections.abc import Callable
from itertools import takewhile

from engine.scheduling.blocks import BLOCK_SIZE, blocks_for
from engine.scheduling.kv.pool import BlockPool
from engine.scheduling.sequence import Sequence

Has = Callable[[bytes], bool]  # Whether the block of a key is at hand.


def window_blocks(window: int, chunk: int) -> int:
    """The most blocks that a sequence holds in a sliding-window group, given the largest chunk."""
    window_and_chunk = blocks_for(window - 1 + chunk) + 1  # One more, since they may start in mid-block.
    documented_limit = 1 + 2 * max(window, chunk) // BLOCK_SIZE
    window_and_one_token = blocks_for(window - 1) + 1
    return max(min(window_and_chunk, documented_limit), window_and_one_token)


class KVGroup:
    """Layers that share a block table. These attend to every earlier token, and so keep all their blocks."""

    def __init__(self, index: int, pool: BlockPool, block_size: int, max_live_blocks: int) -> None:
        self.index = index  # Of its table among a sequence's block tables.
        self.max_live_blocks = max_live_blocks  # The most that one sequence may hold at once.
        self._pool, self._block_size = pool, block_size
        # Groups share the pool, and each has its own block for a prefix.
        self.key_suffix = bytes([index]) if index else b""

    def first_visible_block(self, position: int) -> int:
        """The first block that the token at `position` attends to."""
        return 0

    def longest_hit(self, sequence: Sequence, max_blocks: int, has: Has) -> int:
        """The longest prefix, in blocks, after which this group could go on from what is at hand."""
        return len(self.run_at_hand(sequence, 0, max_blocks, has))

    def run_at_hand(self, sequence: Sequence, start: int, end: int, has: Has) -> list[bytes]:
        """The keys of table entries from `start` to `end`, up to the first that is missing.

        It looks in ever longer stretches, so that a miss costs little hashing.
        """
        keys: list[bytes] = []
        while (at := start + len(keys)) < end:
            stretch = self.keys(sequence, at, min(end, at + 1 + len(keys)))
            keys += takewhile(has, stretch)
            if start + len(keys) < at + len(stretch):
                break
        return keys

    def cache_blocks(self, sequence: Sequence, end: int) -> None:
        """Adds the sequence's blocks before table entry `end` to the prefix cache."""
        table = sequence.block_tables[self.index]
        for index in range(sequence.cached_blocks[self.index], end):
            self._pool.cache_block(table[index], self.key(sequence, index))
            sequence.cached_blocks[self.index] = index + 1

    def key(self, sequence: Sequence, index: int) -> bytes:
        return sequence.block_key(index, self._block_size) + self.key_suffix

    def keys(self, sequence: Sequence, start: int, end: int) -> list[bytes]:
        keys = sequence.block_keys(end, self._block_size, start)
        return [key + self.key_suffix for key in keys] if self.index else keys


class SlidingWindowGroup(KVGroup):
    """Layers that attend to the last `window` tokens, and so need no block behind those."""

    def __init__(
        self, index: int, pool: BlockPool, block_size: int, max_live_blocks: int, window: int
    ) -> None:
        super().__init__(index, pool, block_size, max_live_blocks)
        self.window = window

    def first_visible_block(self, position: int) -> int:
        return max(0, position - self.window + 1) // self._block_size

    def position_past(self, block: int) -> int:
        """The first position whose token does not attend to this table entry."""
        return (block + 1) * self._block_size + self.window - 1

    def longest_hit(self, sequence: Sequence, max_blocks: int, has: Has) -> int:
        """A hit needs only the blocks inside the window at its end, so the search goes backwards."""
        end = max_blocks
        for index in reversed(range(max_blocks)):
            if not has(self.key(sequence, index)):
                end = index
            elif index <= self.first_visible_block(end * self._block_size):
                break
        return end
