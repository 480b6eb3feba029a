"""Plans the steps of a draft model, which run between the main model's. Pure.

The draft model has KV groups and a pool of its own, and follows each stream with a sequence of its own. That
KV is only a cache of what the stream's tokens imply. It is computed when drafting would pay, and is never
sent or pinned. So a hand-off, a resume or a preemption needs no notice, and a worker that is too busy to
draft spends nothing.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

from engine.scheduling.budget import Budget
from engine.scheduling.cost import CostModel, Drift
from engine.scheduling.kv.manager import KVManager, PoolLimits
from engine.scheduling.plan import Chunk, Plan
from engine.scheduling.request import Sample
from engine.scheduling.sequence import Sequence

_PRIOR_ACCEPTANCE = 0.65
_AVERAGED_DRAFTS = 64  # The span of the acceptance rates' moving averages.
_FORGETTING_STEPS = 4096  # The worker's rate returns to the prior this slowly, so drafting is tried again.
_STREAM_MEMORY = 0.97  # What is left, after each token, of the weight of a stream's own record.
_WORKER_WEIGHT = 4  # Beside that record, the worker's rate counts as so many draft tokens.
_CONFIDENCE_LEVELS = 8
_LEAST_EXPECTED_TOKENS = 128  # A stream is taken to go on for as long as it has, or else for this long.


@dataclass(frozen=True)
class DraftLimits:
    pool: PoolLimits
    cost: CostModel
    chunk_tokens: int  # The most in one of the draft model's steps.
    context_length: int
    vocab_size: int  # The smaller of the two models'. They differ by padding, at most.


class _Drafted(NamedTuple):
    token_id: int
    confidence: tuple[bool, int]  # Whether it is greedy, and the level of its probability in the draft model.


@dataclass(eq=False)
class _Follower:
    """The draft model's side of one stream."""

    stream: Sequence
    admission: int  # The stream's.
    own: Sequence  # It has the stream's tokens, and no draft tokens, though `computed_tokens` may count some.
    drafts: list[_Drafted] = field(default_factory=list)
    accepted: float = 0.0  # Of `judged` recent draft tokens.
    judged: float = 0.0

    @property
    def length(self) -> int:
        return len(self.own.tokens) + len(self.drafts)


