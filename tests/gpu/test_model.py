"""Tiny models through the Triton kernels: eager, in graphs, and with steps launched ahead."""

import dataclasses
import random

import pytest
import torch

from engine.graphs import CudaCapture, DecodeGraphs, bucket_sizes
from engine.profiling import synthetic_plan
from engine.scheduling.request import SamplingParams
from tests.support.models import Oracle, load_runner, save_tiny
from tests.support.policy import Bench

WITH_LOGPROBS = SamplingParams(logprobs=0)


@pytest.fixture
def load(device, monkeypatch):
    from engine.kernels.cuda import attention
    from engine.kernels.cuda.kernels import TritonKernels

    monkeypatch.setattr(attention, "PROGRAMS_TO_FILL", 4)  # The interpreter runs programs one by one.
    return lambda folder, dtype=torch.float32: load_runner(folder, 32, dtype, TritonKernels(device, dtype))


def with_graphs(runner, largest):
    """Without a GPU, a replay runs the captured work again: like a graph, it sees only the buffers."""
    capture = CudaCapture() if runner.cache.storage.is_cuda else lambda work: work
    return dataclasses.replace(runner, graphs=DecodeGraphs(runner.model, runner.cache, largest, 128, capture))


@pytest.mark.parametrize(
    "config",
    [
        {"attention_bias": True},
        {"family": "mistral", "sliding_window": 20},
        {"family": "qwen3", "head_dim": 64},
    ],
    ids=["llama", "mistral", "qwen3"],
)
def test_a_tiny_model_matches_transformers_with_graphs_and_overlap(load, tmp_path, config):
    runner = with_graphs(load(save_tiny(tmp_path, **config)), 4)
    bench = Bench(
        runner=runner,
        kv_blocks=32,
        max_batch_prefill_tokens=27,
        sliding_window=runner.model.spec.sliding_window,
    )
    prompts = {id: random.Random(id).choices(range(259), k=length) for id, length in enumerate([1, 14, 45])}
    for id, prompt in prompts.items():
        bench.submit(id, prompt, 5, sampling=WITH_LOGPROBS)
    assert bench.finish_overlapped() > 3 and bench.is_clean
    oracle = Oracle(tmp_path)
    for id, prompt in prompts.items():
        assert len(bench.samples(id)) == 5
        oracle.check_samples(prompt, bench.samples(id))


def test_16_bits_stay_close(load, tiny_folder, tiny_oracle, dtype):
    bench = Bench(runner=load(tiny_folder, dtype), kv_blocks=32)
    bench.submit(1, range(40), 1, sampling=WITH_LOGPROBS)
    bench.finish()
    tiny_oracle.check_samples(
        range(40), bench.samples(1), tolerance=0.15 if dtype == torch.bfloat16 else 0.03
    )


def test_graphs_match_eager_and_padding_touches_no_sequence(load, tiny_folder):
    eager = load(tiny_folder)
    eager.cache.storage.normal_()
    before = eager.cache.storage.clone()
    graphed = with_graphs(eager, 8)
    # Larger steps come first, so that the smaller ones find their rows still in the buffers.
    for lengths in ([70, 3, 16, 15, 31, 32, 0, 9], [5, 47, 16, 0, 33], [40, 2, 17], [20]):
        plan, results = (
            synthetic_plan([(length, 1) for length in lengths], eager.cache, SamplingParams(logprobs=3)),
            [],
        )
        assert graphed.graphs.covers(plan)
        for runner in (eager, graphed):
            runner.cache.storage.copy_(before)
            results.append((runner.run(plan), runner.cache.storage[:, :, : runner.cache.spare_block].clone()))
        (expected, expected_kv), (samples, kv) = results
        torch.testing.assert_close(kv, expected_kv, atol=1e-4, rtol=0)
        assert [each.top_token_ids for each in samples] == [each.top_token_ids for each in expected]
        assert [each.logprob for each in samples] == pytest.approx(
            [each.logprob for each in expected], abs=1e-4
        )


def test_other_steps_run_eagerly(load, tiny_folder):
    runner = with_graphs(load(tiny_folder), 2)
    for shape in ([(0, 1)] * 3, [(0, 1), (0, 2)], [(128, 1)]):
        assert not runner.graphs.covers(synthetic_plan(shape, runner.cache))
    assert not runner.graphs.covers(synthetic_plan([(0, 1)], runner.cache, sampling=None))
    assert (bucket_sizes(1), bucket_sizes(20), bucket_sizes(256)[-2:]) == (
        [1],
        [1, 2, 4, 8, 16, 20],
        [240, 256],
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_launching_never_waits_for_the_gpu(load, tiny_folder):
    runner = with_graphs(load(tiny_folder, torch.bfloat16), 4)
    runner.cache.storage.zero_()
    sampling = SamplingParams(temperature=1, top_p=0.9, logprobs=2)
    plans = [synthetic_plan(shape, runner.cache, sampling) for shape in ([(9, 1), (0, 50)], [(9, 1)] * 3)]
    expected = [runner.run(plan) for plan in plans]
    torch.cuda.set_sync_debug_mode("error")
    try:
        steps = [runner.launch(plan) for plan in plans]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [len(step.samples()) for step in steps] == [len(each) for each in expected]
