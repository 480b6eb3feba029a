"""Quantises a checkpoint in each published layout, and keeps a twin with the same rounded weights as floats.

compressed-tensors writes its own formats. The other writers follow their tools' layouts, and share no code
with Twinpool's readers.
"""

import re
import shutil
from functools import partial

import torch

from engine.kernels.checks import Coding
from engine.kernels.linear.quantized import Code
from tests.support.models import edit_config, edit_weights

CODINGS = {
    "int8 in groups": Coding(Code.INT8, 32, True, torch.float16),
    "fp8": Coding(Code.E4M3),
    "fp8 in blocks": Coding(Code.E4M3, 128, scales_type=torch.float32),
    "int4": Coding(Code.INT4, 32),
    "int4 with zeros": Coding(Code.INT4, 24, True, torch.float16),
    "int4 by row": Coding(Code.INT4),
    "fp4": Coding(Code.E2M1, 16),
}
# At TP2, the MLP's cut falls inside a group of 32, and the attention's between two.
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_LINEAR = re.compile(r".*layers\.\d+\..*(_proj\w*|\.w[123]|\.w(q_a|q_b|kv|o_a|o_b))\.weight")


def hard_for_fp8():
    """1,024 values: every code, the ties between them, the neighbours of some ties, and what overflows."""
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (codes[1:] + codes[:-1]) / 2
    beyond = torch.tensor([449, 464, 480, 1e4, 1e30, 1e-9, 1e-30])
    sizes = torch.cat((codes, ties, ties.nextafter(codes[1:]), ties.nextafter(codes[:-1]), beyond))
    return torch.cat((sizes, -sizes))


def _scheme(preset, **weights):
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | weights)
    return scheme


def _compressed(layout, preset, **changes):
    def write(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import fake_quantize
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        scheme = _scheme(preset, **changes)
        args, given = scheme.weights, {"weight": weight}
        rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
        rows = len(weight) if args.strategy == "tensor" else rows
        low, high = (
            sign * torch.nn.functional.max_pool2d(sign * weight[None], (rows, columns), ceil_mode=True)[0]
            for sign in (-1, 1)
        )
        if args.strategy == "tensor_group":
            given["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(low, high, args, given.get("weight_global_scale"))
        given |= {"weight_scale": scale, "weight_zero_point": zero}
        rounded = fake_quantize(weight, scale, zero, args, global_scale=given.get("weight_global_scale"))
        return BaseCompressor.get_value_from_registry(layout).compress(given, scheme), rounded

    def config():
        groups = {"group_0": _scheme(preset, **changes).model_dump(mode="json") | {"format": layout}}
        described = {"quant_method": "compressed-tensors", "format": layout, "ignore": ["lm_head"]}
        return described | {"config_groups": groups, "quantization_status": "compressed"}

    return write, config


def _fp8_blocks(weight, name="weight_scale_inv", powers_of_two=False):
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], (24, 32), ceil_mode=True)[0] / 448
    scales = scales.log2().ceil().exp2() if powers_of_two else scales
    each = scales.repeat_interleave(24, 0).repeat_interleave(32, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / each).to(torch.float8_e4m3fn)
    stored = scales.to(torch.float8_e8m0fnu) if powers_of_two else scales
    return {"weight": codes, name: stored}, codes.float() * each


def _modelopt_fp8(weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, codes.float() * scale


def _to_fp4(groups, scales):
    codes = ((groups / scales)[..., None] - FP4).abs().argmin(-1)
    pairs = codes.flatten(-2).to(torch.uint8)
    return pairs[..., 0::2] + 16 * pairs[..., 1::2], (FP4[codes] * scales).flatten(-2)


def _modelopt_fp4(weight):
    groups, second = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(2) / 6 / second).to(torch.float8_e4m3fn)
    codes, rounded = _to_fp4(groups, scales.float()[..., None] * second)
    stored = {"weight": codes, "weight_scale": scales, "weight_scale_2": second}
    return stored | {"input_scale": torch.tensor(0.1)}, rounded


def mxfp4(weight, group_size=32):
    """The codes, the exponents and the rounded weight."""
    groups = weight.unflatten(-1, (-1, group_size))
    exponents = (groups.abs().amax(-1) / 6).log2().ceil()
    codes, rounded = _to_fp4(groups, exponents.exp2()[..., None])
    return codes, (exponents + 127).to(torch.uint8), rounded


