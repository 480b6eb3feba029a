import re
from dataclasses import fields, replace

import pytest

from cluster.protocol.worker_config import EngineConfig
from cluster.worker.limits import Derivation
from engine.errors import SetupError
from engine.execution.memory import MemoryBudget
from engine.models.spec import ModelSpec, States
from engine.scheduling.cost import CostModel
from tests.support.policy import COST

GIB, BLOCK = 1 << 30, 1 << 20
SPEC = ModelSpec("llama", "bfloat16", 1, 1, 1, 1, 1, 1, 0.0, False, 8192, (None,), ())
GPU_COST = CostModel(0.006, 1e-5, 3e-5, 5e-8, 1e-9)


def derive(
    gpu_gib=None, role="colocated", memory_gib=None, spec=SPEC, cost=None, agreed=False, **engine_config
):
    """Weights take 2 GiB, everything else 1 GiB, and each prompt token in a step 128 KiB."""
    derivation = Derivation(
        EngineConfig(**engine_config), spec, role, gpu_gib and gpu_gib * GIB, context_is_agreed=agreed
    )
    derivation.graph_limits(possible=bool(gpu_gib))
    step = derivation.step_limits(cost or (GPU_COST if gpu_gib else COST))
    total, activations = int((memory_gib or gpu_gib or 16) * GIB), step.max_batch_prefill_tokens << 17
    memory = MemoryBudget(
        total,
        2 * GIB,
        GIB,
        activations,
        0,
        0,
        derivation.utilization(),
        engine_config.get("mem_fraction_static"),
    )
    return derivation.worker_limits(step, memory, BLOCK), derivation


@pytest.mark.parametrize(
    ("gib", "role", "ceiling"),
    [
        (16, "prefill", 2048),
        (48, "prefill", 4096),
        (80, "prefill", 8192),
        (80, "colocated", 2048),
        (None, "prefill", 384),
    ],
)
def test_the_prefill_ceiling_follows_the_device(gib, role, ceiling):
    limits, _ = derive(gib, role)
    assert limits.step.max_batch_prefill_tokens == ceiling
    assert limits.step.max_num_batched_tokens == ceiling + limits.pool.max_num_seqs


def test_a_given_token_budget_is_used_whole_and_bounds_the_sequences():
    assert derive(80, max_num_batched_tokens=16384)[0].step.max_batch_prefill_tokens == 16384
    assert derive(80, max_num_batched_tokens=32)[0].pool.max_num_seqs == 32
    assert (
        derive(80, max_num_batched_tokens=512, max_batch_prefill_tokens=9000)[0].step.max_batch_prefill_tokens
        == 512
    )


def test_chunking_off_holds_the_longest_prompt_and_a_margin():
    step = derive(max_batch_prefill_tokens=-1, max_input_tokens=1000)[0].step
    assert (step.chunking, step.max_batch_prefill_tokens) == (False, 1050)


def test_the_default_target_suits_the_device_and_the_model():
    assert derive(80)[0].step.itl_slo_ms == 50
    assert derive()[0].step.itl_slo_ms == 250
    assert derive(cost=CostModel(0.5, 0, 0, 0, 0))[0].step.itl_slo_ms == 1500


def test_the_pool_is_what_is_left_so_a_larger_ceiling_shrinks_it():
    assert derive(80)[0].pool.kv_blocks == (72 - 3) * 1024 - 256
    assert derive(80, "prefill")[0].pool.kv_blocks == (72 - 3) * 1024 - 1024
    assert derive(80, gpu_memory_utilization=0.5)[0].pool.kv_blocks == (40 - 3) * 1024 - 256


def test_the_static_fraction_leaves_activations_out_but_cannot_overdraw():
    assert derive(80, mem_fraction_static=0.5)[0].pool.kv_blocks == (40 - 2) * 1024
    assert derive(80, mem_fraction_static=1)[0].pool.kv_blocks == (80 - 3) * 1024 - 256


def test_a_cpu_pool_is_modest_unless_asked_for_more():
    assert derive()[0].pool.kv_blocks == 2048
    assert derive(max_num_seqs=2)[0].pool.kv_blocks == 2 * 8192 // 16
    assert derive(spec=replace(SPEC, context_length=65536))[0].pool.kv_blocks == 4096
    assert derive(gpu_memory_utilization=0.9)[0].pool.kv_blocks > 11_000


def test_an_unset_length_shrinks_to_the_pool_unless_a_window_makes_it_fit():
    assert derive(max_batch_total_tokens=1000)[1].max_model_len == 1008
    assert derive(max_batch_total_tokens=1008, max_model_len=1008)[1].max_model_len == 1008
    assert (
        derive(max_batch_total_tokens=1000, spec=replace(SPEC, layer_windows=(100,)))[1].max_model_len == 8192
    )


