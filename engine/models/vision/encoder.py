"""transformers' vision tower, made to stop part-way through a tile and to go on in a later step.

The tower runs in a greenlet: a coroutine with a stack of its own, on the thread of the step loop. Its
products and its attention are cut into pieces, and before each piece it may switch back to the step.
"""

import base64
import math
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import safetensors.torch
import torch
import transformers
from greenlet import getcurrent, greenlet
from torch import nn
from torch.nn import functional
from transformers.masking_utils import sdpa_mask

from engine.errors import SetupError
from engine.kernels.interface import Kernels
from engine.kernels.linear.method import LinearWeight
from engine.kernels.linear.unquantized import FloatWeight
from engine.models.checkpoint import Checkpoint
from engine.models.spec import ModelSpec
from engine.models.transformers_backend import skeleton
from engine.models.transformers_backend.operators import drop_weight
from engine.models.transformers_backend.quantized_weights import take_linear, widen_the_rest
from engine.models.transformers_backend.weights import Filler, MadeUpWeights
from engine.models.vision.families import FAMILIES
from engine.platforms.device import to_device
from engine.platforms.registry import platform_of
from engine.scheduling.request import Tile

_ATTENTION = "twinpool_vision"
# The most work between two chances to stop: some tens of milliseconds on a CPU, and a few on a GPU.
_CPU_PIECE_FLOPS, _GPU_PIECE_FLOPS = 2.5e9, 5e11
_FEWEST_PIECE_ROWS = 64

_Linear = Callable[[torch.Tensor], torch.Tensor]


class _Pass(greenlet):
    """One tile on its way through the tower."""

    flops = 0.0
    until_flops = 0.0
    output: torch.Tensor


class VisionEncoder:
    def __init__(self, spec: ModelSpec, weights: Checkpoint | MadeUpWeights, kernels: Kernels) -> None:
        assert spec.vision
        self._vision, self._kernels = spec.vision, kernels
        model = skeleton.build(spec.vision.config_json, kernels.activation_dtype, with_vision=True)
        self._family = family = FAMILIES[model.config.model_type](model.config)
        layers = skeleton.find_layers(model)
        try:
            Filler(model, layers, weights, kernels.activation_dtype, spec.quantized, family.tower).fill(None)
        except SetupError as error:
            raise SetupError(f"{error}; --language-model-only serves it without images") from error
        self._model = model.model
        for name, part in list(self._model.named_children()):
            if f"model.{name}" in family.tower:
                self._place(part)
            else:
                setattr(self._model, name, None)
        self._scales, self._offsets = (
            to_device(each, torch.float32, kernels.device)[:, None]
            for each in (spec.vision.pixel_scales, spec.vision.pixel_offsets)
        )
        self._pass: _Pass | None = None

    def begin(self, tile: Tile) -> None:
        """Gives up any tile that is under way."""
        self._give_up()
        self._pass = _Pass(lambda: self._encode(tile))

    def advance(self, until_flops: float) -> None:
        """Runs until about so much of the tile's work is done."""
        assert self._pass is not None
        self._pass.until_flops = until_flops
        if not self._pass.dead:
            with _torch_threads(self._kernels.threads):
                self._pass.switch()

    def finish(self) -> torch.Tensor:
        """[tokens, 1 + fed layers, hidden_size]: the embeddings, and then what each of those layers adds."""
        assert self._pass is not None
        self.advance(math.inf)
        output, self._pass = self._pass.output, None
        return output

    @torch.no_grad()
    def flop_s(self) -> float:
        """Times the sample tile, on a CPU for one layer only. The first run loads the kernels."""
        platform, inputs = platform_of(self._kernels.device), base64.b64decode(self._vision.sample_inputs)
        tile = replace(self._vision.sample, inputs=zlib.decompress(inputs))
        for _ in range(2):
            self.begin(tile)
            start = time.perf_counter()
            self.advance(math.inf if platform.is_accelerator else tile.flops / self._family.layers)
            platform.synchronize_stream()
            assert self._pass is not None
            flop_s = (time.perf_counter() - start) / max(1.0, self._pass.flops)
        self._give_up()
        return flop_s

    def memory_bytes(self, tile_tokens: int, kept_tokens: int) -> int:
        """While it encodes a tile of so many tokens, and the outputs of `kept_tokens` are kept."""
        output_values = (1 + self._family.fed_layers) * self._family.config.text_config.hidden_size
        values: int = self._family.activation_values(tile_tokens) + kept_tokens * output_values
        return values * self._kernels.activation_dtype.itemsize

    def _give_up(self) -> None:
        if self._pass:  # It has begun and not ended. Unwinding its stack frees its tensors.
            self._pass.throw()
        self._pass = None

    def _encode(self, tile: Tile) -> None:
        device, dtype = self._kernels.device, self._kernels.activation_dtype
        inputs = {name: each.to(device) for name, each in safetensors.torch.load(tile.inputs).items()}
        shape = inputs["pixel_values"].shape
        by_colour = inputs["pixel_values"].view(-1, 3, self._family.channel_run(shape))
        inputs["pixel_values"] = (by_colour * self._scales).add_(self._offsets).view(shape).to(dtype)
        features = self._model.get_image_features(**inputs, return_dict=True)
        fed = [each for (each,) in features.deepstack_features] if self._family.fed_layers else []
        output = torch.stack([features.pooler_output[0], *fed], dim=1).to(dtype)
        assert len(output) == tile.tokens
        _current_pass().output = output

    def _place(self, tower: nn.Module) -> None:
        skeleton.set_attention(tower, _ATTENTION)
        modules: list[Any] = list(tower.modules())
        for module in modules:
            kind = type(module)
            if kind is nn.Linear:
                module.forward = self._in_pieces(take_linear(module), module.bias)
                drop_weight(module)
            elif kind in (nn.Conv2d, nn.Conv3d) and _cuts_patches(module):
                project = self._in_pieces(FloatWeight(module.weight.detach().flatten(1)), module.bias)
                module.forward = partial(_embed_patches, project, module.kernel_size)
                drop_weight(module)
            widen_the_rest(module)
            module._apply(lambda tensor: tensor.to(self._kernels.device, copy=True), recurse=False)

    def _in_pieces(self, weight: LinearWeight, bias: torch.Tensor | None) -> _Linear:
        project, row_flops = self._kernels.projection(weight, bias), 2 * math.prod(weight.shape)

        def forward(x: torch.Tensor) -> torch.Tensor:
            flat = x.reshape(-1, x.shape[-1]).to(self._kernels.activation_dtype).contiguous()
            outs = [project(flat[rows]) for rows in _pieces(len(flat), row_flops, x.device)]
            return _joined(outs, dim=0).view(*x.shape[:-1], -1)

        return forward


