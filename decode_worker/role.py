"""Which streams are decoded in a step. A stream is a sequence that has its first token.

Every running stream gets a token in every step, or in a pipeline in one of the steps under way. When one
needs a block and the pool has none, whatever has the lowest priority is preempted, be it a stream, a
reservation or a prompt. So the stream of highest priority always advances, and waits at most for a transfer
to unpin blocks. Recomputes and hand-offs wait in one queue, and nothing passes its head.
"""

from bisect import insort
from collections.abc import Callable
from operator import attrgetter

from decode_worker.reservations import Output, ReservationPreempted, Reservations
from engine.scheduling.queue import WaitingQueue
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import PriorityKey, Sequence

# Preempts a prompt of lower priority than the key. False if there is none.
PreemptPrompt = Callable[[PriorityKey], bool]


class DecodeRole:
    def __init__(
        self, scheduler: Scheduler, reservation_timeout_s: float, emit: Callable[[Output], None]
    ) -> None:
        self._scheduler, self._emit = scheduler, emit
        self.reservations = Reservations(scheduler, reservation_timeout_s, emit, self.start_stream)
        self.running: list[Sequence] = []  # Highest priority first.
        self.waiting = WaitingQueue()
        self.preemptions = 0
        self._link_of: dict[int, int] = {}  # By request id, for waiting sequences whose KV will be sent.
        self._deferred: set[int] = set()  # The streams that the step being planned leaves to a later one.

    @property
    def _num_admitted(self) -> int:
        return len(self.running) + len(self.reservations)

    @property
    def request_ids(self) -> list[int]:
        return [*self.waiting, *self.reservations, *(each.id for each in self.running)]

    def submit(self, sequence: Sequence, link_id: int | None = None) -> None:
        """Queues a sequence. Its KV comes over the link, or with none is computed here."""
        self.waiting.push(sequence, sequence.priority_key)
        if link_id is not None:
            self._link_of[sequence.id] = link_id

    def start_stream(self, sequence: Sequence) -> None:
        """Takes over a sequence that is already admitted."""
        insort(self.running, sequence, key=attrgetter("priority_key"))

    def cancel(self, request_id: int) -> None:
        self.waiting.remove(request_id)
        self._link_of.pop(request_id, None)
        self.reservations.cancel(request_id)
        for index, sequence in enumerate(self.running):
            if sequence.id == request_id:
                self._scheduler.release(self.running.pop(index))
                return

    def schedule_streams(self, preempt_prompt: PreemptPrompt) -> None:
        """Begins a step with a decode for each stream, and opens its budget."""
        add_decode = self._scheduler.add_decode
        stages = self._scheduler.budget.limits.stages
        streams_per_step = -(-len(self.running) // stages)
        streams = context_tokens = 0
        self._deferred = set()
        for sequence in self.running:  # Preemption shortens the list from its end.
            length = sequence.computed_tokens + 1
            # It is being recomputed, or the running step samples its last token.
            if length < len(sequence.tokens) or length >= sequence.final_length or sequence.loads:
                continue
            # A pipeline's first stage cannot be given a token that its last stage has yet to sample.
            if stages > 1 and (length > len(sequence.tokens) or streams >= streams_per_step):
                self._deferred.add(sequence.id)
                continue
            if add_decode(sequence) or self._make_room(sequence, preempt_prompt):
                streams += 1
                context_tokens += length
        self._scheduler.budget.open(streams, context_tokens, more_streams=bool(self._deferred))

    def schedule_recomputes(self) -> None:
        """Adds chunks for the streams that lack KV, because they were preempted or resumed here."""
        for sequence in [each for each in self.running if each.computed_tokens < len(each.tokens)]:
            if sequence.id not in self._deferred and not self._scheduler.add_chunk(sequence):
                self.preempt(sequence)

    def admit(self, now_s: float) -> None:
        """Admits waiting sequences in order, while each admitted one could still grow by a block."""
        while sequence := self.waiting.head():
            by_transfer = sequence.id in self._link_of
            if not self._scheduler.admit(sequence, self._num_admitted, by_transfer):
                return
            self.waiting.remove(sequence.id)
            if by_transfer:
                self.reservations.add(sequence, self._link_of.pop(sequence.id), now_s)
            else:
                self.start_stream(sequence)

    def preempt(self, sequence: Sequence) -> None:
        """Frees a stream's blocks, and has it recomputed: here, unless only the router has its pixels."""
        self.running.remove(sequence)
        self._scheduler.release(sequence)
        if sequence.request.lacks_pixels:
            self._emit(ReservationPreempted(sequence.id))
        else:
            self.submit(sequence.copy() if sequence.pins else sequence)
        self.preemptions += 1

    def _make_room(self, stream: Sequence, preempt_prompt: PreemptPrompt) -> bool:
        """Preempts until the stream's decode is planned. False if it must wait, or was itself preempted."""
        while stream.admitted:
            if self._scheduler.will_free_blocks:  # So nothing more is preempted.
                self._deferred.add(stream.id)
                return False
            self._preempt_lowest_priority(preempt_prompt)
            if stream.admitted and self._scheduler.add_decode(stream):
                return True
        return False

    def _preempt_lowest_priority(self, preempt_prompt: PreemptPrompt) -> None:
        stream, reserved = self.running[-1], self.reservations.lowest_priority
        victim = reserved if reserved and reserved.priority_key > stream.priority_key else stream
        if preempt_prompt(victim.priority_key):
            return
        if victim is stream:
            self.preempt(stream)
        else:
            self.reservations.preempt(victim)
            self.preemptions += 1
