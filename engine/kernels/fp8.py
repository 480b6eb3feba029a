"""FP8 (E4M3), held as uint8: most operators, collectives and older GPUs have no such type."""

import torch

FP8 = torch.uint8
LARGEST = 448.0


def to_fp8(values: torch.Tensor) -> torch.Tensor:
    """Rounds to the nearest, and saturates."""
    return values.float().clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn).view(FP8)


def narrow(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return to_fp8(values) if dtype == FP8 else values.to(dtype)


def widen(stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (stored.view(torch.float8_e4m3fn) if stored.dtype == FP8 else stored).to(dtype)
