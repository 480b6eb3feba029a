"""Recognises blocks that have fused kernels. transformers gives each architecture a copy of their code."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as llama
from transformers.models.mixtral.modeling_mixtral import MixtralAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention


def is_rms_norm(module: Any) -> bool:
    return _is_copy(type(module).forward, llama.LlamaRMSNorm.forward)


def is_gated_mlp(module: Any) -> bool:
    if not _is_copy(type(module).forward, llama.LlamaMLP.forward):
        return False
    linears = (module.gate_proj, module.up_proj, module.down_proj)
    is_plain = all(type(each) is nn.Linear and each.bias is None for each in linears)
    return is_plain and isinstance(module.act_fn, SiLUActivation | nn.SiLU)


def has_head_norms(module: Any) -> bool:
    return _is_copy(type(module).forward, Qwen3Attention.forward)


def is_plain_attention(module: Any) -> bool:
    """Three projections, perhaps a norm over each head, RoPE over whole heads, and the output projection."""
    forward, originals = type(module).forward, (llama.LlamaAttention, MixtralAttention, Qwen2Attention)
    if has_head_norms(module):
        if not (is_rms_norm(module.q_norm) and is_rms_norm(module.k_norm)):
            return False
    elif not any(_is_copy(forward, each.forward) for each in originals):
        return False
    beside = inspect.unwrap(forward).__globals__
    rotates_alike = all(
        _is_copy(beside.get(name), vars(llama)[name]) for name in ("apply_rotary_pos_emb", "rotate_half")
    )
    linears = (module.q_proj, module.k_proj, module.v_proj)
    has_one_kind_of_bias = len({each.bias is None for each in linears}) == 1
    return rotates_alike and all(type(each) is nn.Linear for each in linears) and has_one_kind_of_bias


def _is_copy(function: Callable[..., Any] | None, original: Callable[..., Any]) -> bool:
    own, other = (getattr(each and inspect.unwrap(each), "__code__", None) for each in (function, original))
    parts = ("co_code", "co_names", "co_consts")
    return other is not None and all(getattr(own, part, None) == getattr(other, part) for part in parts)
