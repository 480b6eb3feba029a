"""Weights of 4 or 8 bits, in the one form that every checkpoint's layout is read into.

    weight[row, column] = (code - zeros[row, group]) * scales[row, group] * row_scales[row]

where a group is a run of columns. Activations keep their type.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch.nn import functional

from engine.kernels.linear.method import LinearWeight, Matmul
from engine.kernels.linear.unquantized import FloatWeight

# The kernels take this many columns at a time, so a group is a multiple of it.
SMALLEST_GROUP = 8
E2M1_VALUES = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))


class Code(IntEnum):
    """How a value is spelt. Of the two in a byte, the low one comes first."""

    INT8 = 0
    E4M3 = 1  # FP8
    INT4 = 2  # The value plus 8.
    E2M1 = 3  # FP4

    @property
    def per_byte(self) -> int:
        return 2 if self >= Code.INT4 else 1


@dataclass(frozen=True)
class QuantizedWeight(LinearWeight):
    """In a stack of experts' weights, each tensor has one more dimension in front."""

    code: Code
    values: torch.Tensor  # [outputs, inputs / code.per_byte], uint8
    row_scales: torch.Tensor  # [outputs], float32
    scales: torch.Tensor | None = None  # [outputs, groups], in float32, bfloat16 or float16
    zeros: torch.Tensor | None = None  # [outputs, groups], int8. Only with `scales`, and integer codes.
    input_order: torch.Tensor | None = None

    warm_up_rows = (16, 64, 65)  # The fused kernel's two tiles, and the path through cuBLAS.

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.values.shape[-2], self.values.shape[-1] * self.code.per_byte))

    @property
    def group_size(self) -> int:
        return self.shape[1] // (1 if self.scales is None else self.scales.shape[-1])

    @property
    def format(self) -> object:
        scales_type = None if self.scales is None else self.scales.dtype
        order = None if self.input_order is None else self.input_order.numpy().tobytes()
        return self.code, self.group_size, scales_type, self.zeros is None, order

    def dense(self) -> torch.Tensor:
        weight = self._in_stored_order()
        return weight if self.input_order is None else weight[:, self.input_order.argsort()]

    def rows(self, kept: slice | torch.Tensor) -> "QuantizedWeight":
        return self.map(lambda tensor: tensor[kept])

    def columns(self, kept: range) -> LinearWeight:
        """A cut inside a group makes all groups smaller. If they get too small, the result is floats."""
        group_size = math.gcd(kept.start, kept.stop, 0 if self.scales is None else self.group_size)
        is_plain_int8 = self.code == Code.INT8 and self.scales is None
        if (group_size % SMALLEST_GROUP and not is_plain_int8) or self.input_order is not None:
            return FloatWeight(self.dense()).columns(kept)
        values = self.values[:, kept.start // self.code.per_byte : kept.stop // self.code.per_byte]
        groups = torch.arange(kept.start, kept.stop, group_size) // self.group_size
        scales, zeros = (None if each is None else each[:, groups] for each in (self.scales, self.zeros))
        return replace(self, values=values, scales=scales, zeros=zeros)

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "QuantizedWeight":
        """With each tensor that has a row for each output changed."""
        return _combined([self], lambda tensors: change(tensors[0]))

    def reference_matmul(self, device: torch.device, dtype: torch.dtype) -> Matmul:
        weight = self.map(lambda tensor: tensor.to(device))

        def matmul(x: torch.Tensor, bias: torch.Tensor | None, add_to: torch.Tensor | None) -> torch.Tensor:
            out = functional.linear(x, weight._in_stored_order().to(dtype), bias)
            return out if add_to is None else add_to.add_(out)

        return matmul

    def triton_matmul(self, device: torch.device, dtype: torch.dtype) -> Matmul:
        from engine.kernels.cuda.quantized import product  # Triton may not be installed.

        multiply = product(self, device, dtype)

        def matmul(x: torch.Tensor, bias: torch.Tensor | None, add_to: torch.Tensor | None) -> torch.Tensor:
            out = multiply(x)
            if bias is not None:
                out.add_(bias)
            return out if add_to is None else add_to.add_(out)

        return matmul

    def _in_stored_order(self) -> torch.Tensor:
        if self.code.per_byte == 1:
            codes = self.values.view(torch.int8 if self.code == Code.INT8 else torch.float8_e4m3fn).float()
        elif self.code == Code.INT4:
            codes = unpack_nibbles(self.values).float() - 8
        else:
            codes = torch.tensor(E2M1_VALUES).to(self.values.device)[unpack_nibbles(self.values).int()]
        by_group = codes.unflatten(1, (-1, self.group_size))
        if self.zeros is not None:
            by_group -= self.zeros[..., None]
        if self.scales is not None:
            by_group *= self.scales[..., None]
        return codes.mul_(self.row_scales[:, None])


def unpack_nibbles(packed: torch.Tensor) -> torch.Tensor:
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2)


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


def fuse(weights: Sequence[LinearWeight]) -> LinearWeight:
    """One weight, in memory of its own, whose outputs are theirs side by side."""
    if quantized := _of_one_format(weights):
        return _combined(quantized, torch.cat)
    return FloatWeight(torch.cat([weight.dense() for weight in weights]))


def stack(weights: Sequence[LinearWeight]) -> QuantizedWeight | torch.Tensor:
    """The weights of all experts, for one kernel to read."""
    quantized = _of_one_format(weights)
    if quantized and quantized[0].input_order is None:
        return _combined(quantized, torch.stack)
    return torch.stack([weight.dense() for weight in weights])


def _of_one_format(weights: Sequence[LinearWeight]) -> list[QuantizedWeight]:
    """Empty unless all are quantised alike."""
    is_one = len({weight.format for weight in weights}) == 1
    return [weight for weight in weights if is_one and isinstance(weight, QuantizedWeight)]


def _combined(
    weights: Sequence[QuantizedWeight], combine: Callable[[list[torch.Tensor]], torch.Tensor]
) -> QuantizedWeight:
    def field(name: str) -> torch.Tensor:
        return combine([getattr(weight, name) for weight in weights])

    first = weights[0]
    return replace(
        first,
        values=field("values"),
        row_scales=field("row_scales"),
        scales=None if first.scales is None else field("scales"),
        zeros=None if first.zeros is None else field("zeros"),
    )
