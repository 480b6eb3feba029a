"""The kernel interface over Triton and cuBLAS. Nothing here waits for the device."""

from collections.abc import Sequence
from functools import partial

import torch

from engine.execution.kv_cache import KVCache
from engine.kernels.attention.backend import HND, AttentionBackend, AttentionLayer
from engine.kernels.attention.metadata import AttentionMetadata
from engine.kernels.cuda import lora, pointwise
from engine.kernels.cuda.experts import multiply_grouped
from engine.kernels.cuda.rope import rotate_and_store
from engine.kernels.experts import GroupedProjection, Routing
from engine.kernels.interface import HeadNorms, Norm, Projection
from engine.kernels.linear.method import LinearWeight
from engine.kernels.linear.quantized import QuantizedWeight, stack
from engine.kernels.lora import LoraStack
from engine.kernels.reference import ReferenceKernels


class TritonKernels(ReferenceKernels):
    uses_triton = True

    def __init__(
        self, device: torch.device, activation_dtype: torch.dtype, attention: AttentionBackend | None = None
    ) -> None:
        super().__init__(device, activation_dtype, attention)
        if self.attention.layout != HND:
            raise ValueError(f"the RoPE kernel writes KV as {HND.name}, not {self.attention.layout.name}")
        self._loaded_projections: set[object] = set()
        self._by_adapter: Routing | None = None

    def select_adapters(self, slots: torch.Tensor, count: int) -> None:
        self._by_adapter = Routing.of(slots - 1, count)

    def _projection(
        self,
        weight: LinearWeight,
        bias: torch.Tensor | None,
        norm: Norm | None,
        gated: bool,
        lora_stack: LoraStack | None,
    ) -> Projection:
        device, dtype = self.device, self.activation_dtype
        matmul = weight.triton_matmul(device, dtype)
        bias, norm = self._place(bias, norm)

        def project(x: torch.Tensor, add_to: torch.Tensor | None = None) -> torch.Tensor:
            if norm:
                x = pointwise.rms_norm(x, norm.weight, norm.eps)
            out = matmul(x, bias, add_to)
            if lora_stack and self._by_adapter:
                lora.add_updates(lora_stack, x, self._by_adapter, out)
            return pointwise.gate(out) if gated else out

        if self._is_new(weight.format, weight.shape, bool(norm), gated, lora_stack and (*lora_stack.bounds,)):
            for rows in weight.warm_up_rows:
                if lora_stack:
                    self.select_adapters(
                        torch.ones(rows, dtype=torch.int64, device=device), len(lora_stack.down)
                    )
                project(torch.zeros(rows, weight.shape[1], dtype=dtype, device=device))
        return project

    def grouped_projection(
        self, weights: Sequence[LinearWeight], biases: torch.Tensor | None = None
    ) -> GroupedProjection:
        device, dtype, stacked = self.device, self.activation_dtype, stack(weights)
        if isinstance(stacked, QuantizedWeight):
            weights_format, stacked = stacked.format, stacked.map(lambda tensor: tensor.to(device))
        else:
            weights_format, stacked = None, stacked.to(device, dtype)
        biases = None if biases is None else biases.to(device, dtype).contiguous()
        project = partial(multiply_grouped, weights=stacked, biases=biases)
        if self._is_new(weights_format, len(weights), stacked.shape, biases is None):
            routing = Routing.of(torch.zeros(1, dtype=torch.int64, device=device), len(weights))
            x = torch.zeros(1, stacked.shape[-1], dtype=dtype, device=device)
            for many_rows in (False, True):
                project(x, routing, many_rows=many_rows)
        return project

    def _is_new(self, *kind: object) -> bool:
        """Whether it needs a warm-up. Triton loads a kernel at its first launch, and no step should."""
        is_new = self.device.type != "cpu" and kind not in self._loaded_projections
        self._loaded_projections.add(kind)
        return is_new

    def _attend(
        self,
        qkv: torch.Tensor,
        layer: AttentionLayer,
        head_norms: HeadNorms | None,
        rope: torch.Tensor,
        cache: KVCache,
        metadata: AttentionMetadata,
    ) -> torch.Tensor:
        """The RoPE kernel also stores the KV, which saves a launch in each layer."""
        keys, values = cache.storage[:, layer.index]
        rotate_and_store(qkv, rope, metadata.slots[layer.group], keys, values, head_norms, layer.kv_scales)
        query = qkv.view(len(qkv), -1, cache.spec.head_dim)[:, : cache.spec.heads]
        return self._attend_rotated(query, layer, cache, metadata)

    def copy_blocks(self, cache: torch.Tensor, ids: torch.Tensor, piece: torch.Tensor, gather: bool) -> None:
        pointwise.copy_blocks(cache, ids, piece, gather)
