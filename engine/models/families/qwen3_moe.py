"""Qwen3 with a mixture of experts."""

import torch

from engine.kernels.interface import Attention
from engine.models.families.llama import LlamaLayer, SelfAttention
from engine.models.layer_builder import DecoderLayer, LayerBuilder, normalized
from engine.models.spec import Experts


def qwen3_moe_layer(builder: LayerBuilder) -> DecoderLayer:
    experts = builder.shard.whole.experts
    return (
        _SparseLayer(builder, experts) if experts and builder.index in experts.layers else LlamaLayer(builder)
    )


class _SparseLayer:
    def __init__(self, builder: LayerBuilder, experts: Experts) -> None:
        self._spec = experts
        self._groups = builder.groups
        self._attention = SelfAttention(builder)
        self._norm = builder.norm("post_attention_layernorm")
        self.writes_kv = self._attention.writes_kv
        self._router = builder.router("mlp.gate", experts.count)
        names = [f"mlp.experts.{index}" for index in range(experts.count)]
        self._experts = builder.experts(names, experts.intermediate_size)

    def __call__(self, hidden: torch.Tensor, attend: Attention) -> None:
        self._attention(hidden, attend)
        x = normalized(hidden, self._norm)
        top_k = self._spec.per_token
        routing_weights, chosen = self._router(x).float().softmax(1).topk(top_k)
        if self._spec.shares_add_up:
            routing_weights /= routing_weights.sum(1, keepdim=True)
        hidden += self._groups.through_experts(self._experts, x, chosen, routing_weights)
