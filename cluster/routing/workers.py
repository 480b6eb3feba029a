"""What the router knows of each worker. Pure."""

from dataclasses import dataclass, field

from cluster.protocol.messages import Ready, Role, SpeedReport, Status
from cluster.routing.prefix_index import PrefixIndex


@dataclass(eq=False)
class WorkerState:
    """A worker as the router sees it."""

    id: str
    role: Role  # Kept here alone. A worker is never told of a change.
    ready: Ready
    node: str = ""
    revision: int = 0  # Of its weights. KV moves only between workers with the same.
    status: Status = field(default_factory=Status)
    speed: SpeedReport = field(default_factory=SpeedReport)
    prefixes: PrefixIndex = field(default_factory=PrefixIndex)
    step_tokens: int | None = None  # A limit on its steps that have decodes in them.
    generated_tokens: int = 0
    role_is_pinned: bool = False  # The operator chose it.
    leaving: bool = False
    isolated: bool = False  # Kept for the quarantine's suspects.

    # `RequestLoad` keeps the rest. A `Status` is a step old, so by that a burst would all go to one worker.
    load_tokens: int = 0  # Of all requests placed here.
    streams: int = 0  # Requests that decode here now.
    pending: int = 0  # Requests that will decode here once they are prefilled, here or elsewhere.
    pending_tokens: int = 0
    reserved: int = 0  # The pending ones that are prefilled elsewhere. They take slots and blocks at once.
    reserved_tokens: int = 0
    outgoing_tokens: int = 0  # Of prompts that it prefills and will hand off.
    queued_prefill_us: int = 0  # By the cost model. An integer, so that it returns to exactly 0.
    queued_long_prefill_us: int = 0  # The long prompts' part of that.
    queued_fetch_us: int = 0  # Of reading from its disk and pulling from peers.
    borrowers: int = 0  # Requests on other workers that may yet pull from it.

    @property
    def is_open(self) -> bool:
        """Whether it may be given new requests."""
        return not (self.leaving or self.isolated)
