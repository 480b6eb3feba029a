"""A request's state on one worker."""

import sys

from engine.scheduling.kv.keys import Marks, extend_keys, marks_of, sha256
from engine.scheduling.request import FinishReason, Request

PriorityKey = tuple[int, int, int]  # The request's priority, its turn and its arrival. Lower is served first.


class Sequence:
    """A request's tokens, how many of them have KV, and the blocks that hold it.

    A token is sampled whenever `computed_tokens` reaches the length. There are no phases: a chunk, a prefix
    cache hit, transferred KV and a recompute are only different values of that count.
    """

    __slots__ = (
        "__weakref__",
        "_keys",
        "_marks",
        "admission",
        "admitted",
        "allocated_tokens",
        "batch_slot",
        "block_tables",
        "cached_blocks",
        "cached_tokens",
        "computed_tokens",
        "final_length",
        "first_blocks",
        "id",
        "last_lookup",
        "last_refusal",
        "loads",
        "next_slide_tokens",
        "pins",
        "priority_key",
        "promised_blocks",
        "request",
        "snapshot_keys",
        "snapshots",
        "tokens",
        "will_hand_off",
        "written_tokens",
    )

    def __init__(self, request: Request, will_hand_off: bool = False) -> None:
        self.request = request
        self.will_hand_off = will_hand_off  # It decodes on another worker, so needs no room to grow here.
        self.id = request.id
        self.priority_key: PriorityKey = (request.priority, request.turn, request.arrival)
        self.tokens = [*request.prompt, *request.output]
        self.final_length = len(request.prompt) + request.max_tokens
        self.computed_tokens = 0  # Advances when a step is planned.
        self.written_tokens = 0  # Follows when that step ends.
        self.cached_tokens = 0  # What the prefix cache supplied at admission.

        # The scheduler keeps these.
        self.admitted = False
        self.batch_slot = 0
        self.admission = 0
        self.pins = 0  # The steps and transfers that may be touching its blocks.

        # The KV manager keeps these. Each list has an item for each KV group.
        self.block_tables: list[list[int]] = []
        self.first_blocks: list[int] = []  # Table entries before this are behind the window, and freed.
        self.cached_blocks: list[int] = []  # Table entries before this are in the prefix cache, or freed.
        self.promised_blocks = 0  # The table length that admission promised.
        self.allocated_tokens = 0  # Every table has a block for the positions before this.
        self.next_slide_tokens = sys.maxsize  # The `written_tokens` at which a window next frees a block.
        self.snapshots: list[int] = []  # The positions whose state is kept for the prefix cache.
        self.snapshot_keys: list[bytes] = []  # Of the blocks of its latest.
        self.loads: dict[bytes, int] = {}  # The blocks, by key, that host memory has yet to fill.
        # A prompt that waits is looked up in every step. These say when the answer would be the same.
        self.last_lookup: tuple[object, int] = (None, 0)
        self.last_refusal: object = None
        self._keys: list[bytes] = []
        self._marks = request.marks

    @property
    def remaining_tokens(self) -> int:
        """The tokens left to compute. 0 or less while a step that samples the next token is running."""
        return len(self.tokens) - self.computed_tokens

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.request.prompt_logprobs is not None and len(self.tokens) == len(self.request.prompt)

    @property
    def is_expected_back(self) -> bool:
        """Whether it is a turn of a conversation: its client says so, or most of it was sent before."""
        return bool(self.request.session) or 2 * self.cached_tokens > len(self.request.prompt)

    def copy(self) -> "Sequence":
        """A new sequence with the same tokens and no KV, to queue while this one may still be pinned."""
        sequence = Sequence(self.request, self.will_hand_off)
        sequence.tokens = self.tokens.copy()
        return sequence

    def append(self, token_id: int) -> FinishReason | None:
        self.tokens.append(token_id)
        if token_id in self.request.stop_token_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.final_length else None

    def block_key(self, index: int, block_size: int) -> bytes:
        """The prefix cache key of the full block at this table entry."""
        keys = self._keys
        if index >= len(keys):
            start = len(keys) * block_size
            ends = range(start + block_size, (index + 1) * block_size + 1, block_size)
            extend_keys(keys, self.request, self.tokens, start, ends, sha256)
        return keys[index]

    def block_keys(self, end: int, block_size: int, start: int = 0) -> list[bytes]:
        if end > start:
            self.block_key(end - 1, block_size)
        return self._keys[start:end]

    def marks(self, count: int) -> Marks:
        """At least the first `count`."""
        if count > len(self._marks):
            self._marks = marks_of(self.request, self.tokens, count, self._marks)
        return self._marks
