"""What a runner asks of a model."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch

from engine.distributed.parallel import Shard
from engine.distributed.process_groups import ProcessGroups
from engine.execution.batch import Batch
from engine.execution.kv_cache import KVCache
from engine.kernels.interface import Kernels
from engine.kernels.linear.rounding import Quantization
from engine.models.adapters.slots import AdapterSlots
from engine.models.spec import ModelSpec
from engine.platforms.device import LayerProgress

if TYPE_CHECKING:
    from engine.models.vision.encoder import VisionEncoder


class Model(ABC):
    """One rank's shard of a model."""

    def __init__(
        self,
        model: ModelSpec | Shard,
        kernels: Kernels,
        groups: ProcessGroups | None,
        quantization: Quantization,
    ) -> None:
        self.shard = model if isinstance(model, Shard) else Shard(model)
        self.spec = self.shard.spec
        self.kernels = kernels
        self.groups = groups or ProcessGroups()
        # What a quantised checkpoint has left as floats stays so.
        self.quantization: Quantization = "none" if self.spec.quantized else quantization
        self.adapters = AdapterSlots(self.spec.lora, kernels)
        self.encoder: VisionEncoder | None = None  # Whole, on each rank whose layers read images.

    @abstractmethod
    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        """[tokens] -> [tokens, hidden_size], which `forward` takes on the first pipeline stage."""

    @abstractmethod
    def forward(
        self, hidden: torch.Tensor, batch: Batch, cache: KVCache, progress: LayerProgress | None = None
    ) -> None:
        """Passes `hidden`, [tokens, hidden_size], through this pipeline stage's layers, in place."""

    @abstractmethod
    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        """[rows, hidden_size] -> logits, [rows, vocab_size], on the last pipeline stage."""

    @abstractmethod
    def shortened(self) -> "Model":
        """A view with few layers, whose steps load the same kernels and need the same working memory."""

    @property
    def supports_graphs(self) -> bool:
        """Whether `forward` never reads a value on the host."""
        return self.kernels.attention.supports_graphs

    def __call__(self, batch: Batch, cache: KVCache, progress: LayerProgress | None = None) -> torch.Tensor:
        """Logits for the batch's sampled rows: [rows, vocab_size]. Only the last stage has them."""
        hidden = self.hidden(batch, cache, progress)
        all_are_sampled = len(batch.sampled_rows) == len(hidden)
        return self.head(hidden if all_are_sampled else hidden.index_select(0, batch.sampled_rows))

    def hidden(self, batch: Batch, cache: KVCache, progress: LayerProgress | None = None) -> torch.Tensor:
        """Runs this pipeline stage, and returns the hidden state that it has sent on to the next."""
        hidden = self._stage_input(batch)
        self.forward(hidden, batch, cache, progress)
        self.groups.send_to_next_stage(hidden)
        return hidden

    def _stage_input(self, batch: Batch) -> torch.Tensor:
        token_ids = batch.token_ids
        if not self.shard.stage:
            hidden = self.embed(token_ids)
            return batch.images.put_into(hidden) if batch.images else hidden
        hidden = token_ids.new_empty(
            len(token_ids), self.spec.hidden_size, dtype=self.kernels.activation_dtype
        )
        return self.groups.recv_from_previous_stage(hidden)
