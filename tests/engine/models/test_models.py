import math
import random
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from engine.distributed.parallel import Parallel, Shard
from engine.errors import SetupError
from engine.kernels.linear.rounding import quantize
from engine.kernels.linear.unquantized import FloatWeight
from engine.kernels.reference import ReferenceKernels
from engine.models.checkpoint import cut
from engine.models.config import built_in_spec, read_spec
from engine.models.decoder import Decoder
from engine.models.dummy import RandomWeights
from engine.models.files import fetch_description
from engine.scheduling.request import SamplingParams
from tests.support.models import CPU, GEMMA, MOE, TINY, Oracle, edit_config, load_runner, save_tiny
from tests.support.policy import Bench

WITH_LOGPROBS = SamplingParams(logprobs=0)


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **more}}


CHECKPOINTS = {
    "sharded": {"max_shard_size": "40KB"},
    "tied bfloat16": {"tie_word_embeddings": True, "dtype": torch.bfloat16},
    "float16 with biases": {"attention_bias": True, "mlp_bias": True, "dtype": torch.float16},
    "one KV head for each head": {"num_key_value_heads": 6},
    "a head that is no whole vector": {"head_dim": 12},
    "linear RoPE": rope("linear"),
    "dynamic RoPE": rope("dynamic"),
    "llama3 RoPE": rope(
        "llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
    ),
    "yarn RoPE": rope("yarn", original_max_position_embeddings=128),
    "mistral": {"family": "mistral", "sliding_window": 24},
    "mistral without a window": {"family": "mistral", "sliding_window": None},
    "qwen2": {"family": "qwen2"},
    "qwen2 with one windowed layer": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 20,
        "max_window_layers": 1,
    },
    "qwen3": {"family": "qwen3", "head_dim": 32},
    "qwen3 with experts": MOE,
    "qwen3 with experts in every layer and a window": MOE
    | {"mlp_only_layers": [], "norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 24},
    "gemma 3": GEMMA,
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_tiny_checkpoints_match_transformers_with_both_kernels(name, tmp_path):
    folder, rng = save_tiny(tmp_path, **CHECKPOINTS[name]), random.Random(0)
    prompts = {
        id: [rng.randrange(259) for _ in range(length)] for id, length in enumerate([1, 16, 70, 150], 1)
    }
    oracle = Oracle(folder)
    for kernels in (None, ReferenceKernels(CPU, torch.float32)):
        runner = load_runner(folder, kernels=kernels)
        window = runner.model.spec.sliding_window
        bench = Bench(runner=runner, kv_blocks=128, max_batch_prefill_tokens=37, sliding_window=window)
        for id, prompt in prompts.items():
            bench.submit(id, prompt, 30, sampling=WITH_LOGPROBS)
        bench.finish()
        for id, prompt in prompts.items():
            assert len(bench.samples(id)) == 30
            oracle.check_samples(prompt, bench.samples(id))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float16, 0.02)])
def test_16_bit_types_stay_close(tiny_folder, tiny_oracle, dtype, tolerance):
    bench = Bench(runner=load_runner(tiny_folder, dtype=dtype), kv_blocks=128)
    bench.submit(1, range(40), 3, sampling=WITH_LOGPROBS)
    bench.finish()
    tiny_oracle.check_samples(range(40), bench.samples(1), tolerance)


@pytest.mark.parametrize("quantization", ["int8", "fp8", "int4"])
@pytest.mark.parametrize("name", ["float16 with biases", "tied bfloat16", "qwen3 with experts", "gemma 3"])
def test_rounding_at_load_time_gives_what_transformers_does_with_those_weights(name, quantization, tmp_path):
    folder = save_tiny(tmp_path, **CHECKPOINTS[name] | {"hidden_size": 96})
    runner = load_runner(folder, quantization=quantization)
    oracle, bench = Oracle(folder), Bench(runner=runner, kv_blocks=128)
    for path, module in oracle.model.named_modules():
        for kind, weight in list(module.named_parameters(recurse=False)):
            if weight.dim() == 3 or (kind == "weight" and isinstance(module, torch.nn.Linear)):
                rounded = quantize(
                    FloatWeight(weight.detach().flatten(0, -2)), quantization, path == "lm_head"
                )
                setattr(module, kind, torch.nn.Parameter(rounded.dense().view_as(weight)))
    bench.submit(1, range(70), 10, sampling=WITH_LOGPROBS)
    bench.finish()
    oracle.check_samples(range(70), bench.samples(1))


@pytest.fixture(scope="module")
def smol_runner(smol_folder):
    return load_runner(smol_folder)


