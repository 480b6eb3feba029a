"""Tiny random checkpoints that are shrunk from real configs, and two pools in one process to serve them."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers

from cluster.protocol.messages import Reserve, Submit
from engine.execution.kv_cache import KVCache
from engine.execution.runner import Runner
from engine.models.hub_config import parse_config
from engine.models.transformers_backend.skeleton import portable_config
from engine.models.transformers_backend.small_case import small_config
from engine.scheduling.request import Token
from kvtransfer.packing import Packer
from kvtransfer.protocol import FirstToken, Grant, Transfer, TransferEnded
from tests.support.models import save_byte_tokenizer
from tests.support.policy import Bench

CONFIGS = Path(os.environ.get("TWINPOOL_TEST_DATA", "/nonexistent")) / "models/configs"
REAL_CONFIGS = {
    "DeepSeek V3": "deepseek-ai--DeepSeek-V3",
    "DeepSeek V3.2": "deepseek-ai--DeepSeek-V3.2",
    "DeepSeek V4": "deepseek-ai--DeepSeek-V4-Flash",
    "GLM-5": "zai-org--GLM-5.2",
    "Kimi K2": "moonshotai--Kimi-K2-Instruct",
    "Qwen3.5": "Qwen--Qwen3.5-35B-A3B",
    "Nemotron-H": "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "gpt-oss": "openai--gpt-oss-20b",
    "Gemma 4": "google--gemma-4-26B-A4B",
    "Llama 4": "meta-llama--Llama-4-Maverick-17B-128E-Instruct",
    "MiniMax M2": "MiniMaxAI--MiniMax-M2.5",
    "Mixtral": "mistralai--Mixtral-8x7B-v0.1",
}
SMALL_TOWER = {"depth": 1, "num_hidden_layers": 1, "intermediate_size": 16, "out_hidden_size": 16}


def real_config(name):
    if not CONFIGS.is_dir():
        pytest.skip("needs the real configs in $TWINPOOL_TEST_DATA")
    return json.loads((CONFIGS / f"{REAL_CONFIGS[name]}_config.json").read_bytes())


def save_shrunk(folder, name):
    raw = real_config(name)
    save_small(folder, raw)
    if name == "Kimi K2":  # As its makers publish it: a type that only their own code knows.
        file = folder / "config.json"
        file.write_text(
            json.dumps(json.loads(file.read_text()) | {key: raw[key] for key in ("model_type", "auto_map")})
        )
    return folder


def save_small(folder, raw):
    """Written by transformers, in its checkpoints' own layout."""
    small = json.loads(small_config(portable_config(raw)))
    for tower in filter(None, (small.get("vision_config"), small.get("audio_config"))):
        tower |= {key: value for key, value in SMALL_TOWER.items() if key in tower}
    config = parse_config(json.dumps(small))
    sees = small.get("vision_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    save_random(
        folder,
        config,
        transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM,
    )
    return save_byte_tokenizer(folder)


def save_random(folder, config, auto):
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32, attn_implementation="eager")
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
        else:
            torch.nn.init.normal_(weight, mean=0.0 if name.endswith("bias") else 0.5, std=0.1)
    model.generation_config = transformers.GenerationConfig(eos_token_id=1)
    model.save_pretrained(folder)


def plain_model(folder):
    config = parse_config(portable_config(json.loads((folder / "config.json").read_bytes())))
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    plain = {"attn_implementation": "eager", "experts_implementation": "eager", "use_kernels": False}
    return auto.from_pretrained(folder, config=config, dtype=torch.float32, **plain)


def hand_off(model, request, blocks=256):
    """Prefills in one KV cache and decodes in another, through the real roles and packer. Returns samples."""
    ends = []
    for role in ("prefill", "decode"):
        cache = KVCache(model.spec, blocks, torch.float32, model.kernels.device)
        cache.storage.fill_(0x7F if model.spec.fp8_kv else float("nan"))
        packer = Packer(cache.storage, model.kernels, model.spec.kv_layout, range(model.spec.layers))
        ends.append(
            (Bench(role, Runner(model, cache), kv_blocks=blocks, max_batch_prefill_tokens=37), packer)
        )
    (prefill, sender), (decode, receiver) = ends
    decode.handle(Reserve(request.without_pixels(), 1))
    prefill.handle(Submit(request, 1))
    prefill.handle(*decode.sent(Grant))
    prefill.finish()
    for index, sent in enumerate(prefill.sent(Transfer)):
        pieces = []
        sender.send(sent, lambda piece, pieces=pieces: pieces.append(piece.clone()), None)
        decode.handle(sent.announce)
        receiver.receive(
            decode.sent(Transfer)[index], lambda piece, pieces=pieces: piece.copy_(pieces.pop(0)), None
        )
        for end in (prefill, decode):
            end.handle(TransferEnded(request.id, sender.size_bytes(sent)))
    decode.handle(*prefill.sent(FirstToken))
    assert {size for step in decode.finish() for size in step.values()} == {1}
    assert prefill.is_clean and decode.is_clean
    return [token.sample for end in (prefill, decode) for token in end.sent(Token)]
