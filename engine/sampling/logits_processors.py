"""The reference sampler's biases, penalties, `min_tokens` and grammar masks. Their state is on the host."""

import math
from array import array
from copy import copy
from weakref import WeakKeyDictionary

import numpy as np
import torch

from engine.platforms.device import to_device
from engine.sampling.sampler import SampledTokens, tokens_since
from engine.scheduling.plan import Chunk
from engine.scheduling.request import LogitsProcessing, Request
from engine.scheduling.sequence import Sequence

LARGEST_LOGIT = torch.finfo(torch.float32).max / 4  # The difference of two such logits is finite.


def has_penalties(processing: LogitsProcessing) -> bool:
    return bool(
        processing.presence_penalty or processing.frequency_penalty or processing.repetition_penalty != 1
    )


class _Adjustments:
    """One sequence's changes to its logits, as a sparse table with an entry for each token that changes.

    An entry's logit gets its bias, is scaled by the repetition penalty, and loses the other two penalties.
    """

    def __init__(self, request: Request) -> None:
        processing = request.sampling.logits_processing
        assert processing
        self._request, self._processing = request, processing
        self.length = len(request.prompt)  # How many of the sequence's tokens the table reflects.
        # Built without a loop in Python, since a step may begin many sequences of thousands of entries each.
        biases = dict(zip(processing.biased_token_ids, processing.biases, strict=True))
        penalized = set(request.prompt) if processing.repetition_penalty != 1 else set()
        self.token_ids = array("q", [*biases, *penalized.difference(biases)])
        size = len(self.token_ids)
        self.biases = array("f", [*biases.values()]) + array("f", [0]) * (size - len(biases))
        self.scales = array("f", [1]) * size
        self.penalties = array("f", [0]) * size
        if penalized:
            np.asarray(self.scales)[np.isin(self.token_ids, [*penalized])] = processing.repetition_penalty
        self._entry_of = dict(zip(self.token_ids, range(size), strict=True))
        self._output_counts: dict[int, int] = {}

    def extend(self, token_ids: list[int]) -> None:
        """Counts the sequence's next output tokens."""
        processing = self._processing
        self.length += len(token_ids)
        if not has_penalties(processing):
            return
        for token_id in token_ids:
            entry = self._entry(token_id)
            count = self._output_counts[token_id] = self._output_counts.get(token_id, 0) + 1
            self.scales[entry] = processing.repetition_penalty
            self.penalties[entry] = processing.presence_penalty + processing.frequency_penalty * count

    def after(self, drafts: list[int]) -> "_Adjustments":
        """A copy that also counts these tokens."""
        other = copy(self)
        for table in ("token_ids", "biases", "scales", "penalties", "_entry_of", "_output_counts"):
            setattr(other, table, copy(getattr(self, table)))
        other.extend(drafts)
        return other

    @property
    def banned_token_ids(self) -> tuple[int, ...]:
        output_tokens = self.length - len(self._request.prompt)
        return self._request.stop_token_ids if output_tokens < self._processing.min_tokens else ()

    def _entry(self, token_id: int) -> int:
        entry = self._entry_of.setdefault(token_id, len(self.token_ids))
        if entry == len(self.token_ids):
            self.token_ids.append(token_id)
            self.biases.append(0)
            self.scales.append(1)
            self.penalties.append(0)
        return entry


class LogitsProcessors:
    def __init__(self) -> None:
        self._adjustments: WeakKeyDictionary[Sequence, _Adjustments] = WeakKeyDictionary()

    def apply(
        self,
        logits: torch.Tensor,  # [chunks, vocab_size] in float32, changed in place
        chunks: list[Chunk],
        masks: list[bytes | None],
        previous: SampledTokens | None,
    ) -> None:
        by_row: dict[int, _Adjustments] = {}
        for row, chunk in enumerate(chunks):
            if sequence := chunk.history:
                if sequence not in self._adjustments:
                    self._adjustments[sequence] = _Adjustments(sequence.request)
                adjustments = self._adjustments[sequence]
                adjustments.extend(tokens_since(adjustments.length, chunk, previous) or [])
                by_row[row] = adjustments.after(chunk.drafts) if chunk.draft_tokens else adjustments
        if not by_row:
            return
        _adjust(logits, {row: each for row, each in by_row.items() if each.token_ids})
        vocab_size = logits.shape[1]
        banned = [row * vocab_size + token for row, each in by_row.items() for token in each.banned_token_ids]
        if banned:
            logits.view(-1).index_fill_(0, to_device(banned, torch.int64, logits.device), -math.inf)
        if any(masks):
            _mask(logits, masks)


def _adjust(logits: torch.Tensor, by_row: dict[int, _Adjustments]) -> None:
    if not by_row:
        return
    flat, vocab_size = logits.view(-1), logits.shape[1]
    places = np.concatenate([np.array(each.token_ids) + row * vocab_size for row, each in by_row.items()])
    columns = [np.array((each.biases, each.scales, each.penalties)) for each in by_row.values()]
    index = to_device(places, torch.int64, logits.device)
    biases, scales, penalties = to_device(np.concatenate(columns, axis=1), torch.float32, logits.device)
    values = flat[index] + biases
    scaled = torch.where(values > 0, values / scales, values * scales)
    flat[index] = (scaled - penalties).clamp_(-LARGEST_LOGIT, LARGEST_LOGIT)


def _mask(logits: torch.Tensor, masks: list[bytes | None]) -> None:
    forbidden = np.zeros(logits.shape, np.bool_)
    for row, mask in enumerate(masks):
        if mask:
            inverted = ~np.frombuffer(mask, np.uint8)
            forbidden[row] = np.unpackbits(inverted, count=logits.shape[1], bitorder="little")
    logits.masked_fill_(to_device(forbidden, torch.bool, logits.device), -math.inf)
