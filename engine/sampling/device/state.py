"""Each batch slot's sampling parameters, biases and token counts, on the device."""

import math
import weakref
from dataclasses import dataclass

import numpy as np
import torch

from engine.kernels.cuda.sampling import layout
from engine.platforms.device import to_device
from engine.sampling.logits_processors import has_penalties
from engine.sampling.sampler import GREEDY_BELOW
from engine.scheduling.plan import Chunk
from engine.scheduling.request import LogitsProcessing, SamplingParams
from engine.scheduling.sequence import Sequence

_NO_PROCESSING = LogitsProcessing()
_MAX_BIASES: int = layout.MAX_BIASES.value
_OUTPUT_ONCE: int = layout.OUTPUT_ONCE.value


@dataclass(slots=True)
class _History:
    """Whose tokens a slot's row of `token_states` describes."""

    sequence: weakref.ref[Sequence]
    counted_tokens: int | None  # How many of the sequence's tokens. None if no penalty needs them.


class SamplingState:
    """`update` compares a step with what each slot holds, and sends only the difference.

    Only tokens that the scheduler has committed are ever counted here, and the kernel adds pending and
    draft tokens as it reads. So no step leaves anything to undo. The kernels' `layout` describes the tables.
    """

    def __init__(self, device: torch.device, vocab_size: int, slots: int) -> None:
        self._device = device
        self._vocab_size = vocab_size
        self._allocate(slots)

    @staticmethod
    def bytes_for(slots: int, vocab_size: int) -> int:
        return int(4 * slots * (layout.PARAM_COLUMNS.value + vocab_size + 2 * _MAX_BIASES))

    def update(self, chunks: list[Chunk], params: list[SamplingParams]) -> list[int]:
        """Queues the changes that the chunks need, and returns each one's slot."""
        # A plan that no scheduler made has no batch slots, so each of its rows stands for one.
        slots = [chunk.batch_slot if chunk.admission else row for row, chunk in enumerate(chunks)]
        if max(slots) >= len(self._params_held):
            self._allocate(max(slots) + 1)
        held = self._params_held
        try:
            self._set_params(
                {slot: new for slot, new in zip(slots, params, strict=True) if held[slot] is not new}
            )
            self._follow(
                {slot: chunk.history for slot, chunk in zip(slots, chunks, strict=True) if chunk.history}
            )
        except BaseException:  # Such as running out of memory, with some changes queued and others not.
            self._forget(len(held))
            raise
        return slots

    def _allocate(self, slots: int) -> None:
        """Nothing is cleared: a slot's rows are written when it gets a sequence."""
        device = self._device
        params = torch.empty(slots, layout.PARAM_COLUMNS.value, dtype=torch.float32, device=device)
        self._forget(slots)
        self.params = params
        self._history_tables: tuple[torch.Tensor, torch.Tensor] | None = None

    @property
    def history_tables(self) -> tuple[torch.Tensor, torch.Tensor]:
        """`token_states` and `biases`. They are large, so they wait for the first logits processor."""
        if not self._history_tables:
            slots = len(self.params)
            self._history_tables = (
                torch.empty(slots, self._vocab_size, dtype=torch.int32, device=self._device),
                torch.empty(slots, 2, _MAX_BIASES, dtype=torch.int32, device=self._device),
            )
        return self._history_tables

    def _forget(self, slots: int) -> None:
        self._params_held: list[SamplingParams | None] = [None] * slots
        self._histories: list[_History | None] = [None] * slots

    def _set_params(self, by_slot: dict[int, SamplingParams]) -> None:
        if not by_slot:
            return
        rows = np.array([self._params_row(each) for each in by_slot.values()], np.float32)
        self.params.index_copy_(0, self._index(list(by_slot)), to_device(rows, torch.float32, self._device))
        for slot, params in by_slot.items():
            self._params_held[slot] = params

    def _params_row(self, params: SamplingParams) -> tuple[float, ...]:
        """In the order of `layout`."""
        is_greedy = params.temperature < GREEDY_BELOW
        processing = params.logits_processing or _NO_PROCESSING
        return (
            is_greedy,
            1.0 if is_greedy else 1 / params.temperature,
            math.log(params.min_p) if params.min_p else -math.inf,
            params.top_k if params.top_k < self._vocab_size else 0,
            params.top_p,
            processing.presence_penalty,
            processing.frequency_penalty,
            processing.repetition_penalty,
            len(processing.biases),
        )

    def _follow(self, by_slot: dict[int, Sequence]) -> None:
        """Brings each slot's token states up to its sequence's committed tokens."""
        if not by_slot:
            return
        started: dict[int, Sequence] = {}
        outputs: list[int] = []  # Indices into the flattened `token_states`.
        for slot, sequence in by_slot.items():
            history = self._histories[slot]
            if not history or history.sequence() is not sequence:
                started[slot] = sequence
                counted = len(sequence.request.prompt) if has_penalties(_processing_of(sequence)) else None
                history = self._histories[slot] = _History(weakref.ref(sequence), counted)
            if history.counted_tokens is not None:
                first = slot * self._vocab_size
                outputs += [first + token_id for token_id in sequence.tokens[history.counted_tokens :]]
                history.counted_tokens = len(sequence.tokens)
        if started:
            self._start(started)
        if outputs:
            self._add(np.array(outputs), np.full(len(outputs), _OUTPUT_ONCE))

    def _start(self, by_slot: dict[int, Sequence]) -> None:
        """Replaces what the slots held with their sequences' biases, prompts and stop tokens."""
        token_states, biases = self.history_tables
        token_states.index_fill_(0, self._index(list(by_slot)), 0)
        places, flags = [], []
        biased: dict[int, LogitsProcessing] = {}
        for slot, sequence in by_slot.items():
            request, processing = sequence.request, _processing_of(sequence)
            flagged = (
                (layout.IN_PROMPT.value, request.prompt if processing.repetition_penalty != 1 else ()),
                (layout.IS_STOP_TOKEN.value, request.stop_token_ids if processing.min_tokens else ()),
            )
            for flag, token_ids in flagged:
                distinct = np.fromiter(set(token_ids), np.int64)
                places.append(slot * self._vocab_size + distinct)
                flags.append(np.full(len(distinct), flag))
            if processing.biases:
                biased[slot] = processing
        if any(map(len, places)):
            self._add(np.concatenate(places), np.concatenate(flags))
        if biased:
            rows = np.zeros((len(biased), 2, _MAX_BIASES), np.int32)
            for (token_ids, values), processing in zip(rows, biased.values(), strict=True):
                token_ids[: len(processing.biases)] = processing.biased_token_ids
                values.view(np.float32)[: len(processing.biases)] = processing.biases
            biases.index_copy_(0, self._index(list(biased)), to_device(rows, torch.int32, self._device))

    def _add(self, places: np.ndarray, amounts: np.ndarray) -> None:
        """Integer sums, so the order of the device's additions does not matter."""
        token_states = self.history_tables[0].view(-1)
        token_states.index_add_(0, self._index(places), to_device(amounts, torch.int32, self._device))

    def _index(self, values: list[int] | np.ndarray) -> torch.Tensor:
        return to_device(values, torch.int64, self._device)


def _processing_of(sequence: Sequence) -> LogitsProcessing:
    return sequence.request.sampling.logits_processing or _NO_PROCESSING