class DraftModel:
    def __init__(self, limits: DraftLimits, budget: Budget, rival: Callable[[Sequence], float]) -> None:
        """`rival` gives the chance of a draft token that a stream could have for nothing."""
        self._limits, self._budget, self._rival = limits, budget, rival
        self.kv = KVManager(limits.pool, limits.chunk_tokens)
        self._followers: dict[Sequence, _Follower] = {}
        self._admissions = count(1)
        self._drift = Drift()
        self._running: list[tuple[_Follower, Chunk]] = []
        self._acceptance = _PRIOR_ACCEPTANCE
        self._acceptance_at = {  # By confidence.
            (is_greedy, level): (level + 1.5) / (_CONFIDENCE_LEVELS + 1)
            for is_greedy in (False, True)
            for level in range(_CONFIDENCE_LEVELS)
        }

    @property
    def predicted_s(self) -> float:
        """Of the step that was planned last."""
        return self._limits.cost.shape_s(
            [(chunk.position, len(chunk.token_ids)) for _, chunk in self._running]
        )

    def drafts(self, stream: Sequence) -> list[tuple[int, float]]:
        """The tokens after the stream's last, each with its chance if those before it are accepted."""
        follower = self._followers.get(stream)
        if not follower or len(follower.own.tokens) != len(stream.tokens):
            return []
        return [(each.token_id, self._acceptance_at[each.confidence]) for each in follower.drafts]

    def would_draft(self, streams: list[Sequence], max_rows: int) -> bool:
        return bool(self._worth_a_step(streams, max_rows))

    def plan(self, streams: list[Sequence], max_rows: int) -> Plan:
        """The draft model's next step. Empty once no further draft token would pay."""
        chosen = self._worth_a_step(streams, max_rows)
        planned = ((follower, self._chunk(follower, tokens)) for follower, tokens in chosen)
        self._running = [(follower, chunk) for follower, chunk in planned if chunk]
        return [chunk for _, chunk in self._running]

    def commit(self, samples: list[Sample], step_s: float) -> None:
        self._drift.observe(self.predicted_s, step_s)
        self._budget.drafting_s += step_s
        next_sample = iter(samples).__next__
        for follower, chunk in self._running:
            own = follower.own
            own.computed_tokens = chunk.position + len(chunk.token_ids)
            self.kv.mark_written(own, min(own.computed_tokens, len(own.tokens)))
            if chunk.sampling:
                sample = next_sample()
                level = min(int(math.exp(sample.logprob or 0) * _CONFIDENCE_LEVELS), _CONFIDENCE_LEVELS - 1)
                confidence = (not chunk.sampling.temperature, level)
                follower.drafts.append(_Drafted(self._shared_id(sample.token_id), confidence))

    def forget_a_little(self) -> None:
        """For each of the main model's steps."""
        self._acceptance += (_PRIOR_ACCEPTANCE - self._acceptance) / _FORGETTING_STEPS

    def _worth_a_step(self, streams: list[Sequence], max_rows: int) -> list[tuple[_Follower, int]]:
        """The streams for which one more draft token would raise the tokens a second, and chunk sizes.

        A stream that the draft model has yet to read repays that over the tokens that it is expected to have.
        """
        self._drop_ended()
        budget, cost = self._budget, self._limits.cost
        max_rows = min(max_rows, budget.limits.max_num_batched_tokens)
        if not 0 < len(streams) < max_rows:
            return []
        followers = list(map(self._follow, streams))
        rows = len(streams) + sum(len(each.drafts) for each in followers)
        main_drift, drift = budget.decode_drift.factor, self._drift.factor
        itl_s = budget.drafting_s + main_drift * budget.cost.decodes_s(
            rows, sum(each.length for each in followers)
        )
        chances = {each: self._chances(each) for each in followers}
        tokens_per_s = sum(sum(each[:-1]) for each in chances.values()) / itl_s

        chosen: list[tuple[_Follower, int]] = []
        gain = -tokens_per_s * drift * cost.step_s  # In tokens, over what the same time would give otherwise.
        left_s = budget.step_budget_s - itl_s - drift * cost.step_s
        left_tokens = self._limits.chunk_tokens
        for follower in sorted(filter(self._may_draft, followers), key=lambda each: -chances[each][-1]):
            position = self._first_missing(follower)
            missing = follower.length - position
            check_s = main_drift * budget.cost.draft_token_s(follower.length, budget.cost.free_tokens - rows)
            draft_s = drift * cost.chunk_s(follower.length - 1, 1, cost.free_tokens - len(chosen))
            catch_up_s = drift * cost.chunk_s(position, missing - 1) if missing > 1 else 0
            own_s = check_s + draft_s + catch_up_s / self._expected_steps(follower.stream)
            in_time = cost.tokens_within(position, (left_s - check_s) / drift)
            tokens = int(min(missing, left_tokens, in_time))
            if tokens and rows < max_rows and chances[follower][-1] > tokens_per_s * own_s:
                chosen.append((follower, tokens))
                gain += chances[follower][-1] - tokens_per_s * own_s
                left_s -= check_s + drift * cost.chunk_s(position, tokens)
                left_tokens, rows = left_tokens - tokens, rows + 1
        return chosen if gain > 0 else []

    def _may_draft(self, follower: _Follower) -> bool:
        stream = follower.stream
        return (
            len(follower.drafts) < self._budget.limits.speculative_tokens
            and follower.length < min(stream.final_length - 1, self._limits.context_length)
            and not stream.request.tiles
            and (bool(follower.drafts) or self._acceptance_of(follower) > self._rival(stream))
        )

    def _chances(self, follower: _Follower) -> list[float]:
        """That the next step gives the stream at least 1, 2 and so on tokens, with one more draft token."""
        chances = [1.0]
        for each in follower.drafts:
            chances.append(chances[-1] * self._acceptance_at[each.confidence])
        return [*chances, chances[-1] * self._acceptance_of(follower)]

    def _acceptance_of(self, follower: _Follower) -> float:
        return (follower.accepted + _WORKER_WEIGHT * self._acceptance) / (follower.judged + _WORKER_WEIGHT)

    @staticmethod
    def _expected_steps(stream: Sequence) -> float:
        written = len(stream.tokens) - len(stream.request.prompt)
        tokens = min(stream.final_length - len(stream.tokens), max(written, _LEAST_EXPECTED_TOKENS))
        return max(1, tokens / 2)

    def _first_missing(self, follower: _Follower) -> int:
        own = follower.own
        return own.computed_tokens if own.admitted else self.kv.cached_tokens(own)

    def _chunk(self, follower: _Follower, tokens: int) -> Chunk | None:
        """None if the pool has no block for it."""
        own = follower.own
        if not own.admitted:
            if not self.kv.allocate(own, headroom_seqs=0, by_transfer=False):
                return None
            own.admitted, own.admission = True, next(self._admissions)
        start = own.computed_tokens
        self.kv.grow(own, start + tokens)
        end = min(start + tokens, own.allocated_tokens, follower.length)
        if end <= start:
            return None
        token_ids = [*own.tokens[start:end], *(each.token_id for each in follower.drafts[-1:])][: end - start]
        sampling = own.request.sampling if end == follower.length else None
        token_ids = list(map(self._shared_id, token_ids))
        return Chunk(
            own.id, token_ids, start, own.block_tables, sampling, follower.stream.batch_slot, own.admission
        )

    def _shared_id(self, token_id: int) -> int:
        return token_id if token_id < self._limits.vocab_size else 0

    def _follow(self, stream: Sequence) -> _Follower:
        """Takes over a stream's new tokens, and learns from whether they are the draft tokens."""
        if not (follower := self._followers.get(stream)):
            # With the stream's seed, so that where the models agree, their samples tend to.
            sampling = replace(stream.request.sampling, logprobs=0, logits_processing=None)
            own = Sequence(replace(stream.request, sampling=sampling, prompt_logprobs=None, session=b""))
            own.tokens = stream.tokens.copy()
            follower = self._followers[stream] = _Follower(stream, stream.admission, own)
        own = follower.own
        if new_tokens := stream.tokens[len(own.tokens) :]:
            right_until = len(own.tokens)
            for drafted, token_id in zip(follower.drafts, new_tokens, strict=False):
                self._judge(follower, drafted, drafted.token_id == token_id)
                if drafted.token_id != token_id:
                    break
                right_until += 1
            own.tokens += new_tokens
            own.computed_tokens = min(own.computed_tokens, right_until, len(own.tokens) - 1)
            follower.drafts.clear()
            follower.accepted *= _STREAM_MEMORY ** len(new_tokens)
            follower.judged *= _STREAM_MEMORY ** len(new_tokens)
        return follower

    def _judge(self, follower: _Follower, drafted: _Drafted, is_right: bool) -> None:
        follower.accepted += is_right
        follower.judged += 1
        self._acceptance += (is_right - self._acceptance) / _AVERAGED_DRAFTS
        rates = self._acceptance_at
        rates[drafted.confidence] += (is_right - rates[drafted.confidence]) / _AVERAGED_DRAFTS

    def _drop_ended(self) -> None:
        for stream, follower in list(self._followers.items()):
            if not stream.admitted or stream.admission != follower.admission:
                del self._followers[stream]
                if follower.own.admitted:
                    self.kv.free(follower.own)
        self.kv.pool.holdings.take_report()  # No router follows this cache, and unread changes would pile up.
