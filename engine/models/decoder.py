"""What the native families share: embeddings, layers and the output layer, or one rank's shard of them."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch

from engine.distributed.parallel import Shard
from engine.distributed.process_groups import ProcessGroups
from engine.execution.batch import Batch
from engine.execution.kv_cache import KVCache
from engine.kernels.interface import Kernels, Layer, Lookup, Norm
from engine.kernels.linear.method import LinearShard, LinearWeight
from engine.kernels.linear.quantized import fuse
from engine.kernels.linear.rounding import Quantization, quantize
from engine.models.checkpoint import EMBEDDINGS, OUTPUT_LAYER
from engine.models.families.gemma3 import Gemma3Layer, gemma_norm
from engine.models.families.llama import LlamaLayer
from engine.models.families.qwen3_moe import qwen3_moe_layer
from engine.models.interface import Model
from engine.models.layer_builder import DecoderLayer, LayerBuilder, Weights
from engine.models.quantized.layouts import PARTS
from engine.models.spec import ModelSpec
from engine.platforms.device import LayerProgress

_WORTH_SKIPPING = 32  # Skipping fewer rows of the last layer saves less than its second pass costs.
_FINAL_NORM = "model.norm.weight"
# The tensors that only the first or the last pipeline stage takes.
_ENDS = (
    _FINAL_NORM,
    *(name.removesuffix("weight") + part for name in (EMBEDDINGS, OUTPUT_LAYER) for part in PARTS),
)


@dataclass(frozen=True)
class Family:
    layer: Callable[[LayerBuilder], DecoderLayer]
    final_norm: Callable[[Norm], Norm] = lambda stored: stored


_LLAMA = Family(LlamaLayer)
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "ministral", "qwen2", "qwen3"), _LLAMA),
    "qwen3_moe": Family(qwen3_moe_layer),
    "gemma3_text": Family(Gemma3Layer, final_norm=gemma_norm),
}


class Decoder(Model):
    def __init__(
        self,
        model: ModelSpec | Shard,
        weights: Weights,
        kernels: Kernels,
        groups: ProcessGroups | None = None,
        quantization: Quantization = "none",
    ) -> None:
        super().__init__(model, kernels, groups, quantization)
        shard = self.shard
        spec = shard.whole
        family = FAMILIES[spec.family]
        self._vocabulary = shard.of(spec.vocab_size)

        self._embeddings: Lookup | None = None
        self._load_ends(weights, family)
        self.layers = [
            family.layer(
                LayerBuilder(index, shard, weights, kernels, self.groups, self.quantization, self.adapters)
            )
            for index in shard.layers
        ]
        only_kernels = all(layer.only_kernels for layer in self.layers)
        reorders_inputs = spec.quantized is not None and spec.quantized.reorders_inputs
        self._replayable = only_kernels and shard.parallel.tensor == 1 and not reorders_inputs
        other_stages = [f"model.layers.{index}." for index in range(spec.layers) if index not in shard.layers]
        weights.check_all_taken(but=(*other_stages, *_ENDS))
        self._frequencies = torch.tensor(spec.rope_frequencies, device=kernels.device)
        self._sliding_frequencies = torch.tensor(spec.sliding_rope_frequencies, device=kernels.device)
        self._has_sliding_rope = [
            bool(window and spec.sliding_rope_frequencies) for window in self.spec.layer_windows
        ]

    def _load_ends(self, weights: Weights, family: Family) -> None:
        """The embeddings on the first pipeline stage, and the output layer on the last."""
        spec, kernels, is_first = self.spec, self.kernels, self.shard.stage == 0

        def take(name: str) -> LinearWeight:
            shard = LinearShard(
                name.removesuffix(".weight"), spec.vocab_size, spec.hidden_size, self._vocabulary
            )
            return weights.take_linear(shard, spec.quantized)

        tied_table = weights.tied_table() if spec.tied_embeddings else None
        table = take(tied_table or EMBEDDINGS) if is_first else None
        if self.shard.is_last_stage:
            norm = family.final_norm(Norm(weights.take(_FINAL_NORM, spec.hidden_size).clone(), spec.norm_eps))
            if table and tied_table and self.quantization == "none":
                self._embeddings, self._head = kernels.tied_embeddings(table.dense(), norm)
                return
            head = table if table and tied_table else take(tied_table or OUTPUT_LAYER)
            head = quantize(fuse([head]), self.quantization, is_output_layer=True)
            self._head = kernels.projection(head, norm=norm)
        self._embeddings = kernels.embeddings(table.dense()) if table else None

    def shortened(self) -> "Decoder":
        """Its first two layers. One would not do: the last skips most of a prompt's rows."""
        short, layout = copy.copy(self), self.spec.kv_layout
        short.layers = self.layers[:2]
        short.spec = replace(
            self.spec,
            layer_windows=self.spec.layer_windows[:2],
            stage_kv_layout=replace(layout, layer_groups=layout.layer_groups[:2], layers_per_block=2),
        )
        return short

    def __call__(self, batch: Batch, cache: KVCache, progress: LayerProgress | None = None) -> torch.Tensor:
        unsampled = len(batch.positions) - len(batch.sampled_rows)
        has_drafts = len(batch.sampled_rows) > len(batch.sampled_chunks)
        if unsampled < _WORTH_SKIPPING or has_drafts:
            return super().__call__(batch, cache, progress)
        # Of the last layer, the other rows need only their keys and values.
        hidden, last = self._stage_input(batch), len(self.layers) - 1
        self._run(self.layers[:last], 0, hidden, batch, cache, progress)
        self._run([self.layers[last].writes_kv], last, hidden, batch, cache)
        hidden = hidden.index_select(0, batch.sampled_rows)
        if len(hidden):
            self._run(self.layers[last:], last, hidden, batch.sampled_only(self.kernels.attention), cache)
        if progress:
            progress.layer_done()
        return self.head(hidden)

    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        dtype, look_up = self.kernels.activation_dtype, self._embeddings
        assert look_up
        if self.groups.tensor_parallel is None:
            hidden = look_up(token_ids).to(dtype)
        else:  # One TP rank has each token's row, and the others add zeros.
            rows = token_ids - self._vocabulary.start
            clamped = rows.clamp(0, len(self._vocabulary) - 1)
            is_own = (rows == clamped)[:, None]
            hidden = self.groups.all_reduce(look_up(clamped).to(dtype) * is_own)
        return hidden if self.spec.embedding_scale == 1 else hidden * self.spec.embedding_scale

    def forward(
        self, hidden: torch.Tensor, batch: Batch, cache: KVCache, progress: LayerProgress | None = None
    ) -> None:
        self._run(self.layers, 0, hidden, batch, cache, progress)

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.groups.all_gather(self._head(hidden), self.spec.vocab_size)

    def _run(
        self,
        layers: Sequence[Layer],
        first: int,
        hidden: torch.Tensor,
        batch: Batch,
        cache: KVCache,
        progress: LayerProgress | None = None,
    ) -> None:
        """Runs `layers`, from this stage's layer `first` on. Neighbours with one RoPE go as one call."""
        self.adapters.select(batch.adapter_slots)
        ropes: dict[bool, torch.Tensor] = {}
        start = 0
        for sliding, run in groupby(self._has_sliding_rope[first : first + len(layers)]):
            if sliding not in ropes:
                ropes[sliding] = self._rope(batch.positions, sliding)
            stop = start + len(list(run))
            calls = [[layer] for layer in layers[start:stop]] if progress else [layers[start:stop]]
            for call in calls:
                self.kernels.run_layers(
                    call, hidden, batch.attention, ropes[sliding], cache, self._replayable
                )
                if progress:
                    progress.layer_done()
            start = stop

    def _rope(self, positions: torch.Tensor, sliding: bool) -> torch.Tensor:
        """[tokens, head_dim]: cosines, then sines."""
        angles = positions[:, None] * (self._sliding_frequencies if sliding else self._frequencies)
        rope = torch.cat((angles.cos(), angles.sin()), dim=1)
        if not sliding and self.spec.rope_amplitude != 1:
            rope *= self.spec.rope_amplitude
        return rope
