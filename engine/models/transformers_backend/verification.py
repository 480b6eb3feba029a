"""Compares an architecture under Twinpool with transformers' plain forward pass, on a small case.

The case is the model's own config with small sizes and random weights, in float32 on the CPU. So it takes
seconds for any model, reaches past every window, and can be held to a tight tolerance.
"""

import threading
import zlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from engine.distributed.parallel import WHOLE, Parallel, Shard, tensor_sizes
from engine.distributed.process_groups import ProcessGroups
from engine.errors import SetupError, first_line
from engine.execution.batch import HostBatch
from engine.execution.block_tables import BlockTables
from engine.execution.kv_cache import KVCache
from engine.execution.profiling import synthetic_plan
from engine.kernels.reference import ReferenceKernels
from engine.models.spec import ModelSpec
from engine.models.transformers_backend import skeleton
from engine.models.transformers_backend.anatomy import anatomy_of
from engine.models.transformers_backend.description import describe
from engine.models.transformers_backend.model import TransformersDecoder
from engine.models.transformers_backend.small_case import small_config
from engine.models.transformers_backend.weights import Filler
from engine.scheduling.blocks import BLOCK_SIZE, blocks_for

_CPU = torch.device("cpu")
_LENGTHS = (70, 45)
# Each step's chunks, as (sequence, first position, end): prefills, a mixed step, and decodes.
_STEPS = (
    [(0, 0, 37), (1, 0, 1)],
    [(1, 1, 21), (0, 37, 38)],
    [(0, 38, 69), (1, 21, 44)],
    [(1, 44, 45), (0, 69, 70)],
)
_FEWEST_LAYERS = 4
_TOLERANCE = 1e-3  # Of the largest logit.
# Where two experts or keys all but tie, rounding may choose the other. Two such cases in a row are rare.
_SEEDS = (0, 1)


def verify(spec: ModelSpec, parallels: Collection[Parallel] = (WHOLE,)) -> None:
    """Raises, naming the architecture, unless it gives transformers' logits when divided in these ways."""
    assert spec.transformers
    try:
        with torch.no_grad():
            config_json = small_config(spec.transformers.config_json, _FEWEST_LAYERS)
            small = describe(config_json)
            for parallel in set(parallels):
                _compare(small, config_json, parallel)
    except Exception as error:  # Modelling code that was not written for packed batches can fail in any way.
        raise SetupError(f"{spec.family} cannot be served: on a small case, {first_line(error)}") from error


@dataclass(frozen=True)
class SeededWeights:
    """Norms and biases are random too, so that they matter."""

    seed: int

    def take(self, name: str, *shape: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + self.seed)
        noise = torch.empty(shape).uniform_(-1, 1, generator=generator)
        if len(shape) > 1:
            return noise.mul_((3 / shape[-1]) ** 0.5)
        return noise.mul_(0.2).add_(0.0 if name.endswith("bias") else 0.5)


def _plain_model(config_json: str, weights: SeededWeights) -> Any:
    """transformers' model as it is, with no weights but the text model's."""
    model = skeleton.build(config_json, torch.float32)
    layers = skeleton.find_layers(model)
    anatomy_of(config_json, torch.float32).drop_other_modalities(model)
    filler = Filler(model, layers, weights, torch.float32)
    for layer in (None, *range(len(model.get_submodule(layers)))):
        filler.fill(layer)
    return model


def _compare(small: ModelSpec, config_json: str, parallel: Parallel) -> None:
    """Data-parallel ranks each run the model whole, but for the experts, which are Twinpool's own code."""
    tensor = max(size for size in tensor_sizes(small) if size <= min(parallel.dense_ranks, 4))
    assert small.transformers
    stages = min(parallel.pipeline, len(set(small.transformers.decoder_layers)))
    divided = Parallel(tensor, stages, expert=parallel.expert and tensor > 1)
    for seed in _SEEDS:
        weights, generator = SeededWeights(seed), torch.Generator().manual_seed(seed)
        texts = [torch.randint(3, min(250, small.vocab_size), (n,), generator=generator) for n in _LENGTHS]
        model = _plain_model(config_json, weights)
        expected = torch.cat([model(input_ids=text[None], use_cache=False).logits[0] for text in texts])
        logits = _packed_logits(small.for_tensor_sizes(tensor), divided, weights, texts)
        error = float((logits - expected).abs().max() / expected.abs().max())
        if error < _TOLERANCE:
            return
    how = "" if parallel == WHOLE else f" at {parallel}"
    raise SetupError(f"its logits{how} differ from transformers' by {error:.2g} of the largest")


