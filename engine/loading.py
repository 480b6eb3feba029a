"""Loads a model onto a device, with the kernels that suit it."""

from collections.abc import Callable
from pathlib import Path

import torch

from engine.kernels.interface import Kernels
from engine.kernels.reference import ReferenceKernels
from engine.models.checkpoint import Checkpoint
from engine.models.llama import Llama
from engine.models.spec import ModelSpec

_CPU_VECTOR = 16  # The CPU kernels need the hidden size and the head size to be whole vectors.


def choose_dtype(asked: str, spec: ModelSpec, device: torch.device) -> torch.dtype:
    if asked == "auto":
        on_gpu = "float16" if spec.dtype == "float16" else "bfloat16"
        asked = "float32" if device.type == "cpu" else on_gpu
    dtype: torch.dtype = getattr(torch, asked)
    return dtype


def choose_kernels(spec: ModelSpec, device: torch.device, dtype: torch.dtype, threads: int) -> Kernels:
    if device.type == "cpu" and not spec.hidden_size % _CPU_VECTOR and not spec.head_dim % _CPU_VECTOR:
        from engine.kernels.cpu.kernels import CpuKernels  # Importing Numba takes half a second.

        # Every thread that runs a parallel torch operator gets an OpenMP team of its own, and with
        # more threads than cores OpenMP stops spinning between kernels, which slows every step.
        torch.set_num_threads(1)
        return CpuKernels(dtype, threads)
    torch.set_num_threads(threads)
    return ReferenceKernels(device, dtype)


def load_model(
    spec: ModelSpec,
    shards: list[Path],
    kernels: Kernels,
    progress: Callable[[float], None] = lambda share: None,
) -> Llama:
    return Llama(spec, Checkpoint(shards, progress), kernels)
