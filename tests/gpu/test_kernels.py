from dataclasses import replace

import pytest
import torch

from engine.execution.loading import choose_kernels
from engine.kernels.attention import reference
from engine.kernels.attention.backend import HND
from engine.kernels.attention.metadata import Bucket
from engine.kernels.checks import Coding, KernelCheck, failed_checks
from engine.kernels.fp8 import to_fp8
from engine.kernels.linear.quantized import Code
from engine.kernels.linear.rounding import quantize
from engine.kernels.linear.unquantized import FloatWeight
from engine.kernels.reference import ReferenceKernels
from engine.models.spec import ModelSpec
from tests.support.models import triton_kernels
from tests.support.quantized import CODINGS, hard_for_fp8

MIXED = [(0, 1), (15, 1), (16, 1), (0, 16), (15, 2), (32, 1), (7, 57), (64, 65)]


def spec_of(heads=4, kv_heads=2, dim=16, family="llama"):
    return ModelSpec(family, "float32", 1, 48, 72, heads, kv_heads, dim, 0.0, True, 1, (None,), ())


@pytest.fixture
def trial(device, dtype):
    def check(*shape, multiprocessors=8):
        spec = spec_of(*shape)
        return KernelCheck(triton_kernels(spec, device, dtype, multiprocessors), spec, dtype)

    return check


@pytest.mark.parametrize("width", [16, 576, 1024, 1025, 4096])
def test_norm_gate_and_residual(trial, width):
    trial().projection(width, 24, normed=True)
    trial().projection(24, width, gated=True)
    trial().projection(24, width, added=True)


@pytest.mark.parametrize("rows", [1, 16, 17, 64, 65])
def test_int8_weights(trial, monkeypatch, rows):
    monkeypatch.setattr("engine.kernels.cuda.quantized._WIDENED_VALUES", 32 * 200)
    trial().projection(200, 40, normed=True, gated=True, coding=Coding(Code.INT8), rows=rows)
    trial().projection(128, 33, added=True, coding=Coding(Code.INT8), rows=rows)


@pytest.mark.parametrize("name", CODINGS)
def test_quantised_weights_and_experts(trial, name):
    coding = CODINGS[name]
    for rows in (3, 65):
        trial().projection(3 * (coding.group_size or 64), 40, coding=coding, rows=rows)
    if coding.group_size <= 32:
        trial().experts(tokens=3, experts=3, coding=coding)


@pytest.mark.parametrize("form", [{"normed": True, "gated": True, "rows": 9}, {"added": True, "rows": 140}])
def test_adapters_in_one_step(trial, form):
    trial().projection(136, 72, adapted=True, **form)


def test_fp8_kv(device, dtype):
    spec = replace(spec_of(3, 1, 16), fp8_kv=True)
    KernelCheck(triton_kernels(spec, device, dtype), spec, dtype).attention([(200, 1), (7, 20)])
    spec = replace(spec_of(4, 1, 24), latent_rank=32, fp8_kv=True)
    KernelCheck(triton_kernels(spec, device, dtype), spec, dtype).latent_attention([(70, 1), (13, 6)])


def test_kv_is_rounded_to_fp8_as_torch_does(device):
    from engine.kernels.cuda.rope import rotate_and_store

    values = hard_for_fp8().view(-1, 1, 64)
    qkv = values.expand(-1, 3, -1).flatten(1).contiguous().to(device)
    no_rotation = torch.tensor([1.0] * 32 + [0.0] * 32).repeat(len(qkv), 1).to(device)
    stored = torch.zeros(2, 1, 1, 16 * 64, dtype=torch.uint8, device=device)
    rotate_and_store(qkv, no_rotation, torch.arange(len(qkv), device=device), *stored, None, (1.0, 1.0))
    assert torch.equal(stored[1].cpu().flatten(), to_fp8(values).flatten())


@pytest.mark.parametrize("shape", [(9, 3, 64), (7, 1, 128), (4, 4, 128), (10, 2, 80), (20, 1, 64)])
def test_rope_and_attention_over_ragged_lengths_and_block_edges(trial, shape):
    trial(*shape).attention(MIXED, head_norms=shape[0] in (4, 10))


@pytest.mark.parametrize("window", [1, 16, 37])
def test_attention_in_a_sliding_window(trial, window):
    trial(6, 2, 64).attention([(200, 1), (47, 1), *MIXED[3:]], window)


@pytest.mark.parametrize("multiprocessors", [1, 3, 8, 128])
def test_decodes_split_over_their_context(trial, multiprocessors):
    trial(3, 1, 128, multiprocessors=multiprocessors).attention([(0, 1), (63, 1), (600, 1)])


def test_more_splits_than_one_turn_of_the_merge_takes(trial, monkeypatch):
    monkeypatch.setattr("engine.kernels.attention.work_list.DECODE_SPLIT_TOKENS", 4)
    trial(2, 1, 16, multiprocessors=20).attention([(200, 1)])


