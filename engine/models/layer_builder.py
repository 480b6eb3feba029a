"""Builds a layer's operators from a checkpoint, taking only this rank's shard of each weight."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch.nn import functional

from engine.distributed.parallel import Shard
from engine.distributed.process_groups import ProcessGroups
from engine.kernels.attention.backend import AttentionLayer
from engine.kernels.interface import Attention, HeadNorms, Kernels, Norm, Projection, SparseMlp
from engine.kernels.linear.method import LinearShard, LinearWeight
from engine.kernels.linear.quantized import fuse
from engine.kernels.linear.rounding import Quantization, quantize
from engine.models.adapters.slots import AdapterSlots
from engine.models.checkpoint import Checkpoint
from engine.models.dummy import RandomWeights
from engine.models.spec import Experts

Weights = Checkpoint | RandomWeights


@dataclass(frozen=True)
class LayerBuilder:
    """Shards as Megatron does: attention and the MLP each start column-parallel and end row-parallel."""

    index: int
    shard: Shard
    weights: Weights
    kernels: Kernels
    groups: ProcessGroups
    quantization: Quantization
    adapters: AdapterSlots

    def take(self, name: str, *shape: int) -> torch.Tensor:
        """One of this layer's tensors, whole."""
        return self.weights.take(f"model.layers.{self.index}.{name}", *shape)

    def norm(self, name: str, size: int | None = None) -> Norm:
        spec = self.shard.whole
        return Norm(
            self.take(f"{name}.weight", size or spec.hidden_size).to(self.kernels.device, copy=True),
            spec.norm_eps,
        )

    def qkv(self, norm: Norm) -> Projection:
        spec, kv_heads = self.shard.whole, self.shard.kv_heads
        q_size, kv_size = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        own_kv = range(kv_heads.start * spec.head_dim, kv_heads.stop * spec.head_dim)
        shards = [
            LinearShard(self._module("self_attn.q"), q_size, spec.hidden_size, self.shard.of(q_size)),
            LinearShard(self._module("self_attn.k"), kv_size, spec.hidden_size, own_kv),
            LinearShard(self._module("self_attn.v"), kv_size, spec.hidden_size, own_kv),
        ]
        return self._column_parallel(shards, norm, gated=False)

    def attention(self) -> AttentionLayer:
        spec, layer_in_stage = self.shard.spec, self.shard.layers.index(self.index)
        group, index = spec.kv_layout.place(layer_in_stage)
        window = spec.layer_windows[layer_in_stage]
        layer = AttentionLayer(index, window, group, two_way=spec.is_two_way(window))
        scales = self.weights.take_kv_scales(f"model.layers.{self.index}.self_attn")
        return replace(layer, kv_scales=scales) if spec.fp8_kv else layer

    def output(self) -> Projection:
        spec = self.shard.whole
        return self._row_parallel("self_attn.o", spec.heads * spec.head_dim)

    def gate_up(self, name: str, inner: int, norm: Norm | None, gated: bool = True) -> Projection:
        """Unless `gated`, it gives the gate and the up columns side by side."""
        return self._column_parallel(self._gate_up_shards(name, inner, self.shard.of(inner)), norm, gated)

    def down(self, name: str, inner: int) -> Projection:
        return self._row_parallel(f"{name}.down", inner)

    def sparse_mlp(self, norm: Norm, router: str, names: list[str], experts: Experts) -> SparseMlp:
        """This rank's experts, or its slices of them. They have no biases. The router is never rounded."""
        spec, inner = self.shard.whole, experts.intermediate_size
        shard = LinearShard(f"model.layers.{self.index}.{router}", experts.count, spec.hidden_size)
        own, units = self.shard.experts(len(names)), self.shard.of_expert(inner)
        self.weights.leave(
            [f"model.layers.{self.index}.{name}." for name in names[: own.start] + names[own.stop :]]
        )
        names = names[own.start : own.stop]
        return SparseMlp(
            norm,
            router=fuse([self.weights.take_linear(shard, spec.quantized)]),
            gate_ups=[self._load(self._gate_up_shards(name, inner, units)) for name in names],
            downs=[self._load([self._row_shard(f"{name}.down", inner, units)]) for name in names],
            top_k=experts.per_token,
            shares_add_up=experts.shares_add_up,
        )

    def _load(self, shards: list[LinearShard]) -> LinearWeight:
        """Modules that have one input, fused: their outputs come side by side."""
        stored = self.shard.whole.quantized
        return quantize(
            fuse([self.weights.take_linear(shard, stored) for shard in shards]), self.quantization
        )

    def _gate_up_shards(self, name: str, inner: int, own: range) -> list[LinearShard]:
        hidden_size = self.shard.whole.hidden_size
        return [
            LinearShard(self._module(f"{name}.{half}"), inner, hidden_size, own) for half in ("gate", "up")
        ]

    def _row_shard(self, name: str, inputs: int, own: range) -> LinearShard:
        hidden_size = self.shard.whole.hidden_size
        return LinearShard(self._module(name), hidden_size, inputs, own_inputs=own)

    def _column_parallel(self, shards: list[LinearShard], norm: Norm | None, gated: bool) -> Projection:
        weight = self._load(shards)
        bias = (
            torch.cat([self._bias(shard) for shard in shards]) if any(map(self._has_bias, shards)) else None
        )
        return self.kernels.projection(weight, bias, norm, gated, self.adapters.stack_for(shards))

    def _row_parallel(self, name: str, inputs: int) -> Projection:
        shard = self._row_shard(name, inputs, self.shard.of(inputs))
        weight = self._load([shard])
        bias = self._bias(shard).clone() if self._has_bias(shard) else None
        # The all-reduce that follows must count the bias once.
        bias = bias if self.shard.dense_rank == 0 else None
        return self.kernels.projection(weight, bias, lora_stack=self.adapters.stack_for([shard]))

    def _module(self, projection: str) -> str:
        return f"model.layers.{self.index}.{projection}_proj"

    def _bias(self, shard: LinearShard) -> torch.Tensor:
        return self.weights.take(f"{shard.module}.bias", shard.outputs, rows=shard.own_outputs)

    def _has_bias(self, shard: LinearShard) -> bool:
        """A bias that config.json declares and the checkpoint lacks is zero, as in transformers."""
        projection = shard.module.rpartition(".")[2].removesuffix("_proj")
        return projection in self.shard.whole.biased and f"{shard.module}.bias" in self.weights


