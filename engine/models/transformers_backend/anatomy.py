"""Finds out what a model's layers keep, by running a few tokens through it with hollow weights."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from engine.errors import SetupError
from engine.models.spec import RoutedExperts
from engine.models.transformers_backend import hooks, skeleton
from engine.models.transformers_backend.contents import Contents
from engine.models.transformers_backend.operators import is_experts, is_llama4_experts

_TOKENS = 3
_INDEXED = re.compile(r"\.[1-9]")  # In the names of a list's later modules, whose number may vary.
_ROUTED = re.compile(r"\.\d|\.experts\.")
_FAR = 1 << 24  # A position beyond any window.
# torch functions that bring a value to the host, or one from pageable memory to the device.
_WAITING = frozenset(
    ["item", "tolist", "__bool__", "__int__", "__index__", "nonzero", "unique", "bincount", "tensor"]
)


@dataclass(frozen=True)
class AttentionCall:
    """One call of transformers' attention interface, which Twinpool's kernels answer."""

    module: str
    decoder_layer: int
    heads: int
    kv_heads: int
    key_dim: int  # With latent attention, the latent's size,
    value_dim: int  # and the rotated key's.
    is_latent: bool
    window: int | None
    chunked: bool


@dataclass(frozen=True)
class CacheUser:
    """A module that runs as transformers wrote it, on a cache layer that is filled from Twinpool's blocks."""

    module: str
    class_name: str
    decoder_layer: int
    contents: Contents


@dataclass
class Anatomy:
    layers: str  # The name of the list of decoder layers.
    # The models inside the outermost, down to the one that has those layers, and the class of each's output.
    nested: dict[str, Any] = field(default_factory=dict)
    parts: list[AttentionCall | CacheUser] = field(default_factory=list)  # In the order in which they run.
    called: set[str] = field(default_factory=set)  # The modules that text passes through.
    # The linear modules that get one row for each token, with their outputs and inputs. LoRA may adapt them.
    token_linears: dict[str, tuple[int, int]] = field(default_factory=dict)
    # For each decoder layer, what it is made of. Layers of one make differ only in their weights.
    makes: list[frozenset[object]] = field(default_factory=list)
    hidden_size: int = 0
    vocab_size: int = 0
    has_plain_layers: bool = True  # Each runs once, and returns the hidden state alone.
    waits_for_device: bool = False
    length_by_token: bool = True  # It accepts a cache whose length is a tensor; see `PackedCache`.
    dense_weights: int = 0
    expert_weights: int = 0
    expert_fraction: float = 1.0
    experts: RoutedExperts | None = None
    # Of the decoder layers, but for routed experts: name, outputs, inputs and style in the TP plan.
    matrices: list[tuple[str, int, int, str | None]] = field(default_factory=list)

    @property
    def decoder(self) -> str:
        return max(self.nested, key=len)

    def drop_other_modalities(self, model: nn.Module) -> None:
        """Removes what text does not pass through, such as a vision tower."""
        for outer in {"", *self.nested} - {self.decoder}:
            module = model.get_submodule(outer)
            for attribute, _ in list(module.named_children()):
                name = f"{outer}.{attribute}".lstrip(".")
                if not any(f"{called}.".startswith(f"{name}.") for called in self.called):
                    setattr(module, attribute, None)


def has_latent_attention(module: nn.Module) -> bool:
    return hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj")


def keep_latent(module: Any) -> None:
    """The attention function then gets the latent as its key, and the rotated key as its value."""
    module.expand_kv = lambda latent, rotated_key: (latent, rotated_key)


@cache
def anatomy_of(config_json: str, dtype: torch.dtype) -> Anatomy:
    with torch.no_grad():
        try:
            return _Tracer(skeleton.build(config_json, dtype)).trace(length_by_token=True)
        except TypeError:
            return _Tracer(skeleton.build(config_json, dtype)).trace(length_by_token=False)


class _HollowProducts(TorchFunctionMode):
    """Skips the products with weights, and notes what would make a GPU's host wait."""

    waited = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if function is functional.linear and args[0].shape[-1] == args[1].shape[-1]:
            return args[0].new_zeros(*args[0].shape[:-1], len(args[1]))
        if name in ("addmm", "bmm"):
            return args[-2].new_zeros(*args[-2].shape[:-1], args[-1].shape[-1])
        self.waited |= name in _WAITING or (name == "where" and len(args) == 1)
        return function(*args, **(kwargs or {}))


