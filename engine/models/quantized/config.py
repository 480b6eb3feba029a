"""Reads how a checkpoint is quantised from its configs, and refuses by name what cannot be served.

Which layers are quantised, and how, is left to their tensors: the tools' lists of exceptions differ in
syntax, and some are incomplete.
"""

import json
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from engine.errors import SetupError
from engine.kernels.linear.quantized import SMALLEST_GROUP
from engine.models.spec import StoredQuantization

_Config = dict[str, Any]

# For a config that does not name its method.
_METHOD_OF_KEY = {
    "load_in_8bit": "bitsandbytes",
    "quant_algo": "modelopt",
    "w_bit": "awq",
    "desc_act": "gptq",
}
_SECOND_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_MODELOPT_BITS = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"), 8.0),
    "MXFP8": 8.25,
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), 4.5),
}
_COMPRESSED_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


def described_quantization(raw: _Config, folder: Path) -> _Config | None:
    """From config.json, or else from a tool's own file. Its `quant_method` is always set."""
    described = raw.get("quantization_config") or (raw.get("text_config") or {}).get("quantization_config")
    if raw.get("quantization"):
        return {"quant_method": "MLX"}
    for file in (folder / name for name in _SECOND_FILES):
        if not described and file.exists() and (stored := json.loads(file.read_bytes())):
            described = stored.get("quantization", stored)
    if not described:
        return None
    by_key = (name for key, name in _METHOD_OF_KEY.items() if key in described)
    method = described.get("quant_method") or next(by_key, "an unnamed method")
    if raw.get("expert_dtype") == "fp4":
        described = described | {"expert_bits": 4.25}
    return dict(described, quant_method=method.lower())


def stored_quantization(described: _Config) -> StoredQuantization:
    method = described["quant_method"]
    if method not in _READERS:
        raise SetupError(
            f"the checkpoint is quantised with {method}, which is not supported; "
            f"these are: {', '.join(_READERS)}"
        )
    return _READERS[method](described)


def _require(config: _Config, what: str, value: Any, known: Container[Any]) -> None:
    if value not in known:
        raise SetupError(
            f"the checkpoint is quantised with {config['quant_method']}, "
            f"and its {what} {value!r} is not supported"
        )


def _group_size(config: _Config, size: int | None) -> int:
    """0 if a row is one group."""
    if size is None or size == -1:
        return 0
    _require(config, "group size", size, range(SMALLEST_GROUP, 1 << 20, SMALLEST_GROUP))
    return size


def _block(config: _Config, shape: Any) -> tuple[int, int]:
    rows, columns = map(int, shape.split("x")) if isinstance(shape, str) else shape or (128, 128)
    return rows, _group_size(config, columns)


def _fp8(config: _Config) -> StoredQuantization:
    _require(config, "fmt", config.get("fmt", "e4m3"), ("e4m3", "float8_e4m3fn"))
    block = _block(config, config.get("weight_block_size"))
    return StoredQuantization(config["quant_method"], 8.0, config.get("expert_bits", 8.0), *block)


def _modelopt(config: _Config) -> StoredQuantization:
    layers = config.get("quantized_layers") or {"": config}
    algorithms = {name: layer.get("quant_algo") for name, layer in layers.items()}
    for algorithm in set(algorithms.values()):
        _require(config, "quant_algo", algorithm, _MODELOPT_BITS)
    bits = [_MODELOPT_BITS[algorithm] for algorithm in algorithms.values()]
    return StoredQuantization("modelopt", max(bits), min(bits))


def _compressed_tensors(config: _Config) -> StoredQuantization:
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    _require(config, "sparse format", sparsity, ("dense",))
    if config.get("transform_config"):
        _require(config, "setting", "transform_config", ())
    block, bits, reorders = (128, 128), [], False
    for group in (config.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        _require(config, "format", group.get("format") or config.get("format"), _COMPRESSED_FORMATS)
        _require(config, "num_bits", weights.get("num_bits"), (4, 8))
        group_size = _group_size(config, weights.get("group_size"))
        bits.append(weights["num_bits"] + (16 / group_size if group_size else 0))
        block = _block(config, weights["block_structure"]) if weights.get("block_structure") else block
        reorders |= weights.get("actorder") in ("group", "dynamic", True)
    most, least = max(bits, default=16.0), min(bits, default=16.0)
    return StoredQuantization("compressed-tensors", most, least, *block, reorders_inputs=reorders)


def _awq(config: _Config) -> StoredQuantization:
    _require(config, "bits", config.get("bits", config.get("w_bit", 4)), (4,))
    _require(config, "version", (config.get("format") or config.get("version") or "gemm").lower(), ("gemm",))
    _require(config, "backend", config.get("backend") or "autoawq", ("autoawq", "auto"))
    group_size = _group_size(config, config.get("group_size", config.get("q_group_size", 128)))
    bits = 4 + (20 / group_size if group_size else 0)
    return StoredQuantization("awq", bits, bits, 1, group_size)


def _gptq(config: _Config) -> StoredQuantization:
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    layout = "marlin" if config.get("is_marlin_format") else layout
    _require(config, "checkpoint_format", layout, ("gptq", "gptq_v2"))
    _require(config, "bits", config.get("bits"), (4, 8))
    _require(config, "pack_dtype", config.get("pack_dtype", "int32"), ("int32",))
    group_size = _group_size(config, config.get("group_size"))
    bits = config["bits"] + (20 / group_size if group_size else 0)
    reorders = bool(config.get("desc_act") and group_size and not config.get("static_groups"))
    return StoredQuantization(
        "gptq", bits, bits, 1, group_size, reorders, zeros_are_one_less=layout == "gptq"
    )


_READERS: dict[str, Callable[[_Config], StoredQuantization]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp8": lambda config: StoredQuantization("mxfp8", 8.25, 8.25),
    "mxfp4": lambda config: StoredQuantization("mxfp4", 16.0, 4.25),
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
}
