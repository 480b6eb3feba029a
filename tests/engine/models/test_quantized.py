import json
import random

import pytest
import torch
import transformers

from engine.distributed.parallel import Parallel
from engine.errors import SetupError
from engine.execution.kv_cache import block_bytes
from engine.kernels.cpu.kernels import CpuKernels
from engine.models.config import read_spec
from engine.scheduling.request import SamplingParams
from tests.support.architectures import hand_off, plain_model, save_shrunk
from tests.support.models import MOE, Oracle, edit_config, edit_weights, load_runner, save_tiny
from tests.support.policy import Bench, request
from tests.support.quantized import FORMATS, SIZES, mxfp4, quantize_folder
from tests.support.ranks import logits_at_tp2

WITH_LOGPROBS = SamplingParams(logprobs=0)
PROMPT = random.Random(0).choices(range(3, 250), k=45)


def check_served(folder, oracle, backend="auto", at_tp2=True):
    """Colocated in chunks, handed off, and at TP2."""
    runner = load_runner(folder, blocks=1024, backend=backend)
    bench = Bench(runner=runner, kv_blocks=1024, max_batch_prefill_tokens=32)
    bench.submit(1, PROMPT, 3, sampling=WITH_LOGPROBS)
    bench.finish()
    oracle.check_samples(PROMPT, bench.samples(1))
    oracle.check_samples(PROMPT, hand_off(runner.model, request(2, PROMPT, 3, sampling=WITH_LOGPROBS), 1024))
    if at_tp2:
        logits = logits_at_tp2(folder, runner.model.shard.whole, PROMPT)
        torch.testing.assert_close(logits, oracle.next_logits(PROMPT), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_matches_transformers_in_both_back_ends(tmp_path, name):
    twin = save_tiny(tmp_path / "model", **SIZES | MOE | {"moe_intermediate_size": 32, "num_experts": 3})
    folder = quantize_folder(twin, name)
    for backend in ("native", "transformers"):
        check_served(folder, Oracle(twin), backend, at_tp2="order" not in name)


@pytest.mark.parametrize("name", ["int4 with zeros", "mxfp4"])
def test_transformers_reads_the_same_weights_from_the_quantised_files(tmp_path, name):
    folder = quantize_folder(save_tiny(tmp_path / "model", **SIZES), name)
    unpacked = transformers.CompressedTensorsConfig(run_compressed=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=unpacked)
    check_served(folder, Oracle(folder, model.float()))


@pytest.mark.parametrize(
    ("name", "left_out"),
    [("awq", r"\.0\.mlp|k_proj"), ("fp8 by block", "self_attn"), ("gptq in activation order", "1.mlp")],
)
def test_layers_that_are_left_out_and_biases(tmp_path, name, left_out):
    twin = save_tiny(tmp_path / "model", **SIZES, attention_bias=True, tie_word_embeddings=True)
    check_served(quantize_folder(twin, name, left_out), Oracle(twin), at_tp2="order" not in name)


def one_by_one(tensors):
    """As quantisers store the experts that Gemma 4's own checkpoints stack."""
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, _, kind = key.rpartition(".")
        names = ["gate", "up"] if kind == "gate_up_proj" else ["down"]
        for index, weight in enumerate(tensors.pop(key)):
            for name, part in zip(names, weight.chunk(len(names)), strict=True):
                tensors[f"{experts}.{index}.{name}_proj.weight"] = part
    return tensors


@pytest.mark.parametrize(
    ("architecture", "name"),
    [("DeepSeek V3", "DeepSeek's fp8"), ("DeepSeek V4", "its own"), ("Nemotron-H", "ModelOpt's fp8")],
)
def test_architectures_in_the_formats_that_they_are_published_in(tmp_path, architecture, name):
    twin = save_shrunk(tmp_path / "model", architecture)
    check_served(quantize_folder(twin, name), Oracle(twin, plain_model(twin)))


def test_experts_that_a_quantiser_has_unstacked(tmp_path):
    twin = save_shrunk(tmp_path / "model", "Gemma 4")
    model = plain_model(twin)
    edit_weights(twin, one_by_one)
    folder = quantize_folder(twin, "ModelOpt's nvfp4", left_out=r"^(?!.*\.experts\.)")

    def restack(tensors):
        for path, module in model.named_modules():
            for index in range(len(module.down_proj)) if path.endswith(".experts") else ():
                gate, up, down = (
                    tensors[f"{path}.{index}.{each}_proj.weight"] for each in ("gate", "up", "down")
                )
                module.gate_up_proj.data[index], module.down_proj.data[index] = torch.cat((gate, up)), down
        return tensors

    edit_weights(twin, restack)
    check_served(folder, Oracle(twin, model))


def test_gpt_oss_in_mxfp4_as_transformers_reads_it(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    sizes = {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 24}
    folder = save_tiny(tmp_path, "gpt_oss", **SIZES | sizes)
    model = plain_model(folder)

    def pack(tensors):
        for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            codes, exponents, _ = mxfp4(tensors.pop(key).mT)
            blocks = codes.unflatten(2, (-1, 16)).contiguous()
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": exponents.contiguous()}
            model.get_parameter(key).data = convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32)
        return tensors

    edit_weights(folder, pack)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    check_served(folder, Oracle(folder, model))


@pytest.mark.parametrize("backend", ["native", "transformers"])
@pytest.mark.parametrize("name", ["int4", "ModelOpt's nvfp4", "DeepSeek's fp8", "awq"])
def test_weights_stay_packed(tmp_path, monkeypatch, name, backend):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 16, "vocab_size": 320}
    folder = quantize_folder(save_tiny(tmp_path / "model", dtype=torch.bfloat16, **sizes), name)
    allocated, allocate = [], CpuKernels._allocate
    monkeypatch.setattr(
        CpuKernels, "_allocate", lambda self, size: allocated.append(size) or allocate(self, size)
    )
    load_runner(folder, backend=backend)
    assert 0.7 < sum(allocated) / (folder / "model.safetensors").stat().st_size < 1.15


