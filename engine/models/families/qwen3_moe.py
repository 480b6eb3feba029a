"""Qwen3 with a mixture of experts."""

import torch
from torch.nn import functional

from engine.kernels.experts import MixtureOfExperts
from engine.kernels.interface import Attention, SparseMlp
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
        self._attention = SelfAttention(builder)
        self.writes_kv = self._attention.writes_kv
        names = [f"mlp.experts.{index}" for index in range(experts.count)]
        mlp = builder.sparse_mlp(builder.norm("post_attention_layernorm"), "mlp.gate", names, experts)
        fused = builder.kernels.fused_sparse_mlp(mlp) if builder.shard.parallel.tensor == 1 else None
        self.only_kernels = fused is not None
        self._add_mlp = fused or _UnfusedMlp(builder, mlp)

    def __call__(self, hidden: torch.Tensor, attend: Attention) -> None:
        self._attention(hidden, attend)
        self._add_mlp(hidden)


class _UnfusedMlp:
    def __init__(self, builder: LayerBuilder, mlp: SparseMlp) -> None:
        kernels, own = builder.kernels, builder.shard.experts(mlp.router.shape[0])
        self._groups, self._norm = builder.groups, mlp.norm
        self._top_k, self._shares_add_up = mlp.top_k, mlp.shares_add_up
        self._router = kernels.projection(mlp.router)
        up, down = kernels.grouped_projection(mlp.gate_ups), kernels.grouped_projection(mlp.downs)
        first = own.start if builder.shard.parallel.is_wide else None
        self._experts = MixtureOfExperts(len(own), up, _silu_gate, down, first)

    def __call__(self, hidden: torch.Tensor) -> None:
        x = normalized(hidden, self._norm)
        routing_weights, chosen = self._router(x).float().softmax(1).topk(self._top_k)
        if self._shares_add_up:
            routing_weights /= routing_weights.sum(1, keepdim=True)
        hidden += self._groups.through_experts(self._experts, x, chosen, routing_weights)


def _silu_gate(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return functional.silu(gate) * up
