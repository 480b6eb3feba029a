import dataclasses
import json

import pytest

from cluster.protocol.messages import StepTimed
from engine.distributed.parallel import Parallel
from engine.errors import SetupError
from engine.models.config import built_in_spec, spec_of
from tests.support.architectures import real_config
from tests.support.planning import sparse_profile
from twinpool.planning.prices.calls import StepCalls
from twinpool.planning.prices.gpus import GPUS, gpu_named
from twinpool.planning.profiles.hardware import estimate_profile

LLAMA = built_in_spec("llama-3.1-8b")
GH200 = "name: GH200\nlike: H200\nmemory_gib: 95\nmemory_gb_per_s: 2400\ntflops: 989\nlink_gb_per_s: 450\n"


def step_ms(profile, shape):
    return 1000 * profile.prices.of(StepTimed.of(shape, 0))


@pytest.mark.parametrize(
    ("shape", "by_the_tables_ms"),
    [
        ([(1023, 1)], 5.9),
        ([(1023, 1)] * 64, 10.1),
        ([(1023, 1)] * 256, 18.8),
        ([(0, 256)], 7.7),
        ([(0, 2048)], 37.4),
        ([(0, 8192)], 187.5),
        ([(1023, 1)] * 128 + [(0, 512)], 18.5),
    ],
)
def test_llamas_operators_take_what_the_h100s_tables_add_up_to(shape, by_the_tables_ms):
    """Those sums took the nearest matrix that the tables have."""
    fitted_ms = 1000 * GPUS["h100"].seconds(StepCalls(LLAMA, Parallel()).of(shape))
    assert fitted_ms == pytest.approx(by_the_tables_ms, rel=0.15)
    assert 1 < step_ms(estimate_profile(LLAMA, GPUS["h100"]), shape) / fitted_ms < 1.2


def test_memory_counts_weights_and_kv_at_their_sizes():
    wide = estimate_profile(LLAMA, GPUS["h100"])
    narrow = estimate_profile(dataclasses.replace(LLAMA, fp8_kv=True), GPUS["h100"], quantization="fp8")
    assert (wide.kv_bytes_per_token, narrow.kv_bytes_per_token) == (131072, 65536)
    assert 400_000 < wide.kv_tokens < 450_000
    assert narrow.kv_tokens == pytest.approx(2 * wide.kv_tokens + 6.98e9 / 65536, rel=0.001)
    assert step_ms(narrow, [(0, 8192)]) < 0.8 * step_ms(wide, [(0, 8192)])
    with pytest.raises(SetupError, match="131 GiB of weights"):
        estimate_profile(built_in_spec("llama-3.1-70b"), GPUS["h100"])


def test_a_data_parallel_step_waits_for_the_busiest_rank_and_shares_the_experts():
    profile, busy, idle = (
        sparse_profile(Parallel(8, expert=True, data=True)),
        (64, 64, 1 << 18, 1 << 18),
        (1, 1, 1, 1),
    )
    assert profile.step_s([busy] * 8) == pytest.approx(profile.prices.step_s(*busy), rel=0.01)
    assert profile.step_s([idle] * 8) < profile.step_s([busy] + [idle] * 7) < profile.step_s([busy] * 8)
    assert 8 * profile.kv_tokens > 1.5 * sparse_profile(Parallel(8)).kv_tokens  # No KV head is held twice.


@pytest.mark.parametrize(
    ("name", "growth"),
    [("DeepSeek V3", (1.3, 4)), ("Qwen3.5", (1.3, 6)), ("gpt-oss", (1.3, 6))],
)
def test_every_kind_of_kv_is_priced(name, growth):
    profile = estimate_profile(
        spec_of(real_config(name)), GPUS["b200"], "infiniband", Parallel(16, 1, True, True)
    )
    short, long = (step_ms(profile, [(context, 1)] * 16) for context in (100, 100_000))
    assert growth[0] < long / short < growth[1]


def test_layers_with_a_window_cost_no_more_beyond_it():
    profile = estimate_profile(dataclasses.replace(LLAMA, layer_windows=(1024,) * 32), GPUS["h100"])
    short, full, long = (step_ms(profile, [(context, 1)] * 64) for context in (100, 1024, 30_000))
    assert short < 0.9 * full and full == pytest.approx(long)


def test_another_gpu_is_scaled_from_the_one_that_it_is_like(tmp_path):
    (file := tmp_path / "gpu.yaml").write_text(GH200, "utf-16")
    slower, like = (estimate_profile(LLAMA, gpu_named(each)) for each in (str(file), "H200"))
    assert "H200 SXM, scaled by the data sheet of GH200" in slower.basis
    assert step_ms(slower, [(1000, 1)]) / step_ms(like, [(1000, 1)]) == pytest.approx(1.8, abs=0.2)
    assert step_ms(slower, [(0, 8192)]) / step_ms(like, [(0, 8192)]) == pytest.approx(1.1, abs=0.15)
    for text, cause in [
        (GH200.replace("H200\nmem", "v100\nmem"), "like: String should match"),
        (GH200.replace("tflops", "tflop"), "tflops: Field required"),
        (GH200 + "format: 2", "format: Input should be 1"),
        (json.dumps([1]), "does not describe a GPU"),
        ("{", "is not YAML"),
    ]:
        file.write_text(text)
        with pytest.raises(SetupError, match=cause):
            gpu_named(str(file))
