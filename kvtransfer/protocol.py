"""The hand-off protocol. Pure.

    prefill worker                  router                  decode worker
        <------------ Submit --------- | --------- Reserve ----------->
        reads the prompt               |           takes a seat and blocks
        <------------------------- Grant ------------------------------
        ------------------------- Announce --------------------------->   for each chunk
        =========================== KV ===============================>
        ------- first token --------> |
        ------------------------ FirstToken -------------------------->
        frees its blocks               | <-------- Received -----------

A link carries KV one way, and matches sends to receives by order alone. So an announced transfer is
always received, even for a request that has gone, unless the link is cut. Either side may report
`HandoffFailed`, and the router then has the decode worker recompute.
"""

from dataclasses import dataclass

from engine.parallel import WHOLE, Parallel

# A transfer's layers go in at least this many groups. One group is left when its step ends.
LAYER_GROUPS = 8

# Between workers, through the router.


@dataclass(frozen=True, slots=True)
class Grant:
    request_id: int
    link_id: int
    first_block: int  # The receiver has the blocks before this one, or will never read them.


@dataclass(frozen=True, slots=True)
class Announce:
    request_id: int
    link_id: int
    first_block: int
    block_count: int


@dataclass(frozen=True, slots=True)
class FirstToken:
    """Follows the last `Announce`. The receiver may go on once those transfers have ended."""

    request_id: int
    link_id: int
    token_id: int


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
    request_id: int
    link_id: int
    block_count: int
    blocks: tuple[int, ...]  # To read or to write. With none, it receives and discards.
    during_step: bool = False  # The step just planned writes the blocks, so each layer waits for it.


@dataclass(frozen=True, slots=True)
class TransferEnded:
    """Exactly one follows each `Transfer`, once nothing can touch its blocks any more."""

    request_id: int
    size_bytes: int | None  # None if it failed.


@dataclass(frozen=True, slots=True)
class LaneReport:
    """From any rank to its leader."""

    link_id: int
    lane: int
    report: LinkUp | LinkDown | TransferEnded
