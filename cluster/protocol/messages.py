"""Everything that passes between the controller and a worker, and from a worker to a front end."""

from dataclasses import dataclass, field
from typing import Literal

from decode_worker.reservations import ReservationPreempted
from engine.distributed.parallel import WHOLE, Parallel
from engine.models.adapters.weights import InstallAdapterLayer
from engine.scheduling.blocks import BLOCK_SIZE
from engine.scheduling.cost import CostModel, Shape
from engine.scheduling.kv.holdings import Held
from engine.scheduling.request import PromptScores, Request, Tile, Token
from engine.scheduling.tiers.copies import CopySpeeds, Peer
from kvtransfer.protocol import (
    Connect,
    Disconnect,
    FirstToken,
    Grant,
    HandoffFailed,
    LinkDown,
    LinkUp,
    Received,
)

Role = Literal["prefill", "decode", "colocated"]
TIERS = ("pool", "host", "disk", "peer")


@dataclass(frozen=True, slots=True)
class TokenPort:
    """Where a front end that has a process of its own listens for workers."""

    address: str
    token: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Outlet:
    """Where a stream's tokens are diverted to; see `cluster.worker.diversion`."""

    port: TokenPort
    handle: int  # The front end's name for the request.


@dataclass(slots=True)
class Direct:
    """A token on its way from a worker straight to a front end."""

    handle: int
    token: Token


@dataclass(frozen=True, slots=True)
class Submit:
    """Run this request. With a link, prefill it, sample one token and send the KV over that link."""

    request: Request
    link_id: int | None = None
    lender: Peer | None = None  # It has more of the prompt's KV, which is to be pulled first.
    outlet: Outlet | None = None

    @property
    def bulk_bytes(self) -> int:
        return self.request.bulk_bytes


@dataclass(frozen=True, slots=True)
class Reserve:
    """Reserve a batch slot and blocks for KV that will come over this link, and then decode the request."""

    request: Request
    link_id: int
    outlet: Outlet | None = None


@dataclass(frozen=True, slots=True)
class Cancel:
    request_id: int


@dataclass(frozen=True, slots=True)
class ConfirmIdle:
    """Sent after all of a worker's requests are cancelled. The worker echoes it once no step is running."""

    ticket: int


@dataclass(frozen=True, slots=True)
class LimitStepTokens:
    """Caps the tokens in any step that has decodes in it. None lifts the cap."""

    tokens: int | None


@dataclass(frozen=True, slots=True)
class LeaderAddress:
    """Where a worker's leader rank listens for its other ranks. The controller passes it on to them."""

    host: str
    store_port: int
    orders_port: int


@dataclass(frozen=True, slots=True)
class Reset:
    """There is a new controller: drop every request and link, and report the caches and the gauges again."""


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """Sent twice a second, both ways. A worker sends it only while its step loop is idle or on time."""


Command = (
    LeaderAddress
    | Heartbeat
    | Reset
    | InstallAdapterLayer
    | LimitStepTokens
    | Submit
    | Reserve
    | Cancel
    | ConfirmIdle
    | Grant
    | FirstToken
    | Connect
    | Disconnect
)


@dataclass(frozen=True, slots=True)
class Hello:
    """The first message, sent before the model is loaded."""

    pid: int


@dataclass(frozen=True, slots=True)
class Starting:
    """A rank's start-up has advanced. A worker has hung if none of its ranks sends this for a long time."""

    stage: str | None = None  # Completes "it hung while ...". None if the stage is still the same.


@dataclass(frozen=True, slots=True)
class Leaving:
    """The worker, or its node, was told to stop. It keeps serving while it drains."""


@dataclass(frozen=True, slots=True)
class Machine:
    """What `twinpool profile` records about a worker, besides its step times."""

    name: str
    gpu_bytes: int | None
    block_bytes: int
    cost: CostModel


