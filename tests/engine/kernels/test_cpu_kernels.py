import os
import platform
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from engine.execution.batch import Batch
from engine.execution.kv_cache import KVCache
from engine.kernels.attention.backend import AttentionLayer
from engine.kernels.checks import KernelCheck, failed_checks
from engine.kernels.cpu import simd
from engine.kernels.cpu.kernels import CpuKernels
from engine.kernels.cpu.tiles import HAS_AVX2, HAS_FAST_BFLOAT16
from engine.kernels.fp8 import to_fp8
from engine.kernels.interface import HeadNorms, Norm, SparseMlp
from engine.kernels.linear.rounding import quantize
from engine.kernels.linear.unquantized import FloatWeight
from engine.kernels.reference import ReferenceKernels
from engine.models.spec import ModelSpec
from engine.scheduling.blocks import blocks_for
from engine.scheduling.plan import Chunk
from tests.support.quantized import CODINGS, hard_for_fp8

CPU = torch.device("cpu")
REFERENCE = ReferenceKernels(CPU, torch.float32)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def on_a_16_bit_grid(x, norm=None):
    factors = norm.weight if norm else 1
    units = (x * factors).abs().amax(1, keepdim=True) / 32767
    return (x * factors / units).round() * units / factors


@pytest.mark.parametrize("stored", [*DTYPES, torch.int8])
@pytest.mark.parametrize("outputs", [1, 16, 100, 259, 512])
@pytest.mark.parametrize("form", ["plain", "bias", "norm", "gated", "add"])
def test_projection_matches_the_reference(stored, outputs, form):
    gated = form == "gated"
    weight = torch.randn(outputs * (1 + gated), 80) / 4
    weight = quantize(FloatWeight(weight), "int8") if stored == torch.int8 else FloatWeight(weight.to(stored))
    bias = torch.randn(weight.shape[0]) if form in ("bias", "gated") else None
    norm = Norm(torch.randn(80), 1e-5) if form in ("norm", "gated") else None
    ours = CpuKernels(torch.float32, 2).projection(weight, bias, norm, gated)
    theirs = REFERENCE.projection(weight, bias, norm, gated)
    for rows in [*range(14), 47, 700]:
        x, residual = torch.randn(rows, 80), torch.randn(rows, outputs)
        if stored == torch.int8:  # Inputs that 16 bits hold exactly, whatever their row is scaled by.
            x = on_a_16_bit_grid(x, norm)
        results = [each(x, residual.clone() if form == "add" else None) for each in (ours, theirs)]
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("inputs", [16, 80, 72])
def test_bfloat16_arithmetic_rounds_the_input_and_nothing_else(inputs):
    weight, x = torch.randn(200, inputs).bfloat16(), torch.randn(9, inputs)
    rounded = x.bfloat16().float() if HAS_FAST_BFLOAT16 and not inputs % 16 else x
    project = CpuKernels(torch.bfloat16, 2).projection(FloatWeight(weight))
    torch.testing.assert_close(project(x), rounded @ weight.float().T, atol=1e-4, rtol=1e-4)


def test_int8_arithmetic_rounds_the_input_to_16_bits_and_never_overflows():
    weight = quantize(FloatWeight(torch.randn(70, 96)), "int8")
    x = torch.randn(9, 96) * torch.logspace(-20, 20, 9)[:, None]
    x[4] = 0
    project, scales = CpuKernels(torch.float32, 2).projection(weight), x.abs().amax(1, keepdim=True)
    errors = (project(x) - x @ weight.dense().float().T).abs()
    assert (errors <= scales / 65_000 * weight.dense().float().abs().sum(1)).all()
    assert torch.equal(torch.cat([project(row[None]) for row in x]), project(x))
    longest = CpuKernels(torch.float32, 2).projection(quantize(FloatWeight(-torch.ones(3, 32768)), "int8"))
    torch.testing.assert_close(longest(torch.ones(1, 32768)), torch.full((1, 3), -32768.0), rtol=2e-3, atol=0)


