"""Compares an implementation with the reference, at a model's own sizes."""

import dataclasses
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import torch

from engine.errors import first_line
from engine.execution.kv_cache import KVCache
from engine.kernels.attention.backend import AttentionLayer
from engine.kernels.attention.metadata import Bucket
from engine.kernels.attention.synthetic import SyntheticStep
from engine.kernels.experts import Routing
from engine.kernels.fp8 import FP8, narrow, to_fp8, widen
from engine.kernels.interface import Attention, HeadNorms, Kernels, Norm
from engine.kernels.linear.method import LinearWeight
from engine.kernels.linear.quantized import Code, QuantizedWeight
from engine.kernels.linear.rounding import Quantization
from engine.kernels.linear.unquantized import FloatWeight
from engine.kernels.lora import LoraStack
from engine.kernels.reference import ReferenceKernels
from engine.models.spec import LoraLimits, ModelSpec
from engine.scheduling.cost import Shape

# Of the largest value in a row: a few roundings of each type, and far less than any real mistake.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2, FP8: 0.15}
_RAGGED_STEP: Shape = [(0, 1), (15, 1), (16, 1), (700, 1), (0, 33), (95, 150), (31, 1), (600, 3)]
_SHORT_STEP: Shape = [(85, 1), (30, 20)]


class Coding(NamedTuple):
    """A kind of quantised weight."""

    code: Code
    group_size: int = 0  # 0 for a scale for each row alone.
    has_zeros: bool = False
    scales_type: torch.dtype = torch.bfloat16


def _codings(spec: ModelSpec, quantization: Quantization) -> list[Coding]:
    """Those that the model's weights may have."""
    fp8, int4 = Coding(Code.E4M3, 32, scales_type=torch.float32), Coding(Code.INT4, 32, has_zeros=True)
    if not spec.quantized:
        return {"int8": [Coding(Code.INT8)], "fp8": [fp8], "int4": [int4]}.get(quantization, [])
    if spec.quantized.method in ("awq", "gptq"):
        return [int4]
    return [fp8, Coding(Code.E2M1, 16), *[int4] * (spec.quantized.method == "compressed-tensors")]


def failed_checks(
    kernels: Kernels, spec: ModelSpec, dtype: torch.dtype, quantization: Quantization = "none"
) -> dict[str, str]:
    """What is wrong with each kernel that is wrong. Running them also compiles them."""
    trial = KernelCheck(kernels, spec, dtype)
    window, normed = max(each or 0 for each in spec.layer_windows), spec.has_head_norms
    attention = partial(trial.attention, window=40 if window else None, head_norms=normed)
    checks: dict[str, Callable[[], None]] = {
        "norm and projection": partial(trial.projection, spec.hidden_size, 80, normed=True),
        "gated activation": partial(trial.projection, 32, spec.intermediate_size, gated=True),
        "residual sum": partial(trial.projection, 32, spec.hidden_size, added=True),
        "block gather and scatter": trial.copies,
    }
    model = spec.transformers
    if spec.latent_rank:
        checks["latent attention"] = partial(trial.latent_attention, _RAGGED_STEP)
    elif not model or model.uses_attention_kernels:
        checks["RoPE, KV write and attention"] = partial(attention, _RAGGED_STEP)
        if model:
            checks["attention with a soft cap and sinks"] = partial(
                attention, _SHORT_STEP, soft_cap=1.5, sinks=True, chunked=model.chunked_attention
            )
    codings = _codings(spec, quantization)
    for coding in (None, *codings) if spec.has_experts else ():
        checks[f"{coding.code.name} experts" if coding else "experts"] = partial(trial.experts, coding=coding)
    for coding, rows in product(codings, (7, 40, 70)):
        checks[f"{coding.code.name} weights, {rows} rows"] = partial(
            trial.projection, 160, 72, coding=coding, rows=rows
        )
    if spec.lora:
        checks["LoRA"] = partial(trial.projection, 160, 72, normed=True, gated=True, rows=40, adapted=True)
    if kernels.uses_triton:
        from engine.sampling.device.checks import check_sampler  # It imports Triton.

        checks["sampling"] = partial(check_sampler, kernels.device, spec.vocab_size, dtype)
    failures = {}
    for name, check in checks.items():
        try:
            check()
        except Exception as error:  # A compiler can fail in any way.
            failures[name] = first_line(error)
    return failures