@dataclass(frozen=True, slots=True)
class WorkerCapacity:
    """A worker's cost model and limits, from which the router predicts its latencies."""

    cost: CostModel
    max_num_seqs: int
    kv_tokens: int
    chunk_tokens: int  # The most prefill tokens in a step.
    long_prompt_tokens: int  # A prompt with more uncached tokens than this is queued as long.
    step_budget_s: float  # The longest step that it plans while any request is decoding.
    chunking: bool
    prefix_caching: bool
    kv_windows: tuple[int, ...]  # Of each KV group that keeps tokens, widest first. 0 for full attention.
    state_tokens: int  # A sequence's state takes as many blocks as this many tokens do in one group.
    stages: int  # Pipeline stages.
    encoder_flop_s: float = 0.0
    copy_speeds: CopySpeeds = field(default_factory=CopySpeeds)
    block_size: int = BLOCK_SIZE
    data_ranks: int = 1  # The costs and `chunk_tokens` are one such rank's, while all have as much to do.

    def blocks_of(self, tokens: int) -> float:
        """That a prefix hit of so many tokens needs."""
        return self.kv_fraction(1, tokens) * self.kv_tokens * (len(self.kv_windows) or 1) / self.block_size

    def prefill_s(self, position: int, length: int, tiles: tuple[Tile, ...]) -> float:
        """For the rest of a prompt on an idle worker, with its images."""
        seconds = self.cost.chunk_s(position, length - position)
        if tiles:
            seconds += self.encoder_flop_s * sum(tile.flops for tile in tiles if tile.end > position)
        return seconds

    def kv_fraction(self, streams: float, context_tokens: float) -> float:
        """How much of the KV pool some streams take, given the sum of their lengths."""
        tokens = streams * self.state_tokens
        for window in self.kv_windows:
            tokens += min(context_tokens, streams * window) if window else context_tokens
        return tokens / (self.kv_tokens * (len(self.kv_windows) or 1))


@dataclass(frozen=True, slots=True)
class Ready:
    """The worker has started, with these limits."""

    kv_blocks_total: int
    max_model_len: int
    rendezvous_host: str
    rendezvous_port: int
    summary: str  # The worker's limits and memory budget, for the log.
    capacity: WorkerCapacity
    max_links: int = 0  # As many as it has set memory aside for.
    itl_slo_ms: float = 0.0
    machine: Machine | None = None
    parallel: Parallel = WHOLE
    peer: Peer | None = None  # None unless it has tiers.
    host_blocks_total: int = 0
    disk_blocks_total: int = 0


@dataclass(frozen=True, slots=True)
class StartFailed:
    reason: str
    short_of_memory: bool = False


@dataclass(frozen=True, slots=True)
class PrefillStarted:
    """A request has left the queue: its first chunk is in the step that begins now."""

    request_id: int


@dataclass(slots=True)
class PrefillProgress:
    """A step has ended with this many of the prompt's tokens computed, and more to come."""

    request_id: int
    tokens: int


@dataclass(frozen=True, slots=True)
class SpeedReport:
    """The ratios of a worker's recent step times to its cost model, and its batch cap."""

    chunk_drift: float = 1.0
    decode_drift: float = 1.0
    max_num_seqs: int | None = None  # Set while slow steps or lack of memory have lowered it.
    copies: CopySpeeds | None = None  # Once they differ from those of its capacity.


@dataclass(frozen=True, slots=True)
class Status:
    """A worker's gauges, and its counters since it started. It is sent when any of them changes."""

    running: int = 0  # Admitted sequences, those that wait for a transfer included.
    waiting: int = 0
    kv_blocks_in_use: int = 0
    preemptions: int = 0
    oom_steps: int = 0  # Steps that ran out of memory and were retried smaller.
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    encoded_tiles: int = 0
    host_blocks_in_use: int = 0
    disk_blocks_in_use: int = 0
    pool_hit_tokens: int = 0  # Prompt tokens that were not computed, by where their KV came from.
    host_hit_tokens: int = 0
    disk_hit_tokens: int = 0
    peer_hit_tokens: int = 0


@dataclass(frozen=True, slots=True)
class StepTimed:
    """Sent for each step by a worker that is being profiled."""

    sequences: int
    tokens: int
    context_tokens: int  # Tokens whose KV attention read.
    pairs: float  # Query-key pairs in attention.
    seconds: float
    idle_s: float = 0.0  # How long the last pipeline stage waited for this step's input.

    @classmethod
    def of(cls, shape: Shape, seconds: float, idle_s: float = 0.0) -> "StepTimed":
        return cls(
            sequences=len(shape),
            tokens=sum(size for _, size in shape),
            context_tokens=sum(start + size for start, size in shape),
            pairs=sum(size * (start + (size + 1) / 2) for start, size in shape),
            seconds=seconds,
            idle_s=idle_s,
        )


@dataclass(frozen=True, slots=True)
class Notice:
    """Something that the operator should know."""

    text: str
    warning: bool = True


@dataclass(frozen=True, slots=True)
class Generated:
    """How many more tokens each of these requests has had diverted. It comes once a second."""

    request_ids: tuple[int, ...]
    counts: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Undelivered:
    """The connection to the request's outlet has failed."""

    request_id: int


LifecycleEvent = Hello | Starting | Ready | StartFailed | Heartbeat | Leaving
Event = (
    LifecycleEvent | LeaderAddress | Status | Notice | PrefillStarted
    | PromptScores | Token | PrefillProgress | SpeedReport | StepTimed | ConfirmIdle
    | Grant | FirstToken | Received
    | HandoffFailed | ReservationPreempted | LinkUp | LinkDown | Held | Generated | Undelivered
)  # fmt: skip