def _cuts_patches(convolution: Any) -> bool:
    """Such a convolution is a product over each patch, and as one it needs no cuDNN."""
    is_unpadded = convolution.padding == "valid" or not any(convolution.padding)
    return bool(is_unpadded and convolution.kernel_size == convolution.stride and convolution.groups == 1)


def _embed_patches(project: _Linear, patch: tuple[int, ...], pixels: torch.Tensor) -> torch.Tensor:
    """[batch, colours, *sides] -> [batch, hidden, *patches along each side]"""
    for dim, size in enumerate(patch, 2):
        pixels = pixels.unfold(dim, size, size)
    return project(pixels.movedim(1, 1 + len(patch)).flatten(1 + len(patch))).movedim(-1, 1)


def _attend(
    module: nn.Module,
    query: torch.Tensor,  # [1, heads, patches, head_dim], as are the next two
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    **rest: Any,
) -> tuple[torch.Tensor, None]:
    _, heads, patches, head_dim = query.shape
    outs = [
        functional.scaled_dot_product_attention(
            query[:, :, rows],
            key,
            value,
            None if attention_mask is None else attention_mask[:, :, rows],
            scale=scaling,
            enable_gqa=heads != key.shape[1],
        ).transpose(1, 2)
        for rows in _pieces(patches, 4 * heads * head_dim * key.shape[2], query.device)
    ]
    return _joined(outs, dim=1).contiguous(), None


def _pieces(rows: int, row_flops: int, device: torch.device) -> Iterator[slice]:
    """Divides rows evenly. Before a piece that lies mostly beyond the slice, it waits for the next slice."""
    running, most = _current_pass(), _CPU_PIECE_FLOPS if device.type == "cpu" else _GPU_PIECE_FLOPS
    size = max(_FEWEST_PIECE_ROWS, math.ceil(rows / math.ceil(rows * row_flops / most)))
    for start in range(0, rows, size):
        flops = row_flops * min(size, rows - start)
        while running.flops + flops / 2 > running.until_flops:
            assert running.parent is not None
            running.parent.switch()
        running.flops += flops
        yield slice(start, start + size)


def _current_pass() -> _Pass:
    running = getcurrent()
    assert isinstance(running, _Pass)
    return running


def _joined(pieces: list[torch.Tensor], dim: int) -> torch.Tensor:
    return torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]


@contextmanager
def _torch_threads(threads: int) -> Iterator[None]:
    """Beside the CPU's kernels torch has one thread, but much of a tower's work is torch's own."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before, threads))
    try:
        yield
    finally:
        torch.set_num_threads(before)


transformers.AttentionInterface.register(_ATTENTION, _attend)
transformers.AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
