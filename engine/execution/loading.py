"""Chooses the type and the kernels that suit a model on a device."""

import importlib.util
import os
from collections.abc import Callable

import torch

from engine.errors import first_line
from engine.kernels.attention.backend import AttentionBackend
from engine.kernels.attention.flash import FlashAttention
from engine.kernels.attention.timing import attention_seconds
from engine.kernels.checks import failed_checks
from engine.kernels.interface import Kernels
from engine.kernels.linear.rounding import Quantization
from engine.kernels.reference import ReferenceKernels
from engine.models.spec import ModelSpec
from engine.platforms.registry import platform_of

_CPU_VECTOR = 16  # The CPU kernels need the hidden size and the head size to be whole vectors.
_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma4")  # Families whose activations pass float16's largest value.


def choose_dtype(asked: str, spec: ModelSpec, device: torch.device) -> torch.dtype:
    if asked == "auto" and device.type == "cpu":
        return torch.float32
    if asked == "auto":
        suits_float16 = not spec.family.startswith(_OVERFLOW_FLOAT16)
        if spec.dtype == "float16" and suits_float16:
            return torch.float16
        if platform_of(device).supports_bfloat16():
            return torch.bfloat16
        return torch.float16 if suits_float16 else torch.float32
    dtype: torch.dtype = getattr(torch, asked)
    return dtype


def would_gain_from_bfloat16(spec: ModelSpec, quantization: Quantization) -> bool:
    """Whether this CPU would multiply the model's weights faster as bfloat16 than as float32."""
    from engine.kernels.cpu import tiles  # It imports Numba.

    return tiles.HAS_FAST_BFLOAT16 and quantization == "none" and not spec.quantized


def choose_kernels(
    spec: ModelSpec,
    device: torch.device,
    dtype: torch.dtype,
    threads: int,
    warn: Callable[[str], None],
    quantization: Quantization = "none",
    has_spare_memory: bool = False,
) -> Kernels:
    """TRITON_INTERPRET=1 puts a CPU on the GPU's path, for testing it."""
    if platform_of(device).is_accelerator or os.environ.get("TRITON_INTERPRET") == "1":
        return _checked_triton(spec, device, dtype, warn, quantization)
    if spec.hidden_size % _CPU_VECTOR or spec.head_dim % _CPU_VECTOR:
        warn(
            f"the hidden size or head size is no multiple of {_CPU_VECTOR}; using the slow reference kernels"
        )
        torch.set_num_threads(threads)
        return ReferenceKernels(device, dtype)
    from engine.kernels.cpu.kernels import CpuKernels  # Importing Numba takes half a second.

    # Every thread that runs a parallel torch operator gets an OpenMP team of its own, and with more
    # threads than cores OpenMP stops spinning between kernels, which slows every step.
    torch.set_num_threads(1)
    return CpuKernels(dtype, threads, has_spare_memory)


def _checked_triton(
    spec: ModelSpec,
    device: torch.device,
    dtype: torch.dtype,
    warn: Callable[[str], None],
    quantization: Quantization,
) -> Kernels:
    """The Triton kernels, with the fastest of the attention back ends that match the reference."""
    # From 2.13, torch compiles some operators of its own with Triton at their first use. That would load
    # kernels in the middle of serving, and where Triton cannot compile it would break the reference too.
    if compiled_at_run_time := getattr(torch.backends, "python_native", None):
        compiled_at_run_time.disable_dispatch_keys("CUDA")
    try:
        from engine.kernels.cuda.attention import TritonAttention
        from engine.kernels.cuda.kernels import TritonKernels
        from engine.kernels.cuda.tiles import Architecture
    except ImportError as error:
        return _fall_back(device, dtype, warn, {"importing Triton": first_line(error)})

    backends: list[AttentionBackend] = [TritonAttention(spec, dtype, Architecture.of(device))]
    model = spec.transformers
    is_usual = not (spec.latent_rank or spec.fp8_kv) and not (
        model and (model.chunked_attention or not model.uses_attention_kernels)
    )
    if importlib.util.find_spec("flash_attn") and dtype.itemsize == 2 and is_usual:
        backends.append(FlashAttention())
    candidates = [TritonKernels(device, dtype, backend) for backend in backends]
    failures = {each: failed_checks(each, spec, dtype, quantization) for each in candidates}
    right = [each for each in candidates if not failures[each]]
    if not right:
        return _fall_back(device, dtype, warn, failures[candidates[0]])
    for kernels in candidates:
        if failures[kernels]:
            warn(f"{kernels.attention.name} is not used for attention. {_describe(failures[kernels])}")
    if len(right) == 1:
        return right[0]
    return min(right, key=lambda each: attention_seconds(each.attention, spec, dtype, device))


def _fall_back(
    device: torch.device, dtype: torch.dtype, warn: Callable[[str], None], failures: dict[str, str]
) -> Kernels:
    warn(
        "THE TRITON KERNELS FAILED THEIR CHECK, so this worker uses the reference kernels, which are right "
        f"but many times slower. {_describe(failures)}. `twinpool doctor` has more."
    )
    return ReferenceKernels(device, dtype)


def _describe(failures: dict[str, str]) -> str:
    return "; ".join(f"{name}: {why}" for name, why in failures.items())