@pytest.mark.parametrize("engine_config", [{}, {"mem_fraction_static": 0.8}, {"max_input_tokens": 1000}])
def test_a_replacement_with_slightly_less_memory_holds_the_context_that_was_shrunk_to_the_pool(engine_config):
    engine_config = engine_config | {"spec": replace(SPEC, context_length=1 << 20)}
    first, derivation = derive(8, **engine_config)
    engine_config |= {"agreed": True, "max_model_len": derivation.max_model_len}
    assert derivation.max_model_len == 16 * first.pool.kv_blocks
    second, derivation = derive(8, memory_gib=8 - 2 / 1024, **engine_config)
    assert (second.pool, derivation.max_model_len) == (first.pool, engine_config["max_model_len"])
    with pytest.raises(SetupError, match=r"^the running cluster's context of \d+ tokens needs") as error:
        derive(8, memory_gib=7, **engine_config)
    assert "--" not in str(error.value)


def test_a_reserved_window_does_not_share_blocks():
    assert not derive(kv_admission="reserve", spec=replace(SPEC, layer_windows=(100,)))[0].pool.prefix_caching


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (
            {"max_batch_total_tokens": 1008, "max_model_len": 1009},
            "--max-model-len 1009 does not fit in a KV pool of 1008",
        ),
        ({"max_batch_total_tokens": 1008, "max_input_tokens": 1008}, "--max-input-tokens 1008 does not fit"),
        ({"max_batch_total_tokens": 10**6}, r"needs 62,500.0 MiB .*weights 2,048"),
        ({"memory_gib": 3}, "smallest pool needs"),
        ({"max_batch_prefill_tokens": -1, "max_num_batched_tokens": 100}, "a whole prompt, 8241 tokens"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_numbers(arguments, cause):
    with pytest.raises(SetupError, match=cause):
        derive(**arguments)


def test_graphs_cover_the_steps_that_can_occur():
    def graphs(role="colocated", possible=True, has_links=False, stages=1, **engine_config):
        derivation = Derivation(EngineConfig(**engine_config), SPEC, role, 80 * GIB, stages)
        return derivation.graph_limits(possible, has_links)

    assert graphs().max_batch_size == graphs(max_num_seqs=512).max_batch_size == 256
    assert graphs(max_num_seqs=20).max_batch_size == 20
    assert graphs(cuda_graph_max_bs=4).max_batch_size == 4
    assert graphs(enforce_eager=True) is graphs(possible=False) is graphs(cuda_graph_max_bs=0) is None
    assert graphs(stages=2) == graphs()
    assert graphs().max_tokens == 1024
    assert graphs(max_batch_prefill_tokens=64, max_num_seqs=8).max_tokens == 72
    assert graphs("decode").decode_sizes() and not graphs("decode").chunk_sizes()
    assert graphs("prefill").chunk_sizes() and not graphs("prefill").decode_sizes()
    assert (graphs().layer_groups, graphs(has_links=True).layer_groups) == (1, 8)


def test_every_limit_is_logged_with_its_origin():
    limits, derivation = derive(80, max_num_seqs=7, mem_fraction_static=0.8)
    derivation.tier_limits(limits, block_bytes=1 << 20, ranks=1, host_bytes=64 << 30)
    text = "\n".join(derivation.lines())
    for name in {each.name for each in fields(EngineConfig)} - {
        "dtype",
        "quantization",
        "cpu_threads",
        "load_format",
    }:
        assert re.search(
            rf"^--{name.replace('_', '-')} +\S+  (given|default|derived: .+|measured: .+)$", text, re.M
        )
    assert re.search("--max-num-seqs +7  given", text)
    assert re.search("--long-prefill-token-threshold +327  derived", text)


def test_the_host_tier_is_on_by_default_on_a_gpu_and_stays_within_the_hosts_memory():
    def host_gib(gpu_gib, **given):
        limits, derivation = derive(gpu_gib, **given)
        tiers = derivation.tier_limits(limits, block_bytes=1 << 20, ranks=2, host_bytes=16 << 30)
        return 2 * tiers.host_blocks / 1024 if tiers else 0

    assert (host_gib(80), host_gib(80, kv_offload_gib=3), host_gib(80, kv_offload_gib=0)) == (16, 3, 0)
    assert (host_gib(None), host_gib(80, enable_prefix_caching=False)) == (0, 0)
    assert 0 < host_gib(None, kv_disk_path="kv") <= 4
    with pytest.raises(SetupError, match=r"--kv-offload-gib 30 is over this worker's 28\.8 GiB"):
        host_gib(80, kv_offload_gib=30)


def test_a_model_with_states_refuses_draft_tokens():
    spec = replace(SPEC, layer_windows=(None, None), states=States((1,), values=64, kv_heads=1))
    assert derive(spec=spec)[0].pool.state_groups == 1
    with pytest.raises(SetupError, match="cannot go back"):
        derive(spec=spec, speculative_tokens=2)
