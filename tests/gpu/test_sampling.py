"""The Triton sampler against the reference. `TWINPOOL_TEST_SEEDS` asks for more random rows."""

import math
import os
import random
import re
from collections import Counter

import pytest
import torch

from engine.execution.profiling import peak_bytes
from engine.platforms.device import to_device
from engine.sampling import masks
from engine.sampling.grammars import Grammars
from engine.sampling.reference import ReferenceSampler
from engine.scheduling.plan import PENDING, Chunk, sampling_chunks
from engine.scheduling.request import LogitsProcessing, Request, SamplingParams
from engine.scheduling.sequence import Sequence
from tests.support.emulated_gpu.trace import details
from tests.support.policy import Bench
from twinpool.serving.options import Options

CPU = torch.device("cpu")
TINY = 259  # The tiny model's vocabulary: three groups of tokens, the last of them partial.
WIDE = 20_000  # Several tiles for each kernel, and several turns of a probe's loop.
RANDOM_ROWS = int(os.environ.get("TWINPOOL_TEST_SEEDS", 12))


@pytest.fixture
def new_sampler(device):
    from engine.sampling.device.sampler import TritonSampler

    return lambda vocab_size=TINY, **more: TritonSampler(device, vocab_size, **more)


def chunks_for(params, prompt=(3,), output=(), stop_token_ids=()):
    chunks = []
    for row, each in enumerate(params):
        sequence = Sequence(Request(prompt, 99, each, stop_token_ids, output=output))
        history = sequence if each.logits_processing else None
        chunks.append(Chunk(row, sequence.tokens[-1:], len(sequence.tokens) - 1, [[]], each, history=history))
    return chunks


def tokens_of(sampled):
    return [sample.token_id for sample in sampled.samples()]


@pytest.fixture
def both(new_sampler, device):
    """The tokens of the kernels, and those of the reference."""

    def sample(logits, params, **more):
        chunks = chunks_for(params, **more)
        actual = new_sampler(logits.shape[1]).sample(logits.to(device), chunks)
        return tokens_of(actual), tokens_of(ReferenceSampler().sample(logits, chunks))

    return sample


def test_frequencies_match_the_references_and_the_definition(both):
    trials, chances = 120, {7: 0.4, 127: 0.25, 128: 0.15, 258: 0.1, 200: 0.06, 0: 0.04}
    logits = torch.full((trials, TINY), -math.inf, dtype=torch.float16)
    for token_id, chance in chances.items():
        logits[:, token_id] = math.log(chance)
    actual, expected = both(logits, [SamplingParams(1.0, top_p=0.85, seed=seed) for seed in range(trials)])
    assert actual == expected
    frequencies = {token_id: count / trials for token_id, count in Counter(actual).items()}
    assert frequencies == pytest.approx({each: chances[each] / 0.9 for each in (7, 127, 128, 258)}, abs=0.07)


def random_params(coin):
    biased = coin.sample(range(WIDE), coin.choice([0, 3, 600]))
    processing = LogitsProcessing(
        presence_penalty=coin.choice([0, 1.5, -2]),
        frequency_penalty=coin.choice([0, 0.5]),
        repetition_penalty=coin.choice([1, 1.3, 0.5]),
        biased_token_ids=tuple(biased),
        biases=tuple(coin.uniform(-9, 9) for _ in biased),
        min_tokens=coin.choice([0, 999]),
    )
    return SamplingParams(
        temperature=coin.choice([0, 0.3, 1, 1, 2]),
        top_k=coin.choice([0, 0, 5, 50, 9000]),
        top_p=coin.choice([1, 0.99, 0.9, 0.5]),
        min_p=coin.choice([0, 0, 0.02]),
        seed=coin.getrandbits(63),
        logits_processing=coin.choice([None, processing]),
    )