def test_modelopts_second_file_is_enough(tmp_path):
    twin = save_tiny(tmp_path / "model", **SIZES)
    folder = quantize_folder(twin, "ModelOpt's nvfp4")
    edit_config(folder, quantization_config=None)
    with pytest.raises(SetupError, match=r"is quantised, but config\.json has no quantization_config"):
        load_runner(folder)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    check_served(folder, Oracle(twin), at_tp2=False)


GROUP = {"weights": {"num_bits": 4, "group_size": 32}}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"a": GROUP}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "hqq"}, "quantised with hqq, which is not supported"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        ({"quant_method": "awq", "group_size": 12}, "group size 12"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": 7}, "cannot read the model's config.json"),
        ({"quant_algo": "W4A16_AWQ"}, "modelopt, and its quant_algo 'W4A16_AWQ'"),
        (COMPRESSED | {"format": "marlin-24"}, "format 'marlin-24'"),
        (COMPRESSED | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_what_cannot_be_served_is_refused_from_the_config(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": config}))
    with pytest.raises(SetupError, match=cause):
        read_spec(tmp_path)


def test_activation_order_is_refused_under_tensor_parallelism(tmp_path):
    config = {"model_type": "llama", "quantization_config": FORMATS["gptq in activation order"][1]()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    Parallel(pipeline=2).check(read_spec(tmp_path))
    with pytest.raises(SetupError, match="desc_act"):
        Parallel(2).check(read_spec(tmp_path))


@pytest.mark.parametrize("backend", ["native", "transformers"])
@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("qzeros", None, "up_proj is not laid out as awq stores it: it has no qzeros"),
        ("scales", lambda scales: scales[:1], "do not fit"),
        ("pre_quant_scale", lambda absent: torch.ones(64), "does not use"),
    ],
)
def test_a_damaged_module_is_named(tmp_path, backend, part, change, cause):
    folder = quantize_folder(save_tiny(tmp_path / "model", **SIZES), "awq")

    def damage(tensors):
        old = tensors.pop(name := f"model.layers.1.mlp.up_proj.{part}", None)
        return tensors | ({name: change(old)} if change else {})

    edit_weights(folder, damage)
    with pytest.raises(SetupError, match=cause):
        load_runner(folder, backend=backend)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_fp8_kv_matches_transformers_with_its_kv_rounded_by_the_checkpoints_scales(tmp_path, backend):
    twin = save_tiny(tmp_path / "model", **SIZES)
    folder, scales = quantize_folder(twin, "ModelOpt's fp8"), {"k": 0.011, "v": 0.007}
    names = {f"model.layers.{layer}.self_attn.{x}_proj.{x}_scale": x for layer in range(2) for x in scales}
    edit_weights(
        folder, lambda tensors: tensors | {name: torch.tensor(scales[x]) for name, x in names.items()}
    )

    class RoundingCache(transformers.DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            return tuple(
                (each / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
                for each, scale in zip((keys, values), scales.values(), strict=True)
            )

    model = load_runner(folder, backend=backend, fp8_kv=True).model
    samples = hand_off(model, request(1, PROMPT, 3, sampling=WITH_LOGPROBS))
    token_ids = [sample.token_id for sample in samples]
    with torch.no_grad():
        logits = Oracle(twin).model(torch.tensor([PROMPT + token_ids[:-1]]), cache=RoundingCache()).logits
    best = logits[0, -3:].log_softmax(-1).max(-1)
    assert token_ids == best.indices.tolist()
    assert [sample.logprob for sample in samples] == pytest.approx(best.values.tolist(), abs=0.01)
    assert 2 * block_bytes(model.spec, torch.bfloat16) == block_bytes(read_spec(folder), torch.bfloat16)


@pytest.mark.parametrize("architecture", ["DeepSeek V3", "Qwen3.5"])
def test_fp8_kv_beside_latents_and_states(tmp_path, architecture):
    folder = save_shrunk(tmp_path, architecture)
    model = load_runner(folder, fp8_kv=True).model
    samples = hand_off(model, request(1, PROMPT, 3, sampling=WITH_LOGPROBS), blocks=2048)
    expected = Oracle(folder, plain_model(folder)).logprobs(PROMPT + [sample.token_id for sample in samples])
    assert [sample.logprob for sample in samples] == pytest.approx(expected[-3:], abs=0.15)
