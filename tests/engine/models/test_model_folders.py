"""Folders as people leave them, after merging, converting or editing, against transformers' reading."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from engine.errors import SetupError
from engine.kernels.reference import ReferenceKernels
from engine.models.checkpoint import EMBEDDINGS, OUTPUT_LAYER, Checkpoint
from engine.models.config import read_spec
from engine.models.decoder import FAMILIES
from engine.models.files import fetch_weights
from engine.scheduling.request import SamplingParams
from tests.support.models import CPU, MOE, Oracle, edit_config, edit_weights, load_runner, save_tiny
from tests.support.policy import Bench
from twinpool.serving import model
from twinpool.settings.declaration import Settings

CONFIGS = Path(os.environ.get("TWINPOOL_TEST_DATA", "")) / "models/configs"
needs_configs = pytest.mark.skipif(not CONFIGS.exists(), reason="needs $TWINPOOL_TEST_DATA/models/configs")
MIXED = ["full_attention", "sliding_attention"]


def check_against_transformers(folder, prompt_tokens=40):
    runner = load_runner(folder, kernels=ReferenceKernels(CPU, torch.float32))
    bench = Bench(runner=runner, kv_blocks=128, sliding_window=runner.model.spec.sliding_window)
    bench.submit(1, range(prompt_tokens), 4, sampling=SamplingParams(logprobs=0))
    bench.finish()
    Oracle(folder).check_samples(range(prompt_tokens), bench.samples(1))
    return runner.model


def without(tensors, ending):
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(ending)}


def renamed(change):
    return lambda tensors: {change(name): tensor for name, tensor in tensors.items()}


def negated(tensors):
    return {name: -tensor for name, tensor in tensors.items()}


TIED = {"tie_word_embeddings": True}
# How the checkpoint was saved, and then what was changed in its config and its tensors.
EDITS = {
    "tied, with an output layer that differs": ({}, TIED, dict),
    "tied, with only the output layer": ({}, TIED, lambda tensors: without(tensors, EMBEDDINGS)),
    "the bare decoder's names": (TIED, {}, renamed(lambda name: name.removeprefix("model."))),
    "a wrapper's names": ({}, {}, renamed(lambda name: f"model.{name}")),
    "float64": ({"dtype": torch.float64}, {}, dict),
    "a declared bias that is not stored": (
        {"attention_bias": True}, {}, lambda tensors: without(tensors, "o_proj.bias"),
    ),
    "mistral with layer_types": ({"family": "mistral", "sliding_window": 8}, {"layer_types": MIXED}, dict),
    "ministral": ({"family": "ministral", "sliding_window": 8, "layer_types": MIXED}, {}, dict),
    "llama with a window, which it ignores": ({}, {"sliding_window": 8, "layer_types": MIXED}, dict),
    "experts with layer_types, which they ignore": (
        MOE | {"use_sliding_window": True, "sliding_window": 8}, {"layer_types": MIXED}, dict,
    ),
    "qwen3 with biases": ({"family": "qwen3", "attention_bias": True}, {}, dict),
}  # fmt: skip


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_folder_gives_transformers_tokens(tmp_path, name):
    saved, config, change = EDITS[name]
    edit_config(save_tiny(tmp_path, **saved), **config)
    edit_weights(tmp_path, change)
    check_against_transformers(tmp_path)


def test_a_tied_output_layer_that_is_stored_again_is_loaded_once(tmp_path):
    save_tiny(tmp_path, **TIED)
    edit_weights(tmp_path, lambda tensors: tensors | {OUTPUT_LAYER: tensors[EMBEDDINGS]})
    assert Checkpoint(fetch_weights(str(tmp_path))).tied_table() == EMBEDDINGS
    check_against_transformers(tmp_path)


def test_experts_that_are_stored_in_stacks(tmp_path):
    Oracle(save_tiny(tmp_path / "apart", **MOE)).model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    check_against_transformers(tmp_path)


def test_yarn_added_as_qwens_model_cards_say_extends_the_context(tmp_path):
    save_tiny(tmp_path, "qwen2", max_position_embeddings=32)
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    edit_config(tmp_path, rope_parameters=None, rope_theta=1e6, rope_scaling=yarn)
    assert check_against_transformers(tmp_path, prompt_tokens=120).spec.context_length == 128


@pytest.fixture
def sharded(tmp_path):
    return save_tiny(tmp_path, max_shard_size="60KB")


def test_files_that_the_index_does_not_list_are_ignored(sharded, tiny_folder):
    shutil.copy(tiny_folder / "model.safetensors", sharded / "z-consolidated.safetensors")
    edit_weights(sharded, negated, "z-consolidated.safetensors")
    check_against_transformers(sharded)


def test_a_single_file_wins_over_an_index_and_a_file_named_in_the_config_over_both(sharded, tiny_folder):
    shutil.copy(tiny_folder / "model.safetensors", sharded / "named.safetensors")
    edit_weights(sharded, negated, "named.safetensors", save_as="model.safetensors")
    check_against_transformers(sharded)
    edit_config(sharded, transformers_weights="named.safetensors")
    check_against_transformers(sharded)


def test_of_a_tensor_in_two_shards_the_one_that_transformers_takes(sharded):
    first, *_, last = fetch_weights(str(sharded))
    edit_weights(sharded, lambda tensors: tensors | negated(load_file(first)), last.name)
    check_against_transformers(sharded)


def test_a_missing_shard_is_named(sharded):
    fetch_weights(str(sharded))[1].unlink()
    with pytest.raises(SetupError, match=r"no model-00002-.*, which model\.safetensors\.index\.json lists"):
        fetch_weights(str(sharded))


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda tensors: tensors | {"model.layers.0.self_attn.o_proj.bias": torch.ones(48)},
            "o_proj.bias; config.json declares no such bias",
        ),
        (
            lambda tensors: tensors | {"model.norm.bias": torch.ones(48)},
            "does not use, such as model.norm.bias",
        ),
        (lambda tensors: tensors | {"norm.weight": torch.ones(48)}, "model.norm.weight twice"),
        (lambda tensors: without(tensors, OUTPUT_LAYER), "no tensor lm_head.weight"),
        (renamed(lambda name: f"_orig_mod.{name}"), "it has _orig_mod.model.embed_tokens.weight"),
        (renamed(lambda name: name.replace("q_proj.", "q_proj.base_layer.")), "it has .*q_proj.base_layer"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused_by_name(folder, change, cause):
    edit_weights(folder, change)
    with pytest.raises(SetupError, match=cause):
        load_runner(folder, kernels=ReferenceKernels(CPU, torch.float32))


def test_what_a_folder_has_and_is_not_applied_is_said(folder, monkeypatch):
    warnings = []
    monkeypatch.setattr(model.log, "warning", lambda text, *values: warnings.append(text % values))
    (folder / "adapter_config.json").write_text("{}")
    (folder / "generation_config.json").write_text('{"suppress_tokens": [5], "top_k": 3}')
    assert model.describe_model(Settings(model=str(folder))).sampling_defaults == {"top_k": 3}
    assert "LoRA adapter" in warnings[0] and "suppress_tokens" in warnings[1]
    (folder / "model.safetensors").unlink()
    with pytest.raises(SetupError, match="is a LoRA adapter"):
        fetch_weights(str(folder))
    (folder / "generation_config.json").write_text('{"top_k": 3,}')
    with pytest.raises(SetupError, match=r"cannot read the model's generation_config\.json"):
        model.describe_model(Settings(model=str(folder)))


def real_folder(name, folder):
    for file in ("config.json", "hf_quant_config.json"):
        if (CONFIGS / f"{name}_{file}").exists():
            shutil.copyfile(CONFIGS / f"{name}_{file}", folder / file)
    return folder


@needs_configs
def test_each_real_config_is_served_natively_or_refused_with_its_real_cause(tmp_path_factory):
    served = []
    for file in sorted(set(CONFIGS.glob("*_config.json")) - set(CONFIGS.glob("*_hf_quant_config.json"))):
        name, raw = file.name.removesuffix("_config.json"), json.loads(file.read_bytes())
        folder = real_folder(name, tmp_path_factory.mktemp("real"))
        if raw["model_type"] not in FAMILIES:
            cause = f"{raw['model_type']}'? (is not supported|takes image inputs)"
        else:
            spec = read_spec(folder)
            assert (spec.layers, spec.context_length) == (
                raw["num_hidden_layers"],
                raw["max_position_embeddings"],
            )
            served.append(name)
            continue
        with pytest.raises(SetupError, match=cause):
            read_spec(folder, backend="native")
    assert {"Qwen--Qwen3-30B-A3B", "meta-llama--Meta-Llama-3.1-405B"} <= set(served)


@needs_configs
def test_qwen3_with_yarn_has_the_context_of_its_model_card(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    edit_config(real_folder("Qwen--Qwen3-32B", tmp_path), rope_scaling=yarn)
    spec = read_spec(tmp_path)
    rope = transformers.models.qwen3.modeling_qwen3.Qwen3RotaryEmbedding(
        transformers.AutoConfig.from_pretrained(tmp_path)
    )
    assert spec.context_length == 131_072
    assert (list(spec.rope_frequencies), spec.rope_amplitude) == (
        rope.inv_freq.tolist(),
        rope.attention_scaling,
    )