def test_random_rows_get_the_references_tokens_in_any_batch(both):
    coin, generator = random.Random(0), torch.Generator().manual_seed(0)
    params = [random_params(coin) for _ in range(RANDOM_ROWS)]
    spreads = torch.tensor([coin.choice([1, 4]) for _ in params])[:, None]
    logits = (torch.randn(WIDE, generator=generator) * spreads).half()
    likeliest = logits[0].topk(60).indices.tolist()
    history = {"prompt": tuple(likeliest[::2]), "output": tuple(likeliest[::3] + likeliest[::6])}
    actual, expected = both(logits, params, stop_token_ids=tuple(likeliest[1::5]), **history)
    # Rounding moves a flat row's boundaries by about a thousandth of a token.
    assert sum(a != b for a, b in zip(actual, expected, strict=True)) <= RANDOM_ROWS // 200
    alone, _ = both(logits[5:6], params[5:6], stop_token_ids=tuple(likeliest[1::5]), **history)
    assert alone == actual[5:6]


@pytest.mark.parametrize(
    ("params", "kept"),
    [
        ({"top_k": 2}, {5, 130, 131, 258}),  # Three tokens tie for second place.
        ({"top_k": 2, "top_p": 0.6}, {5}),  # Of exactly two tokens' weight, the first has 62%.
        ({"top_p": 0.4}, {5, 130, 131, 258}),
        ({"min_p": 1.0}, {5}),
        ({"top_p": 0.0}, {5}),
        ({"top_k": 1, "temperature": 100.0}, {5}),
        ({"temperature": 2e-5}, {5}),
        ({"temperature": 1e-40}, {5}),
        ({"top_k": 2**31 - 1, "top_p": 1 - 1e-7}, {5, 9, 130, 131, 258}),
        ({"top_k": 100}, {5, 9, 130, 131, 258}),  # More than are allowed.
    ],
    ids=str,
)
def test_ties_and_extreme_parameters(both, monkeypatch, params, kept):
    """The random numbers reach both ends of their range, and fall once in each token's share."""
    logits = torch.full((TINY,), -math.inf, dtype=torch.float16)
    logits[[5, 9, 130, 131, 258]] = torch.tensor([1, 0, 0.5, 0.5, 0.5]).half()
    numbers = [0, 0.4, 0.55, 0.75, 1 - 2**-53] if len(kept) > 1 else [0, 1 - 2**-53]
    for module in ("reference", "device.sampler"):
        fixed = torch.tensor(numbers, dtype=torch.float64).numpy()
        monkeypatch.setattr(f"engine.sampling.{module}.uniforms", lambda *_, fixed=fixed: fixed)
    sampling = SamplingParams(**{"temperature": 1.0} | params)
    actual, expected = both(logits.repeat(len(numbers), 1), [sampling] * len(numbers))
    assert actual == expected and set(actual) == kept


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_with_no_distribution_gets_what_argmax_gives(both, temperature):
    logits = torch.zeros(5, TINY, dtype=torch.float16)
    logits[0] = -math.inf
    logits[1] = math.nan
    logits[2, [3, 140, 150]] = torch.tensor([math.inf, math.nan, math.nan]).half()
    logits[3, 258] = math.inf
    params = [SamplingParams(temperature, top_k=3, top_p=0.5)] * 4 + [SamplingParams(1.0)]
    assert both(logits, params)[0][:4] == logits[:4].argmax(1).tolist() == [0, 0, 140, 258]


def test_logprobs_stay_the_models_own(new_sampler, device):
    logits = torch.randn(1, TINY, generator=torch.Generator().manual_seed(0)).half()
    processing = LogitsProcessing(biased_token_ids=(9,), biases=(100.0,))
    chunks = chunks_for([SamplingParams(0.5, logprobs=1, logits_processing=processing)])
    (sample,) = new_sampler().sample(logits.to(device), chunks).samples()
    assert sample.token_id == 9 and sample.top_token_ids == (int(logits.argmax()),)
    assert sample.logprob == pytest.approx(float(logits.float().log_softmax(1)[0, 9]))


def test_the_device_has_room_for_as_many_biases_as_a_request_may_have(both):
    from engine.kernels.cuda.sampling.layout import MAX_BIASES

    most = MAX_BIASES.value
    with pytest.raises(ValueError, match=f"at most {most} items"):
        Options(logit_bias=dict.fromkeys(map(str, range(most + 1)), 1.0))
    processing = LogitsProcessing(biased_token_ids=tuple(range(most)), biases=(*[1.0] * (most - 1), 2.0))
    logits = torch.zeros(1, WIDE, dtype=torch.float16)
    assert both(logits, [SamplingParams(logits_processing=processing)]) == ([most - 1], [most - 1])


