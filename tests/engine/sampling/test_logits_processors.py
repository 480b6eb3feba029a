"""Penalties, biases, grammars and prompt logprobs, through the real scheduler and runner."""

import dataclasses
import itertools
import random
from collections import Counter

import psutil
import pytest
import tokenizers
import torch

from engine.execution import profiling
from engine.sampling import masks
from engine.sampling.grammars import Grammars
from engine.sampling.reference import ReferenceSampler
from engine.scheduling.plan import PENDING, Scoring
from engine.scheduling.request import LogitsProcessing, PromptScores, SamplingParams
from kvtransfer.protocol import FirstToken, Grant
from tests.support.costly import STUCK_REGEX, ref_chain
from tests.support.models import load_runner, save_tiny
from tests.support.policy import Bench
from tests.support.server import wait_until
from twinpool.serving.options import StructuredOutputs
from twinpool.text.lark import write_grammar

PROMPT = list(range(40, 70))
PENALTIES = LogitsProcessing(0.4, 0.7, 1.5, (9, 45), (2.5, -100.0))
SHAPED = dataclasses.replace(PENALTIES, grammar="start: /([a-f][0-9]){30}/")
STUCK = f"start: /{STUCK_REGEX}/"


@pytest.fixture(scope="module")
def sampler(tiny_folder):
    return ReferenceSampler(Grammars(tiny_folder, 259, (1,)))


@pytest.fixture
def runner(tiny_runner, sampler):
    return dataclasses.replace(tiny_runner, sampler=sampler)


def following(grammar):
    return SamplingParams(logits_processing=LogitsProcessing(grammar=grammar))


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
    assert (
        answer(runner, SamplingParams(logits_processing=PENALTIES))
        == expected
        != answer(runner, SamplingParams())
    )


@pytest.mark.parametrize("logits_processing", [PENALTIES, SHAPED], ids=["penalties", "grammar"])
def test_a_step_planned_ahead_and_a_resume_sample_the_same(runner, logits_processing):
    sampling = SamplingParams(temperature=1, seed=4, logits_processing=logits_processing)
    whole = answer(runner, sampling)
    assert answer(runner, sampling, overlapped=True) == whole
    assert all(answer(runner, sampling, output=whole[:cut]) == whole for cut in (1, 2, 17, 39))
    assert not runner.sampler._processors._adjustments and not runner.sampler._masks._cursors


def test_min_tokens_holds_back_every_stop_token(runner):
    eager = LogitsProcessing(biased_token_ids=(1, 2), biases=(100.0, 90.0), min_tokens=5)
    tokens = answer(runner, SamplingParams(logits_processing=eager), overlapped=True, stop_token_ids=(1, 2))
    assert len(tokens) == 6 and tokens[-1] == 1 and not {1, 2} & set(tokens[:5])


@pytest.mark.parametrize("overlapped", [False, True])
def test_late_masks_change_no_token(runner, monkeypatch, overlapped):
    sampling = SamplingParams(temperature=1, seed=4, logits_processing=SHAPED)
    expected, coin, mask = answer(runner, sampling), random.Random(0), masks.Cursor.mask_after
    monkeypatch.setattr(masks.Cursor, "mask_after", lambda *own: mask(*own) if coin.random() < 0.4 else None)
    assert answer(runner, sampling, overlapped) == expected and PENDING not in expected
    assert answer(runner, sampling, overlapped, output=expected[:9]) == expected


def test_a_prompt_is_handed_off_only_once_its_late_mask_has_come(runner, monkeypatch):
    sampling, tries, mask = following("start: /[x-z]+/"), itertools.count(), masks.Cursor.mask_after
    first = answer(runner, sampling)[0]
    monkeypatch.setattr(masks.Cursor, "mask_after", lambda *own: mask(*own) if next(tries) > 2 else None)
    bench = Bench("prefill", runner)
    bench.submit(1, PROMPT, 40, link_id=7, sampling=sampling)
    bench.handle(Grant(1, 7, (0,)))
    assert len(bench.finish()) > 3
    assert [(each.request_id, each.link_id, each.token_id) for each in bench.sent(FirstToken)] == [
        (1, 7, first)
    ]


@pytest.mark.parametrize(
    ("grammar", "why"),
    [
        ("start: /(1|22|3)[-+]{3}x{100000000}/", "too many expressions"),
        (STUCK, "took over 2 s"),
        (write_grammar(StructuredOutputs.parse({"json": ref_chain(3000)})), "simplify it"),
    ],
    ids=["past llguidance's limits", "stuck", "stack overflow"],
)
def test_a_grammar_that_fails_ends_only_its_own_request(runner, grammar, why):
    bench = Bench(runner=runner, kv_blocks=128)
    bench.submit(1, PROMPT, 200, sampling=following(grammar))
    bench.submit(2, PROMPT, 20, sampling=following("start: /[a-z]{99}/"))
    bench.submit(3, PROMPT, 20)
    bench.finish()
    assert why in bench.samples(1)[-1].failure and bench.is_clean
    assert len(bench.samples(2)) == len(bench.samples(3)) == 20


def test_steps_go_on_beside_a_stuck_mask_and_a_cancel_stops_it(runner):
    others = set(psutil.Process().children(recursive=True))
    bench = Bench(runner=runner, kv_blocks=128)
    bench.submit(1, PROMPT, 200, sampling=following(STUCK))
    while len(bench.samples(1)) < 2:
        bench.step()
    (sandbox,) = set(psutil.Process().children(recursive=True)) - others
    bench.submit(2, PROMPT, 10)
    while len(bench.samples(2)) < 10:
        bench.step()
    assert not bench.tokens(1)[-1].finish_reason and sandbox.is_running()
    runner.sampler.forget(1)
    assert STUCK not in runner.sampler._masks._compiled
    wait_until(lambda: not sandbox.is_running())


@pytest.mark.parametrize("vocab_size", [200, 300], ids=["more tokens", "fewer tokens"])
def test_a_tokenizer_need_not_have_as_many_tokens_as_the_model(tmp_path, vocab_size):
    folder = save_tiny(tmp_path, vocab_size=vocab_size)
    runner = dataclasses.replace(
        load_runner(folder), sampler=ReferenceSampler(Grammars(folder, vocab_size, (1,)))
    )
    sampling = SamplingParams(temperature=5, logits_processing=LogitsProcessing(grammar="start: /[ -~]{30}/"))
    tokens = answer(runner, sampling, stop_token_ids=(1,))
    text = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).decode(tokens)
    assert len(text) == 30 and text.isascii() and tokens[30:] == [1]


def test_a_grammar_that_needs_a_token_which_the_model_lacks_is_refused(tiny_folder):
    with pytest.raises(ValueError, match="the model does not"):
        Grammars(tiny_folder, 50, (1,)).compiled('start: "z"')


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
