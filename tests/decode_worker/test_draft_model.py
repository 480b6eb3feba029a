import random
from dataclasses import replace

import pytest

from cluster.protocol.messages import Cancel
from engine.sampling.grammars import Grammars
from engine.sampling.reference import ReferenceSampler
from engine.scheduling.plan import sampling_chunks
from engine.scheduling.request import LogitsProcessing, Sample, SamplingParams
from tests.support.models import TINY, edit_weights, load_runner, save_tiny
from tests.support.policy import COST, Bench, draft_limits

TEXT = random.Random(0).sample(range(1, 20_000), 9000)


class Scripted:
    """A model that says `TEXT`, except at the positions where it `errs`."""

    def __init__(self, errs=lambda position: False, logprob=lambda position: -0.1):
        self.errs, self.logprob = errs, logprob

    def run(self, plan):
        ends = [chunk.position + len(chunk.token_ids) for chunk in sampling_chunks(plan)]
        return [Sample(0 if self.errs(end) else TEXT[end], self.logprob(end)) for end in ends]


def bench_with(draft_runner=None, **limits):
    limits = {"speculative_tokens": 8, "draft": draft_limits(kv_blocks=1024)} | limits
    return Bench(runner=Scripted(), draft_runner=draft_runner or Scripted(), **limits)


def seconds_to_say(tokens, bench, prompt=20, streams=1):
    for id in range(streams):
        bench.submit(id, TEXT[:prompt], tokens)
    bench.finish()
    assert [each.token_id for each in bench.samples(0)] == TEXT[prompt : prompt + tokens] and bench.is_clean
    assert not (bench.policy.draft_model and bench.policy.draft_model.kv.pool.in_use)
    return bench.now


def speed_up(tokens, draft_runner=None, prompt=20, **limits):
    plain = seconds_to_say(tokens, Bench(runner=Scripted()), prompt)
    return plain / seconds_to_say(tokens, bench_with(draft_runner, **limits), prompt)


def test_a_draft_model_that_is_mostly_right_saves_time():
    assert speed_up(400, Scripted(errs=lambda position: position % 5 == 0)) > 2


def test_one_that_is_always_wrong_turns_itself_off():
    assert speed_up(2000, Scripted(errs=lambda position: True)) > 0.98


def test_one_that_is_too_slow_never_runs():
    bench = bench_with(draft=draft_limits(cost=COST))
    seconds_to_say(100, bench)
    assert not bench.draft_plans


def test_drafting_starts_again_when_it_would_pay():
    bench = bench_with(Scripted(errs=lambda position: position < 600))
    seconds_to_say(2500, bench)
    assert bench.policy.scheduler.accepted_draft_tokens > 1200


def test_it_stops_at_a_token_that_it_is_unsure_of():
    def errs(position):
        return position % 4 == 0

    blind, knowing = (
        bench_with(Scripted(errs)),
        bench_with(Scripted(errs, lambda at: -3 if errs(at) else -0.1)),
    )
    assert seconds_to_say(1000, knowing) < seconds_to_say(1000, blind)
    wasted = [
        each.policy.scheduler.draft_tokens - each.policy.scheduler.accepted_draft_tokens
        for each in (knowing, blind)
    ]
    assert wasted[0] < wasted[1] / 4


def test_a_stream_has_its_draft_tokens_in_one_chunk():
    bench = bench_with()
    bench.submit(0, TEXT[:20], 100)
    bench.step()
    bench.draft()
    (chunk,) = bench.policy.plan(0)
    assert chunk.draft_tokens > 1 and chunk.token_ids == TEXT[20 : 21 + chunk.draft_tokens]


def test_a_long_prompt_is_read_only_for_an_answer_that_repays_it():
    short, long = (bench_with(draft=draft_limits(kv_blocks=1024, context_length=8192)) for _ in range(2))
    seconds_to_say(12, short, prompt=4000)
    seconds_to_say(1000, long, prompt=4000)
    assert not short.draft_plans and long.policy.scheduler.accepted_draft_tokens > 500


def test_a_next_turn_finds_the_draft_kv_cached():
    bench = bench_with()
    seconds_to_say(200, bench, prompt=320)
    bench.draft_plans.clear()
    bench.submit(1, TEXT[:530], 100)
    bench.finish()
    assert bench.draft_plans[0][0].position >= 496


def test_drafting_and_catching_up_stay_within_the_itl_slo():
    bench = bench_with(itl_slo_ms=20)
    bench.submit(0, TEXT[:600], 400)
    times_s = [bench.now for _ in iter(bench.step, {})][3:]
    assert max(map(float.__sub__, times_s[1:], times_s)) <= 0.020
    assert bench.policy.scheduler.accepted_draft_tokens > 200


def test_a_full_batch_and_a_waiting_prompt_do_not_draft():
    full = bench_with(max_num_seqs=8, speculative_tokens=4, max_batch_prefill_tokens=2000)
    seconds_to_say(40, full, streams=8)
    busy = bench_with()
    busy.submit(0, TEXT[:20], 100)
    busy.step()
    busy.submit(1, TEXT[:2000], 1)
    busy.step()
    assert not full.draft_plans and not busy.draft_plans


def test_drafting_ends_with_the_draft_models_context():
    bench = bench_with(draft=draft_limits(context_length=64))
    seconds_to_say(200, bench)
    assert 50 < max(chunk.position + len(chunk.token_ids) for (chunk,) in bench.draft_plans) < 64


def test_a_request_may_end_while_the_draft_model_runs():
    bench = bench_with()
    bench.submit(0, TEXT[:20], 100)
    bench.step()
    plan = bench.policy.plan_draft_step()
    bench.handle(Cancel(0))
    bench.policy.draft_model.commit(Scripted().run(plan), 0.001)
    assert not bench.finish() and bench.is_clean and not bench.policy.draft_model.kv.pool.in_use


@pytest.mark.parametrize("overlapped", [False, True])
def test_real_models_give_the_same_bits_under_every_kind_of_sampling(tiny_folder, tmp_path, overlapped):
    edit_weights(save_tiny(tmp_path), lambda tensors: {name: 0.97 * each for name, each in tensors.items()})
    penalties = LogitsProcessing(0.3, 0.1, 1.1, (9,), (0.5,), min_tokens=30)
    grammar = LogitsProcessing(grammar="start: /([ -9][:-~]+){200}/")
    ways = [
        SamplingParams(),
        SamplingParams(0.3, top_p=0.9, seed=3),
        SamplingParams(logits_processing=penalties),
        SamplingParams(0.2, seed=5, logits_processing=grammar),
    ]
    runner = load_runner(tiny_folder)
    runner.sampler = ReferenceSampler(Grammars(tiny_folder, TINY["vocab_size"], (1,)))
    for way in ways:
        answers = []
        for draft in (None, draft_limits(TINY["vocab_size"], context_length=512)):
            limits = {"kv_blocks": 128, "speculative_tokens": 6 * bool(draft), "draft": draft}
            bench = Bench(runner=runner, draft_runner=load_runner(tmp_path), **limits)
            for id in range(2):
                bench.submit(
                    id, range(5, 30 + id), 100, sampling=replace(way, logprobs=2), stop_token_ids=(1,)
                )
            bench.finish_overlapped() if overlapped else bench.finish()
            answers.append([bench.samples(id) for id in range(2)])
        scheduler = bench.policy.scheduler
        assert answers[0] == answers[1] and bench.is_clean
        assert bench.draft_plans and 0 < scheduler.accepted_draft_tokens < scheduler.draft_tokens
