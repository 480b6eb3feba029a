"""Which prompts are prefilled in a step.

Short and long prompts wait in two queues. The short queue is served first and the long queue gets what is
left, except that the long one goes first after `MAX_PASSES` steps in which later prompts passed it. If the
next prompt of the queue that goes first does not fit in the pool, nothing is admitted past it, so free blocks
gather until it does. A prompt whose KV is being loaded from host memory lets others pass meanwhile.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from engine.scheduling.queue import Key, WaitingQueue
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import PriorityKey, Sequence
from kvtransfer.protocol import Grant
from prefill_worker.holds import Holds, Output

MAX_PASSES = 3
_AFTER_EVERY_KEY: Key = (2,)


@dataclass(frozen=True)
class PrefillLimits:
    long_prefill_token_threshold: int
    max_num_partial_prefills: int = 2
    max_long_partial_prefills: int = 1
    handoff_timeout_s: float = 60.0


@dataclass
class _Queue:
    """The short prompts, or the long ones."""

    width: int  # How many of its prompts split its part of a step.
    waiting: WaitingQueue = field(default_factory=WaitingQueue)
    loading: list[Sequence] = field(default_factory=list)  # Admitted, and to have no chunk until loaded.
    running: list[Sequence] = field(default_factory=list)

    def remove_admitted(self, sequence: Sequence) -> None:
        (self.loading if sequence in self.loading else self.running).remove(sequence)


class PrefillRole:
    def __init__(self, scheduler: Scheduler, limits: PrefillLimits, emit: Callable[[Output], None]) -> None:
        self._scheduler, self._limits = scheduler, limits
        self.holds = Holds(scheduler, limits.handoff_timeout_s, emit)
        self._short = _Queue(width=1)
        self._long = _Queue(width=limits.max_long_partial_prefills)
        self._queue_of: dict[int, _Queue] = {}  # By request id.
        self._passes = 0  # Steps in which later short prompts went before a long one.
        self._admitting = True  # In the step being planned.

    @property
    def waiting(self) -> int:
        return len(self._short.waiting) + len(self._long.waiting)

    @property
    def running(self) -> list[Sequence]:
        return self._short.running + self._long.running

    @property
    def admitted(self) -> list[Sequence]:
        return self.running + self._short.loading + self._long.loading

    @property
    def is_idle(self) -> bool:
        return not self._queue_of

    def submit(self, sequence: Sequence) -> None:
        queue = self._queue_of[sequence.id] = self._queue_for(sequence)
        queue.waiting.push(sequence, self._key(sequence))

    def grant(self, grant: Grant) -> None:
        queue = self._queue_of.get(grant.request_id)
        self.holds.grant(grant, is_prefilling=queue is not None)
        if queue and (sequence := queue.waiting.remove(grant.request_id)):
            queue.waiting.push(sequence, self._key(sequence))  # The grant moves it forward.
        for running in self.running:
            self.holds.send_written(running)

    def hand_off(self, sequence: Sequence, now_s: float) -> None:
        """Ends the prefill of a prompt that has its first token, and decodes on another worker."""
        self._queue_of.pop(sequence.id).running.remove(sequence)
        self.holds.hand_off_or_hold(sequence, now_s)

    @property
    def request_ids(self) -> list[int]:
        return [*self._queue_of, *self.holds.request_ids]

    def cancel(self, request_id: int) -> None:
        self.holds.cancel(request_id)
        queue = self._queue_of.pop(request_id, None)
        if queue and not queue.waiting.remove(request_id):
            sequence = next(each for each in self.admitted if each.id == request_id)
            queue.remove_admitted(sequence)
            self._scheduler.release(sequence)

    def preempt_running(self, below: PriorityKey | None) -> bool:
        """Requeues the running prompt of lowest priority, if it is of lower priority than `below`."""
        victim = max(self.admitted, key=attrgetter("priority_key"), default=None)
        if victim is None or (below and victim.priority_key <= below):
            return False
        self.restart(victim)
        return True

    def preempt(self, below: PriorityKey) -> bool:
        """Preempts the prompt of lowest priority, running or held, if its priority is lower than `below`."""
        held = self.holds.lowest_priority
        if not held or held.priority_key <= below:
            return self.preempt_running(below)
        if not self.preempt_running(held.priority_key):
            self.holds.preempt(held)
        return True

    def restart(self, sequence: Sequence) -> None:
        """Frees a running prompt's blocks, and queues it again."""
        self._queue_of[sequence.id].remove_admitted(sequence)
        self._scheduler.release(sequence)
        # As a new sequence, since a transfer may still pin the old one.
        self.submit(Sequence(sequence.request, sequence.will_hand_off))

    def roll_back(self) -> None:
        """After a step has failed, requeues the prompts that it admitted."""
        for sequence in self.running:
            self.holds.roll_back(sequence)
            if sequence.computed_tokens == sequence.cached_tokens:
                self.restart(sequence)

    def schedule(self, admitting: bool) -> list[Sequence]:
        """Adds chunks to the step, after its decodes. Returns the prompts that end in it and decode here."""
        if self.is_idle:
            return []
        ending_earlier = [sequence for sequence in self.running if not sequence.remaining_tokens]
        self._admitting = admitting
        self._serve_queues()
        decoding_here = []
        for sequence in self.running:
            if sequence.remaining_tokens or sequence in ending_earlier:
                continue
            if sequence.will_hand_off:
                self.holds.send_during_step(sequence)
            else:
                self._queue_of.pop(sequence.id).running.remove(sequence)
                decoding_here.append(sequence)
        return decoding_here

    def _serve_queues(self) -> None:
        self._head(self._long)
        self._head(self._short)
        short_key, long_key = self._best_key(self._short), self._best_key(self._long)
        long_is_next = long_key < short_key
        long_has_higher_priority = long_key[:2] < short_key[:2]  # Not merely an earlier arrival.
        if long_has_higher_priority or (long_is_next and self._passes >= MAX_PASSES):
            spent_before = self._scheduler.budget.spent()
            self._serve(self._long)
            if self._scheduler.budget.spent() != spent_before:
                self._passes = 0
            self._serve(self._short)
        else:
            self._serve(self._short)
            if long_is_next:
                self._passes += 1
            self._serve(self._long)

    def _serve(self, queue: _Queue) -> None:
        """Plans chunks for up to `width` prompts at a time, and takes the next ones while they all finish."""
        prompts = [sequence for sequence in queue.running if sequence.remaining_tokens]
        while True:
            while len(prompts) < queue.width and (admitted := self._admit(queue, alone=not prompts)):
                prompts.append(admitted)
                if not self._within_partial_limit(more=0):
                    break
            # Shortest first, so that what a prompt leaves of its part of the budget goes to the others.
            prompts.sort(key=attrgetter("remaining_tokens"))
            for index, sequence in enumerate(prompts):
                if not self._scheduler.add_chunk(sequence, ways=len(prompts) - index):
                    self.restart(sequence)
            if not prompts or any(sequence.remaining_tokens for sequence in prompts):
                return
            prompts = []

    def _admit(self, queue: _Queue, alone: bool) -> Sequence | None:
        """Admits the queue's next prompt. It is `alone` if no other prompt splits the budget with it."""
        scheduler = self._scheduler
        if loaded := next((each for each in queue.loading if not each.loads), None):
            if not self._may_begin(loaded, loaded.computed_tokens, alone):
                return None
            queue.loading.remove(loaded)
            queue.running.append(loaded)
            return loaded
        while self._admitting and (sequence := self._head(queue)):
            if not self._may_begin(sequence, scheduler.kv.cached_tokens(sequence), alone):
                return None
            while not scheduler.admit(sequence, headroom_seqs=scheduler.budget.streams):
                if self.admitted or not self.holds.break_deadlock():
                    self._admitting = False
                    return None
            queue.waiting.remove(sequence.id)
            (queue.loading if sequence.loads else queue.running).append(sequence)
            if not sequence.loads:
                return sequence
        return None

    def _may_begin(self, sequence: Sequence, start: int, alone: bool) -> bool:
        """Whether the step has room for a chunk of it, and it would be no partial prefill too many."""
        budget, uncached, tiles = self._scheduler.budget, len(sequence.tokens) - start, sequence.request.tiles
        if not (fitting := budget.fit(start, uncached)):
            return False
        waits_for_encoder = tiles and tiles[-1].end > start and budget.limits.chunking
        runs_whole = alone and fitting == uncached and not waits_for_encoder
        # Even with chunking off, a prompt is split if it could never run whole.
        must_split = not self.running and uncached > budget.prefill_ceiling
        return runs_whole or must_split or self._within_partial_limit(more=1)

    def _within_partial_limit(self, more: int) -> bool:
        """Whether the partial prefills, and `more` of them, are within `--max-num-partial-prefills`."""
        if not self._scheduler.budget.limits.chunking:
            return False
        partial = [sequence for sequence in self.running if sequence.remaining_tokens > 0]
        return len(partial) + more <= self._limits.max_num_partial_prefills

    def _queue_for(self, sequence: Sequence) -> _Queue:
        uncached = len(sequence.tokens) - self._scheduler.kv.cached_tokens(sequence)
        return self._long if uncached > self._limits.long_prefill_token_threshold else self._short

    def _head(self, queue: _Queue) -> Sequence | None:
        """The queue's next prompt. One that the prefix cache has since made short, or long, changes queue."""
        while (head := queue.waiting.head()) and self._queue_for(head) is not queue:
            queue.waiting.remove(head.id)
            self.submit(head)
        return head

    def _key(self, sequence: Sequence) -> Key:
        """Orders prompts by priority and arrival, but those that would only be held go after all others."""
        would_be_held = sequence.will_hand_off and not self.holds.is_granted(sequence)
        return (would_be_held, *sequence.priority_key)

    def _best_key(self, queue: _Queue) -> Key:
        candidates = [
            *queue.running,
            *(each for each in queue.loading if not each.loads),
            queue.waiting.head(),
        ]
        return min((self._key(sequence) for sequence in candidates if sequence), default=_AFTER_EVERY_KEY)