class _RecordingCache(DynamicCache):  # type: ignore[misc]
    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.rates: dict[str, int] = {}

    def update_compressed_states(
        self, *args: Any, group_size: int = 1, name: str = "indexer", **kwargs: Any
    ) -> Any:
        self.rates[name] = group_size
        return super().update_compressed_states(*args, group_size=group_size, name=name, **kwargs)


class _Tracer:
    """The first pass is transformers' own, and shows what each module caches. The second is packed."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._anatomy = Anatomy(skeleton.find_layers(model))
        self._layers = model.get_submodule(self._anatomy.layers)
        self._names = {module: name for name, module in model.named_modules()}
        self._cached: dict[nn.Module, tuple[Contents, Any]] = {}  # With what the module returned.
        self._layers_run: list[int] = []
        self._mode = _HollowProducts()

    def trace(self, length_by_token: bool) -> Anatomy:
        anatomy, model = self._anatomy, self._model
        anatomy.length_by_token = length_by_token
        self._hollow_out()
        token_ids, positions = torch.zeros(1, _TOKENS, dtype=torch.int64), torch.arange(_TOKENS)
        with self._watching(), self._mode:
            logits = model(
                input_ids=token_ids, cache=DynamicCache(config=model.config), use_cache=True
            ).logits
        anatomy.vocab_size = logits.shape[-1]

        self._replace_cache_users()
        skeleton.set_attention(model, hooks.IMPLEMENTATION)
        for index, layer in enumerate(self._layers):
            layer.register_forward_pre_hook(lambda *_, index=index: self._layers_run.append(index))
            layer.register_forward_hook(self._after_layer)
        hooks.attention_function.set(self._attend)
        self._mode.waited = False
        with self._mode:
            model.get_submodule(anatomy.decoder)(
                input_ids=token_ids,
                position_ids=positions[None],
                cache=hooks.PackedCache(positions if length_by_token else None),
                use_cache=True,
            )
        if not anatomy.parts:
            raise SetupError("none of its layers uses transformers' cache")
        anatomy.waits_for_device = self._mode.waited
        anatomy.has_plain_layers &= self._layers_run == list(range(len(self._layers)))
        for index, layer in enumerate(self._layers):
            calls = [
                part
                for part in anatomy.parts
                if isinstance(part, AttentionCall) and part.decoder_layer == index
            ]
            masks = [(call.window is None, call.chunked) for call in calls]
            modules = [
                (name, type(module)) for name, module in layer.named_modules() if not _INDEXED.search(name)
            ]
            anatomy.makes.append(frozenset([*modules, *masks]))
        return anatomy

    def _hollow_out(self) -> None:
        """Gives each weight one zero for all of its memory."""
        anatomy = self._anatomy
        anatomy.dense_weights = sum(each.numel() for each in self._layers.parameters())
        plan = self._model.tp_plan or {}
        for name, module in self._layers.named_modules(prefix=anatomy.layers):
            weight = module._parameters.get("weight")
            if weight is not None and weight.dim() == 2 and not isinstance(module, nn.Embedding):
                outputs, inputs = weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
                anatomy.matrices.append((name, outputs, inputs, plan.get(re.sub(r"\.\d+\.", ".*.", name))))
        for module in self._model.modules():
            for store in (module._parameters, module._buffers):
                for name, tensor in store.items():
                    if tensor is not None:
                        store[name] = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
            if is_experts(module):
                module.forward = partial(self._experts, module)
            elif is_llama4_experts(module):
                self._count_experts(module.experts, module.top_k)

    def _experts(self, module: Any, x: torch.Tensor, chosen: torch.Tensor, weights: Any) -> torch.Tensor:
        if not self._layers_run:
            self._count_experts(module, chosen.shape[-1])
        return x

    def _count_experts(self, experts: Any, top_k: int) -> None:
        weights = sum(each.numel() for each in experts.parameters())
        self._anatomy.expert_weights += weights
        self._anatomy.dense_weights -= weights
        self._anatomy.expert_fraction = top_k / len(experts.down_proj)
        count, rows, columns = experts.down_proj.shape
        inner, hidden = (rows, columns) if getattr(experts, "is_transposed", True) else (columns, rows)
        layers = 1 + (self._anatomy.experts.layers if self._anatomy.experts else 0)
        self._anatomy.experts = RoutedExperts(
            layers, count, top_k, hidden, inner, getattr(experts, "has_gate", True)
        )

    @contextmanager
    def _watching(self) -> Iterator[None]:
        handles = [module.register_forward_hook(self._after_module) for module in self._names]
        children: list[Any] = [child for layer in self._layers for child in layer.children()]
        for child in children:
            child.forward = partial(self._with_empty_cache, child, child.forward)
        yield
        for handle in handles:
            handle.remove()
        for child in children:
            child.forward = child.forward.args[1]

    def _after_module(self, module: nn.Module, args: Any, output: Any) -> None:
        anatomy, name = self._anatomy, self._names[module]
        anatomy.called.add(name)
        if type(module) in (nn.Linear, Conv1D) and self._is_adaptable(name, args):
            anatomy.token_linears[name] = (output.shape[-1], args[0].shape[-1])
        if isinstance(module, PreTrainedModel) and anatomy.layers.startswith(f"{name}."):
            anatomy.nested[name] = type(output)
            anatomy.hidden_size = output[0].shape[-1]

    def _is_adaptable(self, name: str, args: Any) -> bool:
        """A routed expert may get every token here by chance. What is kept in float32 is not replaced."""
        within_layer = name.removeprefix(f"{self._anatomy.layers}.")
        is_exact = any(re.search(pattern, name) for pattern in self._model._get_dtype_plan(torch.float16))
        is_by_token = len(args) == 1 and args[0].shape[:-1].numel() == _TOKENS
        return within_layer != name and is_by_token and not is_exact and not _ROUTED.search(within_layer)

    def _with_empty_cache(
        self, module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not any(isinstance(each, Cache) for each in (*args, *kwargs.values())):
            return forward(*args, **kwargs)
        empty = _RecordingCache(self._model.config)
        output = forward(
            *(empty if isinstance(each, Cache) else each for each in args),
            **{key: empty if isinstance(each, Cache) else each for key, each in kwargs.items()},
        )
        for layer in empty.layers:
            if contents := Contents.of(layer, empty.rates):
                self._cached[module] = (contents, output)
        return output

    def _replace_cache_users(self) -> None:
        """A class that needs its own cache in one layer gets it in all, so that their blocks are alike."""
        classes = {
            type(module)
            for module, (contents, _) in self._cached.items()
            if not (
                contents.is_only_kv and hasattr(sys.modules[module.__module__], "ALL_ATTENTION_FUNCTIONS")
            )
        }
        for module in self._names:
            if module in self._cached and type(module) in classes:
                module.forward = partial(self._use_cache, module)
            elif has_latent_attention(module):
                keep_latent(module)

    def _use_cache(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        contents, output = self._cached[module]
        user = CacheUser(self._names[module], type(module).__name__, self._layers_run[-1], contents)
        self._anatomy.parts.append(user)
        return output

    def _after_layer(self, layer: nn.Module, args: Any, output: Any) -> None:
        shape = (1, _TOKENS, self._anatomy.hidden_size)
        self._anatomy.has_plain_layers &= isinstance(output, torch.Tensor) and output.shape == shape

    def _attend(self, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **rest: Any) -> Any:
        waited, is_latent, name = self._mode.waited, has_latent_attention(module), self._names[module]
        window, chunked = _window_of(attention_mask)
        self._mode.waited = waited
        self._anatomy.has_plain_layers &= name.startswith(f"{self._anatomy.layers}.")
        call = AttentionCall(
            module=name,
            decoder_layer=self._layers_run[-1] if self._layers_run else 0,
            heads=query.shape[1],
            kv_heads=key.shape[1],
            key_dim=key.shape[3],
            value_dim=value.shape[3],
            is_latent=is_latent,
            window=window,
            chunked=chunked,
        )
        self._anatomy.parts.append(call)
        if is_latent:
            self._anatomy.called.discard(f"{name}.kv_b_proj")
            self._anatomy.token_linears.pop(f"{name}.kv_b_proj", None)
        return query.new_zeros(1, _TOKENS, call.heads, module.v_head_dim if is_latent else call.value_dim)


def _window_of(mask: Any) -> tuple[int | None, bool]:
    """The mask's window, and whether that is chunked."""
    if not isinstance(mask, hooks.Mask):
        raise SetupError("its attention has a mask of its own making")

    def sees(query: int, key: int) -> bool:
        return bool(mask.sees(*torch.tensor([0, 0, query, key])))

    if sees(0, 1):
        raise SetupError("its attention is not causal")
    if mask.window is None and not sees(_FAR, 0):
        raise SetupError("its attention has a mask of its own making")
    if mask.window is not None and mask.window < 1:
        raise SetupError(f"its sliding window is {mask.window}")
    return mask.window, mask.window is not None and not sees(mask.window, mask.window - 1)