def awkward_weights():
    weight = torch.randn(330, 96) * torch.logspace(-37, 30, 330)[:, None]
    weight[5], weight[70, 3], weight[71, 50], weight[72, 7] = 0, 0, 1e-40, 1e4
    weight[128:192, 8] = (
        -weight[128:192].abs().amax(1).log2().ceil().exp2() * 1.9921875
    )  # As the marker begins.
    weight[300, 1], weight[301, 2] = torch.inf, torch.nan
    return weight.bfloat16()


@pytest.mark.skipif(not HAS_AVX2, reason="only processors with AVX2 get a compact copy")
@pytest.mark.parametrize("gated", [False, True])
def test_compact_weights_give_the_same_bits(gated):
    weight, x = FloatWeight(awkward_weights()), torch.randn(4, 96)
    plain, compact = (CpuKernels(torch.float32, 2, has_spare_memory) for has_spare_memory in (False, True))
    ours, theirs = (each.projection(weight, gated=gated) for each in (compact, plain))
    assert compact._packed(weight, None, None, gated, None).compact.size
    for rows in range(1, 5):
        torch.testing.assert_close(ours(x[:rows]), theirs(x[:rows]), rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(not HAS_AVX2, reason="only processors with AVX2 get a compact copy")
def test_a_compact_copy_takes_three_quarters_and_a_pruned_weight_gets_none():
    kernels, weight = CpuKernels(torch.float32, 2, has_spare_memory=True), torch.randn(256, 1024).bfloat16()
    assert kernels._packed(FloatWeight(weight), None, None, False, None).compact.nbytes < 0.78 * weight.nbytes
    weight[:, ::2] = 0
    assert not kernels._packed(FloatWeight(weight), None, None, False, None).compact.size


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, "int8"])
@pytest.mark.parametrize("shares_add_up", [False, True])
def test_fused_experts_match_plain_torch_in_any_batch(stored, shares_add_up):
    def weight(*shape):
        values = torch.randn(shape) / 8
        return quantize(FloatWeight(values), stored) if stored == "int8" else FloatWeight(values.to(stored))

    gate_ups, downs = [weight(64, 48) for _ in range(11)], [weight(48, 32) for _ in range(11)]
    norm, router = Norm(torch.randn(48), 1e-5), FloatWeight(torch.randn(11, 48) / 4)
    kernels = CpuKernels(torch.float32, 2, has_spare_memory=True)
    add_to = kernels.fused_sparse_mlp(SparseMlp(norm, router, gate_ups, downs, 3, shares_add_up))
    x = torch.randn(5000, 48)  # So some experts have several blocks of rows.
    normed = torch.nn.functional.rms_norm(x, (48,), norm.weight, norm.eps)
    shares, chosen = (normed @ router.dense().T).softmax(1).topk(3)
    shares /= shares.sum(1, keepdim=True) if shares_add_up else 1
    expected = x.clone()
    for expert, (gate_up, down) in enumerate(zip(gate_ups, downs, strict=True)):
        gate, up = (normed @ gate_up.dense().float().T).chunk(2, dim=1)
        share = (shares * (chosen == expert)).sum(1, keepdim=True)
        expected += share * ((torch.nn.functional.silu(gate) * up) @ down.dense().float().T)
    add_to(whole := x.clone())
    torch.testing.assert_close(whole, expected, atol=5e-4 if stored == "int8" else 2e-5, rtol=1e-4)
    for size in (1, 3, 20):
        add_to(part := x[:size].clone())
        assert torch.equal(part, whole[:size])


def check_of(**changes):
    spec = ModelSpec("llama", "float32", 1, 48, 72, 4, 2, 64, 0.0, True, 1, (None,), (), **changes)
    return KernelCheck(CpuKernels(torch.float32, 2), spec, torch.float32)


