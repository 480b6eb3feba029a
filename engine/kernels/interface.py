"""What a model asks of a device.

A layer of a pre-norm transformer is five calls: four projections and attention. The norm before a
projection, and the activation or residual sum after it, belong to the projection, so that an
implementation is free to fuse them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from engine.execution.kv_cache import KVCache
from engine.kernels.attention.backend import AttentionBackend, AttentionLayer
from engine.kernels.attention.metadata import AttentionMetadata
from engine.kernels.experts import GroupedProjection
from engine.kernels.linear.method import LinearWeight
from engine.kernels.lora import LoraStack


@dataclass(frozen=True)
class Norm:
    """RMSNorm over the last dimension."""

    weight: torch.Tensor
    eps: float


@dataclass(frozen=True)
class HeadNorms:
    """Norms over each head's queries and keys, before RoPE."""

    query: Norm
    key: Norm


@dataclass(frozen=True)
class SparseMlp:
    """A norm, a router with a softmax, and experts that are gated MLPs."""

    norm: Norm
    router: LinearWeight
    gate_ups: Sequence[LinearWeight]
    downs: Sequence[LinearWeight]
    top_k: int
    shares_add_up: bool  # The chosen experts' weights are scaled to a sum of 1.


class Projection(Protocol):
    def __call__(self, x: torch.Tensor, add_to: torch.Tensor | None = None) -> torch.Tensor:
        """[tokens, inputs] -> [tokens, outputs]. Unless gated, it can add that into `add_to`."""


class Attention(Protocol):
    def __call__(
        self, qkv: torch.Tensor, layer: AttentionLayer, head_norms: HeadNorms | None = None
    ) -> torch.Tensor:
        """Applies the head norms and RoPE, then stores the KV and attends with the attention back end.

        [tokens, (heads + 2 * kv_heads) * head_dim] -> [tokens, heads * head_dim]. May overwrite `qkv`.
        """


# [tokens] -> their rows of the embeddings, in any type of float.
Lookup = Callable[[torch.Tensor], torch.Tensor]
# A decoder layer. It adds its output to the hidden state, in place.
Layer = Callable[[torch.Tensor, Attention], None]


class Kernels(Protocol):
    device: torch.device
    activation_dtype: torch.dtype
    attention: AttentionBackend
    uses_triton: bool  # If so, tokens are sampled in Triton too.
    threads: int  # Of the host, that its own kernels use.

    @property
    def name(self) -> str:
        """For the log. It differs wherever the times of steps would."""

    def embeddings(self, weight: torch.Tensor) -> Lookup:
        """Puts a checkpoint's [vocab_size, hidden_size] table on the device."""

    def tied_embeddings(self, weight: torch.Tensor, norm: Norm) -> tuple[Lookup, Projection]:
        """The same, with an output layer that shares its memory."""

    def select_adapters(self, slots: torch.Tensor, count: int) -> None:
        """Gives the adapter slot, of `count`, for each row of the projections that follow."""

    def projection(
        self,
        weight: LinearWeight,
        bias: torch.Tensor | None = None,
        norm: Norm | None = None,
        gated: bool = False,
        lora_stack: LoraStack | None = None,
    ) -> Projection:
        """Puts a weight on the device, once, and fuses its product with the operators around it.

        A gated weight is the gate's rows and then the up rows, and gives `silu(gate) * up`. Adapters' updates
        come before that. The caller keeps their stack alive.
        """

    def grouped_projection(
        self, weights: Sequence[LinearWeight], biases: torch.Tensor | None = None
    ) -> GroupedProjection:
        """The same for a weight of each expert. `biases` is [experts, outputs]."""

    def fused_sparse_mlp(self, mlp: SparseMlp) -> Callable[[torch.Tensor], None] | None:
        """One replayable call that adds the MLP's output to the hidden state. None if there is none."""

    def run_layers(
        self,
        layers: Sequence[Layer],
        hidden: torch.Tensor,
        metadata: AttentionMetadata,
        rope: torch.Tensor,
        cache: KVCache,
        replayable: bool = True,
    ) -> None:
        """Passes `hidden`, [tokens, hidden_size], through the layers in place.

        `rope` is [tokens, head_dim]: cosines, then sines. `replayable` layers use nothing but projections
        and the attention that they are given, each on `hidden` or on the result of the call before. So their
        calls may be recorded once and replayed.
        """

    def copy_blocks(self, cache: torch.Tensor, ids: torch.Tensor, piece: torch.Tensor, gather: bool) -> None:
        """Gathers blocks of `cache`, [2, layers, blocks, ...], into `piece`, or scatters them back.

        `cache` may be a view of some layers and heads.
        """
