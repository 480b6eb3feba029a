"""Admits sequences, and builds and commits steps.

The prefill and decode roles decide who goes next, and the KV manager keeps the block tables. The scheduler
holds one rule: a step or a transfer pins the sequences whose blocks it may touch, and a pinned sequence's
blocks and batch slot are not freed.
"""

from collections import defaultdict, deque
from itertools import count

from engine.scheduling.batch_cap import BatchCap
from engine.scheduling.budget import Budget, StepCost
from engine.scheduling.images import EncoderSchedule
from engine.scheduling.kv.manager import KVManager, PoolLimits
from engine.scheduling.plan import PENDING, Chunk, EncoderSlice, Plan, Scoring
from engine.scheduling.request import Sample, Token
from engine.scheduling.sequence import Sequence
from engine.scheduling.tiers.store import TierStore

_Step = list[tuple[Sequence, Chunk]]


class Scheduler:
    def __init__(self, limits: PoolLimits, budget: Budget) -> None:
        self.limits, self.budget = limits, budget
        self.kv = KVManager(limits, budget.limits.longest_chunk)
        self.encoder = EncoderSchedule(budget.limits.encoder, budget) if budget.limits.encoder else None
        self.batch_cap = BatchCap(limits.max_num_seqs, budget.limits.itl_slo_ms)
        self.num_releasing = 0  # Sequences that were released, and wait for their last pin to go.
        self.tiers: TierStore | None = None
        self.hit_tokens = defaultdict[str, int](int)  # Of admitted prompts, by where their KV came from.
        self.draft_tokens = 0
        self.accepted_draft_tokens = 0
        self._spoiled: list[Sequence] = []
        self._free_batch_slots = list(reversed(range(limits.max_num_seqs)))
        self._admissions = count(1)
        self._step: _Step = []  # The one being planned.
        self._running: deque[tuple[_Step, StepCost]] = deque()  # Oldest first.

    def use_tiers(self, tiers: TierStore) -> None:
        self.tiers = self.kv.retention.store = tiers
        self.kv.also_find_in(tiers.host.slot_of)

    # Admission and release

    @property
    def will_free_blocks(self) -> bool:
        """Whether some blocks are taken only until a step, a transfer or a copy has ended."""
        return bool(self.num_releasing or (self.tiers and self.tiers.will_free_blocks))

    @property
    def num_admitted(self) -> int:
        """The sequences that have a batch slot, including those that are released but still pinned."""
        return self.limits.max_num_seqs - len(self._free_batch_slots)

    def admit(self, sequence: Sequence, headroom_seqs: int, by_transfer: bool = False) -> bool:
        """Gives a sequence a batch slot and blocks, if `headroom_seqs` others could then still grow.

        With `by_transfer`, the KV that is not in the prefix cache will come from a prefill worker.
        """
        if self.num_admitted >= self.batch_cap.limit:
            return False
        if not self.kv.allocate(sequence, headroom_seqs, by_transfer):
            return False
        sequence.admitted = True
        sequence.batch_slot = self._free_batch_slots.pop()
        sequence.admission = next(self._admissions)
        if sequence.loads:
            self._load(sequence)
        elif not by_transfer:
            self.hit_tokens["pool"] += sequence.cached_tokens
        return True

    def _load(self, sequence: Sequence) -> None:
        """It gets no chunk until host memory has filled its `loads`."""

        def loaded() -> None:
            self.kv.mark_loaded(sequence)
            self.unpin(sequence)

        assert self.tiers
        self.pin(sequence)
        in_pool = self.kv.cached_tokens(sequence, self.kv.pool.block_of.__contains__)
        self.hit_tokens["pool"] += in_pool
        for place, blocks in self.tiers.load(sequence.loads, loaded).items():
            self.hit_tokens[place] += (sequence.cached_tokens - in_pool) * blocks // len(sequence.loads)

    def release(self, sequence: Sequence) -> None:
        """Frees a sequence's batch slot and blocks, now or when its last pin goes."""
        if sequence.admitted:
            sequence.admitted = False
            self.num_releasing += 1
            if not sequence.pins:
                self._free(sequence)

    def pin(self, sequence: Sequence) -> None:
        sequence.pins += 1

    def unpin(self, sequence: Sequence) -> None:
        sequence.pins -= 1
        if not sequence.admitted and not sequence.pins:
            self._free(sequence)

    def _free(self, sequence: Sequence) -> None:
        self.kv.free(sequence)
        if self.encoder:
            self.encoder.release(sequence)
        self._free_batch_slots.append(sequence.batch_slot)
        self.num_releasing -= 1

    # Steps. One may be planned while those before it run.

    @property
    def steps_running(self) -> int:
        return len(self._running)

    @property
    def predicted_s(self) -> float:
        """How long the running steps should take together."""
        return sum(cost.predicted_s for _, cost in self._running)

    @property
    def planned(self) -> list[tuple[Sequence, Chunk]]:
        """The step being planned."""
        return self._step

    @property
    def awaits_drafts(self) -> bool:
        """Whether a running step has draft tokens, so that its streams' next positions are unknown."""
        return any(cost.draft_tokens for _, cost in self._running)

    def can_all_decode(self, sequences: list[Sequence]) -> bool:
        """Whether there are blocks for the next token of each, with no preemption."""
        return self.kv.can_grow_all(
            [each for each in sequences if each.computed_tokens == each.allocated_tokens]
        )

    def add_decode(self, sequence: Sequence) -> bool:
        """Plans a sequence's last token. False if there is no block for it."""
        position = sequence.computed_tokens
        if position == sequence.allocated_tokens:
            self.kv.grow(sequence, position + 1)
            if position == sequence.allocated_tokens:
                return False
        self._add(sequence, 1)
        return True

    def add_chunk(self, sequence: Sequence, ways: int = 1) -> bool:
        """Plans as many tokens as fit in one of `ways` equal parts of the budget, which may be none.

        False if the sequence is stuck for lack of a block.
        """
        if sequence.loads:
            return True
        position = sequence.computed_tokens
        encoder = self.encoder if sequence.request.tiles else None
        if encoder:
            slices, tokens = encoder.plan(sequence, ways)
            for each in slices:
                self._add_encoder_slice(sequence, each)
        else:
            tokens = self.budget.fit(position, sequence.remaining_tokens, ways)
        if not tokens:
            return True
        if position + tokens > sequence.allocated_tokens:
            self.kv.grow(sequence, position + tokens)
            tokens = min(tokens, sequence.allocated_tokens - position)
            tokens = encoder.allowed_tokens(sequence, tokens) if encoder else tokens
            if not tokens:
                # The end of a running step, or of a copy, may free a block.
                return bool(self._running or (self.tiers and self.tiers.will_free_blocks))
        self.budget.spend(position, tokens)
        end = position + tokens
        for snapshot in sequence.snapshots:  # A state is known only at the end of a chunk.
            if position < snapshot < end:
                self._add(sequence, snapshot - sequence.computed_tokens)
        self._add(sequence, end - sequence.computed_tokens)
        return True

    def add_draft(self, sequence: Sequence, decode: Chunk, token_id: int) -> bool:
        """Appends a draft token to a planned decode. It takes no block that a stream may soon need."""
        position = decode.position + len(decode.token_ids)
        if position == sequence.allocated_tokens:
            if self.kv.has_headroom(self.num_admitted + 1):
                self.kv.grow(sequence, position + 1)
            if position == sequence.allocated_tokens:
                return False
        self.budget.spend_on_draft(position)
        decode.token_ids.append(token_id)
        decode.draft_tokens += 1
        return True

    def start_step(self) -> Plan:
        step, self._step = self._step, []
        if step:
            self._running.append((step, self.budget.spent()))
        return [chunk for _, chunk in step]

    def commit(self, samples: list[Sample]) -> tuple[list[tuple[Sequence, Token]], StepCost]:
        """Ends the oldest running step, given the samples that its chunks asked for.

        A sample of `PENDING` means that its grammar's mask was not ready. A later step then computes the
        last token again, and samples.
        """
        step, cost = self._running.popleft()
        next_sample = iter(samples).__next__
        tokens: list[tuple[Sequence, Token]] = []
        for sequence, chunk in step:
            sample = next_sample() if chunk.sampling else None
            # A chunk is void if its sequence has been released since the step was planned, or if it was
            # planned ahead on a token that was then not sampled.
            goes_on = sequence.admitted and chunk.position < len(sequence.tokens) and bool(chunk.token_ids)
            end = chunk.position + len(chunk.token_ids) - chunk.draft_tokens
            goes_on = goes_on and self._advance(sequence, end, sample, tokens)
            for draft in chunk.drafts if chunk.draft_tokens else ():
                sample = next_sample()
                self.draft_tokens += 1
                if goes_on := goes_on and sequence.tokens[-1] == draft:
                    self.accepted_draft_tokens += 1
                    sequence.computed_tokens += 1
                    goes_on = self._advance(sequence, sequence.computed_tokens, sample, tokens)
            sequence.pins -= 1  # As `unpin` does. A call for each stream would be a tenth of a commit.
            if not sequence.admitted and not sequence.pins:
                self._free(sequence)
        return tokens, cost

    def roll_back(self) -> tuple[int, StepCost]:
        """Undoes the only running step. Returns its number of rows that could sample, and its cost."""
        step, cost = self._running.pop()
        for sequence, chunk in reversed(step):
            sequence.computed_tokens = min(sequence.computed_tokens, chunk.position)
            self.unpin(sequence)
        if self.encoder:
            self.encoder.forget_all([chunk for _, chunk in step])
        if not self.kv.states:
            return sum(bool(chunk.token_ids) for _, chunk in step) + cost.draft_tokens, cost
        sequences = dict.fromkeys(sequence for sequence, _ in step)
        self._spoiled += sequences
        return len(sequences), cost

    def take_spoiled(self) -> list[Sequence]:
        """The sequences that had to go back, and cannot since they keep a state. They must be recomputed."""
        spoiled, self._spoiled = self._spoiled, []
        return [sequence for sequence in spoiled if sequence.admitted]

    def _advance(
        self, sequence: Sequence, end: int, sample: Sample | None, tokens: list[tuple[Sequence, Token]]
    ) -> bool:
        """Records KV up to `end`, and the sample after it. True if that is a token, and not the last."""
        if sample and sample.token_id == PENDING:
            if self.kv.states:
                self._spoiled.append(sequence)
            else:
                sequence.computed_tokens = len(sequence.tokens) - 1
                self.kv.mark_written(sequence, sequence.computed_tokens)
            return False
        self.kv.mark_written(sequence, end)
        if not sample:
            return False
        reason = "stop" if sample.failure else sequence.append(sample.token_id)
        tokens.append((sequence, Token(sequence.id, sample, reason, sequence.cached_tokens)))
        return not reason

    def _add_encoder_slice(self, sequence: Sequence, work: EncoderSlice) -> None:
        self.pin(sequence)
        chunk = Chunk(
            sequence.id, [], sequence.computed_tokens, sequence.block_tables, None, encoder_slice=work
        )
        self._step.append((sequence, chunk))

    def _add(self, sequence: Sequence, tokens: int) -> None:
        start = sequence.computed_tokens
        sequence.computed_tokens = end = start + tokens
        sequence.pins += 1
        request = sequence.request
        sampling = request.sampling if end >= len(sequence.tokens) else None
        chunk = Chunk(
            sequence.id,
            sequence.tokens[start:end] or [PENDING],
            start,
            sequence.block_tables,
            sampling,
            sequence.batch_slot,
            sequence.admission,
        )
        chunk.adapter_slot = request.adapter_slot
        if request.tiles and self.encoder:
            chunk.rope_shift = request.rope_shift(start)
            if start < request.tiles[-1].end:
                chunk.tiles = self.encoder.tiles_of_chunk(sequence, start, tokens)
        if sequence.snapshots and (states := self.kv.states):
            chunk.state_entries = (states.entry_after(sequence, start), states.entry_after(sequence, end))
        if sampling and sampling.logits_processing:
            chunk.history = sequence
        top_count = request.prompt_logprobs
        if top_count is not None and sequence.needs_prompt_logprobs and start + 1 < len(request.prompt):
            chunk.scoring = Scoring(request.prompt[start + 1 : end + 1], top_count)
        self._step.append((sequence, chunk))