def _deepseek_v4(weight, name):
    if ".experts." not in name:
        return _fp8_blocks(weight, "scale", powers_of_two=True)
    codes, exponents, rounded = mxfp4(weight, 16)
    return {"weight": codes.view(torch.int8), "scale": exponents.view(torch.float8_e8m0fnu)}, rounded


def _words(fields, bits):
    """Packs the last dimension, first field lowest."""
    shifted = fields.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)
    return shifted.sum(-1).to(torch.int32)


def _with_zeros(weight, groups, bits):
    """Codes as [inputs, outputs], zero points and scales as [groups, outputs], and the rounded weight."""
    members = [weight.T[groups == group] for group in groups.unique()]
    low, high = (torch.stack([extreme(each, 0) for each in members]) for extreme in (torch.amin, torch.amax))
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = (-low / scales).round().clamp(1, 2**bits - 1)
    codes = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, 2**bits - 1)
    return codes, zeros, scales, ((codes - zeros[groups]) * scales[groups]).T


def _awq(weight):
    codes, zeros, scales, rounded = _with_zeros(weight, torch.arange(weight.shape[1]) // 32, 4)
    order = torch.arange(len(weight)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    return {
        "qweight": _words(codes[:, order], 4),
        "qzeros": _words(zeros[:, order], 4),
        "scales": scales,
    }, rounded


def _gptq(weight, bits=4, less=1, shuffled=False):
    order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
    groups = (order if shuffled else order.sort().values) // 32
    codes, zeros, scales, rounded = _with_zeros(weight, groups, bits)
    stored = {"qweight": _words(codes.T, bits).T, "qzeros": _words(zeros - less, bits), "scales": scales}
    return stored | {"g_idx": groups.int(), "bias": torch.zeros(len(weight)).half()}, rounded


_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [24, 32]}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
FORMATS = {
    "int4": _compressed("pack-quantized", "W4A16", group_size=32),
    "int4 with zeros": _compressed("pack-quantized", "W4A16_ASYM", group_size=32),
    "int8 packed": _compressed("pack-quantized", "W8A16", group_size=32, strategy="group"),
    "int8": _compressed("int-quantized", "W8A8"),
    "fp8 by tensor": _compressed("float-quantized", "FP8"),
    "fp8 by channel": _compressed("float-quantized", "FP8_DYNAMIC"),
    "fp8 by block": _compressed("float-quantized", "FP8_BLOCK", block_structure=[16, 32]),
    "nvfp4": _compressed("nvfp4-pack-quantized", "NVFP4A16"),
    "mxfp4": _compressed("mxfp4-pack-quantized", "MXFP4A16"),
    "mxfp8": _compressed("mxfp8-quantized", "MXFP8A16"),
    "DeepSeek's fp8": (_fp8_blocks, lambda: _FP8),
    "ModelOpt's fp8": (_modelopt_fp8, lambda: {"quant_algo": "FP8"}),
    "ModelOpt's nvfp4": (_modelopt_fp4, lambda: {"quant_algo": "NVFP4", "group_size": 16}),
    "awq": (_awq, lambda: {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}),
    "gptq": (_gptq, lambda: _GPTQ),
    "gptq v2 in 8 bits": (partial(_gptq, bits=8, less=0), lambda: _GPTQ | {"bits": 8, "format": "gptq_v2"}),
    "gptq in activation order": (partial(_gptq, shuffled=True), lambda: _GPTQ | {"desc_act": True}),
}


def quantize_folder(twin, name, left_out="$^"):
    """Rounds the checkpoint in `twin`, and returns a folder beside it with those weights in the format."""
    folder, stored = shutil.copytree(twin, twin.with_name(f"{twin.name} quantised")), {}
    write, config = FORMATS.get(name) or (None, lambda: _FP8)

    def change(tensors):
        for key, weight in list(tensors.items()):
            if _LINEAR.fullmatch(key) and weight.dim() == 2 and not re.search(left_out, key):
                parts, tensors[key] = write(weight.float()) if write else _deepseek_v4(weight, key)
                module = key.removesuffix("weight")
                stored.update(
                    {module + part: each for part, each in parts.items() if module + part not in stored}
                )
            else:
                stored[key] = weight
        return {key: each.contiguous() for key, each in tensors.items()}

    edit_weights(twin, change)
    edit_weights(folder, lambda _: {key: each.contiguous() for key, each in stored.items()})
    edit_config(folder, quantization_config=config())
    return folder
