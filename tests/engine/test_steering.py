"""Penalties, biases, grammars and prompt logprobs, through the real scheduler and runner."""

import dataclasses
from collections import Counter

import pytest
import torch

from engine import grammars, profiling
from engine.grammars import Grammars
from engine.scheduling.plan import Scoring
from engine.scheduling.request import PromptScores, SamplingParams, Steering
from engine.steering import Steerer
from tests.support.policy import Bench

PROMPT = list(range(40, 70))
PENALTIES = Steering(0.4, 0.7, 1.5, (9, 45), (2.5, -100.0))
SHAPED = dataclasses.replace(PENALTIES, grammar="start: /([a-f][0-9]){30}/")


@pytest.fixture
def runner(tiny_runner, tiny_folder):
    return dataclasses.replace(tiny_runner, steerer=Steerer(Grammars(tiny_folder, 259, (1,))))


def answer(runner, sampling, overlapped=False, output=(), **more):
    bench = Bench(runner=runner, kv_blocks=128, max_batch_prefill_tokens=16)
    bench.submit(1, PROMPT, 40, sampling=sampling, output=tuple(output), **more)
    bench.submit(2, [7], 40)
    bench.finish_overlapped() if overlapped else bench.finish()
    return [*output, *(sample.token_id for sample in bench.samples(1))]


def test_penalties_follow_their_definitions(runner, tiny_oracle):
    expected = []
    for _ in range(40):
        logits = tiny_oracle.next_logits(PROMPT + expected)
        logits[9] += 2.5
        logits[45] -= 100
        for token_id in {*PROMPT, *expected}:
            logits[token_id] *= 1.5 if logits[token_id] < 0 else 1 / 1.5
        for token_id, count in Counter(expected).items():
            logits[token_id] -= 0.4 + 0.7 * count
        expected.append(int(logits.argmax()))
    assert answer(runner, SamplingParams(steering=PENALTIES)) == expected != answer(runner, SamplingParams())


@pytest.mark.parametrize("steering", [PENALTIES, SHAPED], ids=["penalties", "grammar"])
def test_a_step_planned_ahead_and_a_resume_draw_the_same(runner, steering):
    sampling = SamplingParams(temperature=1, seed=4, steering=steering)
    whole = answer(runner, sampling)
    assert answer(runner, sampling, overlapped=True) == whole
    assert all(answer(runner, sampling, output=whole[:cut]) == whole for cut in (1, 2, 17, 39))
    assert not runner.steerer._states


def test_min_tokens_holds_back_every_stop_token(runner):
    eager = Steering(biased_token_ids=(1, 2), biases=(100.0, 90.0), min_tokens=5)
    tokens = answer(runner, SamplingParams(steering=eager), overlapped=True, stop_token_ids=(1, 2))
    assert len(tokens) == 6 and tokens[-1] == 1 and not {1, 2} & set(tokens[:5])


def test_a_grammar_that_outgrows_its_limits_ends_only_its_own_request(runner, monkeypatch):
    monkeypatch.setattr(
        grammars, "_LIMITS", grammars.LLParserLimits(max_lexer_states=40, verbose_errors=False)
    )
    bench = Bench(runner=runner, kv_blocks=128)
    bench.submit(1, PROMPT, 200, sampling=SamplingParams(steering=Steering(grammar="start: /[a-z]{150}/")))
    bench.submit(2, PROMPT, 200)
    bench.finish()
    assert "states" in bench.samples(1)[-1].failure and len(bench.samples(2)) == 200 and bench.is_clean


@pytest.mark.parametrize("chunk", [7, 16, 512])
def test_prompt_logprobs_at_full_context_cold_warm_and_resumed(tiny_runner, tiny_oracle, chunk):
    prompt = [(7 * at * at + at) % 259 for at in range(511)]
    bench = Bench(runner=tiny_runner, kv_blocks=128, max_batch_prefill_tokens=chunk)

    def scores(id, **more):
        bench.submit(id, prompt, prompt_logprobs=2, **more)
        found: list[PromptScores] = []
        while plan := bench.policy.plan(0):
            step = tiny_runner.launch(plan)
            found += step.prompt_scores()
            bench.policy.commit(step.samples(), 0.01, 0)
        return found[0].position, [sample for each in found for sample in each.samples]

    start, cold = scores(1)
    assert (start, [each.token_id for each in cold]) == (1, prompt[1:]) and len(cold[0].top_token_ids) == 2
    assert [each.logprob for each in cold] == pytest.approx(tiny_oracle.logprobs(prompt), abs=1e-3)
    assert scores(2) == (1, cold)
    assert scores(3, scored_tokens=304) == (289, cold[288:])


def test_scoring_a_chunk_needs_no_memory_for_all_its_logits(tiny_runner):
    (chunk,) = profiling.synthetic_plan([(0, 512)], tiny_runner.cache)
    plain = profiling.peak_bytes(lambda: tiny_runner.run([chunk]), torch.device("cpu"))
    chunk.scoring = Scoring(tuple(chunk.token_ids), 1)
    assert profiling.peak_bytes(lambda: tiny_runner.run([chunk]), torch.device("cpu")) < plain + 512 * 259