def test_smollm2_matches_transformers_and_gives_the_same_bits_at_every_chunk_size(
    smol_runner, smol_oracle, smol_tokenizer
):
    prompt = smol_tokenizer.encode("A cache keeps what was costly to make. " * 7 + "In short,", True)
    answers = []
    for chunk in (4096, 1, 2, 7, 15, 16, 17, 32, 50, len(prompt) - 1):
        bench = Bench(runner=smol_runner, kv_blocks=128, max_batch_prefill_tokens=chunk)
        bench.submit(1, prompt, 12, sampling=WITH_LOGPROBS)
        assert max(step[1] for step in bench.finish()) == min(chunk, len(prompt))
        answers.append(bench.samples(1))
    smol_oracle.check_samples(prompt, answers[0])
    assert all(answer == answers[0] for answer in answers)


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"quantization_config": {"quant_method": "awq", "bits": 3}}, "quantised with awq"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised with gptq"),
        ({"quantization_config": {"load_in_8bit": True}}, "quantised with bitsandbytes"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "quantised with MLX"),
        ({"model_type": "gpt2"}, "'gpt2' is not supported; these are: llama"),
        ({"model_type": "llava", "vision_config": {}}, "image inputs"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        (
            {"model_type": "qwen2", "layer_types": ["full_attention", "chunked_attention"]},
            "chunked_attention",
        ),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "sliding window is None"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding window is 0"),
        (rope("longrope", short_factor=[1.0] * 8, long_factor=[1.0] * 8), "'longrope'"),
        ({"hidden_size": "wide"}, "config.json.*hidden_size"),
        ({"num_key_value_heads": 4}, "6 attention heads.*4 KV heads"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \(72, 48\)"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "does not use, such as model.layers.1"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(folder, change, cause):
    edit_config(folder, **change)
    with pytest.raises(SetupError, match=cause):
        load_runner(folder, backend="native")


def test_damaged_and_missing_files_are_named(folder):
    weights = folder / "model.safetensors"
    tensors = load_file(weights)
    save_file(tensors | {"model.norm.weight": torch.ones(48, dtype=torch.int8)}, folder / "new")
    (folder / "new").replace(weights)
    with pytest.raises(SetupError, match=r"quantised to torch\.int8"):
        load_runner(folder)
    weights.write_bytes(b"version https://git-lfs")
    with pytest.raises(SetupError, match=r"cannot read model\.safetensors"):
        load_runner(folder)
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(SetupError, match="only weights in the safetensors format"):
        load_runner(folder)
    (folder / "config.json").write_text("{")
    with pytest.raises(SetupError, match=r"config\.json"):
        read_spec(folder)


@pytest.mark.parametrize(
    ("file", "cause"), [("adapter_config.json", "LoRA"), ("m.gguf", "GGUF"), ("x", "no config.json")]
)
def test_a_folder_of_something_else_is_refused(tmp_path, file, cause):
    (tmp_path / file).touch()
    with pytest.raises(SetupError, match=cause):
        fetch_description(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "billions"), [("llama-3.1-8b", 8.03), ("llama-3.1-70b", 70.55), ("qwen3-0.6b", 0.60)]
)
def test_a_built_in_shape_has_its_models_parameters(name, billions):
    sizes = []

    class Counted(RandomWeights):
        def take(self, name, *shape, **shard):
            sizes.append(math.prod(shape))
            return torch.empty(shape, device="meta")

    Decoder(
        built_in_spec(name),
        Counted(torch.bfloat16, CPU),
        ReferenceKernels(torch.device("meta"), torch.bfloat16),
    )
    assert round(sum(sizes) / 1e9, 2) == billions


def test_the_text_model_of_a_gemma_3_that_also_sees_is_served(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = {name: value for name, value in (TINY | GEMMA).items() if name != "family"}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 28, "patch_size": 14}, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    bench = Bench(runner=load_runner(tmp_path), kv_blocks=128)
    bench.submit(1, range(40), 5, sampling=WITH_LOGPROBS)
    bench.finish()
    Oracle(tmp_path).check_samples(range(40), bench.samples(1))


@pytest.mark.parametrize(("tensor", "pipeline"), [(8, 1), (16, 1), (2, 4)])
def test_a_rank_takes_only_its_shard_of_the_weights(tensor, pipeline):
    spec, parallel, taken = built_in_spec("llama-3.1-70b"), Parallel(tensor, pipeline), []

    class Counted(RandomWeights):
        def take(self, name, *shape, rows=None, columns=None):
            taken.append(cut(torch.empty(shape, device="meta"), rows, columns))
            return taken[-1]

    kernels = ReferenceKernels(torch.device("meta"), torch.bfloat16)
    Decoder(Shard(spec, parallel, parallel.ranks - 1), Counted(torch.bfloat16, CPU), kernels)
    assert 1 <= sum(each.numel() for each in taken) * parallel.ranks / 70.55e9 < 1.04
