"""Replaces a model's linear layers and experts with Twinpool's, sharded by the model's own plan."""

import re
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from engine.errors import SetupError
from engine.kernels.experts import GroupedProjection, MixtureOfExperts
from engine.kernels.interface import Projection
from engine.kernels.linear.method import LinearShard, LinearWeight
from engine.kernels.linear.quantized import fuse
from engine.kernels.linear.rounding import quantize
from engine.kernels.linear.unquantized import FloatWeight
from engine.kernels.lora import LoraStack
from engine.models.adapters.targets import target_of
from engine.models.checkpoint import cut
from engine.models.interface import Model
from engine.models.transformers_backend import copies
from engine.models.transformers_backend.quantized_weights import take_experts, take_linear

# The same shards, with inputs and outputs that are whole on every rank.
_WHOLE_ACTIVATIONS = {"colwise": "colwise_gather_output", "rowwise": "rowwise_split_input"}


def is_experts(module: nn.Module) -> bool:
    """Whether it has transformers' experts interface."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def is_llama4_experts(module: nn.Module) -> bool:
    """transformers would run every one of these on every token."""
    return type(module).__name__ == "Llama4TextMoe"


class Operators:
    """Gives a module a new `forward`, and drops the weights that the kernels have taken."""

    def __init__(
        self, model: Model, plan: dict[str, str], called: Container[str], adaptable: Container[str]
    ) -> None:
        self._shard, self._kernels, self._groups = model.shard, model.kernels, model.groups
        self._quantization, self._adapters, self._adaptable = model.quantization, model.adapters, adaptable
        self._plan = plan if model.shard.parallel.dense_ranks > 1 else {}
        self._called = called
        self._fused: set[nn.Module] = set()  # Modules whose parent has taken their weights.

    def replace(self, name: str, module: Any, keep_whole: bool) -> None:
        """With `keep_whole`, every rank sees all of the module's input and output."""
        if module in self._fused:
            return
        if type(module) in (nn.Linear, Conv1D):
            style = self._style(name)
            self._linear(name, module, _WHOLE_ACTIVATIONS.get(style or "", style) if keep_whole else style)
        elif is_experts(module):
            self._experts(module)
        elif is_llama4_experts(module):
            self._llama4_experts(module)
        elif copies.is_gated_mlp(module):
            self._gated_mlp(name, module)
        elif copies.is_rms_norm(module) and module.weight.dtype == self._kernels.activation_dtype:
            module.forward = lambda x: functional.rms_norm(
                x, x.shape[-1:], module.weight, module.variance_epsilon
            )

    def fused_qkv(self, name: str, module: Any) -> Projection | None:
        """Of plain attention, as one product. None if the model's plan does not divide its heads."""
        linears = {f"{name}.{each}_proj": getattr(module, f"{each}_proj") for each in "qkv"}
        if self._shard.parallel.dense_ranks > 1 and any(self._style(each) != "colwise" for each in linears):
            return None
        shards, weights, biases = [], [], []
        for path, linear in linears.items():
            weight = take_linear(linear)
            rows = self._own_outputs(path, weight.shape[0], "colwise")
            shards.append(LinearShard(path, weight.shape[0], weight.shape[1], rows))
            weights.append(weight.cut(rows, None))
            biases += [] if linear.bias is None else [cut(linear.bias, rows, None)]
            drop_weight(linear)
        self._fused.update(linears.values())
        bias = torch.cat(biases) if biases else None
        return self._kernels.projection(self._stored(fuse(weights)), bias, lora_stack=self._stack_for(shards))

    def _own_outputs(self, name: str, outputs: int, style: str) -> range:
        """With fewer KV heads than TP ranks, neighbouring ranks replicate one."""
        if style == "colwise" and name.endswith((".k_proj", ".v_proj")):
            heads, size = self._shard.kv_heads, outputs // self._shard.whole.kv_heads
            return range(heads.start * size, heads.stop * size)
        return self._shard.of(outputs)

    def _style(self, name: str) -> str | None:
        return self._plan.get(re.sub(r"\.\d+\.", ".*.", name))

    def _gated_mlp(self, name: str, module: Any) -> None:
        """Two products, with the activation fused into the first."""
        linears = (module.gate_proj, module.up_proj, module.down_proj)
        gate, up, down = map(take_linear, linears)
        inner, hidden = gate.shape
        own = self._shard.of(inner) if self._style(f"{name}.down_proj") else None
        halves = [LinearShard(f"{name}.{half}_proj", inner, hidden, own) for half in ("gate", "up")]
        gate_up = self._stored(fuse([gate.cut(own, None), up.cut(own, None)]))
        first = self._kernels.projection(gate_up, gated=True, lora_stack=self._stack_for(halves))
        down_stack = self._stack_for([LinearShard(f"{name}.down_proj", hidden, inner, own_inputs=own)])
        second = self._kernels.projection(self._stored(down.cut(None, own)), lora_stack=down_stack)
        groups = self._groups

        def forward(x: torch.Tensor) -> torch.Tensor:
            out = second(first(x.reshape(-1, hidden).contiguous()))
            return (groups.all_reduce(out) if own else out).view(x.shape)

        module.forward = forward
        for each in linears:
            drop_weight(each)
        self._fused.update(linears)

    def _linear(self, name: str, module: Any, style: str | None) -> None:
        weight, dtype = take_linear(module), self._kernels.activation_dtype
        (outputs, inputs), bias = weight.shape, module.bias
        rows = columns = None
        if style in ("colwise", "colwise_gather_output"):
            rows = self._own_outputs(name, outputs, style)
            bias = None if bias is None else cut(bias, rows, None)
        elif style in ("rowwise", "rowwise_split_input"):
            columns = self._shard.of(inputs)
            bias = None if self._shard.tp_rank else bias  # The all-reduce must count it once.
        weight = weight.cut(rows, columns)
        # The model multiplies by this weight itself, or wants it more exact than the activations.
        if name not in self._called or (module.weight.dtype != dtype and not style):
            if rows or module.weight.is_meta:
                dense = weight.dense().to(module.weight.dtype, copy=True)
                module.weight = nn.Parameter(
                    dense.T if isinstance(module, Conv1D) else dense, requires_grad=False
                )
            return
        lora_stack = self._stack_for([LinearShard(name, outputs, inputs, rows, columns)])
        stored = self._stored(weight, is_output_layer=target_of(name).layer < 0)
        project, groups = self._kernels.projection(stored, bias, lora_stack=lora_stack), self._groups

        def forward(x: torch.Tensor) -> torch.Tensor:
            flat = x.reshape(-1, x.shape[-1])
            if style == "rowwise_split_input":
                flat = cut(flat, None, columns)
            out = project(flat.to(dtype).contiguous())
            if columns:
                groups.all_reduce(out)
            elif style == "colwise_gather_output":
                out = groups.all_gather(out, outputs)
            return out.view(*x.shape[:-1], out.shape[1])

        module.forward = forward
        drop_weight(module)

    def _experts(self, module: Any) -> None:
        if module.has_post_expert_norm:
            raise SetupError("its experts have a norm of their own, which is not supported")
        up_name = "gate_up_proj" if module.has_gate else "up_proj"
        names = (up_name, "down_proj")
        up, down = (take_experts(module, name, module.is_transposed) for name in names)
        biases = [getattr(module, f"{name}_bias") for name in names] if module.has_bias else [None, None]
        activation = module._apply_gate if module.has_gate else module.act_fn
        mixture = self._mixture(up, down, biases, activation, interleaved=not module.is_concatenated)
        module.forward = partial(self._groups.through_experts, mixture)

    def _llama4_experts(self, module: Any) -> None:
        experts = module.experts

        def gate(gate_up: torch.Tensor) -> torch.Tensor:
            activated: torch.Tensor = experts.act_fn(gate_up[:, : gate_up.shape[1] // 2])
            return activated * gate_up[:, gate_up.shape[1] // 2 :]

        up, down = (take_experts(experts, name, is_transposed=True) for name in ("gate_up_proj", "down_proj"))
        mixture = self._mixture(up, down, [None, None], gate, interleaved=False)
        module.forward = partial(self._route_llama4, module, mixture)

    def _route_llama4(self, module: Any, mixture: MixtureOfExperts, hidden: torch.Tensor) -> Any:
        """Its router's scores scale an expert's input, and not its output."""
        x = hidden.flatten(0, -2)
        all_scores, logits = module.router(x)
        scores, chosen = all_scores.topk(module.top_k)
        scaled = (x[:, None] * scores[..., None]).flatten(0, 1)
        routed = self._groups.through_experts(
            mixture, scaled, chosen.view(-1, 1), torch.ones_like(scores).view(-1, 1)
        )
        summed = routed.unflatten(0, chosen.shape).sum(1)
        return module.shared_expert(x) + summed, logits

    def _mixture(
        self,
        up: list[LinearWeight],  # Each [inner or twice that, hidden]
        down: list[LinearWeight],  # Each [hidden, inner]
        biases: list[Any],
        activation: Callable[[torch.Tensor], torch.Tensor],
        interleaved: bool,
    ) -> MixtureOfExperts:
        """A rank takes some of the experts, or the same slice of each."""
        shard, inner = self._shard, down[0].shape[1]
        own, held = shard.of_expert(inner), shard.experts(len(up))
        up, down = up[held.start : held.stop], down[held.start : held.stop]
        rows = torch.arange(up[0].shape[0])
        by_unit = rows.view(inner, -1).T if interleaved else rows.view(-1, inner)
        own_rows = by_unit[:, own.start : own.stop].flatten().sort().values
        up_bias, down_bias = (None if each is None else each[held.start : held.stop] for each in biases)
        return MixtureOfExperts(
            len(up),
            self._grouped(
                [each.rows(own_rows) for each in up], None if up_bias is None else up_bias[:, own_rows]
            ),
            activation,
            self._grouped([each.cut(None, own) for each in down], None if own.start else down_bias),
            held.start if shard.parallel.is_wide else None,
        )

    def _grouped(self, weights: list[LinearWeight], biases: torch.Tensor | None) -> GroupedProjection:
        return self._kernels.grouped_projection([self._stored(each) for each in weights], biases)

    def _stack_for(self, shards: list[LinearShard]) -> LoraStack | None:
        return self._adapters.stack_for(shards) if shards[0].module in self._adaptable else None

    def _stored(self, weight: LinearWeight, is_output_layer: bool = False) -> LinearWeight:
        if not isinstance(weight, FloatWeight):
            return fuse([weight])  # It may be a view of the file.
        return quantize(
            FloatWeight(self._narrowed(weight.values.contiguous())), self._quantization, is_output_layer
        )

    def _narrowed(self, weight: torch.Tensor) -> torch.Tensor:
        """A CPU computes in float32, and is faster with a weight that is as narrow as the file had it."""
        if weight.dtype != torch.float32 or self._kernels.device.type != "cpu":
            return weight
        narrowed = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
        return next((each for each in narrowed if torch.equal(each.float(), weight)), weight)


def drop_weight(module: Any) -> None:
    """Models read its type and device. Any other use fails, and cannot pass for right."""
    empty = torch.empty(0, dtype=module.weight.dtype)
    module.weight, module.bias = nn.Parameter(empty, requires_grad=False), None