def test_the_start_up_check_catches_a_wrong_kernel(device, monkeypatch):
    from engine.sampling.device import sampler
    from engine.sampling.device.checks import check_sampler

    check_sampler(device, TINY, torch.float16)
    monkeypatch.setattr(sampler, "has_penalties", lambda processing: False)  # It misses a pending token.
    with pytest.raises(ArithmeticError, match="where the reference chose"):
        check_sampler(device, TINY, torch.float16)


# The state on the device, under a real scheduler.

PENALIZED = SamplingParams(0.5, seed=4, logits_processing=LogitsProcessing(0.9, 0.7, 1.5, (45,), (1.0,), 6))
PROMPT = [41, 42, 42, 50] * 3 + [7]


class Runner:
    """A real sampler after a model that favours a few tokens, so that any miscount changes a later one."""

    def __init__(self, sampler, device):
        self.sampler, self._device = sampler, device
        self._logits = torch.full((TINY,), -9.0, dtype=torch.float16)
        self._logits[[1, *range(40, 46)]] = torch.linspace(3, 2, 7).half()

    def launch(self, plan, previous=None):
        chunks = sampling_chunks(plan)
        logits = to_device(self._logits.repeat(len(chunks), 1), torch.float16, self._device)
        return self.sampler.sample(logits, chunks, previous)

    def run(self, plan):
        return self.launch(plan).samples()


def generate(runner, requests, overlapped=True, **limits):
    bench = Bench(runner=runner, **limits)
    for id, more in enumerate(requests, 1):
        bench.submit(id, **{"prompt": PROMPT, "max_tokens": 8, "sampling": PENALIZED} | more)
    bench.finish_overlapped() if overlapped else bench.finish()
    assert bench.is_clean
    return [[sample.token_id for sample in bench.samples(id)] for id in range(1, len(requests) + 1)]


def reference(requests, grammars=None):
    return generate(Runner(ReferenceSampler(grammars), CPU), requests, overlapped=False)


def test_a_slot_forgets_its_last_request_and_a_resumed_one_is_counted_anew(new_sampler, device):
    (whole,) = reference([{}])
    requests = [
        {"stop_token_ids": (1, 43, 44)},
        {"sampling": SamplingParams(1.0, top_k=3), "max_tokens": 2},
        {"output": tuple(whole[:5])},
        {"sampling": SamplingParams(logits_processing=LogitsProcessing(1.0)), "max_tokens": 4},
    ]
    actual = generate(Runner(new_sampler(max_num_seqs=1), device), requests, max_num_seqs=1)
    assert actual == reference(requests) and actual[2] == whole[5:]
    assert not {1, 43, 44} & set(actual[0][:6])


def test_a_preempted_request_keeps_its_penalties(new_sampler, device):
    runner, admissions = Runner(new_sampler(), device), set()
    launch = runner.launch
    runner.launch = lambda plan, *more: admissions.update(c.admission for c in plan) or launch(plan, *more)
    requests = [{}, {"prompt": PROMPT[::-1]}]
    assert generate(runner, requests, kv_blocks=3) == reference(requests)
    assert len(admissions) > len(requests)


def test_rejected_drafts_leave_no_trace(new_sampler, device):
    def chunk(position, sampling, drafts=0):
        return Chunk(1, [40] * (1 + drafts), position, [[]], sampling, 1, 1, draft_tokens=drafts)

    sampling = SamplingParams(1.0, top_p=0.9, seed=1)
    drafted = [chunk(3, sampling, drafts=2)]
    runner = Runner(new_sampler(), device)
    first, again = runner.run(drafted), runner.run([chunk(4, sampling)])
    assert first == Runner(ReferenceSampler(), CPU).run(drafted) and again == first[1:2]


def test_penalties_count_the_draft_tokens_before_each_row(new_sampler, device):
    sequence = Sequence(Request(tuple(PROMPT), 9, PENALIZED))
    chunk = Chunk(1, [7, 40, 40, 41], len(PROMPT) - 1, [[]], PENALIZED, history=sequence, draft_tokens=3)
    expected = []
    for count in range(4):
        longer = Sequence(Request(tuple(PROMPT), 9, PENALIZED, output=(40, 40, 41)[:count]))
        alone = Chunk(1, longer.tokens[-1:], len(longer.tokens) - 1, [[]], PENALIZED, history=longer)
        expected += Runner(ReferenceSampler(), CPU).run([alone])
    assert len({each.token_id for each in expected}) > 1
    assert Runner(new_sampler(), device).run([chunk]) == expected
    assert Runner(ReferenceSampler(), CPU).run([chunk]) == expected


