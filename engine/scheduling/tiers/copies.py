"""The copies that a worker's policy orders, and that each of its ranks makes of its own shard.

                 store              write
        pool  ---------->  host  ----------> disk
              <----------  memory <----------
                 load        ^      read
                             | pull
                  a peer's host memory or disk

Only the first two touch the pool, and they cannot fail. So a slow disk or a dead peer holds no block of it.
"""

from dataclasses import astuple, dataclass
from typing import Literal

from engine.distributed.parallel import Parallel

# A probe asks which keys a peer has, and moves nothing.
CopyKind = Literal["store", "load", "write", "read", "probe", "pull"]


@dataclass(frozen=True, slots=True)
class Peer:
    """Where each rank of a worker lends what is in its tiers."""

    hosts: tuple[str, ...]
    ports: tuple[int, ...]
    parallel: Parallel


@dataclass(frozen=True, slots=True)
class Copy:
    id: int
    kind: CopyKind
    keys: tuple[bytes, ...]
    slots: tuple[int, ...] = ()  # Of host memory, for each key.
    blocks: tuple[int, ...] = ()  # Of the pool, in a store or a load.
    marks: tuple[int, ...] = ()  # In a write: one that each key is the anchor of, or 0.
    deleted: tuple[bytes, ...] = ()  # In a write: what to remove from the disk first.
    peer: Peer | None = None


@dataclass(frozen=True, slots=True)
class CopyEnded:
    """Exactly one follows each `Copy`."""

    id: int
    failed: tuple[int, ...] = ()  # The indices of the keys that some rank could not copy.
    seconds: float = 0.0
    problem: str = ""  # Why, unless they were merely not there.


@dataclass(frozen=True, slots=True)
class CopySpeeds:
    """Seconds for one block."""

    load_s: float = 0.0
    read_s: float = 0.0
    pull_s: float = 0.0

    @classmethod
    def assumed(cls, block_bytes: int) -> "CopySpeeds":
        """For one rank, until it has timed copies of its own."""
        return cls(load_s=block_bytes / 10e9, read_s=block_bytes / 3e9, pull_s=block_bytes / 3e9)


@dataclass(frozen=True)
class TierLimits:
    host_blocks: int
    disk_blocks: int
    blocks_at_once: int  # In a store or a write, so that neither holds its blocks for long.
    speeds: CopySpeeds

    def with_larger_blocks(self, times: int) -> "TierLimits":
        """For a simulation."""
        speeds = CopySpeeds(*(times * each for each in astuple(self.speeds)))
        return TierLimits(
            self.host_blocks // times, self.disk_blocks // times, -(-self.blocks_at_once // times), speeds
        )
