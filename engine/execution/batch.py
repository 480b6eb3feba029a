"""A plan as the tensors that a model reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from engine.execution.block_tables import BlockTables
from engine.execution.table_deltas import table_rows
from engine.kernels.attention.backend import AttentionBackend
from engine.kernels.attention.metadata import AttentionMetadata, Bucket, Chunks, IntArray
from engine.kernels.interface import Kernels
from engine.platforms.device import to_device
from engine.scheduling.blocks import BLOCK_SIZE
from engine.scheduling.plan import Plan, sampled_rows


@dataclass(frozen=True)
class BatchImages:
    rows: torch.Tensor  # The tokens that are placeholders.
    outputs: torch.Tensor | None  # As the encoder gave them, for those rows. None on a rank with no encoder.
    positions: torch.Tensor | None  # [3, tokens], under M-RoPE.

    def put_into(self, embeddings: torch.Tensor) -> torch.Tensor:
        """Overwrites the placeholders' rows of [tokens, hidden_size]."""
        if self.outputs is not None:
            embeddings.index_copy_(0, self.rows, self.outputs[:, 0])
        return embeddings

    def add_after_layer(self, index: int, hidden: torch.Tensor) -> None:
        """Qwen3-VL adds more of the tower's features to the output of its first layers."""
        if self.outputs is not None and index + 1 < self.outputs.shape[1]:
            hidden.index_add_(0, self.rows, self.outputs[:, index + 1])


@dataclass(frozen=True)
class Batch:
    """The tokens of every chunk, end to end, and then any padding."""

    token_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens], as RoPE counts them
    adapter_slots: torch.Tensor  # [tokens]
    sampled_rows: torch.Tensor  # The tokens whose logits are wanted.
    sampled_chunks: Sequence[int]  # The chunks that sample.
    attention: AttentionMetadata
    plan: Plan
    images: BatchImages | None = None

    @classmethod
    def of(cls, plan: Plan, kernels: Kernels) -> "Batch":
        """A batch with block tables of its own, for a step that is run without a `Runner`."""
        host_batch = HostBatch.of(plan)
        tables = BlockTables(len(plan[0].block_tables), kernels.device)
        tables.update(plan, host_batch.chunks)
        return host_batch.to_device(kernels, tables, host_batch.bucket)

    def sampled_only(self, backend: AttentionBackend) -> "Batch":
        """Each sampling chunk's last token as a decode, for a layer whose KV is in the cache already."""
        rows, chunks, sampled = self.sampled_rows, self.attention.chunks, list(self.sampled_chunks)
        last_positions = (chunks.positions + chunks.lengths - 1)[sampled]
        decodes = Chunks(last_positions, np.ones_like(last_positions), chunks.table_rows[sampled])
        return Batch(
            self.token_ids[rows],
            self.positions[rows],
            self.adapter_slots[rows],
            torch.arange(len(rows), device=rows.device),
            range(len(rows)),
            backend.eager_metadata(decodes, self.attention.slots[:, rows], self.attention.block_tables),
            [self.plan[index] for index in sampled],
        )


