"""Builds transformers' model for a config, with no weights. Code that comes with a model is never run."""

import json
from typing import Any

import torch
import transformers
from torch import nn
from transformers.initialization import meta_device_safe_creation_ops
from transformers.models.auto import modeling_auto

from engine.errors import SetupError
from engine.models.hub_config import parse_config

_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_WITH_IMAGES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
# Types that transformers lacks, and whose own code is known to be another's under a new name.
_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}


def portable_config(raw: dict[str, Any]) -> str:
    """A config.json that names only transformers' own classes."""
    model_type = _SAME_ARCHITECTURE.get(raw.get("model_type", ""), raw.get("model_type"))
    if model_type not in _CAUSAL and model_type not in _WITH_IMAGES:
        raise SetupError(
            f"model type {model_type!r} is not supported: transformers {transformers.__version__} generates "
            "no text with it, and code that comes with a model is never run"
        )
    kept = {key: value for key, value in raw.items() if key not in ("auto_map", "quantization_config")}
    return json.dumps(kept | {"model_type": model_type})


def build(config_json: str, dtype: torch.dtype, with_vision: bool = False) -> Any:
    """The model on the meta device, with transformers' plain attention and experts."""
    config = parse_config(config_json)
    is_causal = config.model_type in _CAUSAL and not with_vision
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    with torch.device("meta"), meta_device_safe_creation_ops():
        model = auto.from_config(
            config,
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=False,
        )
    for module in model.modules():
        # These two read the positions on the host, to change their frequencies beyond the served context.
        if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
            module.rope_type = "default"
    return model.eval().requires_grad_(False)


def find_layers(model: Any) -> str:
    """The name of the list of decoder layers."""
    decoder = model.get_decoder()
    if not isinstance(decoder, transformers.PreTrainedModel):
        decoder = model
    inside = set(decoder.modules())
    sizes: dict[str, int] = {
        name: sum(each.numel() for each in module.parameters())
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and module in inside
    }
    return max(sizes, key=sizes.__getitem__)


def set_attention(module: nn.Module, implementation: str) -> None:
    for each in module.modules():
        if config := getattr(each, "config", None):
            config._attn_implementation = implementation