class WritesKV:
    """A layer that only fills the cache. Its queries see themselves alone, which costs next to nothing."""

    def __init__(self, qkv: Projection, layer: AttentionLayer, head_norms: HeadNorms | None) -> None:
        self._qkv = qkv
        self._layer = replace(layer, window=1)
        self._head_norms = head_norms

    def __call__(self, hidden: torch.Tensor, attend: Attention) -> None:
        attend(self._qkv(hidden), self._layer, self._head_norms)


class DecoderLayer(Protocol):
    writes_kv: WritesKV
    only_kernels: bool  # It uses no operator of torch's own.

    def __call__(self, hidden: torch.Tensor, attend: Attention) -> None:
        """Adds this layer's work to `hidden`, which is [tokens, hidden_size]."""


def add_residual(
    hidden: torch.Tensor, projection: Projection, x: torch.Tensor, groups: ProcessGroups
) -> None:
    """Adds to `hidden` a row-parallel projection of `x`, summed over the TP ranks."""
    if groups.tensor_parallel is None:
        projection(x, add_to=hidden)
    else:
        hidden += groups.all_reduce(projection(x))


def normalized(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    """RMSNorm in torch, for a norm that is not fused into a projection."""
    return (functional.rms_norm(x.float(), x.shape[-1:], eps=norm.eps) * norm.weight).to(x.dtype)
