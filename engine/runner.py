"""Executes plans."""

from dataclasses import dataclass

import torch

from engine.batch import Batch
from engine.device import LayerProgress, mark, to_device
from engine.graphs import DecodeGraphs
from engine.kv_cache import KVCache
from engine.models.llama import Llama
from engine.sampling import Drawn, sample
from engine.scheduling.plan import PENDING, Plan
from engine.scheduling.request import Sample


@dataclass(frozen=True)
class Step:
    """A plan that has been launched, and on a GPU may still be running."""

    drawn: Drawn
    request_ids: list[int]  # For each token drawn.
    done: torch.cuda.Event | None

    def samples(self) -> list[Sample]:
        """Waits for the step. One sample for each chunk that asked for one."""
        if self.done:
            self.done.synchronize()
        return self.drawn.samples()


@dataclass(frozen=True)
class Runner:
    model: Llama
    cache: KVCache
    graphs: DecodeGraphs | None = None

    def run(self, plan: Plan) -> list[Sample]:
        return self.launch(plan).samples()

    @torch.no_grad()
    def launch(self, plan: Plan, previous: Step | None = None, progress: LayerProgress | None = None) -> Step:
        """Never waits for a GPU. `previous` supplies pending tokens. Raises `MemoryError` on any device."""
        device, sampled = self.model.kernels.device, [chunk for chunk in plan if chunk.sampling]
        try:
            batch = Batch.of(plan, device)
            if previous:
                _fill_pending(batch, plan, previous)
            if self.graphs and not progress and self.graphs.covers(plan):
                logits = self.graphs(batch)
            else:
                logits = self.model(batch, self.cache, progress)
            positions = [chunk.position + len(chunk.token_ids) for chunk in sampled]
            drawn = sample(logits, [chunk.sampling for chunk in plan if chunk.sampling], positions)
            return Step(drawn, [chunk.request_id for chunk in sampled], mark(device))
        except RuntimeError as error:
            # torch has a type for this on a GPU, and only a message on a CPU.
            if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
                raise MemoryError(str(error)) from None
            raise
        finally:
            if progress:
                progress.end()


def _fill_pending(batch: Batch, plan: Plan, previous: Step) -> None:
    """Copies, on the device, the tokens that the host has not seen yet."""
    drawn_at = {request_id: index for index, request_id in enumerate(previous.request_ids)}
    rows, sources, row = [], [], 0
    for chunk in plan:
        if chunk.token_ids[0] == PENDING:
            rows.append(row)
            sources.append(drawn_at[chunk.request_id])
        row += len(chunk.token_ids)
    if rows:
        target, source = to_device([rows, sources], torch.int64, batch.token_ids.device)
        batch.token_ids.index_copy_(0, target, previous.drawn.token_ids.index_select(0, source))
