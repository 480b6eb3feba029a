"""Gives sequences their KV blocks, in every KV group, from one pool."""

import math
import sys
from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from engine.scheduling.blocks import BLOCK_SIZE
from engine.scheduling.kv.groups import Has, KVGroup, SlidingWindowGroup, window_blocks
from engine.scheduling.kv.layout import Window
from engine.scheduling.kv.pool import BlockPool
from engine.scheduling.kv.retention import Retention
from engine.scheduling.kv.states import StateGroups
from engine.scheduling.sequence import Sequence

Admission = Literal["optimistic", "reserve"]


@dataclass(frozen=True)
class PoolLimits:
    kv_blocks: int
    max_num_seqs: int
    kv_admission: Admission = "optimistic"
    prefix_caching: bool = True
    group_windows: tuple[Window, ...] = (None,)  # The sliding window of each KV group that keeps tokens.
    block_size: int = BLOCK_SIZE  # The kernels know no other. A simulation may count in larger blocks.
    state_groups: int = 0  # The KV groups that keep a state of fixed size.
    state_blocks: int = 0  # That one state takes in each of them.

    @property
    def kv_tokens(self) -> int:
        """The tokens that the pool holds, if every group keeps each of them."""
        return self.kv_blocks // max(1, len(self.group_windows)) * self.block_size

    def max_live_blocks(self, window: Window, max_chunk_tokens: int) -> float:
        """The most blocks that one sequence holds at once in a group with this window."""
        # A sliding group reuses the blocks that it frees. It cannot count on those that the prefix cache
        # has shared, so a reservation that must never fail takes the whole length.
        if window is None or (self.kv_admission == "reserve" and self.prefix_caching):
            return math.inf
        return window_blocks(window, max_chunk_tokens)

    def request_blocks(self, length: int, max_chunk_tokens: int) -> int:
        """The most blocks that a request of this length holds at once, in all groups."""
        table_length = -(-length // self.block_size)
        limits = (self.max_live_blocks(window, max_chunk_tokens) for window in self.group_windows)
        states = 1 + self.prefix_caching  # Its own, and the snapshot that it starts from.
        state_blocks = states * self.state_groups * self.state_blocks
        return int(sum(min(table_length, limit) for limit in limits)) + state_blocks


class KVManager:
    """Keeps the sequences' block tables. The scheduler decides when a sequence's blocks may be freed."""

    def __init__(self, limits: PoolLimits, max_chunk_tokens: int) -> None:
        self.block_size = limits.block_size
        self.pool = BlockPool(limits.kv_blocks)
        self._limits = limits
        self.groups: list[KVGroup] = []  # Those that keep tokens.
        for index, window in enumerate(limits.group_windows):
            max_live_blocks = int(min(limits.kv_blocks, limits.max_live_blocks(window, max_chunk_tokens)))
            if window is None:
                self.groups.append(KVGroup(index, self.pool, self.block_size, max_live_blocks))
            else:
                self.groups.append(
                    SlidingWindowGroup(index, self.pool, self.block_size, max_live_blocks, window)
                )
        self._sliding = [group for group in self.groups if isinstance(group, SlidingWindowGroup)]
        self._full = [group for group in self.groups if group not in self._sliding]
        self.states: StateGroups | None = None
        # In these, a prefix of a hit may be a miss.
        self._forgetting: list[SlidingWindowGroup | StateGroups] = [*self._sliding]
        if limits.state_groups:
            indices = range(len(self.groups), len(self.groups) + limits.state_groups)
            self.states = StateGroups(indices, limits.state_blocks, self.pool, self.block_size)
            self._forgetting.append(self.states)
        self.retention = Retention(self.pool, self.groups, self.block_size, bool(self.states))
        self.has: Has = self.pool.block_of.__contains__

    def also_find_in(self, host_keys: Container[bytes]) -> None:
        """Blocks in host memory then count as hits. `allocate` lists them among a sequence's `loads`."""
        in_pool = self.pool.block_of
        self.has = lambda key: key in in_pool or key in host_keys

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def cached_tokens(self, sequence: Sequence, has: Has | None = None) -> int:
        """The longest prefix that is a hit in every group: where computing would start if admitted now."""
        if has is None:
            if sequence.last_lookup[0] != (state := (self.pool.holdings.changes, len(sequence.tokens))):
                sequence.last_lookup = (state, self.cached_tokens(sequence, self.has))
            return sequence.last_lookup[1]
        blocks = self._hit_in_full_groups(sequence, has)
        while self._forgetting:
            before = blocks
            for group in self._forgetting:
                blocks = group.longest_hit(sequence, blocks, has)
            if blocks == before:
                break
        return blocks * self.block_size

    def keys_of_hit(self, sequence: Sequence, position: int) -> list[bytes]:
        """Of every block that is needed to go on from `position`."""
        keys = self.states.keys(sequence, position) if self.states else []
        for group in self.groups:
            keys += group.keys(sequence, group.first_visible_block(position), position // self.block_size)
        return keys

    def keys_to_probe(self, sequence: Sequence, start: int) -> list[bytes]:
        """Of the blocks that could lengthen a hit of `start` tokens. Of each snapshot, only the first."""
        first, end, size = start // self.block_size, self._cacheable_blocks(sequence), self.block_size
        keys = [key for group in self.groups for key in group.keys(sequence, first, end)]
        if states := self.states:
            keys += [states.first_key(sequence, (index + 1) * size) for index in range(first, end)]
        return keys

    def with_whole_snapshots(self, probed: set[bytes], sequence: Sequence) -> set[bytes]:
        """The keys that a peer may be taken to have, if it has those."""
        if not (states := self.states):
            return probed
        ends = range(1, self._cacheable_blocks(sequence) + 1)
        firsts = probed.intersection(states.first_key(sequence, end * self.block_size) for end in ends)
        return probed.union(*map(states.keys_like, firsts))

    def allocate(self, sequence: Sequence, headroom_seqs: int, by_transfer: bool) -> bool:
        """Takes blocks for all of a sequence's known tokens, so that no prompt is stuck half computed.

        It fails unless `headroom_seqs` sequences could each still grow by a block. `computed_tokens`
        becomes the position from which KV is missing.
        """
        if sequence.last_refusal == (state := (self.pool.holdings.changes, self.pool.changes, headroom_seqs)):
            return False
        length = len(sequence.tokens)
        start = length if by_transfer else self.cached_tokens(sequence)
        if self._limits.kv_admission == "reserve" and not sequence.will_hand_off:
            length = sequence.final_length
        elif by_transfer:
            length += 1  # The first token comes with the KV.
        spare = 0 if self._limits.kv_admission == "reserve" else headroom_seqs * len(self.groups)
        table_length = self.blocks_for(length)
        hits_end = min(start // self.block_size, self._cacheable_blocks(sequence))

        block_of = self.pool.block_of
        first_blocks, hit_keys, fresh_counts = [], [], []
        for group in self.groups:
            first = group.first_visible_block(start)
            if by_transfer:  # A link is quicker than host memory.
                keys = group.run_at_hand(sequence, first, hits_end, block_of.__contains__)
            else:
                keys = group.keys(sequence, first, hits_end)
            first_blocks.append(first)
            hit_keys.append(keys)
            fresh_counts.append(min(table_length - first, group.max_live_blocks) - len(keys))
        snapshot_keys = self.states.keys(sequence, start) if self.states and not by_transfer else []
        all_keys = [key for keys in (*hit_keys, snapshot_keys) for key in keys]
        shared = [block_of[key] for key in all_keys if key in block_of]
        to_load = [key for key in all_keys if key not in block_of] if len(shared) < len(all_keys) else []
        live_state_blocks = self.states.blocks_per_state if self.states else 0
        blocks = self.pool.take(len(to_load) + sum(fresh_counts) + live_state_blocks, shared, spare)
        if blocks is None:
            sequence.last_refusal = state
            return False

        sequence.loads = loads = dict(zip(to_load, blocks[len(shared) :], strict=False))
        fresh = blocks[len(all_keys) :]
        *hits, snapshot = (
            [loads[key] if key in loads else block_of[key] for key in keys]
            for keys in (*hit_keys, snapshot_keys)
        )
        sequence.block_tables, sequence.cached_blocks = [], []
        for first, cached, count in zip(first_blocks, hits, fresh_counts, strict=True):
            sequence.block_tables.append([0] * first + cached + fresh[:count])
            sequence.cached_blocks.append(first + len(cached))
            del fresh[:count]
        sequence.first_blocks, sequence.snapshot_keys = first_blocks, snapshot_keys
        sequence.promised_blocks = table_length
        sequence.cached_tokens = min(sequence.cached_blocks, default=0) * self.block_size
        if self.states:
            sequence.cached_tokens = 0 if by_transfer else start
            positions, room = ([], []) if by_transfer else self._room_for_snapshots(sequence, start, spare)
            self.states.add_tables(sequence, snapshot + room + fresh, [start] * bool(snapshot) + positions)
        sequence.computed_tokens = sequence.written_tokens = sequence.cached_tokens
        self._update_allocated_tokens(sequence)
        self._update_next_slide(sequence)
        self.retention.used(sequence)
        return True

    def mark_loaded(self, sequence: Sequence) -> None:
        for key, block in sequence.loads.items():
            self.pool.cache_block(block, key)
        sequence.loads = {}
        self.retention.cached(sequence, 0, sequence.written_tokens // self.block_size)
        if sequence.snapshot_keys:
            self.retention.cached_snapshot(sequence, sequence.written_tokens, sequence.snapshot_keys)

    def grow(self, sequence: Sequence, tokens: int) -> None:
        """Lengthens the block tables towards `tokens`, as far as the pool and the windows allow."""
        table_length = self.blocks_for(tokens)
        for group, table, first in zip(
            self.groups, sequence.block_tables, sequence.first_blocks, strict=False
        ):
            missing = min(table_length, first + group.max_live_blocks) - len(table)
            if missing > 0:
                table += self.pool.take(min(missing, self.pool.free)) or []
        self._update_allocated_tokens(sequence)

    def can_grow_all(self, sequences: list[Sequence]) -> bool:
        """Whether each of these sequences, whose tables are full, could get room for one more token."""
        needed = 0
        for sequence in sequences:
            for group, table, first in zip(
                self.groups, sequence.block_tables, sequence.first_blocks, strict=False
            ):
                if len(table) * self.block_size == sequence.allocated_tokens:
                    if len(table) - first >= group.max_live_blocks:
                        return False
                    needed += 1
        return needed <= self.pool.free

    def has_headroom(self, sequences: int) -> bool:
        """Whether this many sequences could each grow by a block."""
        return self.pool.free >= sequences * len(self.groups)

    def mark_written(self, sequence: Sequence, written_tokens: int) -> None:
        """Caches the blocks that are now full, and frees those that are now behind a sliding window."""
        full_blocks = written_tokens // self.block_size
        if full_blocks * self.block_size > sequence.written_tokens and self._limits.prefix_caching:
            for group in self.groups:
                group.cache_blocks(sequence, full_blocks)
            self.retention.cached(sequence, sequence.written_tokens // self.block_size, full_blocks)
        sequence.written_tokens = written_tokens
        if self.states and sequence.snapshots:
            self.states.mark_written(sequence, written_tokens)
            if written_tokens in sequence.snapshots:
                keys = self.states.keys(sequence, written_tokens)
                self.retention.cached_snapshot(sequence, written_tokens, keys)
        if written_tokens >= sequence.next_slide_tokens:
            self._slide(sequence)

    def free(self, sequence: Sequence) -> None:
        # In order of position across the groups, so that the prefix cache evicts a prefix from its end.
        tables = list(zip(sequence.block_tables, sequence.first_blocks, strict=True))
        if len(tables) == 1:
            table, first = tables[0]
            self.pool.release_blocks(table[first:], sequence.is_expected_back)
        else:
            entries = [(index, table[index]) for table, first in tables for index in range(first, len(table))]
            self.pool.release_blocks([block for _, block in sorted(entries)], sequence.is_expected_back)
        if self._limits.prefix_caching:
            self.retention.freed(sequence)
        sequence.block_tables, sequence.first_blocks = [], []
        sequence.allocated_tokens = sequence.computed_tokens = 0

    def _hit_in_full_groups(self, sequence: Sequence, has: Has) -> int:
        blocks = self._cacheable_blocks(sequence)
        for group in self._full:
            blocks = group.longest_hit(sequence, blocks, has)
        return blocks

    def _room_for_snapshots(self, sequence: Sequence, start: int, spare: int) -> tuple[list[int], list[int]]:
        """The positions of a prompt's new snapshots, and their blocks. It does without if those are short."""
        assert self.states
        if not self._limits.prefix_caching:
            return [], []
        shared_tokens = self._hit_in_full_groups(sequence, self.has) * self.block_size if self._full else 0
        positions = self.states.worth_keeping(sequence, start, shared_tokens)
        blocks = self.pool.take(len(positions) * self.states.blocks_per_state, spare=spare)
        return (positions, blocks) if blocks else ([], [])

    def _slide(self, sequence: Sequence) -> None:
        for group in self._sliding:
            old_first = sequence.first_blocks[group.index]
            first = group.first_visible_block(sequence.written_tokens)
            if first > old_first:
                self.pool.release_blocks(sequence.block_tables[group.index][old_first:first])
                sequence.first_blocks[group.index] = first
        self._update_next_slide(sequence)
        # At once, before another sequence takes the blocks that admission promised to this one.
        self.grow(sequence, sequence.promised_blocks * self.block_size)

    def _update_allocated_tokens(self, sequence: Sequence) -> None:
        tables = sequence.block_tables[: len(self.groups)]
        sequence.allocated_tokens = min(map(len, tables)) * self.block_size if tables else sys.maxsize

    def _update_next_slide(self, sequence: Sequence) -> None:
        if self._sliding:
            first_blocks = sequence.first_blocks
            sequence.next_slide_tokens = min(
                group.position_past(first_blocks[group.index]) for group in self._sliding
            )

    def _cacheable_blocks(self, sequence: Sequence) -> int:
        """The most blocks that a hit may supply. Logits are not cached, so a token that needs them is not."""
        if not self._limits.prefix_caching:
            return 0
        if sequence.needs_prompt_logprobs:
            return (sequence.request.scored_tokens - 1) // self.block_size
        return (len(sequence.tokens) - 1) // self.block_size
