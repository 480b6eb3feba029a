"""Executes plans."""

from dataclasses import dataclass

import torch

from engine.batch import Batch
from engine.kv_cache import KVCache
from engine.models.llama import Llama
from engine.sampling import sample
from engine.scheduling.plan import Plan
from engine.scheduling.request import Sample


@dataclass(frozen=True)
class Runner:
    model: Llama
    cache: KVCache

    @torch.no_grad()
    def run(self, plan: Plan) -> list[Sample]:
        """One sample for each chunk that asks for one. Raises `MemoryError` on any device."""
        params = [chunk.sampling for chunk in plan if chunk.sampling]
        positions = [chunk.position + len(chunk.token_ids) for chunk in plan if chunk.sampling]
        try:
            logits = self.model(Batch.of(plan, self.model.kernels.device), self.cache)
            if logits.is_cuda:  # A step that samples nothing would return with its work still queued.
                torch.cuda.current_stream(logits.device).synchronize()
            return sample(logits, params, positions)
        except RuntimeError as error:
            # torch has a type for this on a GPU, and only a message on a CPU.
            if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
                raise MemoryError(str(error)) from None
            raise
