"""Answers transformers' attention interface with Twinpool's paged kernels."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from engine.kernels.attention.backend import AttentionLayer
from engine.kernels.interface import HeadNorms, Norm, Projection
from engine.models.interface import Model
from engine.models.spec import ModelSpec
from engine.models.transformers_backend import copies
from engine.models.transformers_backend.anatomy import AttentionCall
from engine.models.transformers_backend.step import Rotation, Step, running_step


def fits_a_block(call: AttentionCall, spec: ModelSpec) -> bool:
    """Whether it needs no padding."""
    shape = (call.heads, call.kv_heads, call.key_dim, call.value_dim)
    return shape == (spec.heads, spec.kv_heads, spec.head_dim, spec.head_dim)


class FusedAttention:
    """The `forward` of a module that `copies.is_plain_attention`. The kernel applies head norms and RoPE."""

    def __init__(self, module: Any, qkv: Projection, layer: AttentionLayer) -> None:
        self._qkv, self._layer, self._output = qkv, layer, module.o_proj.forward
        self._head_norms = None
        if copies.has_head_norms(module):
            norms = (Norm(each.weight, each.variance_epsilon) for each in (module.q_norm, module.k_norm))
            self._head_norms = HeadNorms(*norms)

    def __call__(
        self, hidden_states: torch.Tensor, position_embeddings: Rotation, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, None]:
        step = running_step.get()
        step.rotate_by(position_embeddings)
        attended = step.attend(self._qkv(hidden_states[0].contiguous()), self._layer, self._head_norms)
        step.layer_done()
        return self._output(attended[None]), None


class PagedAttention:
    """One call in a forward pass. Under TP it attends with this rank's heads, whatever the model's plan."""

    def __init__(
        self, call: AttentionCall, layers: range, model: Model, kv_scales: tuple[float, float] = (1.0, 1.0)
    ) -> None:
        """`layers` are its layers of the KV cache, counted within the pipeline stage."""
        self._call, self._groups, self._spec = call, model.groups, model.spec
        self._kv_scales, self._two_way = kv_scales, model.spec.is_two_way(call.window)
        heads, kv_heads = model.shard.of(call.heads), model.shard.kv_heads
        self._heads = slice(heads.start, heads.stop)
        self._kv_heads = slice(kv_heads.start * len(layers), kv_heads.stop * len(layers))
        self._places = [model.spec.kv_layout.place(layer) for layer in layers]
        self._fits = fits_a_block(call, model.shard.whole)

    def __call__(
        self,
        step: Step,
        module: Any,
        query: torch.Tensor,  # [1, heads, tokens, head_dim], as are the next two
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Any,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: torch.Tensor | None = None,
        **rest: Any,
    ) -> torch.Tensor:
        """[1, tokens, heads, value_dim]"""
        call, dtype = self._call, step.hidden.dtype
        query, key, value = (each[0].transpose(0, 1).to(dtype) for each in (query, key, value))
        is_unsharded = self._groups.tensor_parallel is not None and query.shape[1] == call.heads
        if is_unsharded:
            query, key, value = query[:, self._heads], key[:, self._kv_heads], value[:, self._kv_heads]
        scale = query.shape[2] ** -0.5 if scaling is None else scaling
        sinks = None if s_aux is None else s_aux.flatten()[self._heads].float()
        weighing = (scale, softcap, sinks, call.chunked, self._kv_scales, self._two_way)
        layers = [AttentionLayer(index, call.window, group, *weighing) for group, index in self._places]
        out = self._attend(step, module, query, key, value, layers)
        if is_unsharded:
            out = self._groups.all_gather(out.flatten(1), call.heads * out.shape[2]).unflatten(
                1, (call.heads, -1)
            )
        return out[None]

    def _attend(
        self,
        step: Step,
        module: Any,
        query: torch.Tensor,  # [tokens, this rank's heads, head_dim], as are the next two
        key: torch.Tensor,
        value: torch.Tensor,
        layers: list[AttentionLayer],
    ) -> torch.Tensor:
        step.rotate_by(None)  # The model has applied its own.
        if self._fits:
            out = step.attend(torch.cat((query, key, value), dim=1).flatten(1), layers[0])
            step.layer_done()
            return out.view(query.shape)
        # Heads as [a block's KV heads, layers, those that share a KV head], padded to a block's shape.
        spec = self._spec
        by_layer, block_group = (spec.kv_heads, len(layers), -1), spec.heads // spec.kv_heads
        group = query.shape[1] // key.shape[1]
        padded = [
            functional.pad(each.unflatten(1, by_layer), (0, spec.head_dim - each.shape[2], 0, more_heads))
            for each, more_heads in ((query, block_group - group), (key, 0), (value, 0))
        ]
        outs = []
        for index, layer in enumerate(layers):
            if layer.sinks is not None:
                sinks = functional.pad(layer.sinks.unflatten(0, by_layer)[:, index], (0, block_group - group))
                layer = replace(layer, sinks=sinks.flatten().contiguous())
            qkv = torch.cat([each[:, :, index].flatten(1) for each in padded], dim=1)
            outs.append(step.attend(qkv, layer).unflatten(1, (spec.kv_heads, block_group, -1)))
            step.layer_done()
        return torch.stack(outs, dim=2)[..., :group, : value.shape[2]].flatten(1, 3)


class LatentAttention(PagedAttention):
    """MLA that never expands the latent: its two up-projections move to the query and to the result."""

    def __init__(self, call: AttentionCall, layers: range, model: Model) -> None:
        super().__init__(call, layers, model)
        self._backend = model.kernels.attention

    def _attend(
        self,
        step: Step,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,  # The latent.
        value: torch.Tensor,  # The rotated key.
        layers: list[AttentionLayer],
    ) -> torch.Tensor:
        rank, rope_dim = key.shape[2], value.shape[2]
        up = module.kv_b_proj.weight.view(query.shape[1], -1, rank)
        key_up, value_up = up.split([query.shape[2] - rope_dim, module.v_head_dim], dim=1)
        absorbed = torch.bmm(query[..., :-rope_dim].transpose(0, 1), key_up).transpose(0, 1)
        metadata = step.batch.attention
        first_half, second_half = _halves(key, value).unbind(2)
        self._backend.write_kv(first_half, second_half, layers[0], step.cache, metadata)
        out = self._backend.attend(
            _halves(absorbed, query[..., -rope_dim:]).flatten(2), layers[0], step.cache, metadata
        )
        step.layer_done()
        return torch.bmm(out.transpose(0, 1), value_up.mT).transpose(0, 1)


def _halves(latent: torch.Tensor, rotated: torch.Tensor) -> torch.Tensor:
    """[tokens, heads, 2, head_dim], as `AttentionBackend.attend` describes."""
    return torch.cat((latent.unflatten(2, (2, -1)), rotated.unflatten(2, (2, -1))), dim=3)
