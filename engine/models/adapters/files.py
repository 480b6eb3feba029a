"""Reads an adapter that `peft` saved, and checks it against the model."""

import hashlib
import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from engine.errors import SetupError, first_line
from engine.models.adapters.targets import Target, adaptable_modules, target_of
from engine.models.adapters.weights import AdapterWeights
from engine.models.checkpoint import open_shard
from engine.models.files import ADAPTER_CONFIG, fetch_adapter
from engine.models.spec import ModelSpec

_WEIGHTS = "adapter_model.safetensors"
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_OTHER_MODALITIES = re.compile(r"vision|visual|audio|multi_modal|connector")
_UNSUPPORTED_KEYS = (
    *("use_dora", "modules_to_save", "lora_bias", "alora_invocation_tokens", "layer_replication"),
    *("trainable_token_indices", "target_parameters", "use_qalora", "use_bdlora", "arrow_config"),
)
# The others, such as PiSSA, change the base model's weights too.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")
_OUTSIDE_LAYERS = ("lm_head", "embed_tokens")


def largest_rank(source: str, download_dir: str | None) -> int:
    """From its config alone, which is also checked."""
    return _largest_rank(_read_config(source, fetch_adapter(source, [], download_dir)))


def read_adapter(source: str, spec: ModelSpec, download_dir: str | None) -> AdapterWeights:
    """Raises `SetupError` unless every worker will be able to install it."""
    assert spec.lora
    config = _read_config(source, fetch_adapter(source, [], download_dir))
    _check_rank(source, _largest_rank(config), spec.lora.rank)
    file = fetch_adapter(source, [_WEIGHTS], download_dir) / _WEIGHTS
    if not file.is_file():
        raise SetupError(f"the adapter {source} has no {_WEIGHTS}; only the safetensors format is read")
    shapes, layers = adaptable_modules(spec), defaultdict[int, dict[str, torch.Tensor]](dict)
    for module, pair in _read_pairs(source, file).items():
        target = target_of(module)
        if target not in shapes:
            raise SetupError(f"the adapter {source} changes {module[:200]}, which cannot be adapted here")
        down, up = _checked(source, module, pair, shapes[target])
        _check_rank(source, len(down), spec.lora.rank)
        layers[target.layer] |= _named(target, down, up, _scale(config, module, len(down)))
    if not layers:
        raise SetupError(f"the adapter {source} changes no layer of the text model")
    pieces = tuple(save(layers[index]) for index in range(1 + max(target.layer for target in shapes)))
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return AdapterWeights(pieces, digest.digest())


def _read_config(source: str, folder: Path) -> dict[str, Any]:
    try:
        config = dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
        _largest_rank(config)
        for pattern, alpha in (
            {"": config.get("lora_alpha", 8)} | (config.get("alpha_pattern") or {})
        ).items():
            re.compile(f"({pattern})")
            if not math.isfinite(alpha):
                raise ValueError(f"it has an alpha of {alpha}")
        targets = config.get("target_modules") or ()
        refused = [key for key in _UNSUPPORTED_KEYS if config.get(key)]
        refused += [
            f"target {name}" for name in _OUTSIDE_LAYERS if name in targets and not isinstance(targets, str)
        ]
    except (OSError, ValueError, TypeError, AttributeError, ArithmeticError, re.error) as error:
        raise SetupError(f"cannot read {ADAPTER_CONFIG} of {source}: {first_line(error)}") from error
    if str(config.get("peft_type", "LORA")).upper() != "LORA":
        raise SetupError(f"the adapter {source} is of type {config['peft_type']}; only LORA is supported")
    if config.get("bias", "none") != "none":
        refused.append("bias")
    if config.get("init_lora_weights") not in _PLAIN_INITS:
        refused.append(f"init_lora_weights {config['init_lora_weights']}")
    if refused:
        raise SetupError(
            f"the adapter {source} uses {refused[0]}, which is not supported; merge it into its model"
        )
    return config


def _largest_rank(config: dict[str, Any]) -> int:
    ranks = [int(each) for each in (config.get("r", 8), *(config.get("rank_pattern") or {}).values())]
    if min(ranks) < 1:
        raise ValueError(f"it has a rank of {min(ranks)}")
    return max(ranks)


def _check_rank(source: str, rank: int, limit: int) -> None:
    if rank > limit:
        raise SetupError(f"the adapter {source} has rank {rank}, and --max-lora-rank is {limit}")


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    alphas = [float(alpha) for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module)]
    alpha = alphas[0] if alphas else float(config.get("lora_alpha", 8))
    return float(alpha / rank ** (0.5 if config.get("use_rslora") else 1))


def _read_pairs(source: str, file: Path) -> dict[str, dict[str, torch.Tensor]]:
    """Each module's A and B. Those of an encoder, which text does not pass through, are left out."""
    pairs, stored = defaultdict[str, dict[str, torch.Tensor]](dict), open_shard(file)
    for name in stored.keys():  # noqa: SIM118 - it is no dict
        if _OTHER_MODALITIES.search(name):
            continue
        if not (match := _TENSOR.fullmatch(name)):
            raise SetupError(
                f"the adapter {source} has {name[:200]}, which is no LoRA weight of a linear layer"
            )
        pairs[match[1]][match[2]] = stored.get_tensor(name)
    return pairs


def _checked(
    source: str, module: str, pair: dict[str, torch.Tensor], shape: tuple[int, int]
) -> tuple[torch.Tensor, torch.Tensor]:
    if len(pair) < 2:
        raise SetupError(f"the adapter {source} has only lora_{min(pair)} for {module}")
    down, up = pair["A"], pair["B"]
    rank = len(down) if down.dim() else 0
    if not rank or (down.shape, up.shape) != ((rank, shape[1]), (shape[0], rank)):
        raise SetupError(
            f"the adapter {source} is for another model: its {module} is {tuple(up.shape)} by "
            f"{tuple(down.shape)}, and this model's is {shape}"
        )
    if not all(each.is_floating_point() and each.float().isfinite().all() for each in (down, up)):
        raise SetupError(f"the adapter {source} is damaged: {module} holds what is no finite number")
    return down, up


def _named(target: Target, down: torch.Tensor, up: torch.Tensor, scale: float) -> dict[str, torch.Tensor]:
    return {
        f"{target.module}.down": down,
        f"{target.module}.up": up,
        f"{target.module}.scale": torch.tensor(scale),
    }