@pytest.mark.parametrize("failing_copy", [2, 5, 9, 14])
def test_a_step_that_ran_out_of_memory_can_be_rolled_back(new_sampler, device, monkeypatch, failing_copy):
    copies = iter(range(999))

    def copy_or_fail(*arguments):
        if next(copies) == failing_copy:
            raise MemoryError
        return to_device(*arguments)

    bench = Bench(runner=Runner(new_sampler(), device))
    for module in ("state", "sampler"):
        monkeypatch.setattr(f"engine.sampling.device.{module}.to_device", copy_or_fail)
    bench.submit(1, PROMPT, 5, sampling=PENALIZED)
    with pytest.raises(MemoryError):
        bench.finish()
    bench.policy.scheduler.roll_back()
    bench.finish()
    assert [[sample.token_id for sample in bench.samples(1)]] == reference([{"max_tokens": 5}])


def test_late_masks_change_no_token(new_sampler, device, tiny_folder, monkeypatch):
    grammars = Grammars(tiny_folder, TINY, (1,))
    processing = LogitsProcessing(4.0, 1.0, grammar="start: /([F-K][a-c]){30}/")
    requests = [{"max_tokens": 3}, {"sampling": SamplingParams(1.0, logits_processing=processing)}]
    expected, coin, mask = reference(requests, grammars), random.Random(0), masks.Cursor.mask_after
    sampler = new_sampler(grammars=grammars)
    sampler.expect(Request((), 1, requests[1]["sampling"]))
    monkeypatch.setattr(masks.Cursor, "mask_after", lambda *own: mask(*own) if coin.random() < 0.7 else None)
    assert generate(Runner(sampler, device), requests) == expected


@pytest.mark.emulated
def test_after_its_check_the_sampler_never_waits_or_loads_a_kernel(new_sampler, device, trace):
    from engine.sampling.device.checks import check_sampler

    check_sampler(device, TINY, torch.float16)
    runner = Runner(new_sampler(max_num_seqs=3), device)
    chunks = chunks_for([SamplingParams(1.0, top_p=0.9), PENALIZED, SamplingParams()], output=(40,))
    trace.take()
    previous = runner.launch(chunks)
    chunks[1].token_ids, chunks[1].position = [PENDING], 2
    sampled = runner.launch(chunks, previous)
    seen = trace.take()
    assert not details(seen, "wait", "pageable copy")
    assert not [name for name in details(seen, "load") if re.fullmatch("_[a-z_]+", name)]
    assert len(sampled.samples()) == 3

    logits = torch.zeros(1, TINY, dtype=torch.float16, device=device)
    trace.take()
    runner.sampler.sample(logits, chunks[:1])
    assert len(details(trace.take(), "kernel", "copy")) == 4  # Tasks in, two kernels and the tokens out.


@pytest.mark.emulated
def test_the_reference_never_waits_without_a_logits_processor(device, trace):
    params = [SamplingParams(), SamplingParams(1.0, 5, 0.9, logprobs=2), SamplingParams(0.5)]
    trace.take()
    sampled = Runner(ReferenceSampler(), device).launch(chunks_for(params))
    assert not details(trace.take(), "wait", "pageable copy") and len(sampled.samples()) == 3


def test_state_bytes_covers_what_logits_processors_add(new_sampler, device):
    logits = torch.zeros(2, WIDE, dtype=torch.float16, device=device)

    def peak(sampling):
        return peak_bytes(lambda: new_sampler(WIDE).sample(logits, chunks_for([sampling] * 2)), device)

    processing = LogitsProcessing(1.0, biased_token_ids=(1,), biases=(1.0,))
    added = peak(SamplingParams(1.0, logits_processing=processing)) - peak(SamplingParams(1.0))
    assert added <= new_sampler(WIDE).state_bytes(2) < 1.3 * added