def _packed_logits(
    spec: ModelSpec, parallel: Parallel, weights: SeededWeights, texts: list[torch.Tensor]
) -> torch.Tensor:
    """The logits of every token. Each TP rank is a thread, which runs its pipeline stages in turn."""
    kernels, meeting = ReferenceKernels(_CPU, torch.float32), _Meeting(threading.Barrier(parallel.tensor))
    by_tp_rank = [
        [
            TransformersDecoder(Shard(spec, parallel, rank), weights, kernels, meeting.groups(tp_rank))
            for rank in range(tp_rank, parallel.ranks, parallel.tensor)
        ]
        for tp_rank in range(parallel.tensor)
    ]

    def run(stages: list[TransformersDecoder]) -> torch.Tensor | Exception:
        try:
            return _run_steps(stages, texts)
        except Exception as error:
            meeting.barrier.abort()
            return error

    with ThreadPoolExecutor(parallel.tensor) as threads:
        results = list(threads.map(run, by_tp_rank))
    for result in results:
        if isinstance(result, Exception) and not isinstance(result, threading.BrokenBarrierError):
            raise result
    assert isinstance(results[0], torch.Tensor)
    return results[0]


@torch.no_grad()
def _run_steps(stages: list[TransformersDecoder], texts: list[torch.Tensor]) -> torch.Tensor:
    spec, kernels = stages[0].spec, stages[0].kernels
    longest_table = max(blocks_for(max(_LENGTHS)), spec.state_blocks(4))
    blocks = 2 * len(texts) * spec.kv_layout.groups * longest_table
    caches = [KVCache(stage.spec, blocks, torch.float32, _CPU) for stage in stages]
    for cache in caches:
        cache.storage.fill_(torch.nan)  # So that reading what was never written shows.
    whole = synthetic_plan([(0, len(text)) for text in texts], caches[0])
    tables = BlockTables(spec.kv_layout.groups, _CPU, context_length=longest_table * BLOCK_SIZE)
    logits = [torch.empty(len(text), spec.vocab_size) for text in texts]
    for chunks in _STEPS:
        plan = [
            replace(whole[index], token_ids=texts[index][start:end].tolist(), position=start)
            for index, start, end in chunks
        ]
        host_batch = HostBatch.of(plan)
        tables.update(plan, host_batch.chunks)
        batch = host_batch.to_device(kernels, tables, host_batch.bucket)
        hidden = stages[0].embed(batch.token_ids)
        for stage, cache in zip(stages, caches, strict=True):
            stage.forward(hidden, batch, cache)
        by_chunk = stages[-1].head(hidden).split([end - start for _, start, end in chunks])
        for (index, start, end), rows in zip(chunks, by_chunk, strict=True):
            logits[index][start:end] = rows
    return torch.cat(logits)


@dataclass
class _Meeting:
    """Where threads that stand for TP ranks exchange tensors."""

    barrier: threading.Barrier
    tensors: dict[int, torch.Tensor] = field(default_factory=dict)

    def groups(self, tp_rank: int) -> ProcessGroups | None:
        return _ThreadGroups(self, tp_rank) if self.barrier.parties > 1 else None


class _ThreadGroups(ProcessGroups):
    def __init__(self, meeting: _Meeting, tp_rank: int) -> None:
        super().__init__(tensor_parallel=meeting)
        self._meeting, self._tp_rank = meeting, tp_rank

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.copy_(torch.stack(self._exchange(tensor)).sum(0))

    def all_gather(self, shard: torch.Tensor, total_columns: int) -> torch.Tensor:
        return torch.cat(self._exchange(shard), dim=1)

    def _exchange(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        meeting = self._meeting
        meeting.tensors[self._tp_rank] = tensor.clone()
        meeting.barrier.wait()
        tensors = [meeting.tensors[tp_rank] for tp_rank in range(meeting.barrier.parties)]
        meeting.barrier.wait()
        return tensors
