"""The hand-off protocol. Pure.

    prefill worker                  router                  decode worker
        <------------ Submit --------- | --------- Reserve ----------->
        prefills the prompt            |           reserves a batch slot and blocks
        <------------------------- Grant ------------------------------
        ====================== Announce, KV ==========================>   for each chunk
        ------- first token --------> |
        ------------------------ FirstToken -------------------------->
        frees its blocks               | <-------- Received -----------

    ---> through the router        ===> on the link

A link carries KV one way, and matches sends to receives by order alone. So an announced transfer is
always received, even for a request that has gone, unless the link is cut. Messages on a link are not
ordered with those through the router. Either side may report `HandoffFailed`, and the router then has
the prompt recomputed.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from engine.distributed.parallel import WHOLE, Parallel

# A KV group's layers cross in at least this many pieces, so that little is left to send when a step ends.
MIN_LAYER_PIECES = 8

# The sender's data-parallel rank and the receiver's. Each lane of a link has shard routes of its own.
Lane = tuple[int, int]

# Between workers, through the router.


@dataclass(frozen=True, slots=True)
class Grant:
    """The decode worker has reserved blocks for the request, so its KV may be sent."""

    request_id: int
    link_id: int
    # For each KV group that keeps tokens, the first block table entry to send. The receiver has the earlier
    # ones in its prefix cache, or they are behind the group's sliding window.
    first_blocks: tuple[int, ...]
    rank: int = 0  # The data-parallel rank that has the blocks.


@dataclass(frozen=True, slots=True)
class FirstToken:
    """Prefill has ended. This may overtake any `Announce`, so it says how many transfers to wait for."""

    request_id: int
    link_id: int
    token_id: int
    transfers: int


# From the sender to the receiver, on their link.


@dataclass(frozen=True, slots=True)
class Announce:
    """Precedes each of the sender's `Transfer`s. The receiver starts a `Transfer` of its own to match."""

    request_id: int
    link_id: int
    first_blocks: tuple[int, ...]  # For each KV group, the block table entry at which the blocks begin,
    block_counts: tuple[int, ...]  # and how many there are.
    lane: Lane = (0, 0)


# From a worker to the router.


@dataclass(frozen=True, slots=True)
class Received:
    request_id: int
    size_bytes: int


@dataclass(frozen=True, slots=True)
class HandoffFailed:
    request_id: int
    reason: str


@dataclass(frozen=True, slots=True)
class LinkUp:
    link_id: int


@dataclass(frozen=True, slots=True)
class LinkDown:
    link_id: int
    reason: str


# From the router to both ends of a link.


@dataclass(frozen=True, slots=True)
class Connect:
    link_id: int  # Never reused, so nothing of a cut link is mistaken for its successor's.
    sending: bool
    rendezvous_host: str  # The receiver's.
    rendezvous_port: int
    peer: Parallel = WHOLE


@dataclass(frozen=True, slots=True)
class Disconnect:
    link_id: int


# Within a worker, between a role and the links.


@dataclass(frozen=True, slots=True)
class Transfer:
    """One end's blocks to send, or to receive into."""

    request_id: int
    link_id: int
    block_counts: tuple[int, ...]  # For each KV group.
    blocks: tuple[int, ...]  # One group's after another's. With none, the receiver discards the KV.
    during_step: bool = False  # The step just planned writes the blocks, so each layer waits for it.
    first_blocks: tuple[int, ...] = ()  # The sender's, as in `Announce`. Empty means from the start.
    lane: Lane = (0, 0)

    @property
    def announce(self) -> Announce:
        first_blocks = self.first_blocks or (0,) * len(self.block_counts)
        return Announce(self.request_id, self.link_id, first_blocks, self.block_counts, self.lane)

    def blocks_by_group(self) -> list[tuple[int, ...]]:
        """Each KV group's blocks. If the KV is to be discarded, block 0 stands in for each."""
        blocks = self.blocks or (0,) * sum(self.block_counts)
        bounds = accumulate(self.block_counts, initial=0)
        return [blocks[start:end] for start, end in pairwise(bounds)]


@dataclass(frozen=True, slots=True)
class TransferEnded:
    """Exactly one follows each `Transfer`, once nothing can touch its blocks any more."""

    request_id: int
    size_bytes: int | None  # None if it failed.


LinkReport = LinkUp | LinkDown | Announce | TransferEnded


@dataclass(frozen=True, slots=True)
class RouteReport:
    """What happened on one shard route, sent by its rank to the leader rank."""

    link_id: int
    route: int
    report: LinkReport
