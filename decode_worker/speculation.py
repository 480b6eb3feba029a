"""Decides which draft tokens a step checks. They come from n-gram lookup, or from a draft model.

A stream's draft tokens follow its last token in one chunk, and each of them gets logits. A sample depends
only on the logits, the seed and the position, so the row of an accepted draft samples what a later step
would. Rows are spent only where they should raise the tokens a second.
"""

from operator import attrgetter
from typing import NamedTuple

from decode_worker.draft_model import DraftLimits, DraftModel
from decode_worker.ngram_lookup import NgramLookup
from engine.scheduling.plan import Chunk
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence

_MIN_ACCEPTANCE = 0.2  # Even a row that the cost model calls free costs something.


class _Draft(NamedTuple):
    acceptance: float  # The chance that this draft and the stream's drafts before it are all accepted.
    sequence: Sequence
    decode: Chunk
    position: int
    token_id: int


class Speculator:
    def __init__(self, scheduler: Scheduler, draft_limits: DraftLimits | None) -> None:
        self._scheduler = scheduler
        self._lookup = NgramLookup()
        self.model = draft_limits and DraftModel(draft_limits, scheduler.budget, self._lookup.acceptance)

    def add_drafts(self, max_rows: int) -> None:
        """Adds draft tokens to the step being planned, unless it has prompt tokens, which use time better."""
        scheduler, budget = self._scheduler, self._scheduler.budget
        if budget.has_prefill or budget.streams >= max_rows:
            return
        drafts = [draft for planned in scheduler.planned for draft in self._propose(*planned)]
        drafts.sort(key=attrgetter("acceptance"), reverse=True)
        expected_tokens = float(budget.streams)
        for acceptance, sequence, decode, position, token_id in drafts:
            if budget.streams + budget.draft_tokens >= max_rows:
                return
            is_next = position == decode.position + len(decode.token_ids)  # None before it was left out.
            pays = acceptance > expected_tokens * budget.draft_overhead(position)
            if is_next and pays and scheduler.add_draft(sequence, decode, token_id):
                expected_tokens += acceptance

    def _propose(self, sequence: Sequence, decode: Chunk) -> list[_Draft]:
        candidates = (self.model and self.model.drafts(sequence)) or self._lookup.drafts(sequence)
        first = decode.position + 1  # One past the sequence's length while a token is pending.
        end = min(first + self._scheduler.budget.limits.speculative_tokens, sequence.final_length - 1)
        drafts = []
        acceptance = 1.0
        for position, (token_id, chance) in zip(range(len(sequence.tokens), end), candidates, strict=False):
            acceptance *= chance
            if acceptance < _MIN_ACCEPTANCE:
                break
            if position >= first:
                drafts.append(_Draft(acceptance, sequence, decode, position, token_id))
        return drafts
