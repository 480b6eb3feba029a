"""Turns the tensors that a quantising tool stored for one linear module into a `QuantizedWeight`.

Codes keep their bits and their size. They are only transposed or reordered, and scales are given to each row.
"""

import math
from collections.abc import Container, Mapping
from dataclasses import replace

import torch

from engine.errors import SetupError, first_line
from engine.kernels.linear.method import LinearWeight
from engine.kernels.linear.quantized import (
    SMALLEST_GROUP,
    Code,
    QuantizedWeight,
    pack_nibbles,
    unpack_nibbles,
)
from engine.kernels.linear.unquantized import FloatWeight
from engine.models.spec import StoredQuantization

Tensors = Mapping[str, torch.Tensor]  # Of one module, by the last part of their names.

_SCALES = ("weight_scale", "weight_scale_inv", "scale", "qscale_weight")
# What a quantised module may store, apart from its bias.
PARTS = (
    *("weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx", *_SCALES),
    *("weight_global_scale", "weight_scale_2", "qweight", "qzeros", "scales", "g_idx"),
)
# Calibrated scales of activations. Those keep 16 bits here, or get their scales as a step runs.
UNUSED = (
    *(".input_scale", ".input_global_scale", ".input_zero_point", ".input_scale_ub", ".activation_scale"),
    *(".output_scale", ".q_scale", ".prob_scale", ".k_zero_point", ".v_zero_point", ".k_bias", ".v_bias"),
)
KV_SCALES = (".k_scale", ".v_scale", ".kv_scale")
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # Which nibble of a word each of its eight outputs is.


def is_quantized(module: str, names: Container[str]) -> bool:
    has_scaled_weight = f"{module}.weight" in names and any(f"{module}.{each}" in names for each in _SCALES)
    return has_scaled_weight or f"{module}.weight_packed" in names or f"{module}.qweight" in names


def read_linear(module: str, tensors: Tensors, stored: StoredQuantization | None) -> LinearWeight:
    if not stored:
        raise SetupError(f"{module} is quantised, but config.json has no quantization_config")
    try:
        if "qweight" in tensors:
            return _awq(tensors, stored) if stored.method == "awq" else _gptq(tensors, stored)
        return _scaled(tensors, stored)
    except (KeyError, ValueError, RuntimeError) as error:
        why = f"it has no {error.args[0]}" if isinstance(error, KeyError) else first_line(error)
        raise SetupError(f"{module} is not laid out as {stored.method} stores it: {why}") from error


def read_mxfp4_experts(blocks: torch.Tensor, scales: torch.Tensor) -> list[LinearWeight]:
    """gpt-oss's stacks: [experts, outputs, groups, 16 bytes], and [experts, outputs, groups]."""
    return [
        QuantizedWeight(Code.E2M1, values.flatten(1), torch.ones(len(values)), _as_float(exponents))
        for values, exponents in zip(blocks, scales, strict=True)
    ]


def kv_scales_of(tensors: Tensors) -> tuple[float, float]:
    """What a layer's keys and values are divided by in an FP8 cache. `tensors` end in `KV_SCALES`."""
    found = {name.rpartition(".")[2]: float(tensor.float().max()) for name, tensor in tensors.items()}
    key, value = (found.get(name, found.get("kv_scale", 1.0)) for name in ("k_scale", "v_scale"))
    return (key, value) if all(0 < each < math.inf for each in (key, value)) else (1.0, 1.0)


