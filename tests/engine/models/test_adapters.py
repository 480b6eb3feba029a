import json
import random
from dataclasses import replace

import pytest
import torch

from engine.errors import SetupError
from engine.models.adapters.files import largest_rank, read_adapter
from engine.models.config import read_spec
from engine.models.spec import LoraLimits
from engine.scheduling.request import ExtraKey, SamplingParams
from tests.support.adapters import install, layers_of, save_adapter
from tests.support.architectures import hand_off, plain_model, save_shrunk
from tests.support.models import GEMMA, MOE, Oracle, edit_weights, load_runner, save_tiny
from tests.support.policy import Bench, request
from tests.support.quantized import SIZES, quantize_folder
from tests.support.ranks import logits_at_tp2

LIMITS = LoraLimits(slots=3, rank=8)
PROMPT = random.Random(0).choices(range(3, 250), k=45)
WEIGHTS = "adapter_model.safetensors"


def on_slot(slot):
    keys = (ExtraKey(0, bytes([slot])),) if slot else ()
    return {"adapter_slot": slot, "extra_keys": keys, "sampling": SamplingParams(logprobs=0)}


def check_adapters(tmp_path, base, folder=None, backend="auto", at_tp2=True, **config):
    """Two adapters and the base model share every step. One is then handed off, and run at TP2."""
    folder = folder or base
    runner = load_runner(folder, blocks=1024, backend=backend, lora=LIMITS)
    oracles = {0: Oracle(base, plain_model(base))}
    for slot in (1, 3):
        oracles[slot] = save_adapter(tmp_path / str(slot), base, seed=slot, **{"r": 2 + 2 * slot} | config)
        install(runner.model, tmp_path / str(slot), slot)
    assert (oracles[1].next_logits(PROMPT) - oracles[0].next_logits(PROMPT)).abs().max() > 0.01
    bench = Bench(runner=runner, kv_blocks=1024, max_batch_prefill_tokens=70)
    for slot in (3, 0, 1):
        bench.submit(slot + 1, PROMPT, 4, **on_slot(slot))
    assert max(map(len, bench.finish())) == 3
    for slot, oracle in oracles.items():
        oracle.check_samples(PROMPT, bench.samples(slot + 1))
    oracles[3].check_samples(PROMPT, hand_off(runner.model, request(9, PROMPT, 3, **on_slot(3)), blocks=1024))
    if at_tp2:
        spec = runner.model.shard.whole
        logits = logits_at_tp2(folder, spec, PROMPT, layers_of(tmp_path / "1", spec, slot=1))
        torch.testing.assert_close(logits, oracles[1].next_logits(PROMPT), atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", ["native", "transformers"])
@pytest.mark.parametrize(
    ("model", "config"),
    [
        ({"attention_bias": True}, {}),
        (
            {},
            {
                "target_modules": ["q_proj", "v_proj", "up_proj"],
                "layers_to_transform": [1],
                "use_rslora": True,
            },
        ),
        (GEMMA, {"rank_pattern": {"o_proj": 3}, "alpha_pattern": {r"1\.mlp\.up_proj": 30}}),
        (MOE, {"target_modules": ["k_proj", "o_proj"]}),
    ],
    ids=["all projections", "some, with rsLoRA", "patterns", "beside experts"],
)
def test_adapters_match_peft(tmp_path, backend, model, config):
    check_adapters(tmp_path, save_tiny(tmp_path / "base", **model), backend=backend, **config)


@pytest.mark.parametrize("name", ["awq", "gptq in activation order"])
def test_on_quantised_weights(tmp_path, name):
    twin = save_tiny(tmp_path / "base", **SIZES)
    check_adapters(tmp_path, twin, quantize_folder(twin, name), at_tp2="order" not in name)


def test_in_layers_that_keep_a_state(tmp_path):
    base = save_shrunk(tmp_path / "base", "Qwen3.5")
    check_adapters(tmp_path, base, target_modules=["in_proj_qkv", "out_proj", "q_proj"])


def test_an_adapter_leaves_nothing_of_the_one_that_had_its_slot(tmp_path, tiny_folder):
    runner = load_runner(tiny_folder, lora=LIMITS)
    save_adapter(tmp_path / "old", tiny_folder, r=8)
    oracle = save_adapter(
        tmp_path / "new", tiny_folder, r=2, target_modules=["v_proj"], layers_to_transform=[0]
    )
    for name in ("old", "new"):
        install(runner.model, tmp_path / name, slot=2)
    oracle.check_samples(PROMPT, hand_off(runner.model, request(1, PROMPT, 3, **on_slot(2))))


@pytest.fixture
def adapter(tmp_path, tiny_folder):
    save_adapter(tmp_path, tiny_folder)
    return tmp_path


def read(adapter, base):
    return read_adapter(str(adapter), replace(read_spec(base), lora=LIMITS), None)


def test_the_digest_follows_the_weights_and_their_scale(adapter, tiny_folder):
    first, file = read(adapter, tiny_folder).digest, adapter / "adapter_config.json"
    assert read(adapter, tiny_folder).digest == first and largest_rank(str(adapter), None) == 4
    file.write_text(json.dumps(json.loads(file.read_text()) | {"lora_alpha": 9}))
    assert read(adapter, tiny_folder).digest != first


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "uses use_dora"),
        ({"peft_type": "IA3"}, "of type IA3"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["q_proj", "lm_head"]}, "target lm_head"),
        ({"bias": "all"}, "uses bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"r": 64}, "rank 64, and --max-lora-rank is 8"),
        ({"r": "many"}, "cannot read adapter_config.json"),
        ({"r": -1}, "cannot read adapter_config.json"),
        ({"alpha_pattern": {"(": 1}}, "cannot read adapter_config.json"),
    ],
)
def test_an_adapter_is_refused_from_its_config(adapter, tiny_folder, changes, cause):
    (adapter / WEIGHTS).unlink()
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(SetupError, match=cause):
        read(adapter, tiny_folder)


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda each: each | {f"{Q}.lora_A.weight": torch.ones(4, 7)}, "is for another model"),
        (lambda each: each | {f"{Q}.lora_A.weight": torch.full((4, 48), torch.nan)}, "is damaged"),
        (lambda each: {key: value for key, value in each.items() if "B" not in key}, "only lora_A"),
        (
            lambda each: {key.replace(".1.", ".7."): value for key, value in each.items()},
            "layers.7.*cannot be",
        ),
        (lambda each: each | {f"{Q}.bias": torch.ones(96)}, "no LoRA weight"),
        (lambda each: {}, "changes no layer"),
    ],
)
def test_an_adapter_is_refused_for_its_tensors(adapter, tiny_folder, change, cause):
    edit_weights(adapter, change, WEIGHTS)
    with pytest.raises(SetupError, match=cause):
        read(adapter, tiny_folder)


def test_a_cut_or_missing_file_is_named(adapter, tiny_folder):
    (adapter / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(SetupError, match=f"cannot read {WEIGHTS}"):
        read(adapter, tiny_folder)
    (adapter / WEIGHTS).unlink()
    with pytest.raises(SetupError, match=f"has no {WEIGHTS}"):
        read(adapter, tiny_folder)
