"""Turns a checkpoint's config.json into a `ModelSpec`, or says why it cannot be served."""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine.errors import SetupError, first_line
from engine.models.decoder import FAMILIES
from engine.models.dummy import SHAPES
from engine.models.hub_config import context_length, parse_config
from engine.models.quantized.config import described_quantization, stored_quantization
from engine.models.spec import Experts, ModelSpec, StoredQuantization

# "dynamic" equals the default within the context length, which is as far as a request may go.
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")
_UNSUPPORTED_KEYS = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "per_layer_config",
)
_OTHER_TASKS = re.compile(
    r"Classification|QuestionAnswering|MaskedLM|MultipleChoice|Reward|(?<!LMHead)Model$"
)


Backend = Literal["auto", "native", "transformers"]


def read_spec(folder: Path, overrides: dict[str, Any] | None = None, backend: Backend = "auto") -> ModelSpec:
    """With `overrides`, as if config.json had been edited so."""
    raw = read_config(folder, overrides)
    quantized = stored_as(quantization_of(raw, folder))
    return replace(spec_of(raw, backend), quantized=quantized)


def read_config(folder: Path, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
    with _naming_the_config():
        stored, _ = PreTrainedConfig.get_config_dict(folder)
        return _merged(stored, overrides or {})


def spec_of(raw: dict[str, Any], backend: Backend = "auto") -> ModelSpec:
    """What the native code refuses goes to transformers' code, unless `backend` names one."""
    for name in raw.get("architectures") or ():
        if _OTHER_TASKS.search(name):
            raise SetupError(f"{name} is not supported: only models that generate text are")
    if backend != "transformers":
        try:
            with _naming_the_config():
                _refuse_unsupported(raw)
                return _spec(parse_config(json.dumps(raw)))
        except SetupError:
            if backend == "native":
                raise
    # Importing transformers' modelling code takes seconds.
    from engine.models.transformers_backend.description import describe
    from engine.models.transformers_backend.skeleton import portable_config

    config_json = portable_config(raw)
    with _naming_the_config():
        parse_config(config_json)
    try:
        return describe(config_json)
    except Exception as error:  # Modelling code that was not written for packed batches can fail in any way.
        raise SetupError(f"{raw['model_type']} cannot be served: {first_line(error)}") from error


@contextmanager
def _naming_the_config() -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # transformers has no one type for a config that makes no sense.
        raise SetupError(f"cannot read the model's config.json: {first_line(error)}") from error


def built_in_spec(name: str, overrides: dict[str, Any] | None = None) -> ModelSpec:
    return _spec(AutoConfig.for_model(**_merged(copy.deepcopy(SHAPES[name]), overrides or {})))


def _merged(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = dict(config)
    for key, value in overrides.items():
        # RoPE's settings have had two names and two places, and transformers would read only one of them.
        if key == "rope_theta" and isinstance(config.get("rope_parameters"), dict):
            key, value = "rope_parameters", {"rope_theta": value}
        elif key in ("rope_scaling", "rope_parameters"):
            key = "rope_parameters" if config.get("rope_parameters") else "rope_scaling"
            if isinstance(value, dict) and "type" in value:
                value = {"rope_type": value["type"]} | value
        both_are_objects = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both_are_objects else value
    return merged


def quantization_of(raw: dict[str, Any], folder: Path) -> dict[str, Any] | None:
    with _naming_the_config():
        return described_quantization(raw, folder)


def stored_as(described: dict[str, Any] | None) -> StoredQuantization | None:
    with _naming_the_config():
        return stored_quantization(described) if described else None


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    """What the native code does not do."""
    if raw.get("model_type") == "gemma3":  # Its text model is native.
        raw = (raw.get("text_config") or {}) | {"model_type": "gemma3_text"}
    if raw.get("vision_config") is not None:
        raise SetupError(f"{raw.get('model_type')} takes image inputs, and has no native code")
    if raw.get("model_type") not in FAMILIES:
        raise SetupError(
            f"model type {raw.get('model_type')!r} is not supported; these are: {', '.join(FAMILIES)}"
        )
    is_gemma = raw["model_type"] == "gemma3_text"
    key, known = (
        ("hidden_activation", ["gelu_pytorch_tanh"]) if is_gemma else ("hidden_act", ["silu", "swish"])
    )
    if raw.get(key, known[0]) not in known:
        raise SetupError(f"the activation {raw[key]!r} is not supported; {known[0]} is")
    if raw.get("is_causal") is False:
        raise SetupError("config.json turns is_causal off, but only causal attention is supported")
    for key in _UNSUPPORTED_KEYS:
        if raw.get(key):
            raise SetupError(f"config.json sets {key}, which is not supported")


def _spec(outer: Any) -> ModelSpec:
    config = outer.get_text_config()  # The same, unless the model also takes images.
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    config.head_dim = head_dim  # Some of transformers' RoPE functions fail on None.
    if config.num_attention_heads % config.num_key_value_heads:
        raise SetupError(
            f"config.json has {config.num_attention_heads} attention heads, which do not divide "
            f"among {config.num_key_value_heads} KV heads"
        )
    is_gemma = config.model_type == "gemma3_text"
    frequencies, amplitude = _rope(config, head_dim, "full_attention" if is_gemma else None)
    rope = config.rope_parameters["full_attention"] if is_gemma else config.rope_parameters
    spec = ModelSpec(
        family=config.model_type,
        dtype=str(outer.dtype or config.dtype or torch.float32).removeprefix("torch."),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        norm_eps=config.rms_norm_eps,
        tied_embeddings=bool(outer.tie_word_embeddings),
        context_length=context_length(config, rope),
        layer_windows=_layer_windows(config),
        rope_frequencies=frequencies,
        rope_amplitude=amplitude,
        experts=_experts(config) if config.model_type == "qwen3_moe" else None,
        biased=_biased_projections(config),
    )
    if not is_gemma:
        return spec
    return replace(
        spec,
        sliding_rope_frequencies=_rope(config, head_dim, "sliding_attention")[0],
        embedding_scale=config.hidden_size**0.5,
        query_scale=(head_dim / config.query_pre_attn_scalar) ** 0.5,
    )


def _layer_windows(config: Any) -> tuple[int | None, ...]:
    """transformers' Llama ignores `sliding_window`, and both it and Qwen3-MoE ignore `layer_types`."""
    window = None if config.model_type == "llama" else config.sliding_window
    if config.model_type in ("llama", "mistral", "qwen3_moe"):
        kinds = ["full_attention" if window is None else "sliding_attention"] * config.num_hidden_layers
    else:
        kinds = config.layer_types
    for kind in set(kinds) - {"full_attention", "sliding_attention"}:
        raise SetupError(f"config.json has {kind!r} in layer_types, which is not supported")
    if "sliding_attention" in kinds and (window or 0) < 1:
        raise SetupError(f"config.json has sliding_attention layers, but their sliding window is {window}")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _biased_projections(config: Any) -> tuple[str, ...]:
    if config.model_type == "qwen2":
        return ("q", "k", "v")
    if config.model_type in ("mistral", "ministral"):
        return ()
    attention = ("q", "k", "v", "o") if config.attention_bias else ()
    mlp = ("gate", "up", "down") if config.model_type == "llama" and config.mlp_bias else ()
    return attention + mlp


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
