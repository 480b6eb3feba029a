"""One rank's part of a step under data-parallel attention."""

from copy import copy
from dataclasses import dataclass

import numpy as np

from engine.distributed.parallel import Shard
from engine.execution.kv_cache import KVCache
from engine.execution.table_deltas import table_rows
from engine.kernels.attention.metadata import Bucket, Chunks, IntArray
from engine.scheduling.plan import Chunk, Plan


@dataclass(frozen=True)
class OwnPart:
    """Every rank gets the whole plan, and so knows the others' sizes without asking."""

    plan: Plan  # With table rows of the rank's own.
    rows: IntArray  # The places of its tokens among the whole plan's.
    order: IntArray  # For each of the whole plan's tokens, its rank and its place among that rank's.
    tokens: list[int]  # Of each rank.
    bucket: Bucket  # The smallest that holds any rank's part, so that all choose the same graph.
    all_chunks: Chunks  # Of every rank, with the rows that they have there.

    @classmethod
    def of(cls, plan: Plan, shard: Shard, cache: KVCache) -> "OwnPart":
        ranks, own_rank = shard.parallel.tensor, shard.tp_rank
        table = [
            table_rows(plan),
            [chunk.position for chunk in plan],
            [len(chunk.token_ids) for chunk in plan],
        ]
        slots, positions, lengths = np.array(table, np.int64)
        local_rows, owners = np.divmod(slots, ranks)
        own = []
        for index in np.flatnonzero(owners == own_rank).tolist():
            own.append(chunk := copy(plan[index]))
            chunk.batch_slot //= ranks

        by_token = owners.repeat(lengths)
        counts = np.bincount(by_token, minlength=ranks)
        places = np.empty_like(by_token)
        places[by_token.argsort(kind="stable")] = np.arange(len(places)) - (counts.cumsum() - counts).repeat(
            counts
        )
        tokens = np.maximum(counts, 1).tolist()
        bucket = Bucket(max(tokens), int(np.bincount(owners).max()), int(lengths.max()))
        return cls(
            own or [_idle_chunk(cache)],
            np.flatnonzero(by_token == own_rank),
            np.stack((by_token, places)),
            tokens,
            bucket,
            Chunks(positions, lengths, local_rows),
        )


def on_every_rank(plan: Plan, shard: Shard) -> Plan:
    """For a plan that no scheduler made: one in which each rank has those chunks."""
    return [chunk for chunk in plan for _ in range(shard.parallel.data_ranks)]


def _idle_chunk(cache: KVCache) -> Chunk:
    """A rank with no sequence must still take part in the experts' collectives."""
    table = [cache.spare_block] * max(1, cache.state_blocks)
    return Chunk(0, [0], 0, [table] * cache.spec.kv_layout.groups, None)