class KernelCheck:
    """Each method raises if the kernels disagree with the reference, which computes in float32."""

    def __init__(self, kernels: Kernels, spec: ModelSpec, dtype: torch.dtype) -> None:
        self._both = (kernels, ReferenceKernels(kernels.device, torch.float32))
        self._spec, self._dtype = (
            dataclasses.replace(spec, layer_windows=(None, None), states=None, stage_kv_layout=None),
            dtype,
        )
        self._device, self._generator = kernels.device, torch.Generator().manual_seed(0)

    def projection(
        self,
        inputs: int,
        outputs: int,
        normed: bool = False,
        gated: bool = False,
        added: bool = False,
        coding: Coding | None = None,
        rows: int = 7,
        adapted: bool = False,
    ) -> None:
        weight = self._weight(outputs * (1 + gated), inputs, coding)
        bias, x, residual = (
            self._random(weight.shape[0]),
            self._random(rows, inputs, scale=3),
            self._random(rows, outputs),
        )
        norm = Norm(self._random(inputs), 1e-5) if normed else None
        parts = [outputs] * (1 + gated)
        updates = {
            slot: [(self._weight(rank, inputs).dense(), self._weight(size, rank).dense()) for size in parts]
            for slot, rank in ((1, 5), (3, 24))
            if adapted
        }
        results = []
        for kernels in self._both:
            stack = None
            if adapted:
                stack = LoraStack(LoraLimits(3, 24), inputs, parts, self._device, kernels.activation_dtype)
            project = kernels.projection(weight, bias.cpu(), norm, gated, stack)
            if stack:
                for slot, update in updates.items():
                    stack.install(slot, update)
                kernels.select_adapters(torch.arange(rows, device=self._device) % 4, count=3)
            add_to = residual.to(kernels.activation_dtype, copy=True) if added else None
            results.append(project(x.to(kernels.activation_dtype), add_to))
        self._compare(*results)

    def attention(
        self,
        shape: Shape,
        window: int | None = None,
        head_norms: bool = False,
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: bool = False,
        chunked: bool = False,
        bucket: Bucket | None = None,
    ) -> None:
        """Head norms, RoPE, the KV write and attention, perhaps padded to `bucket` as in a CUDA graph."""
        spec, step = self._spec, SyntheticStep(shape, bucket)
        layer = AttentionLayer(
            index=1,
            window=window,
            group=step.group,
            scale=scale,
            soft_cap=soft_cap,
            sinks=self._random(spec.heads, scale=3).float() if sinks else None,
            chunked=chunked,
            kv_scales=(0.25, 0.125) if spec.fp8_kv else (1.0, 1.0),
        )
        norms = None
        if head_norms:
            norms = HeadNorms(
                Norm(self._random(spec.head_dim), 1e-6), Norm(self._random(spec.head_dim), 1e-6)
            )
        qkv = self._random(step.bucket.tokens, (spec.heads + 2 * spec.kv_heads) * spec.head_dim)
        angles = self._random(len(qkv), spec.head_dim // 2).float()
        rope = torch.cat((angles.cos(), angles.sin()), dim=1)
        # Keys, then values. Whatever attention must not read holds NaN.
        stored = self._random(2, 2, step.blocks + 1, spec.kv_heads, step.block_size, spec.head_dim)
        stored.masked_fill_(~step.readable(window).to(self._device)[:, None, :, None], torch.nan)
        outputs, written = [], []

        def attention_only(hidden: torch.Tensor, attend: Attention) -> None:
            outputs.append(attend(hidden, layer, norms)[: step.tokens])

        for kernels in self._both:
            cache = KVCache(spec, step.blocks, self._dtype, self._device)
            keys, values = kernels.attention.layout.views(cache.storage)
            keys.copy_(narrow(stored[0], keys.dtype))
            values.copy_(narrow(stored[1], values.dtype))
            hidden = qkv.to(kernels.activation_dtype, copy=True)
            metadata = step.metadata(kernels.attention, self._device)
            kernels.run_layers([attention_only], hidden, metadata, rope, cache, replayable=False)
            kept = widen(torch.stack((keys, values))[:, :, : cache.spare_block], torch.float32)
            written.append(kept.flatten(-2).nan_to_num(1.0))
        self._compare(*written, dtype=cache.storage.dtype)
        self._compare(*outputs, dtype=cache.storage.dtype)

    def latent_attention(self, shape: Shape) -> None:
        spec, step = self._spec, SyntheticStep(shape)
        layer, cache = AttentionLayer(index=1, group=step.group, scale=0.1), self._cache(step.blocks)
        query = self._random(step.tokens, spec.heads, 2 * spec.head_dim)
        outputs = []
        for kernels in self._both:
            metadata = step.metadata(kernels.attention, self._device)
            outputs.append(
                kernels.attention.attend(query.to(kernels.activation_dtype), layer, cache, metadata)
            )
        self._compare(*outputs)

    def experts(self, tokens: int = 21, experts: int = 5, coding: Coding | None = None) -> None:
        """Two choices for each token. The last expert gets none."""
        inputs, outputs = 96 if coding else 80, 72
        weights = [self._weight(outputs, inputs, coding) for _ in range(experts)]
        biases, x = self._random(experts, outputs).cpu(), self._random(tokens, inputs)
        chosen = torch.randint(experts - 1, (tokens, 2), generator=self._generator).to(self._device)
        results = []
        for kernels in self._both:
            project = kernels.grouped_projection(weights, biases)
            results.append(project(x.to(kernels.activation_dtype), Routing.of(chosen, experts)))
        self._compare(*results)

    def copies(self) -> None:
        storage, kernels = self._cache(6).storage, self._both[0]
        source, target = (torch.tensor(ids, device=self._device) for ids in ([4, 0, 2], [1, 5, 3]))
        expected = storage.clone()
        heads = slice(self._spec.kv_heads // 2, None)
        expected[:, 1:, target, heads] = piece = storage[:, 1:, source, heads].contiguous()
        kernels.copy_blocks(storage[:, 1:, :, heads], source, piece.zero_(), gather=True)
        kernels.copy_blocks(storage[:, 1:, :, heads], target, piece, gather=False)
        if not torch.equal(storage, expected):
            raise ArithmeticError("the blocks did not arrive as they left")

    def _cache(self, blocks: int) -> KVCache:
        cache = KVCache(self._spec, blocks, self._dtype, self._device)
        cache.storage.copy_(narrow(self._random(*cache.storage.shape), cache.storage.dtype))
        return cache

    def _weight(self, outputs: int, inputs: int, coding: Coding | None = None) -> LinearWeight:
        """On the host. Its products are of the size of their inputs."""
        generator = self._generator
        floats = torch.randn(outputs, inputs, generator=generator)
        if not coding:
            return FloatWeight((floats * inputs**-0.5).to(self._dtype))
        values = torch.randint(256, (outputs, inputs // coding.code.per_byte), generator=generator)
        values = to_fp8(floats**3) if coding.code == Code.E4M3 else values.to(torch.uint8)
        scales = zeros = None
        if coding.group_size:
            shape = (outputs, inputs // coding.group_size)
            scales = (0.5 + torch.rand(shape, generator=generator)).to(coding.scales_type)
            zeros = (
                torch.randint(-8, 8, shape, generator=generator).to(torch.int8) if coding.has_zeros else None
            )
        weight = QuantizedWeight(coding.code, values, torch.ones(outputs), scales, zeros)
        return dataclasses.replace(weight, row_scales=1 / weight.dense().norm(dim=1))

    def _random(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        return (scale * torch.randn(shape, generator=self._generator)).to(self._device, self._dtype)

    def _compare(self, ours: torch.Tensor, theirs: torch.Tensor, *, dtype: torch.dtype | None = None) -> None:
        error = float(((ours.float() - theirs.float()).abs().amax(-1) / theirs.float().abs().amax(-1)).max())
        if not error <= _TOLERANCE[dtype or self._dtype]:
            raise ArithmeticError(f"differs from the reference by {error:.2g} of a row's largest value")
