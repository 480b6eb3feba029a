"""What follows when a sequence's blocks are cached or freed: reports, copies to the tiers, and demotions."""

from collections import OrderedDict
from typing import Protocol

from engine.scheduling.kv.groups import KVGroup, SlidingWindowGroup
from engine.scheduling.kv.keys import marks_up_to
from engine.scheduling.kv.pool import BlockPool
from engine.scheduling.sequence import Sequence

_SESSIONS_REMEMBERED = 1024
_BLOCKS_BEFORE_PROMPT_END = 2  # A next turn repeats the prompt, except perhaps for its last few tokens.


class BackingStore(Protocol):
    """The tiers behind the pool, as far as the pool must know them."""

    def keep(self, keys: list[bytes], expected_back: bool) -> None:
        """These blocks of the pool are worth a copy."""

    def used(self, keys: list[bytes], expected_back: bool) -> None: ...

    def demote(self, keys: list[bytes]) -> None: ...


class Retention:
    def __init__(self, pool: BlockPool, groups: list[KVGroup], block_size: int, has_states: bool) -> None:
        self.store: BackingStore | None = None
        self._pool, self._groups, self._block_size = pool, groups, block_size
        self._keeps_all = bool(groups) and not isinstance(groups[0], SlidingWindowGroup)
        self._has_states = has_states
        self._last_turns: OrderedDict[bytes, list[bytes]] = OrderedDict()  # Each session's block keys.

    def cached(self, sequence: Sequence, start: int, end: int) -> None:
        """The sequence's table entries from `start` to `end` have just been cached, in every token group."""
        if self._keeps_all:
            size, anchor = self._block_size, self._pool.holdings.anchor
            first = marks_up_to(start * size)
            marks = sequence.marks(marks_up_to(end * size))
            for index, key in enumerate(self._groups[0].keys(sequence, start, end), start + 1):
                if (last := marks_up_to(index * size)) > first:
                    anchor(key, marks[first:last])
                    first = last
        elif start < len(sequence.request.prompt) // self._block_size <= end:
            self._anchor_window(sequence, end)
        if self.store:
            self.store.keep(self._useful_keys(sequence, start, end), sequence.is_expected_back)

    def cached_snapshot(self, sequence: Sequence, position: int, keys: list[bytes]) -> None:
        sequence.snapshot_keys = keys
        if not self._keeps_all:
            self._anchor_all(sequence, keys[0], position)
        if self.store:
            self.store.keep(keys, sequence.is_expected_back)

    def freed(self, sequence: Sequence) -> None:
        if not self._keeps_all:
            self._anchor_window(sequence, sequence.written_tokens // self._block_size)
        self.used(sequence)
        if sequence.request.session:
            self._follow_session(sequence)

    def used(self, sequence: Sequence) -> None:
        if self.store:
            keys = self._useful_keys(sequence, 0, sequence.written_tokens // self._block_size)
            self.store.used(keys + sequence.snapshot_keys, sequence.is_expected_back)

    def _useful_keys(self, sequence: Sequence, start: int, end: int) -> list[bytes]:
        """Not of blocks that are behind the window for any next turn."""
        repeated = len(sequence.request.prompt) - _BLOCKS_BEFORE_PROMPT_END * self._block_size
        keys = []
        for group in self._groups:
            keys += group.keys(sequence, max(start, group.first_visible_block(repeated)), end)
        return keys

    def _anchor_window(self, sequence: Sequence, blocks: int) -> None:
        if blocks and self._groups and not self._has_states:
            self._anchor_all(sequence, self._groups[0].key(sequence, blocks - 1), blocks * self._block_size)

    def _anchor_all(self, sequence: Sequence, key: bytes, position: int) -> None:
        """Where no group keeps every token, a hit needs only the end of a prefix."""
        count = marks_up_to(position)
        self._pool.holdings.anchor(key, sequence.marks(count)[:count])

    def _follow_session(self, sequence: Sequence) -> None:
        """What a session's last turn had after the point at which this one left it will not be asked for.

        Unless they share less than half: then it is a side conversation, such as a subagent's.
        """
        own = sequence.block_keys(sequence.written_tokens // self._block_size, self._block_size)
        last = self._last_turns.pop(sequence.request.session, [])
        pairs = enumerate(zip(last, own, strict=False))
        left_at = next((index for index, (one, other) in pairs if one != other), len(last))
        if 2 * left_at >= len(last) > left_at:
            abandoned = [key + group.key_suffix for key in last[left_at:] for group in self._groups]
            self._pool.demote(abandoned)
            if self.store:
                self.store.demote(abandoned)
        self._last_turns[sequence.request.session] = own
        if len(self._last_turns) > _SESSIONS_REMEMBERED:
            self._last_turns.popitem(last=False)
