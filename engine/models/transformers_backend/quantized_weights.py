"""Takes a checkpoint's quantised modules past transformers' loader, which would need them as floats.

A weight goes to the parameter that transformers' own renamings give it. That parameter stays empty, and its
module holds the weight until an operator takes it.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter, dot_natural_key

from engine.errors import SetupError
from engine.kernels.linear.method import LinearWeight
from engine.kernels.linear.quantized import fuse
from engine.kernels.linear.unquantized import FloatWeight
from engine.models.quantized import layouts
from engine.models.spec import StoredQuantization

# Gives a stored tensor's name in the model, and the converter that makes it with that source's index.
Rename = Callable[[str], tuple[str, WeightConverter | None, int]]

_HELD = "quantized_weights"
_MXFP4_STACK = re.compile(r"(.+_proj)_blocks")
# Quantisers store experts one by one, also for architectures whose own checkpoints stack them.
_ONE_EXPERT = re.compile(r"(.+\.experts)\.\d+\.(gate|up|down)_proj\.weight")
_STACK_OF = {"gate": ("gate_up_proj", 0), "up": ("gate_up_proj", 1), "down": ("down_proj", 0)}


def place_quantized(
    model: Any, tensors: dict[str, Any], rename: Rename, stored: StoredQuantization | None
) -> set[str]:
    """Removes the quantised modules from `tensors`, which are lazy slices. Returns what they fill."""
    parameters, filled = dict(model.named_parameters(remove_duplicate=False)), {}
    for name in list(tensors):
        if (stack := _MXFP4_STACK.fullmatch(name)) and f"{stack[1]}_scales" in tensors:
            blocks, scales = tensors.pop(name)[...], tensors.pop(f"{stack[1]}_scales")[...]
            filled[rename(stack[1])[0]] = layouts.read_mxfp4_experts(blocks, scales)

    modules = {name.rpartition(".")[0] for name in tensors}
    sources = defaultdict[str, defaultdict[int, list[str]]](
        lambda: defaultdict(list)
    )  # By parameter and part.
    for module in sorted(modules, key=dot_natural_key):
        if layouts.is_quantized(module, tensors) or f"{module}.weight" in tensors:
            target, part = _target_of(module, rename, parameters)
            sources[target][part].append(module)
    for target, parts in sources.items():
        members = [module for part in parts.values() for module in part]
        # Some architectures have a norm with a parameter named `scale`.
        if not any(_is_quantized_matrix(module, tensors) for module in members):
            continue
        if target not in parameters:  # transformers' own conversion, or its report of what is unexpected.
            tensors |= {f"{module}.weight": _read(module, tensors, stored).dense() for module in members}
            continue
        by_expert = zip(*(parts[part] for part in sorted(parts)), strict=False)
        filled[target] = [fuse([_read(module, tensors, stored) for module in each]) for each in by_expert]

    for target in filled.keys() & parameters.keys():
        _hold(model, target, filled[target], parameters[target].shape)
    return set(filled)


def take_linear(module: nn.Module) -> LinearWeight:
    """[outputs, inputs]"""
    if held := _held(module).pop("weight", None):
        return held[0]
    weight: Any = module.weight
    return FloatWeight(weight.detach() if isinstance(module, nn.Linear) else weight.detach().T)


def take_experts(module: nn.Module, attribute: str, is_transposed: bool) -> list[LinearWeight]:
    """Each is [outputs, inputs]."""
    stacked = getattr(module, attribute)
    setattr(module, attribute, None)
    return _held(module).pop(attribute, None) or list(
        map(FloatWeight, stacked.mT if is_transposed else stacked)
    )


def widen_the_rest(module: nn.Module) -> None:
    """Turns into floats what no operator has taken: the model's own code multiplies by those."""
    while held := _held(module):
        attribute, weights = held.popitem()
        empty, dense = getattr(module, attribute), torch.stack([weight.dense() for weight in weights])
        dense = dense if dense.shape[1:] == empty.shape[-2:] else dense.mT
        setattr(
            module, attribute, nn.Parameter(dense.reshape(empty.shape).to(empty.dtype), requires_grad=False)
        )


def _held(module: nn.Module) -> dict[str, list[LinearWeight]]:
    held: dict[str, list[LinearWeight]] = vars(module).setdefault(_HELD, {})
    return held


def _hold(model: Any, target: str, weights: list[LinearWeight], expected: torch.Size) -> None:
    owner, _, attribute = target.rpartition(".")
    shape = (*([len(weights)] if len(expected) == 3 else []), *weights[0].shape)
    is_transposed = type(model.get_submodule(owner)) is not nn.Linear and shape[-2:] == expected[:-3:-1]
    if shape[:-2] != expected[:-2] or not (shape == expected or is_transposed):
        raise SetupError(f"{target} has shape {shape}, but config.json implies {tuple(expected)}")
    _held(model.get_submodule(owner))[attribute] = weights


def _is_quantized_matrix(module: str, tensors: dict[str, Any]) -> bool:
    weight = tensors.get(f"{module}.weight")
    return layouts.is_quantized(module, tensors) and (weight is None or weight[...].element_size() == 1)


def _target_of(module: str, rename: Rename, parameters: dict[str, Any]) -> tuple[str, int]:
    """The parameter, and which part of its outputs. No parameter, if a conversion does more than join."""
    target, converter, part = rename(f"{module}.weight")
    if converter and not all(
        isinstance(each, MergeModulelist | Concatenate) for each in converter.operations
    ):
        return f"{module} before its conversion", 0
    if target not in parameters and (expert := _ONE_EXPERT.fullmatch(target)):
        attribute, part = _STACK_OF[expert[2]]
        return rename(f"{module.rpartition('.experts.')[0]}.experts.{attribute}")[0], part
    return target, part


def _read(module: str, tensors: dict[str, Any], stored: StoredQuantization | None) -> LinearWeight:
    if not layouts.is_quantized(module, tensors):
        return FloatWeight(tensors.pop(f"{module}.weight")[...])
    parts = {
        part: tensors.pop(f"{module}.{part}")[...] for part in layouts.PARTS if f"{module}.{part}" in tensors
    }
    return layouts.read_linear(module, parts, stored)
