"""Gemma 3's text model: a norm on both sides of each block, GELU, and a RoPE for each kind of layer."""

import torch
from torch.nn import functional

from engine.kernels.interface import Attention, HeadNorms, Norm
from engine.models.layer_builder import LayerBuilder, WritesKV, normalized


def gemma_norm(stored: Norm, scale: float = 1.0) -> Norm:
    """Gemma's norm multiplies by one plus the stored weight."""
    return Norm((1 + stored.weight.float()) * scale, stored.eps)


class Gemma3Layer:
    only_kernels = False

    def __init__(self, builder: LayerBuilder) -> None:
        spec, self._groups = builder.shard.whole, builder.groups
        before_attention, self._after_attention, before_mlp, self._after_mlp = (
            gemma_norm(builder.norm(f"{name}_layernorm"))
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self._qkv, self._output = builder.qkv(before_attention), builder.output()
        self._layer = builder.attention()
        self._head_norms = HeadNorms(
            query=gemma_norm(builder.norm("self_attn.q_norm", spec.head_dim), spec.query_scale),
            key=gemma_norm(builder.norm("self_attn.k_norm", spec.head_dim)),
        )
        self.writes_kv = WritesKV(self._qkv, self._layer, self._head_norms)
        self._gate_up = builder.gate_up("mlp", spec.intermediate_size, before_mlp, gated=False)
        self._down = builder.down("mlp", spec.intermediate_size)

    def __call__(self, hidden: torch.Tensor, attend: Attention) -> None:
        attended = self._output(attend(self._qkv(hidden), self._layer, self._head_norms))
        hidden += normalized(self._groups.all_reduce(attended), self._after_attention)
        gate, up = self._gate_up(hidden).chunk(2, dim=1)
        mixed = self._down(functional.gelu(gate, approximate="tanh") * up)
        hidden += normalized(self._groups.all_reduce(mixed), self._after_mlp)
