"""Turns a model's anatomy into a `ModelSpec`: one shape of KV block, and the layers that each part takes."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from engine.errors import SetupError
from engine.models.hub_config import context_length, parse_config
from engine.models.spec import ModelSpec, Product, States, TransformersModel
from engine.models.transformers_backend.anatomy import Anatomy, AttentionCall, CacheUser, anatomy_of

_VECTOR = 16  # The CPU's kernel needs a head to be whole vectors.
_STATE_HEAD_DIM = 512  # Sets the size of a block where nothing but states is kept.


def describe(config_json: str) -> ModelSpec:
    anatomy = anatomy_of(config_json, torch.float32)
    outer = parse_config(config_json)
    config = outer.get_text_config()
    calls = [part for part in anatomy.parts if isinstance(part, AttentionCall)]
    users = [part for part in anatomy.parts if isinstance(part, CacheUser)]
    heads, kv_heads, head_dim = _block_shape(calls, users, config)

    windows: list[int | None] = []
    decoder_layers, state_layers = [], []
    for part, layers in parts_with_layers(anatomy, kv_heads):
        windows += [part.window if isinstance(part, AttentionCall) else None] * len(layers)
        decoder_layers += [part.decoder_layer] * len(layers)
        if isinstance(part, CacheUser) and part.contents.states:
            state_layers.append(layers[-1])
    state_values = max((user.contents.state_values for user in users), default=0)
    return ModelSpec(
        family=outer.model_type,
        dtype=str(outer.dtype or config.dtype or torch.float32).removeprefix("torch."),
        vocab_size=anatomy.vocab_size,
        hidden_size=anatomy.hidden_size,
        intermediate_size=anatomy.hidden_size,  # Only native layers are built from this, or from RoPE's.
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=0.0,
        tied_embeddings=bool(getattr(outer, "tie_word_embeddings", False)),
        context_length=context_length(config, getattr(config, "rope_parameters", None) or {}),
        layer_windows=tuple(windows),
        rope_frequencies=(),
        latent_rank=calls[0].key_dim if calls and calls[0].is_latent else 0,
        states=States(tuple(state_layers), state_values, kv_heads) if state_layers else None,
        transformers=TransformersModel(
            config_json=config_json,
            decoder_layers=tuple(decoder_layers),
            can_pipeline=anatomy.has_plain_layers,
            can_replicate_kv=len({(call.heads, call.kv_heads) for call in calls}) <= 1,
            uses_attention_kernels=bool(calls),
            chunked_attention=any(call.chunked for call in calls),
            unbatched=tuple({user.class_name: None for user in users if not user.contents.is_only_state}),
            dense_weights=anatomy.dense_weights,
            expert_weights=anatomy.expert_weights,
            expert_fraction=anatomy.expert_fraction,
            products=_products(anatomy),
            experts=anatomy.experts,
        ),
    )


def parts_with_layers(anatomy: Anatomy, kv_heads: int) -> Iterator[tuple[AttentionCall | CacheUser, range]]:
    """Each part, and its layers of the KV cache.

    Attention with more KV heads than a block takes several. A cache user's records come before its state.
    """
    first = 0
    for part in anatomy.parts:
        if isinstance(part, AttentionCall):
            count = part.kv_heads // kv_heads
        else:
            count = bool(part.contents.series) + bool(part.contents.states)
        yield part, range(first, first + count)
        first += count


def _products(anatomy: Anatomy) -> tuple[Product, ...]:
    """Twinpool computes keys and values together with the queries, and up together with gate."""
    counts = Counter[tuple[str, Product]]()
    for name, outputs, inputs, style in anatomy.matrices:
        kind, is_kv = name.rpartition(".")[2], name.endswith((".k_proj", ".v_proj"))
        split: Any = {"col": "kv_heads" if is_kv else "outputs", "row": "inputs"}.get(
            (style or "")[:3], "none"
        )
        counts[kind, Product(outputs, inputs, 0, split, joins=is_kv or kind == "up_proj")] += 1
    return tuple(replace(product, count=count) for (_, product), count in counts.items())


def _block_shape(calls: list[AttentionCall], users: list[CacheUser], config: Any) -> tuple[int, int, int]:
    """Heads, KV heads and head size that hold any layer. A narrower layer is padded with zeros."""
    record_width = max((user.contents.record_width for user in users), default=0)
    if not calls:
        head_dim = _whole_vectors(record_width / 2) or _STATE_HEAD_DIM
        return getattr(config, "num_attention_heads", None) or 1, 1, head_dim
    first = calls[0]
    kinds = {(call.heads, call.key_dim, call.value_dim) if call.is_latent else None for call in calls}
    if record_width or len(kinds) > 1:
        raise SetupError("its layers keep kinds of KV that cannot share blocks")
    if first.is_latent:
        return first.heads, 1, (first.key_dim + first.value_dim) // 2
    kv_heads = math.gcd(*(call.kv_heads for call in calls))
    group = max(call.heads // call.kv_heads for call in calls)
    return (
        group * kv_heads,
        kv_heads,
        _whole_vectors(max(max(call.key_dim, call.value_dim) for call in calls)),
    )


def _whole_vectors(size: float) -> int:
    return math.ceil(size / _VECTOR) * _VECTOR
