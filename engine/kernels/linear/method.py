"""The interface of a weight format: a weight that can be cut for a rank, and multiplied in its format."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol, Self

import torch


@dataclass(frozen=True)
class LinearShard:
    """The part of one of the checkpoint's linear modules that a TP rank holds."""

    module: str  # Such as "model.layers.0.mlp.up_proj".
    outputs: int
    inputs: int
    own_outputs: range | None = None  # None for all.
    own_inputs: range | None = None


class Matmul(Protocol):
    def __call__(
        self, x: torch.Tensor, bias: torch.Tensor | None, add_to: torch.Tensor | None
    ) -> torch.Tensor:
        """[tokens, inputs] -> [tokens, outputs]. With `add_to`, it adds the result into that."""


class LinearWeight(ABC):
    """A rank's tensors for one projection, and their product with activations on each kind of kernels."""

    # Batch sizes that between them launch every Triton kernel of `triton_matmul`.
    warm_up_rows: tuple[int, ...] = (1,)
    # If set, column i of the stored weight multiplies input `input_order[i]`. A projection sees to that.
    input_order: torch.Tensor | None = None

    @property
    @abstractmethod
    def shape(self) -> torch.Size:
        """[outputs, inputs]"""

    @property
    @abstractmethod
    def format(self) -> object:
        """Equal for weights that one kernel can read side by side."""

    @abstractmethod
    def dense(self) -> torch.Tensor:
        """The values that it stands for."""

    @abstractmethod
    def rows(self, kept: slice | torch.Tensor) -> Self: ...

    @abstractmethod
    def columns(self, kept: range) -> "LinearWeight": ...

    @abstractmethod
    def reference_matmul(self, device: torch.device, dtype: torch.dtype) -> Matmul:
        """Moves the tensors to `device`, for activations of `dtype`, and multiplies in plain torch."""

    @abstractmethod
    def triton_matmul(self, device: torch.device, dtype: torch.dtype) -> Matmul:
        """The same, with Triton and cuBLAS."""

    def cut(self, rows: range | None, columns: range | None) -> "LinearWeight":
        """None keeps all. The result may share its memory."""
        weight = self if rows is None else self.rows(slice(rows.start, rows.stop))
        return weight if columns is None or len(columns) == self.shape[1] else weight.columns(columns)
