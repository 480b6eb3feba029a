"""What every family shares: embeddings, a run of layers and the output layer, or one rank's share of them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

import torch

from engine.batch import Batch
from engine.device import LayerProgress
from engine.kernels.interface import Kernels, Layer, Norm
from engine.kv_cache import KVCache
from engine.models.gemma3 import Gemma3Layer, gemma_norm
from engine.models.llama import LlamaLayer
from engine.models.parts import Parts, Weights
from engine.models.qwen3_moe import qwen3_moe_layer
from engine.models.spec import ModelSpec
from engine.parallel import Share
from engine.peers import Peers


@dataclass(frozen=True)
class Family:
    layer: Callable[[Parts], Layer]
    only_kernels: bool = False  # The layer uses no operator of torch's own.
    final_norm: Callable[[Norm], Norm] = lambda stored: stored


_LLAMA = Family(LlamaLayer, only_kernels=True)
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _LLAMA),
    "qwen3_moe": Family(qwen3_moe_layer),
    "gemma3_text": Family(Gemma3Layer, final_norm=gemma_norm),
}


class Decoder:
    def __init__(
        self, model: ModelSpec | Share, weights: Weights, kernels: Kernels, peers: Peers | None = None
    ) -> None:
        self.share = share = model if isinstance(model, Share) else Share(model)
        self.spec, self.kernels, self.peers = share.spec, kernels, peers or Peers()
        spec, family, self._vocabulary = (
            share.whole,
            FAMILIES[share.whole.family],
            share.of(share.whole.vocab_size),
        )
        self._replayable = family.only_kernels and share.parallel.tensor == 1

        def table(name: str) -> torch.Tensor:
            return weights.take(f"{name}.weight", spec.vocab_size, spec.hidden_size, rows=self._vocabulary)

        tied = spec.tied_embeddings and share.is_last_stage
        embeddings = kernels.embeddings(table("model.embed_tokens")) if tied or not share.stage else None
        self._embeddings = None if share.stage else embeddings
        self.layers = [
            family.layer(Parts(index, share, weights, kernels, self.peers)) for index in share.layers
        ]
        if share.is_last_stage:
            norm = family.final_norm(
                Norm(weights.take("model.norm.weight", spec.hidden_size).clone(), spec.norm_eps)
            )
            self._head = kernels.projection(
                embeddings if tied and embeddings is not None else table("lm_head").clone(), norm=norm
            )
        others = [f"model.layers.{index}." for index in range(spec.layers) if index not in share.layers]
        weights.check_all_taken(but=(*others, "model.embed_tokens.", "model.norm."))
        kinds = (spec.rope_frequencies, spec.sliding_rope_frequencies or spec.rope_frequencies)
        self._frequencies = [torch.tensor(each, device=kernels.device) for each in kinds]
        self._rope_of = [bool(window and spec.sliding_rope_frequencies) for window in self.spec.layer_windows]

    def __call__(self, batch: Batch, cache: KVCache, progress: LayerProgress | None = None) -> torch.Tensor:
        """Logits for the batch's sampled rows: [rows, vocab_size]. Only the last stage has them."""
        return self.head(self.hidden(batch, cache, progress).index_select(0, batch.sampled_rows))

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.peers.join_columns(self._head(hidden), self.spec.vocab_size)

    def hidden(self, batch: Batch, cache: KVCache, progress: LayerProgress | None = None) -> torch.Tensor:
        """What this stage's last layer leaves, and has passed on: [tokens, hidden_size]."""
        hidden, ropes = self._input(batch.token_ids), dict[bool, torch.Tensor]()
        for sliding, run in groupby(range(len(self.layers)), self._rope_of.__getitem__):
            if sliding not in ropes:
                angles = batch.positions[:, None] * self._frequencies[sliding]
                amplitude = 1 if sliding else self.spec.rope_amplitude
                ropes[sliding] = amplitude * torch.cat((angles.cos(), angles.sin()), dim=1)
            alike = [self.layers[index] for index in run]
            for layers in [[layer] for layer in alike] if progress else [alike]:
                self.kernels.run_layers(layers, hidden, batch, ropes[sliding], cache, self._replayable)
                if progress:
                    progress.layer_done()
        self.peers.pass_on(hidden)
        return hidden

    def _input(self, token_ids: torch.Tensor) -> torch.Tensor:
        dtype, table = self.kernels.activation_dtype, self._embeddings
        if table is None:
            return self.peers.receive(token_ids.new_empty(len(token_ids), self.spec.hidden_size, dtype=dtype))
        if self.peers.parts is None:
            hidden = table.index_select(0, token_ids).to(dtype)
        else:  # One part has each token's row, and the others give zeros.
            rows = token_ids - self._vocabulary.start
            own = rows.clamp(0, len(table) - 1)
            hidden = self.peers.sum(table.index_select(0, own).to(dtype) * (rows == own)[:, None])
        return hidden if self.spec.embedding_scale == 1 else hidden * self.spec.embedding_scale
