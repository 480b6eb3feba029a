"""Applies biases, penalties, `min_tokens` and grammars to logits.

The state here is only a cache of what a sequence's tokens imply. A worker that takes a request over
builds it from the first token, and so sees each exactly once.
"""

import math
from array import array
from weakref import WeakKeyDictionary

import numpy as np
import torch
from llguidance import LLMatcher

from engine.device import to_device
from engine.grammars import Grammars, failure_of
from engine.scheduling.plan import PENDING, Chunk
from engine.scheduling.request import Request, Steering
from engine.scheduling.sequence import Sequence

_LARGEST = torch.finfo(torch.float32).max / 4  # Differences of logits stay finite.


class _State:
    """A row's changes are sparse: each touched token gets `scale(logit + bias) - penalty`."""

    def __init__(self, request: Request, steering: Steering, grammar: LLMatcher | None) -> None:
        self.request, self.steering, self.seen_tokens = request, steering, len(request.prompt)
        self.matcher = grammar.deep_copy() if grammar else None
        self.allowed = b""  # A byte for each token of the vocabulary.
        self.token_ids = array("q")
        self.biases, self.scales, self.penalties = array("f"), array("f"), array("f")
        self._slot_of: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        for token_id, bias in zip(steering.biased_token_ids, steering.biases, strict=True):
            self.biases[self._slot(token_id)] = bias
        for token_id in set(request.prompt) if steering.repetition_penalty != 1 else ():
            self.scales[self._slot(token_id)] = steering.repetition_penalty

    def see(self, token_ids: list[int]) -> None:
        steering = self.steering
        self.seen_tokens += len(token_ids)
        if steering.presence_penalty or steering.frequency_penalty or steering.repetition_penalty != 1:
            for token_id in token_ids:
                slot = self._slot(token_id)
                count = self._counts[token_id] = self._counts.get(token_id, 0) + 1
                self.scales[slot] = steering.repetition_penalty
                self.penalties[slot] = steering.presence_penalty + steering.frequency_penalty * count
        if self.matcher:
            self.matcher.consume_tokens(token_ids)
            self.allowed = self.matcher.compute_logit_bias()

    @property
    def banned(self) -> tuple[int, ...]:
        short = self.seen_tokens - len(self.request.prompt) < self.steering.min_tokens
        return self.request.stop_token_ids if short else ()

    def _slot(self, token_id: int) -> int:
        slot = self._slot_of.setdefault(token_id, len(self.token_ids))
        if slot == len(self.token_ids):
            self.token_ids.append(token_id)
            for column, neutral in ((self.biases, 0), (self.scales, 1), (self.penalties, 0)):
                column.append(neutral)
        return slot


class Steerer:
    def __init__(self, grammars: Grammars | None = None) -> None:
        self._grammars = grammars or Grammars(None, 0, ())
        self._ready: dict[int, LLMatcher] = {}  # By request, until its first draw.
        self._states: WeakKeyDictionary[Sequence, _State] = WeakKeyDictionary()

    def expect(self, request: Request) -> None:
        """Compiles its grammar on the caller's thread, so that the step loop need not."""
        if grammar := self._grammar_of(request):
            self._ready[request.id] = grammar

    def forget(self, request_id: int) -> None:
        self._ready.pop(request_id, None)

    def catch_up(self, chunks: list[Chunk], pending: dict[int, int]) -> dict[int, str]:
        """Readies each steered chunk's draw. Returns, by index, why a grammar cannot go on."""
        failures = {}
        for index, chunk in enumerate(chunks):
            if not ((sequence := chunk.history) and (steering := sequence.request.sampling.steering)):
                continue
            if not (state := self._states.get(sequence)):
                grammar = self._ready.pop(sequence.id, None) or self._grammar_of(sequence.request)
                state = self._states[sequence] = _State(sequence.request, steering, grammar)
            unseen = sequence.tokens[state.seen_tokens :]
            if chunk.token_ids[0] == PENDING:
                unseen.append(pending[chunk.request_id])
            state.see(unseen)
            if state.matcher and state.matcher.is_error():
                failures[index] = failure_of(state.matcher)
        return failures

    def steer(self, logits: torch.Tensor, chunks: list[Chunk]) -> None:
        """In place. `logits` is float32, with a row for each chunk."""
        states = {row: self._states[chunk.history] for row, chunk in enumerate(chunks) if chunk.history}
        if not states:
            return
        flat, width, device = logits.view(-1), logits.shape[1], logits.device
        if touched := {row: state for row, state in states.items() if state.token_ids}:
            places = np.concatenate(
                [np.array(state.token_ids) + row * width for row, state in touched.items()]
            )
            columns = [np.array((state.biases, state.scales, state.penalties)) for state in touched.values()]
            index = to_device(places, torch.int64, device)
            biases, scales, penalties = to_device(np.concatenate(columns, axis=1), torch.float32, device)
            values = flat[index] + biases
            scaled = torch.where(values > 0, values / scales, values * scales)
            flat[index] = (scaled - penalties).clamp_(-_LARGEST, _LARGEST)
        if banned := [row * width + each for row, state in states.items() for each in state.banned]:
            flat.index_fill_(0, to_device(banned, torch.int64, device), -math.inf)
        if masks := {row: state.allowed for row, state in states.items() if state.matcher}:
            forbidden = np.zeros(logits.shape, np.bool_)
            for row, allowed in masks.items():
                forbidden[row] = np.frombuffer(allowed, np.uint8, width) == 0
            logits.masked_fill_(to_device(forbidden, torch.bool, device), -math.inf)

    def _grammar_of(self, request: Request) -> LLMatcher | None:
        steering = request.sampling.steering
        return self._grammars.compiled(steering.grammar) if steering and steering.grammar else None
