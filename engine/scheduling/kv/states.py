"""The KV groups of layers that keep a state of fixed size, such as Mamba's.

A step overwrites the state, so a sequence cannot go back to an earlier position, and the prefix cache needs
a snapshot: a state that no step writes again. A group's table is a series of states, each of `state_blocks`
blocks. A chunk reads one and writes the same or the next, so taking a snapshot copies nothing:

    the snapshot that was a hit, if any | those that the prompt will leave | the state that decodes
"""

from bisect import bisect_left

from engine.scheduling.kv.groups import Has
from engine.scheduling.kv.pool import BlockPool
from engine.scheduling.sequence import Sequence

MOST_STATES = 4  # In one table.
# A chat's next turn repeats its prompt except for the last few tokens, which open the answer.
_UNREPEATED_TOKENS = 8
_INDEX_BYTES = 4


class StateGroups:
    """All of a model's state groups. They have the last of a sequence's block tables, and move together."""

    def __init__(self, indices: range, state_blocks: int, pool: BlockPool, block_size: int) -> None:
        self._indices, self._state_blocks = indices, state_blocks
        self._pool, self._block_size = pool, block_size
        self.blocks_per_state = len(indices) * state_blocks

    def longest_hit(self, sequence: Sequence, max_blocks: int, has: Has) -> int:
        """The longest prefix, in blocks, at whose end there is a whole snapshot."""
        for end in range(max_blocks, 0, -1):
            position = end * self._block_size
            if has(self.first_key(sequence, position)) and all(map(has, self.keys(sequence, position))):
                return end
        return 0

    def first_key(self, sequence: Sequence, position: int) -> bytes:
        return self._prefix_key(sequence, position) + bytes(_INDEX_BYTES)

    def keys(self, sequence: Sequence, position: int) -> list[bytes]:
        """Of the blocks of the state after `position` tokens."""
        return self.keys_like(self.first_key(sequence, position)) if position else []

    def keys_like(self, first_key: bytes) -> list[bytes]:
        prefix = first_key[:-_INDEX_BYTES]
        return [prefix + index.to_bytes(_INDEX_BYTES) for index in range(self.blocks_per_state)]

    def worth_keeping(self, sequence: Sequence, start: int, shared_tokens: int) -> list[int]:
        """The positions for new snapshots: where the prompt leaves an earlier one, and near its end."""
        near_end = (len(sequence.tokens) - _UNREPEATED_TOKENS) // self._block_size * self._block_size
        return sorted({position for position in (shared_tokens, near_end) if position > start})

    def add_tables(self, sequence: Sequence, blocks: list[int], snapshots: list[int]) -> None:
        """`blocks` has a state for each of `snapshots`, and then the one that decodes."""
        for offset in range(0, self.blocks_per_state, self._state_blocks):
            starts = range(offset, len(blocks), self.blocks_per_state)
            table = [block for start in starts for block in blocks[start : start + self._state_blocks]]
            sequence.block_tables.append(table)
            sequence.first_blocks.append(0)
        sequence.snapshots = snapshots

    def entry_after(self, sequence: Sequence, position: int) -> int:
        """The table entry at which the state after `position` tokens begins."""
        return bisect_left(sequence.snapshots, position) * self._state_blocks

    def live_blocks(self, sequence: Sequence) -> list[list[int]]:
        """Each group's blocks of the state that decodes."""
        return [sequence.block_tables[index][-self._state_blocks :] for index in self._indices]

    def mark_written(self, sequence: Sequence, written_tokens: int) -> None:
        """Caches a snapshot that ends here, and lets go of those that no chunk will read again."""
        entry = self.entry_after(sequence, written_tokens)
        tables = [sequence.block_tables[index] for index in self._indices]
        if written_tokens in sequence.snapshots:
            blocks = [block for table in tables for block in table[entry : entry + self._state_blocks]]
            for block, key in zip(blocks, self.keys(sequence, written_tokens), strict=True):
                self._pool.cache_block(block, key)
        for index, table in zip(self._indices, tables, strict=True):
            self._pool.release_blocks(table[sequence.first_blocks[index] : entry], sequence.is_expected_back)
            sequence.first_blocks[index] = entry

    def _prefix_key(self, sequence: Sequence, position: int) -> bytes:
        return sequence.block_key(position // self._block_size - 1, self._block_size)
