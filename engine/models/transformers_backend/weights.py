"""Fills transformers' model a decoder layer at a time, so that a rank never holds all of the weights."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    rename_source_key,
)
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils.logging import disable_progress_bar

from engine.errors import SetupError
from engine.models.checkpoint import Checkpoint, open_shard
from engine.models.quantized import layouts
from engine.models.spec import StoredQuantization
from engine.models.transformers_backend.quantized_weights import Rename, place_quantized


class MadeUpWeights(Protocol):
    def take(self, name: str, *shape: int) -> torch.Tensor: ...


class Filler:
    """transformers renames and fuses a checkpoint's tensors, as it does when it loads one itself."""

    def __init__(
        self,
        model: Any,
        layers: str,
        weights: Checkpoint | MadeUpWeights,
        dtype: torch.dtype,
        quantized: StoredQuantization | None = None,
        modules: tuple[str, ...] = (),
    ) -> None:
        """With `modules`, it fills only those."""
        self._prefixes = tuple(f"{name}." for name in modules) or ("",)
        self._quantized = quantized
        self.kv_scales: dict[int | None, tuple[float, float]] = {}  # By decoder layer.
        self._model, self._layers, self._weights, self._dtype = model, layers, weights, dtype
        self._stored: defaultdict[int | None, dict[str, Path]] = defaultdict(dict)  # By decoder layer.
        if isinstance(weights, Checkpoint):
            disable_progress_bar()
            self._sort_by_layer(weights.shards)
        self._compute_buffers()

    def fill(self, layer: int | None) -> None:
        """Loads one decoder layer, or with None all that is outside them."""
        model, prefix = self._model, f"{self._layers}." if layer is None else f"{self._layers}.{layer}."
        wanted = {name for name in model.state_dict() if name.startswith(prefix) == (layer is not None)}
        wanted = {name for name in wanted if name.startswith(self._prefixes)}
        if isinstance(self._weights, Checkpoint):
            missing = self._read(layer, wanted)
        else:
            missing = self._make_up(self._weights, wanted)
        if layer is None:
            model.tie_weights(missing_keys=missing, recompute_mapping=False)
        model.requires_grad_(False)
        if missing:
            raise SetupError(f"the checkpoint has no tensor {min(missing)}")

    def _sort_by_layer(self, shards: list[Path]) -> None:
        in_layer, rename = re.compile(rf"{re.escape(self._layers)}\.(\d+)\."), self._renamer()
        for shard in shards:
            for stored_as in open_shard(shard).keys():  # noqa: SIM118 - it is no dict
                if not (name := rename(stored_as)[0]).startswith(self._prefixes):
                    continue
                match = in_layer.match(name)
                if not match and self._quantized:  # A scale goes where its module's weight does.
                    match = in_layer.match(rename(f"{stored_as.rpartition('.')[0]}.weight")[0])
                self._stored[int(match[1]) if match else None][stored_as] = shard

    def _renamer(self) -> Rename:
        model = self._model
        conversions, names = get_model_conversion_mapping(model), model.state_dict()
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

        def rename(stored_as: str) -> tuple[str, WeightConverter | None, int]:
            name, pattern = rename_source_key(
                stored_as, renamings, converters, model.base_model_prefix, names
            )
            if name not in names and stored_as in names:
                return stored_as, None, 0
            converter = by_pattern.get(pattern)
            return name, converter, converter.source_patterns.index(pattern) if converter else 0

        return rename

    def _read(self, layer: int | None, wanted: set[str]) -> set[str]:
        model, stored = self._model, self._stored[layer]
        files = {shard: open_shard(shard) for shard in set(stored.values())}
        tensors = {
            name: files[shard].get_slice(name)
            for name, shard in stored.items()
            if not name.endswith(layouts.UNUSED)
        }
        if self._quantized:
            kv_scales = {name: tensors.pop(name)[...] for name in stored if name.endswith(layouts.KV_SCALES)}
            self.kv_scales[layer] = layouts.kv_scales_of(kv_scales)
            wanted = wanted - place_quantized(model, tensors, self._renamer(), self._quantized)
        for name, tensor in tensors.items():
            if not isinstance(tensor, torch.Tensor) and tensor.get_dtype().startswith(("F8", "F4", "I8")):
                raise SetupError(f"{name} is quantised to {tensor.get_dtype()}, which is not supported")
        config = LoadStateDictConfig(
            dtype=self._dtype,
            dtype_plan=model._get_dtype_plan(self._dtype),
            weight_mapping=get_model_conversion_mapping(model),
        )
        report, _ = convert_and_load_state_dict_in_model(model, tensors, config)
        model._adjust_missing_and_unexpected_keys(report)
        for name, shape, expected in report.mismatched_keys:
            raise SetupError(f"{name} has shape {tuple(shape)}, but config.json implies {tuple(expected)}")
        # A weight that the model ignored would give wrong tokens and no other sign.
        for name in report.unexpected_keys:
            if name.startswith(f"{self._layers}.") and not _is_zero_bias(name, tensors):
                raise SetupError(f"the checkpoint has tensors that the model does not use, such as {name}")
        return wanted & set(report.missing_keys)

    def _make_up(self, weights: MadeUpWeights, wanted: set[str]) -> set[str]:
        tied = wanted & set(self._model.all_tied_weights_keys)
        for name, empty in list(self._model.named_parameters(remove_duplicate=False)):
            if name in wanted - tied:
                owner, _, attribute = name.rpartition(".")
                tensor = weights.take(name, *empty.shape).to("cpu", empty.dtype)
                setattr(
                    self._model.get_submodule(owner), attribute, nn.Parameter(tensor, requires_grad=False)
                )
        return tied

    def _compute_buffers(self) -> None:
        """Such as RoPE's frequencies, which no checkpoint has."""
        for module in self._model.modules():
            module._is_hf_initialized = False
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = torch.zeros_like(buffer, device="cpu")
        for parameter in self._model.parameters():
            parameter._is_hf_initialized = True
        self._model.initialize_weights()


def _is_zero_bias(name: str, tensors: dict[str, Any]) -> bool:
    """GPTQ's tools give every layer a bias, of zeros if it had none."""
    return name.endswith(".bias") and name in tensors and not tensors[name][...].any()