@pytest.mark.parametrize("name", CODINGS)
def test_quantised_weights_match_the_reference(name):
    coding, check = CODINGS[name], check_of()
    inputs = 2 * (coding.group_size or 40)
    for rows in (1, 2, 7, 100):
        check.projection(inputs, 1100, coding=coding, rows=rows, normed=True, gated=True)
        check.projection(inputs, 70, coding=coding, rows=rows, added=True)


@pytest.mark.parametrize("quantization", ["fp8", "int4"])
def test_a_rows_quantised_product_does_not_depend_on_the_batch(quantization):
    project = CpuKernels(torch.float32, 2).projection(
        quantize(FloatWeight(torch.randn(200, 96)), quantization)
    )
    x = torch.randn(110, 96)
    for size in (1, 2, 7):
        assert torch.equal(torch.cat([project(rows) for rows in x.split(size)]), project(x))


def test_int4_has_less_error_than_scaling_by_the_largest_value():
    weight = torch.randn(64, 256)
    weight[3] = 0
    groups = weight.view(-1, 32)
    scales = (groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8).nan_to_num()
    plain = (groups / scales).nan_to_num().round().clamp(-8, 7) * scales
    rounded = quantize(FloatWeight(weight), "int4").dense()
    assert (rounded - weight).square().sum() < 0.92 * (plain - groups).square().sum()
    assert not rounded[3].any()


@pytest.mark.parametrize("coding", [None, CODINGS["int4"]])
@pytest.mark.parametrize("rows", [1, 2, 50])
def test_adapters_in_one_step_match_the_reference(coding, rows):
    check_of().projection(160, 75, normed=True, gated=True, coding=coding, rows=rows, adapted=True)
    check_of().projection(96, 200, added=True, coding=coding, rows=rows, adapted=True)


