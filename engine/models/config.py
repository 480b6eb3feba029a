"""Turns a checkpoint's config.json into a `ModelSpec`, or says why it cannot be served."""

import copy
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine.errors import SetupError, first_line
from engine.models.decoder import FAMILIES
from engine.models.dummy import SHAPES
from engine.models.spec import Experts, ModelSpec

# "dynamic" equals the default within the context length, which is as far as a request may go.
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")


def read_spec(folder: Path) -> ModelSpec:
    try:
        _refuse_unsupported(json.loads((folder / "config.json").read_bytes()))
        config = AutoConfig.from_pretrained(folder)
        return _spec(config.get_text_config())
    except SetupError:
        raise
    except Exception as error:  # transformers has no one type for a config that makes no sense.
        raise SetupError(f"cannot read the model's config.json: {first_line(error)}") from error


def built_in_spec(name: str) -> ModelSpec:
    return _spec(AutoConfig.for_model(**copy.deepcopy(SHAPES[name])))


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    if quantization := raw.get("quantization_config") or raw.get("quantization"):
        method = quantization.get("quant_method") or (
            "bitsandbytes" if "load_in_8bit" in quantization else "MLX"
        )
        raise SetupError(
            f"the checkpoint is quantised with {method}, which is not supported; use the original weights"
        )
    if raw.get("model_type") == "gemma3":  # Its text model is served, and its vision tower left out.
        raw = {"model_type": "gemma3_text"} | raw["text_config"]
    if "vision_config" in raw:
        raise SetupError(f"{raw.get('model_type')} takes image inputs, which are not supported")
    if raw.get("model_type") not in FAMILIES:
        raise SetupError(
            f"model type {raw.get('model_type')!r} is not supported; these are: {', '.join(FAMILIES)}"
        )
    for name in raw.get("architectures") or ():
        if not name.endswith("ForCausalLM"):
            raise SetupError(f"{name} is not supported: only models that generate text are")
    is_gemma = raw["model_type"] == "gemma3_text"
    key, known = (
        ("hidden_activation", ["gelu_pytorch_tanh"]) if is_gemma else ("hidden_act", ["silu", "swish"])
    )
    if raw.get(key, known[0]) not in known:
        raise SetupError(f"the activation {raw[key]!r} is not supported; {known[0]} is")
    for key in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if raw.get(key):
            raise SetupError(f"config.json sets {key}, which is not supported")


def _spec(config: Any) -> ModelSpec:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if config.num_attention_heads % config.num_key_value_heads:
        raise SetupError(
            f"config.json has {config.num_attention_heads} attention heads, which do not divide "
            f"among {config.num_key_value_heads} KV heads"
        )
    is_gemma = config.model_type == "gemma3_text"
    frequencies, amplitude = _rope(config, head_dim, "full_attention" if is_gemma else None)
    window = None if config.model_type == "llama" else config.sliding_window
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    spec = ModelSpec(
        family=config.model_type,
        dtype=str(config.dtype or torch.float32).removeprefix("torch."),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        norm_eps=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        context_length=config.max_position_embeddings,
        layer_windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
        rope_frequencies=frequencies,
        rope_amplitude=amplitude,
        experts=_experts(config) if config.model_type == "qwen3_moe" else None,
    )
    if not is_gemma:
        return spec
    return replace(
        spec,
        sliding_rope_frequencies=_rope(config, head_dim, "sliding_attention")[0],
        embedding_scale=config.hidden_size**0.5,
        query_scale=(head_dim / config.query_pre_attn_scalar) ** 0.5,
    )


def _rope(config: Any, head_dim: int, layer_type: str | None) -> tuple[tuple[float, ...], float]:
    """Frequencies and amplitude."""
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    known = ("default", "linear") if layer_type == "sliding_attention" else _ROPE_TYPES
    if rope["rope_type"] not in known:
        raise SetupError(
            f"RoPE scaling {rope['rope_type']!r} is not supported; these are: {', '.join(known)}"
        )
    if rope.get("partial_rotary_factor", 1.0) != 1.0:
        raise SetupError("RoPE over part of a head (partial_rotary_factor) is not supported")
    if rope["rope_type"] == "default":
        frequencies, amplitude = 1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim), 1.0
    else:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
    return tuple(frequencies.tolist()), float(amplitude)


def _experts(config: Any) -> Experts:
    step = config.decoder_sparse_step
    layers = [
        each for each in range(step - 1, config.num_hidden_layers, step) if each not in config.mlp_only_layers
    ]
    return Experts(
        tuple(layers),
        config.num_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        config.norm_topk_prob,
    )