@dataclass(slots=True)
class HostBatch:
    """A plan as arrays on the host."""

    token_ids: list[int]
    chunks: Chunks
    sampled_chunks: list[int]
    bucket: Bucket  # The smallest that holds it.
    plan: Plan

    @classmethod
    def of(cls, plan: Plan) -> "HostBatch":
        token_ids: list[int] = []
        for chunk in plan:
            token_ids += chunk.token_ids
        lengths = [len(chunk.token_ids) for chunk in plan]
        chunks = Chunks(*np.array([[chunk.position for chunk in plan], lengths, table_rows(plan)], np.int64))
        sampled_chunks = [index for index, chunk in enumerate(plan) if chunk.sampling]
        bucket = Bucket(len(token_ids), len(plan), max_query_len=max(lengths, default=1))
        return cls(token_ids, chunks, sampled_chunks, bucket, plan)

    def to_device(
        self,
        kernels: Kernels,
        tables: BlockTables,
        bucket: Bucket,
        padding_block: int = 0,
        into: torch.Tensor | None = None,
    ) -> Batch:
        """Pads the step to `bucket` and sends it in one copy, to the start of `into` if that is given.

        Where each tensor lies in that buffer depends on the bucket alone, so a graph may read it there.
        """
        kv_groups, tokens, padded = len(tables.storage), len(self.token_ids), bucket.tokens
        work_words = kernels.attention.work_list_size(bucket)
        offsets = _offsets(bucket, kv_groups, work_words)
        ids_at, positions_at, adapters_at, slots_at, sampled_at, work_at, size = offsets
        positions, rows = self._by_token()

        packed = np.zeros(size, np.int64)
        packed[ids_at : ids_at + tokens] = self.token_ids
        packed[positions_at : positions_at + tokens] = positions
        if any(rope_shifts := [chunk.rope_shift for chunk in self.plan]):
            packed[positions_at : positions_at + tokens] -= np.repeat(rope_shifts, self.chunks.lengths)
        if any(adapter_slots := [chunk.adapter_slot for chunk in self.plan]):
            packed[adapters_at : adapters_at + tokens] = np.repeat(adapter_slots, self.chunks.lengths)
        slots = packed[slots_at : slots_at + kv_groups * padded].reshape(kv_groups, padded)
        slots[:, :tokens] = tables.slots(rows, positions)
        slots[:, tokens:] = padding_block * BLOCK_SIZE
        sampled = self.sampled_chunks if self.bucket.max_query_len == 1 else sampled_rows(self.plan)
        sampled_end = sampled_at + len(sampled)
        packed[sampled_at:sampled_end] = sampled
        kernels.attention.plan(self.chunks, bucket, packed[work_at:].view(np.int32)[:work_words])

        flat = to_device(packed, torch.int64, kernels.device)
        if into is not None:
            flat = into[:size].copy_(flat)
        attention = AttentionMetadata(
            bucket,
            self.chunks,
            work_list=flat[work_at:].view(torch.int32)[:work_words],
            slots=flat[slots_at : slots_at + kv_groups * padded].view(kv_groups, padded),
            block_tables=tables.storage,
        )
        return Batch(
            token_ids=flat[ids_at : ids_at + padded],
            positions=flat[positions_at : positions_at + padded],
            adapter_slots=flat[adapters_at : adapters_at + padded],
            sampled_rows=flat[sampled_at:sampled_end],
            sampled_chunks=self.sampled_chunks,
            attention=attention,
            plan=self.plan,
        )

    def _by_token(self) -> tuple[IntArray, IntArray]:
        """Each token's position and table row."""
        chunks = self.chunks
        if self.bucket.max_query_len == 1:
            return chunks.positions, chunks.table_rows
        starts = chunks.lengths.cumsum() - chunks.lengths
        positions = np.arange(len(self.token_ids)) + (chunks.positions - starts).repeat(chunks.lengths)
        return positions, chunks.table_rows.repeat(chunks.lengths)


def packed_size(bucket: Bucket, kv_groups: int, kernels: Kernels) -> int:
    """How many int64 values `HostBatch.to_device` sends for a bucket."""
    return _offsets(bucket, kv_groups, kernels.attention.work_list_size(bucket))[-1]


def _offsets(bucket: Bucket, kv_groups: int, work_words: int) -> list[int]:
    """Where the token ids, positions, adapter slots, KV slots, sampled rows and work list start, and the end.

    Each starts on 16 bytes, or Triton would compile a kernel for both cases.
    """
    sizes = (*[bucket.tokens] * 3, kv_groups * bucket.tokens, bucket.tokens, -(-work_words // 2))
    return list(accumulate((size + size % 2 for size in sizes), initial=0))
