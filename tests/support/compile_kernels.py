"""Compiles, with no GPU, the kernel variants that the launchers ask for, and prints a line of JSON for each.

Arguments: the compute capability, then the names of the cases in `CASES`.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import JITFunction

from engine.execution.kv_cache import KVCache
from engine.kernels.attention.backend import AttentionLayer
from engine.kernels.attention.synthetic import SyntheticStep
from engine.kernels.cuda import scaled_mm
from engine.kernels.cuda.attention import TritonAttention
from engine.kernels.cuda.kernels import TritonKernels
from engine.kernels.cuda.tiles import Architecture
from engine.kernels.experts import Routing
from engine.kernels.interface import HeadNorms, Norm
from engine.kernels.linear.quantized import Code, QuantizedWeight
from engine.kernels.linear.rounding import quantize
from engine.kernels.linear.unquantized import FloatWeight
from engine.kernels.lora import LoraStack
from engine.models.spec import LoraLimits, ModelSpec

CPU = torch.device("cpu")
POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.int8: "*i8",
    torch.uint8: "*u8",
}
# Type, heads, KV heads, head size, and whether there are head norms, a soft cap and sinks.
CASES = {
    "llama-8b": (torch.bfloat16, 32, 8, 128, False),
    "gemma": (torch.bfloat16, 8, 4, 256, True),
    "small": (torch.float16, 9, 3, 64, True),
    "one-kv-head": (torch.bfloat16, 32, 1, 128, False),
    "fp8-kv": (torch.bfloat16, 64, 8, 96, False),
    "latent": (torch.bfloat16, 128, 1, 288, False),  # DeepSeek V3.
    "gemma-4": (torch.bfloat16, 16, 2, 512, False),
    "odd": (torch.float32, 7, 1, 80, True),
    "gemma-float32": (torch.float32, 4, 1, 256, True),  # On a GPU with no bfloat16.
}


def compile_kernel(kernel, arguments, keywords, capability):
    """Specialises on alignment as Triton's launcher does, since that decides what can be prefetched."""
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
    signature, constants, attributes = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = given.pop(parameter.name)
        if parameter.is_constexpr:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        if isinstance(value, torch.Tensor):
            signature[parameter.name], aligned = POINTERS[value.dtype], True
        elif isinstance(value, float):
            signature[parameter.name], aligned = "fp32", False
        else:
            signature[parameter.name], aligned = parameter.annotation or "i32", value % 16 == 0
        if aligned and not parameter.do_not_specialize:
            attributes[index,] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, GPUTarget("cuda", capability, 32), given), constants


def describe(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    # A pipelined load is copied asynchronously, into one of several buffers in shared memory.
    copies = re.findall(r"async_copy_global_to_local .*-> <\d+x\d+xb?f16", binary.asm["ttgir"])
    buffers = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+xb?f16", binary.asm["ttgir"])
    return {
        "shared_bytes": binary.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "mma" in binary.asm["ptx"],
        "prefetched_tensors": sum(int(count) > 1 for count in buffers) if copies else 0,
    }


def launch_everything(capability, dtype, heads, kv_heads, dim, extras):
    spec = ModelSpec("llama", "", 1, 1, 1, heads, kv_heads, dim, 0.0, True, 1, (None,), ())
    spec = replace(spec, latent_rank=512) if dim == 288 else spec
    spec = replace(spec, fp8_kv=heads == 64)
    kernels = TritonKernels(CPU, dtype, TritonAttention(spec, dtype, Architecture(capability, 132)))
    norm = Norm(torch.ones(dim, dtype=dtype), 1e-6)
    kernels.projection(FloatWeight(torch.ones(64, dim)), norm=norm, gated=True)(
        torch.ones(2, dim, dtype=dtype)
    )
    floats = FloatWeight(torch.ones(64, 256))
    int4 = quantize(floats, "int4")
    # Each case compiles one format, and the commonest one also has adapters.
    weight = {
        128: replace(int4, zeros=torch.ones(int4.scales.shape, dtype=torch.int8)),
        256: replace(int4, code=Code.E2M1),
        64: quantize(floats, "int8"),
    }.get(dim, quantize(floats, "fp8"))
    stack = LoraStack(LoraLimits(4, 16), 256, [32, 32], CPU, dtype) if dim == 128 else None
    project = kernels.projection(weight, lora_stack=stack)
    for rows in QuantizedWeight.warm_up_rows:
        kernels.select_adapters(torch.ones(rows, dtype=torch.int64), 4)
        project(torch.ones(rows, 256, dtype=dtype))
    if stack:
        x = torch.ones(4, 256, dtype=dtype)
        scaled_mm._round_activations[(4, 2)](x, x.to(torch.uint8), x.float(), 4, 256, 128, 128)

    for tokens, expert in ((2, weight), (200, floats)):
        experts = kernels.grouped_projection([expert] * 8)
        experts(torch.ones(tokens, 256, dtype=dtype), Routing.of(torch.zeros(tokens, 1), 8))

    def attention_only(qkv, attend):
        if spec.latent_rank:
            query = torch.ones(len(qkv), heads, 2 * dim, dtype=dtype)
            kernels.attention.attend(query, AttentionLayer(0), cache, metadata)
        elif extras:
            attend(
                qkv,
                AttentionLayer(0, soft_cap=50.0, sinks=torch.ones(heads), chunked=dim < 256),
                HeadNorms(norm, norm),
            )
        else:
            attend(qkv, AttentionLayer(0))

    step = SyntheticStep([(200, 1), (0, 50)])
    cache, metadata = KVCache(spec, step.blocks, dtype, CPU), step.metadata(kernels.attention, CPU)
    qkv = torch.ones(step.tokens, (heads + 2 * kv_heads) * dim, dtype=dtype)
    kernels.run_layers([attention_only], qkv, metadata, torch.ones(len(qkv), dim), cache)
    for gather in (True, False):
        kernels.copy_blocks(cache.storage, torch.tensor([0]), cache.storage[:, :, :1].clone(), gather)


def main(capability, cases):
    def compile_instead(kernel, *arguments, grid, warmup, **keywords):
        binary, constants = compile_kernel(kernel, arguments, keywords, capability)
        variant = {"case": case, "bits": 8 * CASES[case][0].itemsize, "kernel": kernel.__name__}
        print(json.dumps(variant | {"rows": constants.get("ROWS")} | describe(binary)))

    JITFunction.run = compile_instead
    for case in cases:
        launch_everything(capability, *CASES[case])


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or CASES)
