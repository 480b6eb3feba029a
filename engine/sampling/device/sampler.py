"""Samples a whole batch in two Triton kernels, and three more for the rows that have logits processors."""

import numpy as np
import torch

from engine.kernels.cuda.sampling import layout
from engine.kernels.cuda.sampling.processing import process_logits
from engine.kernels.cuda.sampling.selection import select_tokens
from engine.platforms.device import to_device
from engine.sampling.device.state import SamplingState
from engine.sampling.grammars import Grammars
from engine.sampling.logits_processors import has_penalties
from engine.sampling.sampler import GREEDY_BELOW, SampledTokens, Sampler, uniforms
from engine.scheduling.plan import PENDING, Chunk
from engine.scheduling.request import SamplingParams


class TritonSampler(Sampler):
    """It picks the reference's token but for rounding. Only a grammar waits for the previous step."""

    def __init__(
        self, device: torch.device, vocab_size: int, max_num_seqs: int = 0, grammars: Grammars | None = None
    ) -> None:
        """The state grows if a step has more than `max_num_seqs` sequences."""
        super().__init__(grammars)
        self._vocab_size = vocab_size
        self._state = SamplingState(device, vocab_size, max_num_seqs)

    def state_bytes(self, max_num_seqs: int) -> int:
        processed_logits = 4 * self._vocab_size
        mask = -(-self._vocab_size // 8)
        state = SamplingState.bytes_for(max_num_seqs, self._vocab_size)
        return state + max_num_seqs * (processed_logits + mask)

    def choose(
        self,
        logits: torch.Tensor,
        chunks: list[Chunk],
        params: list[SamplingParams],
        masks: dict[int, bytes],
        previous: SampledTokens | None,
    ) -> torch.Tensor:
        processed_rows = [row for row, chunk in enumerate(chunks) if chunk.history]
        if not processed_rows and all(each.temperature < GREEDY_BELOW for each in params):
            return logits.argmax(1)
        logits = logits.contiguous()
        slots = self._state.update(chunks, params)

        tasks = np.empty((len(chunks), layout.TASK_COLUMNS.value), np.int64)
        tasks[:, layout.LOGITS_ROW.value] = tasks[:, layout.OUTPUT_ROW.value] = np.arange(len(chunks))
        tasks[:, layout.SLOT.value] = slots
        tasks[:, layout.UNIFORM.value] = uniforms(params, chunks).view(np.int64)
        plain_count = len(chunks) - len(processed_rows)
        if processed_rows:  # Their tasks go last, and read a float32 copy that has only those rows.
            tasks = np.concatenate((np.delete(tasks, processed_rows, 0), tasks[processed_rows]))
            tasks[plain_count:, layout.LOGITS_ROW.value] = np.arange(len(processed_rows))
        device_tasks = to_device(tasks, torch.int64, logits.device)

        token_ids = device_tasks.new_empty(len(chunks))
        if plain_count:
            select_tokens(logits, device_tasks[:plain_count], self._state.params, token_ids)
        if processed_rows:
            processed = self._process(logits, processed_rows, chunks, slots, masks, previous)
            select_tokens(processed, device_tasks[plain_count:], self._state.params, token_ids)
        return token_ids

    def _process(
        self,
        logits: torch.Tensor,
        rows: list[int],
        chunks: list[Chunk],
        slots: list[int],
        masks: dict[int, bytes],
        previous: SampledTokens | None,
    ) -> torch.Tensor:
        mask_row_of = {row: index for index, row in enumerate(masks)}
        table: list[int] = []
        drafts: list[int] = []
        for row in rows:
            chunk = chunks[row]
            assert chunk.history and chunk.sampling and chunk.sampling.logits_processing
            processing = chunk.sampling.logits_processing
            pending_row = -1
            if chunk.token_ids[0] == PENDING and has_penalties(processing):
                assert previous
                pending_row = previous.row_of[chunk.request_id]
            output_tokens = chunk.position + len(chunk.token_ids) - len(chunk.history.request.prompt)
            bans_stop_tokens = output_tokens < processing.min_tokens
            table += (row, slots[row], pending_row, mask_row_of.get(row, -1), bans_stop_tokens)
            counted_drafts = chunk.drafts if has_penalties(processing) else []
            table += (len(drafts), len(counted_drafts))
            drafts += counted_drafts
        device_table = to_device(np.array(table, np.int64), torch.int64, logits.device).view(len(rows), -1)
        # Where the kernel reads no mask, pending token or draft token, any tensor of the right type will do.
        packed = device_table.view(torch.uint8)
        if masks:
            packed = to_device(
                np.frombuffer(bytearray().join(masks.values()), np.uint8), torch.uint8, logits.device
            )
        token_states, biases = self._state.history_tables
        previous_token_ids = previous.token_ids if previous else device_table
        draft_ids = to_device(drafts, torch.int64, logits.device) if drafts else device_table
        return process_logits(
            logits,
            device_table,
            self._state.params,
            token_states,
            biases,
            packed,
            previous_token_ids,
            draft_ids,
        )