@pytest.mark.parametrize("window", [None, 530])
def test_a_short_chunk_on_a_long_prefix_is_split_too(trial, monkeypatch, window):
    monkeypatch.setattr("engine.kernels.cuda.attention._MERGES_AT_ONCE", 4)
    trial(3, 1, 16).attention([(600, 5), (140, 1), (3, 2)], window)


@pytest.mark.parametrize(
    "options",
    [{"scale": 0.7}, {"scale": 0.5, "soft_cap": 1.5, "sinks": True, "window": 150}],
    ids=["scale", "soft cap and sinks"],
)
def test_scale_soft_cap_and_sinks(trial, options):
    trial(3, 1, 16).attention([(300, 1), (0, 1), (2, 20)], **options)


def test_chunked_windows(trial):
    trial(3, 1, 16).attention([(300, 1), (144, 1), (130, 40)], window=48, chunked=True)


@pytest.mark.parametrize(("heads", "rank", "rope"), [(4, 32, 16), (20, 48, 8)])
def test_latent_attention(device, dtype, heads, rank, rope):
    spec = replace(spec_of(heads, 1, (rank + rope) // 2), latent_rank=rank)
    KernelCheck(triton_kernels(spec, device, dtype), spec, dtype).latent_attention(
        [(200, 1), (0, 1), (13, 6)]
    )


@pytest.mark.parametrize(("tokens", "coding"), [(1, None), (30, Coding(Code.INT8)), (150, None)])
def test_experts(trial, tokens, coding):
    trial().experts(tokens, coding=coding)


def test_a_step_padded_to_a_larger_bucket(trial):
    trial(3, 1, 16).attention([(5, 7), (200, 1)], bucket=Bucket(tokens=16, chunks=4, max_query_len=16))


@pytest.mark.parametrize("shape", [(3, 3, 64), (8, 8, 128), (1, 1, 16)])
def test_gather_and_scatter(trial, shape):
    trial(*shape).copies()


@pytest.mark.parametrize("fault", ["wrong", "does not compile"])
def test_start_up_falls_back_to_the_reference_and_says_so(device, monkeypatch, fault):
    from engine.kernels.cuda import pointwise

    def gate(gate_up, real=pointwise.gate):
        if fault == "wrong":
            return real(gate_up) * 1.01
        raise RuntimeError(fault)

    monkeypatch.setattr(KernelCheck, "attention", lambda *arguments, **options: None)  # Slow to interpret.
    monkeypatch.setattr(pointwise, "gate", gate)
    warnings = []
    assert type(choose_kernels(spec_of(), device, torch.float16, 1, warnings.append)) is ReferenceKernels
    (warning,) = warnings
    assert "FAILED" in warning and "gated activation: " in warning and "norm" not in warning


@pytest.mark.parametrize("mistake", ["reads a token too many", "ignores the window", "swaps two heads"])
def test_the_checks_notice_mistakes_in_attention(device, monkeypatch, mistake):
    class Mistaken(reference.ReferenceAttention):
        def attend(self, *arguments):
            with monkeypatch.context() as patch:
                patch.setattr(reference, "_attend", attend)
                return super().attend(*arguments)

    def attend(q, position, table, keys, values, layer, real=reference._attend):
        position += mistake == "reads a token too many" and (position + len(q)) % 16 > 0
        q = q.flip(1) if mistake == "swaps two heads" else q
        layer = replace(layer, window=None) if mistake == "ignores the window" else layer
        return real(q, position, table, keys, values, layer)

    spec = replace(spec_of(), layer_windows=(8,))
    assert "RoPE, KV write and attention" in failed_checks(
        ReferenceKernels(device, torch.bfloat16, Mistaken(HND)), spec, torch.bfloat16
    )
    assert not failed_checks(ReferenceKernels(device, torch.bfloat16), spec, torch.bfloat16)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("by_block", [False, True])
def test_large_steps_use_torchs_fp8_product(device, monkeypatch, by_block):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only sm_90 takes both scalings")
    weight = quantize(FloatWeight(torch.randn(128, 256)), "fp8")
    if by_block:
        weight = replace(
            weight, row_scales=torch.ones(128), scales=torch.tensor([[0.01, 0.03]]).repeat(128, 1)
        )
    project = triton_kernels(spec_of(), device, torch.bfloat16).projection(weight)
    calls, real = [], torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *args, **kwargs: calls.append(1) or real(*args, **kwargs))
    for rows, tolerance in ((8, 0.01), (70, 0.04)):
        x = torch.randn(rows, 256).bfloat16()
        expected = x.float() @ weight.dense().T
        assert (project(x.to(device)).cpu() - expected).norm() < tolerance * expected.norm()
    assert len(calls) == 1
