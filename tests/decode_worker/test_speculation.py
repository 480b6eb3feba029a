import random

import pytest

from engine.scheduling.plan import sampling_chunks
from engine.scheduling.request import Sample, SamplingParams
from tests.support.models import load_runner
from tests.support.policy import COST, Bench

TEXT = random.Random(0).sample(range(10_000), 200)


class Scripted:
    """A model that says `text`, whatever it is given."""

    def __init__(self, text):
        self.text = text

    def run(self, plan):
        return [Sample(self.text[chunk.position + len(chunk.token_ids)]) for chunk in sampling_chunks(plan)]


def say(answer, streams=1, more=None, **limits):
    bench = Bench(runner=Scripted(TEXT + answer), **{"speculative_tokens": 8} | limits)
    for id in range(streams):
        bench.submit(id, TEXT, len(answer), **more or {})
    bench.steps, bench.draft_tokens = len(bench.finish()), bench.policy.scheduler.draft_tokens
    assert bench.is_clean
    return bench


def test_a_copy_takes_few_steps():
    bench = say(TEXT[20:180])
    assert [each.token_id for each in bench.samples(0)] == TEXT[20:180] and bench.steps < 25


def test_a_loop_is_drafted_past_the_present():
    assert say([1, 2] * 80).steps < 30  # The two tokens that it can see would take 54.


def test_new_text_gets_no_draft():
    assert say(list(range(20_000, 20_160))).draft_tokens == 0


def test_drafting_stops_where_it_fails_and_starts_again_where_it_would_not():
    misleading = [token for at in range(0, 198, 2) for token in (*TEXT[at : at + 2], 20_000 + at)]
    draft_tokens = say(misleading).draft_tokens
    assert 0 < say(misleading[:100]).draft_tokens == draft_tokens
    assert say(misleading + TEXT[:100]).steps < len(misleading) + 30


def test_a_stop_token_among_the_drafts_ends_the_stream_there():
    tokens = say(TEXT[:100], more={"stop_token_ids": (TEXT[50],)}).tokens(0)
    assert [each.finish_reason for each in tokens] == [None] * 50 + ["stop"]


def test_drafts_stay_within_the_itl_slo():
    bench = Bench(runner=Scripted(TEXT * 2), speculative_tokens=64, itl_slo_ms=30)
    bench.submit(0, TEXT, 150)
    times_s = [bench.last_s for _ in iter(bench.step, {})][1:]
    assert COST.shape_s([(400, 1)]) < max(times_s) <= 0.030


@pytest.mark.parametrize(
    "how",
    [
        {"streams": 8, "max_num_seqs": 8, "speculative_tokens": 4, "max_batch_prefill_tokens": 2000},
        {"stages": 2},
        {"speculative_tokens": 0},
    ],
)
def test_a_full_batch_and_a_pipeline_do_not_draft(how):
    assert say(TEXT[:50], **how).draft_tokens == 0


@pytest.mark.parametrize("overlapped", [False, True])
def test_a_real_model_gives_the_same_bits(tiny_folder, overlapped):
    ways = [{}, {"temperature": 0.05, "seed": 3}, {"temperature": 1.0, "top_k": 2, "seed": 4}]
    runner, answers = load_runner(tiny_folder), []
    for draft_tokens in (0, 6):
        bench = Bench(runner=runner, kv_blocks=128, speculative_tokens=draft_tokens)
        for id, way in enumerate(ways):
            bench.submit(id, [5, 6, 7] * 9, 200, sampling=SamplingParams(logprobs=2, **way))
        bench.finish_overlapped() if overlapped else bench.finish()
        answers.append([bench.samples(id) for id in range(len(ways))])
    assert answers[0] == answers[1] and bench.is_clean
    assert 0 < bench.policy.scheduler.accepted_draft_tokens < bench.policy.scheduler.draft_tokens
