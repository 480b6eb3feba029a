"""Everything that passes between a front end and the controller.

A front end names each request by a handle of its own, which is the `request_id` of a `Token` here.
"""

from dataclasses import dataclass, field, replace
from typing import Literal

from cluster.errors import Why
from cluster.protocol.messages import Heartbeat, TokenPort
from cluster.protocol.wire import Codec, PackedTokens
from cluster.snapshot import ClusterSnapshot, WeightsSnapshot
from cluster.timeline import PlacementReport, Timeline
from engine.models.adapters.weights import AdapterWeights
from engine.scheduling.request import Adapter, PromptScores, Request, Token

# About requests


@dataclass(frozen=True, slots=True)
class Payer:
    """The tenant whose share a request counts against."""

    name: str = ""
    share: float = 1.0


@dataclass(slots=True)
class Generate:
    handle: int
    request: Request
    timeline: Timeline
    payer: Payer
    may_refuse: bool = False  # It is answered with `Screened`, and dropped if it would miss the TTFT SLO.
    repeats_prompt: bool = False  # It is a further choice, whose prompt has been paid for.
    beside: str | None = None  # The worker that has that prompt's KV.
    sent_s: float = 0.0  # By the timeline's clock.
    prompt: PackedTokens | None = None  # On the wire, in place of the request's.

    @property
    def bulk_bytes(self) -> int:
        return self.request.bulk_bytes + (len(self.prompt.encoded) if self.prompt else 0)

    def packed(self) -> "Generate":
        return replace(
            self, request=replace(self.request, prompt=()), prompt=PackedTokens.of(self.request.prompt)
        )


@dataclass(slots=True)
class Close:
    handle: int
    tokens: int  # That the front end has had.
    has_finished: bool


@dataclass(frozen=True, slots=True)
class Pause:
    handle: int
    is_paused: bool


@dataclass(frozen=True, slots=True)
class Recalled:
    handle: int
    output: tuple[int, ...]


@dataclass(slots=True)
class Screened:
    handle: int
    refusal: PlacementReport | None  # The best placement, if that is too late.


@dataclass(slots=True)
class Progress:
    handle: int
    timeline: Timeline


@dataclass(slots=True)
class Divert:
    """The request's next tokens come straight from its worker, under this id."""

    handle: int
    request_id: int


@dataclass(frozen=True, slots=True)
class Recall:
    """The front end is to take no more diverted tokens, and to answer with `Recalled`."""

    handle: int


@dataclass(frozen=True, slots=True)
class Fail:
    handle: int
    why: Why


RequestCall = Generate | Close | Pause | Recalled
RequestReply = Token | PromptScores | Screened | Progress | Divert | Recall | Fail

# About the cluster. Each call is answered at once, and so in order.


@dataclass(frozen=True, slots=True)
class Describe:
    pass


@dataclass(frozen=True, slots=True)
class AddWorker:
    pass


@dataclass(frozen=True, slots=True)
class DrainWorker:
    worker_id: str


@dataclass(frozen=True, slots=True)
class SetRole:
    worker_id: str
    role: Literal["prefill", "decode", "auto"]


@dataclass(frozen=True, slots=True)
class UpdateWeights:
    """The fields of `ModelSource` in which two revisions differ."""

    name: str
    commit: str | None
    weights_id: str | None


@dataclass(frozen=True, slots=True)
class AddAdapter:
    name: str
    source: str
    weights: AdapterWeights


@dataclass(frozen=True, slots=True)
class RemoveAdapter:
    name: str


@dataclass(frozen=True, slots=True)
class Outcome:
    snapshot: ClusterSnapshot | None = None
    problem: Literal["no_such_worker", "not_now"] | None = None
    message: str = ""


Change = AddWorker | DrainWorker | SetRole | UpdateWeights | AddAdapter | RemoveAdapter


@dataclass(frozen=True, slots=True)
class FrontEndInfo:
    id: str  # New for each process.
    pid: int
    node: str
    port_id: str  # The same for those that share a port.
    label: str  # Which of those it is, if there are several. Its replacement has the same.


@dataclass(frozen=True, slots=True)
class Introduce:
    """A front end's first call."""

    info: FrontEndInfo
    port: TokenPort | None  # None in the controller's own process, where no token is diverted.


@dataclass(frozen=True, slots=True)
class View:
    """What a front end must know without asking. It is sent whenever it changes."""

    max_model_len: int = 0  # This and the SLOs are known once the first workers have started.
    ttft_slo_ms: float = 0.0
    itl_slo_ms: float = 0.0
    has_worker: bool = False
    caches_prefixes: bool = False
    spans_nodes: bool = False
    weights: WeightsSnapshot | None = None
    adapters: dict[str, Adapter] = field(default_factory=dict)
    front_ends: tuple[FrontEndInfo, ...] = ()  # The oldest first.


# Between front ends. The controller passes these on unread.


@dataclass(frozen=True, slots=True)
class Question:
    """For every front end but the one that asks."""

    asker: str
    number: int
    body: bytes


@dataclass(frozen=True, slots=True)
class Answer:
    asker: str
    number: int
    body: bytes


Call = RequestCall | Describe | Change | Introduce | Question | Answer | Heartbeat
Reply = RequestReply | Outcome | View | Question | Answer | Heartbeat

CALLS, REPLIES = Codec[Call](Call), Codec[Reply](Reply)
