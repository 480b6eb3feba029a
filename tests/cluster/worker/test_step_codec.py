"""What the other ranks learn of the leader's plans."""

import pytest

from cluster.worker.step_codec import StepDecoder, StepEncoder
from engine.scheduling.blocks import blocks_for
from engine.scheduling.plan import Chunk
from engine.scheduling.request import Sample
from tests.support.policy import Bench


def as_the_model_reads(chunk):
    used_blocks = blocks_for(chunk.position + len(chunk.token_ids))
    tables = [table[:used_blocks] for table in chunk.block_tables]
    scored = len(chunk.scoring.token_ids) if chunk.scoring else 0
    return chunk.token_ids, chunk.position, tables, chunk.samples, scored


@pytest.mark.parametrize("limits", [{}, {"speculative_tokens": 3}], ids=["plain", "drafts"])
def test_plans_survive_preemption_and_reused_batch_slots(limits):
    bench = Bench(kv_blocks=12, max_num_seqs=4, max_batch_prefill_tokens=20, **limits)
    for id in range(7):
        bench.submit(id, 9 + 5 * id, 70, prompt_logprobs=0 if id == 2 else None)
    encoder, decoder, drafts = StepEncoder(), StepDecoder(kv_groups=1), 0
    while plan := bench.policy.plan(0):
        decoded = decoder.decode(encoder.encode(plan))
        assert [*map(as_the_model_reads, decoded)] == [*map(as_the_model_reads, plan)]
        drafts += sum(chunk.draft_tokens for chunk in plan)
        bench.policy.commit([Sample(7) for chunk in plan for _ in range(chunk.samples)], 0.01, 0)
    assert bench.policy.decode.preemptions and bool(drafts) == bool(limits) and bench.is_clean


def test_only_the_new_entries_of_each_kv_group_are_sent():
    tables = [list(range(512)), list(range(1000, 1513))]
    encoder, decoder = StepEncoder(), StepDecoder(kv_groups=2)

    def numbers_sent(position, admission=1):
        chunk = Chunk(1, [7], position, tables, None, batch_slot=3, admission=admission)
        step = encoder.encode([chunk])
        assert decoder.decode(step)[0].block_tables == tables
        return len(step.table_deltas) // 8

    header = 4
    assert numbers_sent(8190) == 2 * header + 512 + 513
    assert numbers_sent(8191) == 0
    tables[0].append(600)
    assert numbers_sent(8192) == header + 1
    tables[:] = [[5], [6]]
    assert numbers_sent(0, admission=2) == 2 * (header + 1)
