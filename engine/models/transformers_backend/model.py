"""One rank's shard of a model whose layers are transformers' own."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from engine.distributed.parallel import Shard
from engine.distributed.process_groups import ProcessGroups
from engine.execution.batch import Batch
from engine.execution.kv_cache import KVCache
from engine.kernels.attention.backend import AttentionLayer
from engine.kernels.interface import Attention, Kernels, Projection
from engine.kernels.linear.rounding import Quantization
from engine.models.checkpoint import Checkpoint
from engine.models.interface import Model
from engine.models.spec import ModelSpec
from engine.models.transformers_backend import copies, hooks, skeleton
from engine.models.transformers_backend.anatomy import AttentionCall, CacheUser, anatomy_of, keep_latent
from engine.models.transformers_backend.attention import (
    FusedAttention,
    LatentAttention,
    PagedAttention,
    fits_a_block,
)
from engine.models.transformers_backend.cache_users import CacheUserRunner
from engine.models.transformers_backend.description import parts_with_layers
from engine.models.transformers_backend.operators import Operators
from engine.models.transformers_backend.quantized_weights import widen_the_rest
from engine.models.transformers_backend.step import Step, running_step
from engine.models.transformers_backend.weights import Filler, MadeUpWeights
from engine.platforms.device import LayerProgress


class _StageEnded(Exception):
    """Carries the hidden state out of transformers' loop over the layers."""


