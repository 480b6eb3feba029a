"""A plan as the tensors that a model reads."""

from dataclasses import dataclass

import numpy as np
import torch

from engine.scheduling.blocks import BLOCK_SIZE
from engine.scheduling.plan import Plan


@dataclass(frozen=True)
class Batch:
    """The tokens of every chunk, end to end."""

    token_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens]
    slots: torch.Tensor  # [tokens]: block * BLOCK_SIZE + offset, where each token's KV goes
    block_tables: torch.Tensor  # [chunks, longest table]
    sampled_rows: torch.Tensor  # The tokens whose logits are wanted.
    chunks: list[tuple[int, int]]  # (first position, tokens)

    @classmethod
    def of(cls, plan: Plan, device: torch.device) -> "Batch":
        tables = np.zeros((len(plan), max(len(chunk.blocks) for chunk in plan)), np.int64)
        token_ids: list[int] = []
        positions: list[int] = []
        owners: list[int] = []
        sampled_rows = []
        for index, chunk in enumerate(plan):
            tables[index, : len(chunk.blocks)] = chunk.blocks
            token_ids += chunk.token_ids
            positions += range(chunk.position, chunk.position + len(chunk.token_ids))
            owners += [index] * len(chunk.token_ids)
            if chunk.sampling:
                sampled_rows.append(len(token_ids) - 1)
        blocks, offsets = np.divmod(positions, BLOCK_SIZE)
        slots = tables[owners, blocks] * BLOCK_SIZE + offsets
        arrays = (token_ids, positions, slots, tables, sampled_rows)
        ids, where, slot_ids, table_rows, rows = (
            torch.from_numpy(np.asarray(each, np.int64)).to(device) for each in arrays
        )
        chunks = [(chunk.position, len(chunk.token_ids)) for chunk in plan]
        return cls(ids, where, slot_ids, table_rows, rows, chunks)