def test_fp8_kv_is_rounded_as_torch_does_and_attended_to():
    check_of(fp8_kv=True).attention([(200, 1), (0, 33), (95, 50)])
    spec = ModelSpec("llama", "float32", 1, 48, 72, 1, 1, 64, 0.0, True, 1, (None,), (), fp8_kv=True)
    kernels, cache, outputs = CpuKernels(torch.float32, 2), KVCache(spec, 1, torch.float32, CPU), []
    values = hard_for_fp8().view(16, 64)
    kernels.run_layers(
        [lambda qkv, attend: outputs.append(attend(qkv, AttentionLayer(0, window=1)))],
        torch.cat((torch.zeros(16, 128), values), dim=1),
        Batch.of([Chunk(0, [0] * 16, 0, [[0]], None)], kernels).attention,
        torch.ones(16, 64),
        cache,
        replayable=False,
    )
    assert torch.equal(cache.storage[1, 0, 0].view(16, 64), to_fp8(values))
    assert torch.equal(outputs[0], to_fp8(values).view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("stored", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_tied_embeddings_are_read_from_the_output_layer(stored, dtype):
    table, token_ids = torch.randn(259, 48).to(stored), torch.randperm(259)
    look_up, _ = CpuKernels(dtype, 2).tied_embeddings(table, Norm(torch.ones(48), 1e-5))
    assert torch.equal(look_up(token_ids).to(dtype), table[token_ids].to(dtype))


def test_int8_is_within_half_a_step_and_keeps_a_row_of_zeros():
    weight = torch.randn(1500, 40).bfloat16() * torch.logspace(-6, 3, 1500).bfloat16()[:, None]
    weight[7] = 0
    rounded = quantize(FloatWeight(weight), "int8")
    steps, scales = rounded.values.view(torch.int8), rounded.row_scales
    assert ((steps * scales[:, None] - weight).abs() <= 0.5001 * scales[:, None]).all()
    assert set(steps.abs().amax(1).tolist()) == {0, 127}


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_rows_product_does_not_depend_on_the_batch(dtype):
    project = CpuKernels(dtype, 2).projection(
        FloatWeight(torch.randn(200, 96).bfloat16()), norm=Norm(torch.randn(96), 1e-5)
    )
    x = torch.randn(70, 96)
    for size in (1, 2, 5, 6, 33):
        assert torch.equal(torch.cat([project(part) for part in x.split(size)]), project(x))


def attend_in_chunks(
    kernels, dtype, shape, layer, lengths, seed, head_norms=None, cuts=(1, 1, 2, 16, 49, 130)
):
    """Prefills the same sequences in steps of random chunks, through scattered blocks."""
    heads, kv_heads, dim = shape
    spec = ModelSpec("llama", "float32", 1, 1, 1, heads, kv_heads, dim, 0.0, True, 1, (None,), ())
    cache, rng = KVCache(spec, 160, dtype, CPU), random.Random(seed)
    cache.storage.fill_(float("nan"))
    free = rng.sample(range(160), 160)
    tables = [[free.pop() for _ in range(blocks_for(length))] for length in lengths]
    torch.manual_seed(1)
    inputs = [torch.randn(length, (heads + 2 * kv_heads) * dim) for length in lengths]
    # The hidden state carries the input in its first columns, and takes the result in the rest.
    width = (heads + 2 * kv_heads) * dim
    identity = torch.eye(width + heads * dim)
    take, put = (
        kernels.projection(FloatWeight(identity[:width])),
        kernels.projection(FloatWeight(identity[:, width:])),
    )

    def attention_only(hidden, attend):
        put(attend(take(hidden), layer, head_norms), add_to=hidden)

    done, outputs = [0] * len(lengths), [[] for _ in lengths]
    while live := [index for index, length in enumerate(lengths) if done[index] < length]:
        sizes = [min(lengths[index] - done[index], rng.choice(cuts)) for index in live]
        plan = [Chunk(i, [0] * size, done[i], [tables[i]], None) for i, size in zip(live, sizes, strict=True)]
        batch = Batch.of(plan, kernels)
        angles = batch.positions[:, None] * torch.logspace(0, -3, dim // 2)
        qkv = torch.cat([inputs[c.request_id][c.position :][: len(c.token_ids)] for c in plan])
        hidden = torch.cat((qkv, torch.zeros(len(qkv), heads * dim)), 1)
        kernels.run_layers(
            [attention_only], hidden, batch.attention, torch.cat((angles.cos(), angles.sin()), 1), cache
        )
        for index, part in zip(live, hidden[:, width:].split(sizes), strict=True):
            outputs[index].append(part)
            done[index] += len(part)
    return torch.cat([part for parts in outputs for part in parts])


LENGTHS = [1, 15, 16, 17, 127, 129, 300]


@pytest.mark.parametrize("shape", [(9, 3, 64), (4, 4, 16), (7, 1, 128), (10, 2, 80)])
@pytest.mark.parametrize("window", [None, 1, 16, 37, 200])
def test_attention_matches_the_reference_however_prompts_are_cut(shape, window):
    norms = HeadNorms(*(Norm(torch.randn(shape[2]), 1e-6) for _ in range(2))) if shape[0] == 4 else None
    layer, ours = AttentionLayer(0, window), CpuKernels(torch.float32, 2)
    first, second = (
        attend_in_chunks(ours, torch.float32, shape, layer, LENGTHS, seed, norms) for seed in (0, 1)
    )
    assert torch.equal(first, second)
    theirs = attend_in_chunks(REFERENCE, torch.float32, shape, layer, LENGTHS, 2, norms)
    torch.testing.assert_close(first, theirs, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "layer",
    [
        AttentionLayer(0),
        AttentionLayer(0, 600),
        AttentionLayer(0, 700, chunked=True, sinks=torch.arange(6.0)),
    ],
    ids=["full", "sliding", "chunked with sinks"],
)
def test_threads_that_share_a_long_context_give_the_same_bits(layer):
    def attend(kernels, cuts):
        return attend_in_chunks(kernels, torch.float32, (6, 2, 32), layer, [1600, 530], 0, cuts=cuts)

    whole = attend(CpuKernels(torch.float32, 2), [333])
    assert torch.equal(attend(CpuKernels(torch.float32, 2), [1, 5, 8]), whole)
    torch.testing.assert_close(whole, attend(REFERENCE, [333]), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_attention_over_a_16_bit_cache_matches_the_reference(dtype):
    results = [
        attend_in_chunks(kernels, dtype, (6, 2, 32), AttentionLayer(0), LENGTHS, 0)
        for kernels in (CpuKernels(torch.float32, 2), REFERENCE)
    ]
    # Both round KV to the nearest value. They differ only where a last bit tipped that rounding.
    assert (results[0] - results[1]).abs().mean() < 1e-5
    torch.testing.assert_close(*results, atol=1e-2, rtol=0)


def test_exp_is_accurate_and_exact_at_its_ends():
    import numba

    @numba.njit
    def exp(x, out):
        for at in range(0, len(x), 16):
            simd.store(out, at, simd.exp(simd.load(x, at, simd.broadcast(0.0, 16))))

    x = np.linspace(-87, 88, 160_000, dtype=np.float32)
    x[:3], out = (0, -np.inf, -1e30), np.empty_like(x)
    exp(x, out)
    assert out[:3].tolist() == [1, 0, 0]
    assert np.abs(out[3:] / np.exp(x[3:].astype(np.float64)) - 1).max() < 3e-7


def test_the_start_up_checks_pass():
    spec = ModelSpec("qwen3", "float32", 1, 48, 72, 6, 2, 32, 0.0, True, 1, (8,), ())
    assert failed_checks(CpuKernels(torch.float32, 2), spec, torch.float32) == {}


def test_a_layer_that_the_fused_kernel_cannot_run_goes_to_the_back_end():
    layer = AttentionLayer(0, scale=0.3, soft_cap=2.0, sinks=torch.randn(6))
    ours, theirs = (
        attend_in_chunks(kernels, torch.float32, (6, 2, 32), layer, [1, 17, 60], 0)
        for kernels in (CpuKernels(torch.float32, 2), REFERENCE)
    )
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


def run_python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


PRODUCT = """
import numpy as np
from engine.kernels.cpu import compact, lora, matmul, panels
rng = np.random.default_rng(0)
x, weight = rng.normal(size=(9, 32)).astype("f"), rng.normal(size=(200, 32)).astype("f")
bits = (weight.view(np.uint32) >> 16).astype(np.uint16)
gate, up = np.split(x @ (bits.astype(np.uint32) << 16).view("f").T, 2, axis=1)
nothing = np.empty(0, "f")
for rows in (1, 3, 9):
    out = np.zeros((rows, 100), "f")
    plain = matmul.pack(bits, True)
    words = compact.pack(plain, lambda size: np.empty(size, np.uint8))
    packed = matmul.Weight(plain, 0, words, nothing, nothing, 0.0, lora.NONE)
    matmul.matmul(x[:rows], packed, np.empty((2, 0), np.int64), out, panels.GATE, 2)
    assert np.allclose(out, (gate / (1 + np.exp(-gate)) * up)[:rows], atol=1e-3)
print(sum(matmul._matmul.stats.cache_hits.values()), matmul.PANEL_WIDTH)
"""


def test_the_tile_of_other_processors_is_right_and_code_is_cached(tmp_path):
    """The width that this processor does not use, in instructions that it has."""
    from engine.kernels.cpu.tiles import PANEL_WIDTH

    other = 80 - PANEL_WIDTH
    code = f"from engine.kernels.cpu import tiles; tiles.PANEL_WIDTH = {other}\n{PRODUCT}"
    assert run_python(code, TWINPOOL_CACHE_DIR=str(tmp_path)) == ["0", str(other)]
    assert run_python(code, TWINPOOL_CACHE_DIR=str(tmp_path)) == ["1", str(other)]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_a_processor_without_avx_and_a_cache_that_cannot_be_written():
    environment = {
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": "+sse2",
        "TWINPOOL_CACHE_DIR": os.devnull,
    }
    assert run_python(PRODUCT, **environment) == ["0", "16"]
