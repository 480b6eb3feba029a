"""Tiny models through the Triton kernels: eager, in graphs, and with steps launched ahead."""

import os
import random
import re

import pytest
import torch

from cluster.protocol.messages import Submit
from engine.execution.profiling import synthetic_plan
from engine.kernels.checks import failed_checks
from engine.models.spec import LoraLimits
from engine.scheduling.request import SamplingParams
from tests.support.adapters import install, save_adapter
from tests.support.architectures import save_shrunk
from tests.support.emulated_gpu.trace import details
from tests.support.graphs import with_graphs
from tests.support.images import VisionOracle, chat_request, message, picture, save_seeing
from tests.support.models import GEMMA, MOE, Oracle, save_tiny, save_with_draft
from tests.support.policy import Bench, draft_limits
from tests.support.quantized import FORMATS, SIZES, quantize_folder
from twinpool.serving.model import describe_model
from twinpool.settings.declaration import Settings

WITH_LOGPROBS = SamplingParams(logprobs=0)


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
    runner = with_graphs(load(save_tiny(tmp_path, **config)), 3, max_tokens=16)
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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_draft_models_tokens_are_checked_in_a_graph(load, tmp_path):
    main, draft = save_with_draft(tmp_path, layers=2)
    runners = {
        "runner": with_graphs(load(main), 1, max_tokens=16),
        "draft_runner": with_graphs(load(draft), 1),
    }
    bench = Bench(**runners, kv_blocks=32, speculative_tokens=3, draft=draft_limits(259, kv_blocks=32))
    bench.submit(1, range(14), 7, sampling=WITH_LOGPROBS)
    bench.finish_overlapped()
    assert bench.policy.scheduler.accepted_draft_tokens
    Oracle(main).check_samples(range(14), bench.samples(1))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("config", [GEMMA, MOE], ids=["gemma3", "qwen3_moe"])
def test_families_with_operators_of_torchs_own_match_transformers(load, tmp_path, config):
    runner = load(save_tiny(tmp_path, **config))
    bench = Bench(runner=with_graphs(runner, 1), kv_blocks=32)
    bench.submit(1, range(36), 3, sampling=WITH_LOGPROBS)
    bench.finish_overlapped()
    Oracle(tmp_path).check_samples(range(36), bench.samples(1))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("name", "has_graphs"),
    [
        ("gpt-oss", True),
        ("DeepSeek V3", True),
        ("Qwen3.5", False),
        ("DeepSeek V3.2", False),
        ("DeepSeek V4", False),
    ],
)
def test_each_kind_of_kv_matches_transformers(load, tmp_path, trace, name, has_graphs):
    runner = load(save_shrunk(tmp_path, name), blocks=256)
    assert runner.model.supports_graphs == has_graphs
    bench = Bench(
        runner=with_graphs(runner, 1) if has_graphs else runner, kv_blocks=256, max_batch_prefill_tokens=20
    )
    bench.submit(1, range(30), 3, sampling=WITH_LOGPROBS)
    trace.take()
    bench.finish_overlapped()
    assert not details(trace.take(), "pageable copy")
    Oracle(tmp_path).check_samples(range(30), bench.samples(1))


ALL_SHAPES = os.environ.get("TWINPOOL_TEST_ALL_SHAPES")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", FORMATS if ALL_SHAPES else ["gptq in activation order", "nvfp4"])
def test_quantised_checkpoints_match_transformers(load, tmp_path, name):
    experts = {"moe_intermediate_size": 32, "num_experts": 3}
    twin = save_tiny(tmp_path / "model", **SIZES | MOE | experts)
    bench = Bench(runner=with_graphs(load(quantize_folder(twin, name)), 1), kv_blocks=32)
    bench.submit(1, range(20), 2, sampling=WITH_LOGPROBS)
    bench.finish_overlapped()
    Oracle(twin).check_samples(range(20), bench.samples(1))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_adapters_that_come_after_the_graphs_match_peft(load, tiny_folder, tiny_oracle, tmp_path, trace):
    runner = with_graphs(load(tiny_folder, lora=LoraLimits(2, 8)), 3)
    oracles = [tiny_oracle, *(save_adapter(tmp_path / str(slot), tiny_folder, slot) for slot in (1, 2))]
    bench = Bench(runner=runner, kv_blocks=32)
    trace.take()
    for slot in (1, 2):
        install(runner.model, tmp_path / str(slot), slot)
    assert not details(trace.take(), "wait", "pageable copy", "load")
    for slot in (2, 0, 1):
        bench.submit(slot + 1, range(9), 3, sampling=WITH_LOGPROBS, adapter_slot=slot)
    bench.finish_overlapped()
    for slot, oracle in enumerate(oracles):
        oracle.check_samples(range(9), bench.samples(slot + 1))


def test_16_bits_stay_close(load, tiny_folder, tiny_oracle, dtype):
    bench = Bench(runner=load(tiny_folder, dtype), kv_blocks=32)
    bench.submit(1, range(40), 1, sampling=WITH_LOGPROBS)
    bench.finish()
    tiny_oracle.check_samples(
        range(40), bench.samples(1), tolerance=0.15 if dtype == torch.bfloat16 else 0.03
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


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("quantization", "changes"), [("none", {}), ("fp8", {"fp8_kv": True, "lora": LoraLimits(2, 8)})]
)
def test_after_start_up_no_launch_waits_copies_pageable_memory_or_loads_a_kernel(
    load, tiny_folder, trace, quantization, changes
):
    runner = with_graphs(load(tiny_folder, torch.bfloat16, quantization, **changes), 2, max_tokens=16)
    runner.cache.storage.zero_()
    assert not failed_checks(runner.model.kernels, runner.model.spec, torch.bfloat16)
    sampling = SamplingParams(temperature=1, top_p=0.9, top_k=5, min_p=0.01, logprobs=2)
    shapes = [[(9, 1)], [(9, 1), (3, 5)], [(9, 1)] * 3, [(0, 17)], [(9, 1), (16, 65)]]
    trace.take()
    steps = [runner.launch(synthetic_plan(shape, runner.cache, sampling)) for shape in shapes]
    seen = trace.take()
    assert not details(seen, "wait", "pageable copy")
    # torch's own kernels load on first use in this process, which has no links. Triton's start with "_".
    assert not [name for name in details(seen, "load") if re.fullmatch("_[a-z_]+", name)]
    assert len(details(seen, "graph")) == 2
    assert [len(step.samples()) for step in steps] == [1, 2, 3, 1, 2]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", ["Qwen3-VL", "Gemma 3"])
def test_an_image_is_read_eagerly_and_its_answer_written_in_graphs(load, tmp_path, family):
    model, messages = (
        describe_model(Settings(model=str(save_seeing(tmp_path, family)))),
        [message(picture(1), "A")],
    )
    runner = load(tmp_path, blocks=64, vision=model.spec.vision)
    assert runner.model.encoder.flop_s() > 0
    bench = Bench(runner=with_graphs(runner, 1), kv_blocks=64, max_batch_prefill_tokens=40)
    bench.handle(Submit(request := chat_request(model, messages, max_tokens=3)))
    bench.finish_overlapped()
    VisionOracle(tmp_path).check_samples(messages, request, bench.samples(0))