class TransformersDecoder(Model):
    """A step is one sequence to transformers: a batch of one, with each token's own position."""

    def __init__(
        self,
        model: ModelSpec | Shard,
        weights: Checkpoint | MadeUpWeights,
        kernels: Kernels,
        groups: ProcessGroups | None = None,
        quantization: Quantization = "none",
    ) -> None:
        super().__init__(model, kernels, groups, quantization)
        described = self.spec.transformers
        assert described
        self._anatomy = anatomy = anatomy_of(described.config_json, kernels.activation_dtype)
        self._model = skeleton.build(described.config_json, kernels.activation_dtype)
        self._layers = self._model.get_submodule(anatomy.layers)
        starts, stop = described.decoder_layers, self.shard.layers.stop
        self._own_layers = range(
            starts[self.shard.layers.start] if self.shard.stage else 0,
            len(self._layers) if self.shard.is_last_stage else starts[stop],
        )
        self._running_layers = set(self._own_layers)
        self._parts: defaultdict[nn.Module, list[Callable[..., Any]]] = defaultdict(list)  # For each call.

        anatomy.drop_other_modalities(self._model)
        self._load(weights)
        self._attach_kv_cache()
        if anatomy.has_plain_layers:
            for index, layer in enumerate(self._layers):
                layer.forward = partial(self._run_layer, index, layer.forward)
        if self.spec.vision:
            self._model.get_submodule(anatomy.decoder).get_input_embeddings().register_forward_hook(
                _with_images
            )
        # The outermost model then does only what follows its layers: the output layer, and any scale or cap.
        self._decoder = self._model.get_submodule(anatomy.decoder).forward
        self._head_input = [torch.empty(0)]
        for name, output_type in anatomy.nested.items():
            self._model.get_submodule(name).forward = partial(self._give_head_input, output_type)

    @property
    def supports_graphs(self) -> bool:
        has_cache_users = any(isinstance(part, CacheUser) for part in self._anatomy.parts)
        return super().supports_graphs and not has_cache_users and not self._anatomy.waits_for_device

    def shortened(self) -> "TransformersDecoder":
        """The first decoder layer of each make."""
        short = copy.copy(self)
        makes = {self._anatomy.makes[index]: index for index in reversed(self._own_layers)}
        short._running_layers = set(makes.values())
        return short

    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        """Only room for the result, since transformers' decoder starts from the token ids."""
        return token_ids.new_empty(len(token_ids), self.spec.hidden_size, dtype=self.kernels.activation_dtype)

    def forward(
        self, hidden: torch.Tensor, batch: Batch, cache: KVCache, progress: LayerProgress | None = None
    ) -> None:
        rope = torch.empty(len(hidden), self.spec.head_dim, device=hidden.device)
        grid = batch.images.positions if batch.images else None

        def run(hidden: torch.Tensor, attend: Attention) -> None:
            step = Step(batch, cache, attend, rope, progress, hidden[None], self._running_layers)
            resets = (running_step.set(step), hooks.attention_function.set(self._run_part_with_module))
            try:
                result = self._decoder(
                    input_ids=batch.token_ids[None],
                    position_ids=batch.positions[None] if grid is None else grid[:, None],
                    cache=hooks.PackedCache(batch.positions if self._anatomy.length_by_token else None),
                    use_cache=True,
                )[0]
            except _StageEnded as ended:
                (result,) = ended.args
            finally:
                running_step.reset(resets[0])
                hooks.attention_function.reset(resets[1])
            hidden.copy_(result[0])

        self.adapters.select(batch.adapter_slots)
        self.kernels.run_layers([run], hidden, batch.attention, rope, cache, replayable=False)

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        if not len(hidden):
            return hidden.new_empty(0, self.spec.vocab_size)
        self._head_input[0] = hidden[None]
        token_ids = hidden.new_zeros(1, len(hidden), dtype=torch.int64)
        logits: torch.Tensor = self._model(input_ids=token_ids, use_cache=False).logits[0]
        return logits

    def _give_head_input(self, output_type: Any, *args: Any, **kwargs: Any) -> Any:
        return output_type(last_hidden_state=self._head_input[0])

    def _run_layer(
        self, index: int, forward: Callable[..., Any], hidden_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        step = running_step.get()
        if self.shard.stage and index == self._own_layers.start:
            hidden_states = step.hidden
        if index in step.decoder_layers:
            hidden_states = forward(hidden_states, *args, **kwargs)
            if step.batch.images:
                step.batch.images.add_after_layer(index, hidden_states[0])
        if not self.shard.is_last_stage and index == self._own_layers[-1]:
            raise _StageEnded(hidden_states)
        return hidden_states

    def _run_part(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        step = running_step.get()
        return self._parts[module][step.next_call(module)](step, *args, **kwargs)

    def _run_part_with_module(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self._run_part(module, module, *args, **kwargs)

    def _load(self, weights: Checkpoint | MadeUpWeights) -> None:
        model, anatomy, device = self._model, self._anatomy, self.kernels.device
        filler = Filler(model, anatomy.layers, weights, self.kernels.activation_dtype, self.spec.quantized)
        self._kv_scales = filler.kv_scales if self.spec.fp8_kv else {}
        operators = Operators(self, model.tp_plan or {}, anatomy.called, anatomy.token_linears)
        # What a cache user keeps must be the same on every TP rank, as a latent is by itself.
        users = [model.get_submodule(part.module) for part in anatomy.parts if isinstance(part, CacheUser)]
        kept_whole = {each for user in users if not hasattr(user, "kv_b_proj") for each in user.modules()}
        calls = [part for part in anatomy.parts if isinstance(part, AttentionCall)]
        times_called = Counter(call.module for call in calls)
        fusable = {
            call.module
            for call in calls
            if times_called[call.module] == 1 and fits_a_block(call, self.shard.whole)
        }
        self._fused_qkv: dict[nn.Module, Projection | None] = {}

        def place(name: str, module: nn.Module) -> None:
            if name in fusable and copies.is_plain_attention(module):
                self._fused_qkv[module] = operators.fused_qkv(name, module)
            operators.replace(name, module, keep_whole=module in kept_whole)
            widen_the_rest(module)
            module._apply(lambda tensor: tensor.to(device), recurse=False)

        filler.fill(None)
        in_layers = set(self._layers.modules())
        for name, module in model.named_modules():
            if module not in in_layers:
                place(name, module)
        for done, index in enumerate(self._own_layers, 1):
            filler.fill(index)
            for name, module in self._layers[index].named_modules(prefix=f"{anatomy.layers}.{index}"):
                place(name, module)
            if isinstance(weights, Checkpoint):
                weights.progress(done / len(self._own_layers))

    def _attach_kv_cache(self) -> None:
        plain_config = copy.deepcopy(self._model.config.get_text_config())
        skeleton.set_attention(self._model, hooks.IMPLEMENTATION)
        own = self.shard.layers
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        for part, layers in parts_with_layers(self._anatomy, self.shard.whole.kv_heads):
            if layers.start not in own:
                continue
            module = self._model.get_submodule(part.module)
            in_stage = range(layers.start - own.start, layers.stop - own.start)
            if isinstance(part, AttentionCall):
                self._attach_attention(module, part, in_stage)
                continue
            forward = forwards.setdefault(module, module.forward)
            self._parts[module].append(CacheUserRunner(part, in_stage, self, forward))
            module.forward = partial(self._run_part, module)
            for each in module.modules():
                if hasattr(each, "config"):
                    each.config = plain_config

    def _attach_attention(self, module: Any, call: AttentionCall, layers: range) -> None:
        kv_scales = self._kv_scales.get(call.decoder_layer, (1.0, 1.0))
        if qkv := self._fused_qkv.get(module):
            group, index = self.spec.kv_layout.place(layers.start)
            layer = AttentionLayer(
                index,
                call.window,
                group,
                module.scaling,
                chunked=call.chunked,
                kv_scales=kv_scales,
                two_way=self.spec.is_two_way(call.window),
            )
            module.forward = FusedAttention(module, qkv, layer)
        elif call.is_latent:
            keep_latent(module)
            self._parts[module].append(LatentAttention(call, layers, self))
        else:
            self._parts[module].append(PagedAttention(call, layers, self, kv_scales))


def _with_images(module: nn.Module, arguments: Any, embeddings: torch.Tensor) -> None:
    if images := running_step.get().batch.images:
        images.put_into(embeddings[0])
