"""Runs a module that needs transformers' own cache layer: one with a state, an indexer or compressed KV.

The layer is filled from the sequence's blocks, and what the module added is written back. Decodes of a
module that keeps only a state run as one batch. Everything else runs a sequence at a time.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map
from transformers import Cache

from engine.models.interface import Model
from engine.models.transformers_backend.anatomy import CacheUser
from engine.models.transformers_backend.hooks import Mask
from engine.models.transformers_backend.step import Step
from engine.platforms.device import to_device
from engine.scheduling.blocks import BLOCK_SIZE, blocks_for

_QUERY_TOKENS = 256  # A module that attends gets this many at a time, which bounds its score matrix.


@dataclass(frozen=True)
class _Chunk:
    first_token: int  # In the packed batch.
    position: int
    length: int
    table_row: int
    state_entries: tuple[int, int]


@dataclass
class _Call:
    """A module's arguments for the packed batch, and its results as they are gathered."""

    step: Step
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any = None


class CacheUserRunner:
    def __init__(self, user: CacheUser, layers: range, model: Model, forward: Callable[..., Any]) -> None:
        """`layers` are its layers of the KV cache, counted within the pipeline stage."""
        self._contents, self._forward, self._layers = user.contents, forward, len(layers)
        self._device, self._dtype = model.kernels.device, model.kernels.activation_dtype
        self._adapters = model.adapters if model.spec.lora else None
        self._records_at = model.spec.kv_layout.place(layers[0])
        self._state_at = model.spec.kv_layout.place(layers[-1])

    def __call__(self, step: Step, *args: Any, **kwargs: Any) -> Any:
        call, chunks, first_token = _Call(step, args, kwargs), [], 0
        for planned, (position, length, row) in zip(
            step.batch.plan, step.batch.attention.chunks.as_lists(), strict=True
        ):
            chunks.append(_Chunk(first_token, position, length, row, planned.state_entries))
            first_token += length
        chunks_of_row = Counter(chunk.table_row for chunk in chunks)
        decodes = []
        for chunk in chunks:
            is_decode = chunk.length == 1 and chunk.position and chunks_of_row[chunk.table_row] == 1
            if is_decode and self._contents.is_only_state:
                decodes.append(chunk)
            else:
                self._run(call, [chunk])
        if decodes:
            self._run(call, decodes)
        if self._adapters:
            self._adapters.select(step.batch.adapter_slots)
        for _ in range(self._layers):
            step.layer_done()
        return call.results

    def _run(self, call: _Call, chunks: list[_Chunk]) -> None:
        """Runs one chunk, or several decodes."""
        step, contents, (chunk, *_) = call.step, self._contents, chunks
        end = chunk.position + chunk.length
        columns = [(each.first_token, each.table_row, *each.state_entries) for each in chunks]
        first_tokens, rows, read_at, write_at = to_device(columns, torch.int64, self._device).T[..., None]
        records = self._read_records(step, chunk.table_row, end) if contents.series else rows
        if chunk.position and contents.states:
            state = self._read_state(step, rows, read_at)
        else:
            state = torch.zeros(len(chunks), contents.state_values, device=self._device)

        layer = contents.restored(chunk.position, records, state)
        piece = chunk.length if contents.is_only_state else _QUERY_TOKENS
        for done in range(0, chunk.length, piece):
            offsets = torch.arange(done, min(done + piece, chunk.length), device=self._device)
            self._run_tokens(call, layer, first_tokens + offsets, chunk.position + done)

        if contents.series:
            contents.write_records(layer, chunk.position, end, records)
            self._write_records(step, chunk.table_row, chunk.position, records)
        if contents.states:
            self._write_state(step, rows, write_at, contents.state_of(layer))

    def _run_tokens(self, call: _Call, layer: Any, tokens: torch.Tensor, position: int) -> None:
        """`tokens` is [sequences, length]: their indices in the packed batch."""
        packed = call.step.hidden.shape[:2]

        def select(argument: Any) -> Any:
            if isinstance(argument, Cache):
                return Cache(layers=_Everywhere([layer]))
            if isinstance(argument, torch.Tensor) and argument.shape[:2] == packed:
                return argument[0, tokens]
            return self._mask(argument, position, tokens.shape[1]) if isinstance(argument, Mask) else argument

        def is_by_token(result: Any) -> bool:
            return isinstance(result, torch.Tensor) and result.dim() == 3  # Unlike attention's weights.

        def allocate(result: Any) -> Any:
            return result.new_empty(*packed, result.shape[2]) if is_by_token(result) else None

        args, kwargs = tree_map(select, (call.args, call.kwargs))
        if (mask := call.kwargs.get("attention_mask")) is not None:
            kwargs["attention_mask"] = tree_map(
                lambda each: self._mask(each, position, tokens.shape[1]), mask
            )
        if self._adapters:
            self._adapters.select(call.step.batch.adapter_slots[tokens.flatten()])
        results = self._forward(*args, **kwargs)
        if call.results is None:
            call.results = tree_map(allocate, results)
        pairs = (
            zip(call.results, results, strict=True)
            if isinstance(results, tuple)
            else [(call.results, results)]
        )
        for gathered, result in pairs:
            if gathered is not None:
                gathered[0, tokens] = result

    def _mask(self, mask: Any, position: int, length: int) -> torch.Tensor | None:
        """The mask that transformers would have made for one sequence."""
        end, window = position + length, self._contents.window
        if mask is None or self._contents.is_only_state:
            return None
        if not isinstance(mask, Mask):  # For compression: how many tokens there are up to each position.
            return torch.arange(end + 1, device=self._device)[None]
        keys = torch.arange(max(0, position - window + 1) if window else 0, end, device=self._device)
        hidden = ~mask.sees(0, 0, keys[-length:, None], keys)
        return (hidden.to(self._dtype) * torch.finfo(self._dtype).min)[None, None]

    def _read_records(self, step: Step, table_row: int, end: int) -> torch.Tensor:
        """[tokens, 2 * head_dim], for whole blocks up to `end`."""
        group, index = self._records_at
        blocks = step.batch.attention.block_tables[group, table_row, : blocks_for(end)]
        halves = step.cache.storage[:, index].index_select(1, blocks)
        return halves.view(2, len(blocks) * BLOCK_SIZE, -1).transpose(0, 1).flatten(1)

    def _write_records(self, step: Step, table_row: int, position: int, records: torch.Tensor) -> None:
        (group, index), first = self._records_at, position // BLOCK_SIZE
        blocks = step.batch.attention.block_tables[group, table_row, first : len(records) // BLOCK_SIZE]
        halves = records[first * BLOCK_SIZE :].unflatten(1, (2, -1)).transpose(0, 1)
        step.cache.storage[:, index].index_copy_(1, blocks.long(), halves.reshape(2, len(blocks), 1, -1))

    def _state_blocks(
        self, step: Step, rows: torch.Tensor, entries: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The layer's memory as [blocks, copies, 2, values], and each sequence's blocks of it."""
        (group, index), cache = self._state_at, step.cache
        assert cache.spec.states
        copies = cache.spec.kv_heads // cache.spec.states.kv_heads
        memory = cache.storage[:, index].flatten(2).unflatten(2, (copies, -1)).movedim(0, 2)
        columns = entries + torch.arange(cache.state_blocks, device=self._device)
        return memory.view(torch.float32), step.batch.attention.block_tables[group, rows, columns].long()

    def _read_state(self, step: Step, rows: torch.Tensor, entries: torch.Tensor) -> torch.Tensor:
        memory, blocks = self._state_blocks(step, rows, entries)
        return memory[blocks, 0].flatten(1)

    def _write_state(
        self, step: Step, rows: torch.Tensor, entries: torch.Tensor, state: torch.Tensor
    ) -> None:
        memory, blocks = self._state_blocks(step, rows, entries)
        padded = functional.pad(state, (0, blocks.shape[1] * memory[0, 0].numel() - state.shape[1]))
        memory[blocks] = padded.view(*blocks.shape, 1, 2, -1)


class _Everywhere(list[Any]):
    """A list of cache layers that has one layer at every index."""

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(0)

    def __len__(self) -> int:
        return 1 << 16
