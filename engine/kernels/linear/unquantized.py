"""Weights in float32, bfloat16 or float16."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from engine.kernels.linear.method import LinearWeight, Matmul


@dataclass(frozen=True)
class FloatWeight(LinearWeight):
    values: torch.Tensor  # [outputs, inputs]

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def format(self) -> object:
        return "float"

    def dense(self) -> torch.Tensor:
        return self.values

    def rows(self, kept: slice | torch.Tensor) -> "FloatWeight":
        return FloatWeight(self.values[kept])

    def columns(self, kept: range) -> "FloatWeight":
        return FloatWeight(self.values[:, kept.start : kept.stop])

    def reference_matmul(self, device: torch.device, dtype: torch.dtype) -> Matmul:
        weight = self.values.to(device, dtype)

        def matmul(x: torch.Tensor, bias: torch.Tensor | None, add_to: torch.Tensor | None) -> torch.Tensor:
            out = functional.linear(x, weight, bias)
            return out if add_to is None else add_to.add_(out)

        return matmul

    def triton_matmul(self, device: torch.device, dtype: torch.dtype) -> Matmul:
        weight = self.values.to(device, dtype)
        transposed = weight.t()

        def matmul(x: torch.Tensor, bias: torch.Tensor | None, add_to: torch.Tensor | None) -> torch.Tensor:
            if add_to is None:
                return functional.linear(x, weight, bias)
            if bias is not None:
                add_to.add_(bias)
            # cuBLAS adds the residual as it writes the product, so that costs no pass of its own.
            return add_to.addmm_(x, transposed)

        return matmul
