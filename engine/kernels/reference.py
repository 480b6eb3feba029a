"""Plain torch on any device. Every other implementation is tested against this one."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional

from engine.execution.kv_cache import KVCache
from engine.kernels.attention.backend import HND, AttentionBackend, AttentionLayer
from engine.kernels.attention.metadata import AttentionMetadata
from engine.kernels.attention.reference import ReferenceAttention, attend_within_tiles
from engine.kernels.experts import GroupedProjection, one_expert_at_a_time
from engine.kernels.interface import HeadNorms, Layer, Lookup, Norm, Projection, SparseMlp
from engine.kernels.linear.method import LinearWeight
from engine.kernels.linear.unquantized import FloatWeight
from engine.kernels.lora import LoraStack


class ReferenceKernels:
    uses_triton = False
    threads = 1

    def __init__(
        self, device: torch.device, activation_dtype: torch.dtype, attention: AttentionBackend | None = None
    ) -> None:
        self.device = device
        self.activation_dtype = activation_dtype
        # In the GPU back ends' layout, so that a worker that falls back can still exchange KV with others.
        self.attention = attention or ReferenceAttention(HND)
        self._slots = torch.empty(0)

    @property
    def name(self) -> str:
        return type(self).__name__

    def embeddings(self, weight: torch.Tensor) -> Lookup:
        return partial(weight.to(self.device, self.activation_dtype, copy=True).index_select, 0)

    def tied_embeddings(self, weight: torch.Tensor, norm: Norm) -> tuple[Lookup, Projection]:
        table = weight.to(self.device, self.activation_dtype, copy=True)
        return partial(table.index_select, 0), self.projection(FloatWeight(table), norm=norm)

    def select_adapters(self, slots: torch.Tensor, count: int) -> None:
        self._slots = slots

    def projection(
        self,
        weight: LinearWeight,
        bias: torch.Tensor | None = None,
        norm: Norm | None = None,
        gated: bool = False,
        lora_stack: LoraStack | None = None,
    ) -> Projection:
        if weight.input_order is None:
            return self._projection(weight, bias, norm, gated, lora_stack)
        norm = norm and Norm(norm.weight.cpu()[weight.input_order], norm.eps)
        project, order = (
            self._projection(weight, bias, norm, gated, lora_stack),
            weight.input_order.to(self.device),
        )
        if lora_stack:
            lora_stack.input_order = weight.input_order
        return lambda x, add_to=None: project(x.index_select(1, order), add_to)

    def _projection(
        self,
        weight: LinearWeight,
        bias: torch.Tensor | None,
        norm: Norm | None,
        gated: bool,
        lora_stack: LoraStack | None,
    ) -> Projection:
        matmul = weight.reference_matmul(self.device, self.activation_dtype)
        bias, norm = self._place(bias, norm)

        def project(x: torch.Tensor, add_to: torch.Tensor | None = None) -> torch.Tensor:
            x = _normalize(x, norm)
            out = matmul(x, bias, add_to)
            if lora_stack:
                lora_stack.add_reference(x, self._slots, out)
            if not gated:
                return out
            gate, up = out.chunk(2, dim=-1)
            return functional.silu(gate) * up

        return project

    def grouped_projection(
        self, weights: Sequence[LinearWeight], biases: torch.Tensor | None = None
    ) -> GroupedProjection:
        projections = [
            self.projection(weight, None if biases is None else biases[expert])
            for expert, weight in enumerate(weights)
        ]
        return one_expert_at_a_time(projections, outputs=weights[0].shape[0])

    def fused_sparse_mlp(self, mlp: SparseMlp) -> Callable[[torch.Tensor], None] | None:
        return None

    def run_layers(
        self,
        layers: Sequence[Layer],
        hidden: torch.Tensor,
        metadata: AttentionMetadata,
        rope: torch.Tensor,
        cache: KVCache,
        replayable: bool = True,
    ) -> None:
        def attend(
            qkv: torch.Tensor, layer: AttentionLayer, head_norms: HeadNorms | None = None
        ) -> torch.Tensor:
            return self._attend(qkv, layer, head_norms, rope, cache, metadata)

        for layer in layers:
            layer(hidden, attend)

    def _attend(
        self,
        qkv: torch.Tensor,
        layer: AttentionLayer,
        head_norms: HeadNorms | None,
        rope: torch.Tensor,
        cache: KVCache,
        metadata: AttentionMetadata,
    ) -> torch.Tensor:
        heads, kv_heads = cache.spec.heads, cache.spec.kv_heads
        query, key, value = qkv.unflatten(1, (-1, cache.spec.head_dim)).split([heads, kv_heads, kv_heads], 1)
        if head_norms:
            query, key = _normalize(query, head_norms.query), _normalize(key, head_norms.key)
        self.attention.write_kv(_rotate(key, rope), value, layer, cache, metadata)
        return self._attend_rotated(_rotate(query, rope), layer, cache, metadata)

    def _attend_rotated(
        self, query: torch.Tensor, layer: AttentionLayer, cache: KVCache, metadata: AttentionMetadata
    ) -> torch.Tensor:
        out = self.attention.attend(query, layer, cache, metadata).flatten(1)
        return attend_within_tiles(query, out, layer, self.attention.layout, cache, metadata)

    def copy_blocks(self, cache: torch.Tensor, ids: torch.Tensor, piece: torch.Tensor, gather: bool) -> None:
        if gather:
            torch.index_select(cache, 2, ids, out=piece)
        else:
            cache.index_copy_(2, ids, piece)

    def _place(self, bias: torch.Tensor | None, norm: Norm | None) -> tuple[torch.Tensor | None, Norm | None]:
        device, dtype = self.device, self.activation_dtype
        return (
            None if bias is None else bias.to(device, dtype),
            norm and Norm(norm.weight.to(device, dtype), norm.eps),
        )


def _normalize(x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    if norm is None:
        return x
    return functional.rms_norm(x.float(), x.shape[-1:], eps=norm.eps).to(x.dtype) * norm.weight.to(x)


def _rotate(x: torch.Tensor, rope: torch.Tensor) -> torch.Tensor:
    """RoPE on [tokens, heads, head_dim], where each component of the first half pairs with the second's."""
    cos, sin = rope.to(x.dtype)[:, None].chunk(2, dim=-1)
    low, high = x.chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)
