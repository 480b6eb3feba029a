import pytest
import torch

from engine.execution.batch import HostBatch
from engine.execution.block_tables import BlockTables
from engine.scheduling.blocks import BLOCK_SIZE, blocks_for
from engine.scheduling.plan import Chunk
from engine.scheduling.request import Sample
from tests.support.policy import Bench

CPU = torch.device("cpu")


def update_and_check(tables, plan):
    chunks = HostBatch.of(plan).chunks
    tables.update(plan, chunks)
    for chunk, row in zip(plan, chunks.table_rows, strict=True):
        used = blocks_for(chunk.position + len(chunk.token_ids))
        assert tables.storage[:, row, :used].tolist() == [table[:used] for table in chunk.block_tables]


@pytest.mark.parametrize(
    "limits",
    [{}, {"speculative_tokens": 3}, {"kv_admission": "reserve"}],
    ids=["preempted", "drafts", "reserved far ahead"],
)
def test_tables_follow_a_scheduler_that_plans_a_step_ahead(limits):
    bench = Bench(kv_blocks=40, max_num_seqs=4, max_batch_prefill_tokens=50, **limits)
    for id in range(7):
        bench.submit(id, 9 + 15 * id, 220)
    tables, running = BlockTables(1, CPU), []
    while (plan := bench.policy.plan(0)) or running:
        update_and_check(tables, plan)
        if running:
            bench.policy.commit([Sample(7) for chunk in running for _ in range(chunk.samples)], 0.01, 0)
        running = plan
    assert bench.is_clean and bool(bench.policy.decode.preemptions) == ("kv_admission" not in limits)
    assert tables.storage.shape[2] == 32  # It has grown, from 16.


def test_each_kv_group_has_its_own_entries_and_slots():
    own = [[4, 5], [9, 8, 7]]
    tables = BlockTables(2, CPU, rows=4, context_length=64)
    storage = tables.storage
    update_and_check(tables, [Chunk(1, [7], 31, own, None, batch_slot=2, admission=1)])
    own[0].append(6)
    update_and_check(tables, [Chunk(1, [7], 32, own, None, batch_slot=2, admission=1)])
    assert tables.slots([2, 2], [17, 32]).tolist() == [
        [5 * BLOCK_SIZE + 1, 6 * BLOCK_SIZE],
        [8 * BLOCK_SIZE + 1, 7 * BLOCK_SIZE],
    ]
    assert tables.storage is storage


def test_a_row_is_sent_again_after_a_synthetic_plan_or_a_failed_write(monkeypatch):
    tables, plan = BlockTables(1, CPU), [Chunk(1, [7], 0, [[3]], None, batch_slot=0, admission=1)]
    update_and_check(tables, plan)
    update_and_check(tables, [Chunk(0, [7], 0, [[9]], None)])
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(tables, "_write", lambda deltas: torch.empty(1 << 58))
        update_and_check(tables, plan)
    update_and_check(tables, plan)