def _scaled(tensors: Tensors, stored: StoredQuantization) -> LinearWeight:
    """FP8, ModelOpt and compressed-tensors: codes by row, and scales by tensor, row, group or block."""
    values = tensors["weight_packed"] if "weight_packed" in tensors else tensors["weight"]
    scale_name = next((name for name in _SCALES if name in tensors), _SCALES[0])
    code, zeros = _code_of(values, tensors, scale_name), tensors.get("weight_zero_point")
    outputs, codes = len(values), values.view(torch.uint8)
    if values.dtype == torch.int32:
        codes = codes[:, : -(-int(tensors["weight_shape"][1]) // code.per_byte)]
        codes = codes ^ 0x80 if code == Code.INT8 else codes
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = _signed(_unpack_words(zeros.T, code), code).T[:outputs]
    row_scales = torch.ones(outputs)
    if "weight_global_scale" in tensors:
        row_scales /= tensors["weight_global_scale"].float().flatten()
    if "weight_scale_2" in tensors:
        row_scales *= tensors["weight_scale_2"].float().flatten()

    scales, inputs = _as_float(tensors[scale_name]), codes.shape[1] * code.per_byte
    scales = scales.reshape(len(scales) if scales.dim() else 1, -1)  # Some tools add dimensions of size 1.
    group_size = -(-inputs // scales.shape[1])
    if scales.numel() == 1:
        scales = scales.expand(outputs, 1)
    elif len(scales) != outputs:
        rows, group_size = stored.block_rows, stored.block_columns
        if scales.shape != (-(-outputs // rows), -(-inputs // group_size)):
            raise ValueError(
                f"its scales of {tuple(scales.shape)} are not for blocks of {rows} by {group_size}"
            )
        scales = scales.repeat_interleave(rows, dim=0)[:outputs]
    elif inputs % scales.shape[1]:
        raise ValueError(f"its {inputs} inputs do not divide into {scales.shape[1]} groups")
    if zeros is not None:
        is_integer = code in (Code.INT4, Code.INT8)
        zeros = zeros.to(torch.int8).reshape(-1, scales.shape[1]).expand(scales.shape) if is_integer else None
    weight = QuantizedWeight(code, codes, row_scales, scales, zeros)
    return _regrouped(_sorted_by_group(weight, tensors.get("weight_g_idx"), group_size), group_size)


def _code_of(values: torch.Tensor, tensors: Tensors, scale_name: str) -> Code:
    if values.dtype == torch.int32:
        words_of_int4 = -(-int(tensors["weight_shape"][1]) // 8)
        return Code.INT4 if values.shape[1] == words_of_int4 else Code.INT8
    if values.dtype == torch.float8_e4m3fn:
        return Code.E4M3
    if values.dtype == torch.int8 and scale_name == "weight_scale":
        return Code.INT8
    if values.dtype in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2):  # DeepSeek V4's FP4 is int8.
        return Code.E2M1
    raise ValueError(f"its weight is {values.dtype}")


def _awq(tensors: Tensors, stored: StoredQuantization) -> LinearWeight:
    """[inputs, outputs / 8] words, and [groups, outputs / 8] words of zero points."""

    def by_output(words: torch.Tensor) -> torch.Tensor:
        by_word: torch.Tensor = _unpack_words(words, Code.INT4).unflatten(1, (-1, 8))
        return by_word[..., _AWQ_ORDER].flatten(1).T

    codes, zeros = (
        pack_nibbles(by_output(tensors["qweight"])),
        _signed(by_output(tensors["qzeros"]), Code.INT4),
    )
    weight = QuantizedWeight(Code.INT4, codes, torch.ones(len(codes)), tensors["scales"].T, zeros)
    return _regrouped(weight, stored.block_columns or weight.shape[1])


def _gptq(tensors: Tensors, stored: StoredQuantization) -> LinearWeight:
    """[inputs / 8, outputs] words, and [groups, outputs / 8] words of zero points; twice that for 8 bits."""
    scales, zero_words = tensors["scales"].T, tensors["qzeros"]
    code = Code.INT4 if 8 * zero_words.shape[1] == len(scales) else Code.INT8
    if stored.zeros_are_one_less:
        zero_words = zero_words + (0x11111111 if code == Code.INT4 else 0x01010101)
    codes, zeros = (
        tensors["qweight"].T.contiguous().view(torch.uint8),
        _signed(_unpack_words(zero_words, code), code),
    )
    codes = codes ^ 0x80 if code == Code.INT8 else codes
    weight = QuantizedWeight(code, codes, torch.ones(len(codes)), scales, zeros.T)
    groups = tensors.get("g_idx")
    # A module may have a group size of its own.
    group_size = (stored.block_columns or weight.shape[1]) if groups is None else int((groups == 0).sum())
    return _regrouped(_sorted_by_group(weight, groups, group_size), group_size)


def _unpack_words(words: torch.Tensor, code: Code) -> torch.Tensor:
    as_bytes = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return unpack_nibbles(as_bytes) if code == Code.INT4 else as_bytes


def _signed(unsigned: torch.Tensor, code: Code) -> torch.Tensor:
    return (unsigned.int() - (8 if code == Code.INT4 else 128)).to(torch.int8)


def _as_float(scales: torch.Tensor) -> torch.Tensor:
    """bfloat16 holds every scale of 8 bits exactly. A plain byte is an exponent."""
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    return scales.bfloat16() if scales.element_size() == 1 else scales


def _sorted_by_group(
    weight: QuantizedWeight, groups: torch.Tensor | None, group_size: int
) -> QuantizedWeight:
    """With activation order, `groups` gives each input's. The columns are sorted so that groups are runs."""
    in_runs = torch.arange(weight.shape[1]) // group_size
    if groups is None or torch.equal(groups.long(), in_runs) or bool((groups < 0).all()):
        return weight
    sorted_groups, order = groups.long().sort(stable=True)
    if not torch.equal(sorted_groups, in_runs):
        raise ValueError("its groups differ in size")
    is_packed = weight.code.per_byte == 2
    values = pack_nibbles(unpack_nibbles(weight.values)[:, order]) if is_packed else weight.values[:, order]
    return replace(weight, values=values, input_order=order)


def _regrouped(weight: QuantizedWeight, group_size: int) -> LinearWeight:
    """Splits groups so that the last is as long as the others, and drops what a kernel need not read."""
    scales, zeros, (outputs, inputs) = weight.scales, weight.zeros, weight.shape
    assert scales is not None
    if scales.shape != (outputs, -(-inputs // group_size)) or (
        zeros is not None and zeros.shape != scales.shape
    ):
        raise ValueError(f"its scales of {tuple(scales.shape)} do not fit a weight of {(outputs, inputs)}")
    zeros = zeros if zeros is not None and zeros.any() else None
    if scales.shape[1] == 1 and zeros is None:
        weight = replace(weight, row_scales=weight.row_scales * scales[:, 0], scales=None, zeros=None)
    else:
        groups = torch.arange(0, inputs, math.gcd(inputs, group_size)) // group_size
        weight = replace(weight, scales=scales[:, groups], zeros=None if zeros is None else zeros[:, groups])
    return FloatWeight(weight.dense()) if weight.group_size % SMALLEST_GROUP else weight
