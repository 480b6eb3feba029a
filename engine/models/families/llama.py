"""Llama, and the families that differ from it only in their weights and windows.

Mistral adds a sliding window, Qwen2 biases, and Qwen3 a norm over each head's queries and keys.
"""

import torch

from engine.kernels.interface import Attention, HeadNorms
from engine.models.layer_builder import LayerBuilder, WritesKV, add_residual


class SelfAttention:
    def __init__(self, builder: LayerBuilder) -> None:
        spec, self._groups = builder.shard.whole, builder.groups
        self._qkv, self._output = builder.qkv(builder.norm("input_layernorm")), builder.output()
        self._layer = builder.attention()
        self._head_norms = None
        if spec.has_head_norms:
            self._head_norms = HeadNorms(
                query=builder.norm("self_attn.q_norm", spec.head_dim),
                key=builder.norm("self_attn.k_norm", spec.head_dim),
            )
        self.writes_kv = WritesKV(self._qkv, self._layer, self._head_norms)

    def __call__(self, hidden: torch.Tensor, attend: Attention) -> None:
        attended = attend(self._qkv(hidden), self._layer, self._head_norms)
        add_residual(hidden, self._output, attended, self._groups)


class LlamaLayer:
    only_kernels = True

    def __init__(self, builder: LayerBuilder) -> None:
        inner, self._groups = builder.shard.whole.intermediate_size, builder.groups
        self._attention = SelfAttention(builder)
        self.writes_kv = self._attention.writes_kv
        self._gate_up = builder.gate_up("mlp", inner, builder.norm("post_attention_layernorm"))
        self._down = builder.down("mlp", inner)

    def __call__(self, hidden: torch.Tensor, attend: Attention) -> None:
        self._attention(hidden, attend)
        add_residual(hidden, self._down, self._gate_up(hidden), self._groups)
