"""The pool of KV blocks, which is also the prefix cache."""

from collections.abc import Iterable, Sequence

from engine.scheduling.kv.eviction import EvictionOrder
from engine.scheduling.kv.holdings import IN_POOL, Holdings


class BlockPool:
    """Counts references to blocks. A block with none is free, but stays cached until it is reused."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.block_of: dict[bytes, int] = {}  # The cached blocks, by key. Only the pool changes it.
        self.holdings = Holdings()
        self.holdings.places[IN_POOL] = self.block_of
        self.changes = 0  # So far, to the blocks' users.
        self._users = [0] * total
        self._blank = list(reversed(range(total)))  # Free and not cached.
        self._evictable = EvictionOrder[int](total)  # Free and cached.
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._evictable)

    @property
    def in_use(self) -> int:
        return self.total - self.free

    def has_one_user(self, block: int) -> bool:
        return self._users[block] == 1

    def take(self, fresh: int, shared: Sequence[int] = (), spare: int = 0) -> list[int] | None:
        """Returns the `shared` blocks and `fresh` more, or None if that leaves fewer than `spare` free."""
        blocks = list(shared)
        shared_but_free = [block for block in shared if not self._users[block]]
        if fresh + spare + len(shared_but_free) > self.free:
            return None
        self.changes += 1
        for block in shared_but_free:
            self._evictable.remove(block)
        blocks += [self._blank.pop() if self._blank else self._evict() for _ in range(fresh)]
        for block in blocks:
            self._users[block] += 1
        return blocks

    def release_blocks(self, blocks: Sequence[int], expected_back: bool = False) -> None:
        """Drops one reference to each block."""
        self.changes += 1
        cached: list[int] = []
        # Last block first, so that a prefix is evicted after the blocks that depend on it.
        for block in reversed(blocks):
            self._users[block] -= 1
            if not self._users[block]:
                (cached if block in self._key_of else self._blank).append(block)
        self._evictable.use(cached, expected_back)

    def cache_block(self, block: int, key: bytes) -> None:
        """Adds a block to the prefix cache. It must be full, and must not be written again."""
        if key not in self.block_of:
            self.block_of[key] = block
            self._key_of[block] = key
            self.holdings.moved(key)

    def demote(self, keys: Iterable[bytes]) -> None:
        self._evictable.demote(self.block_of[key] for key in keys if key in self.block_of)

    def _evict(self) -> int:
        block = self._evictable.pop()
        del self.block_of[key := self._key_of.pop(block)]
        self.holdings.moved(key)
        return block
