"""Runs plans on one rank: builds each step's inputs, launches the model and samples."""

from dataclasses import dataclass

import numpy as np
import torch

from engine.execution.batch import Batch, HostBatch
from engine.execution.block_tables import BlockTables
from engine.execution.data_parallel import OwnPart
from engine.execution.graphs import StepGraphs
from engine.execution.images import ImageRunner
from engine.execution.kv_cache import KVCache
from engine.kernels.attention.metadata import Bucket, Chunks
from engine.models.interface import Model
from engine.platforms.device import LayerProgress, to_device
from engine.platforms.registry import platform_of
from engine.sampling.loading import create_sampler
from engine.sampling.logprobs import ROWS_AT_ONCE, Scores
from engine.sampling.sampler import SampledTokens, Sampler
from engine.scheduling.blocks import BLOCK_SIZE
from engine.scheduling.kv.states import MOST_STATES
from engine.scheduling.plan import PENDING, Plan, sampled_rows, sampling_chunks
from engine.scheduling.request import PromptScores, Sample


@dataclass(frozen=True)
class _ScoredTokens:
    """The logprobs of consecutive prompt tokens, on their way to the host."""

    request_id: int
    position: int
    token_ids: tuple[int, ...]
    scores: Scores


@dataclass(frozen=True)
class Step:
    """A plan that has been launched, and on a GPU may still be running. Its methods wait for it."""

    sampled: SampledTokens
    scored: list[_ScoredTokens]

    def samples(self) -> list[Sample]:
        """In the order of `sampling_chunks`."""
        return self.sampled.samples()

    def prompt_scores(self) -> list[PromptScores]:
        self.sampled.wait()
        return [
            PromptScores(
                each.request_id,
                each.position,
                tuple(each.scores.samples(each.token_ids, [None] * len(each.token_ids))),
            )
            for each in self.scored
        ]


@dataclass(init=False)
class Runner:
    """One rank's model, KV cache and graphs. All of a worker's ranks must run the same plans in order."""

    model: Model
    cache: KVCache
    graphs: StepGraphs | None
    sampler: Sampler

    def __init__(
        self, model: Model, cache: KVCache, graphs: StepGraphs | None = None, sampler: Sampler | None = None
    ) -> None:
        self.model = model
        self.cache = cache
        self.graphs = graphs
        self.sampler = sampler or create_sampler(model.kernels, cache.spec.vocab_size)
        self.images = ImageRunner(model)
        # The graphs' own tables cannot grow. These serve when those do not hold a step, or there are none.
        self._eager_tables = BlockTables(
            cache.spec.kv_layout.groups,
            model.kernels.device,
            context_length=max(1, MOST_STATES * cache.state_blocks * BLOCK_SIZE),
        )

    def run(self, plan: Plan) -> list[Sample]:
        """Runs a step and waits for it. Only the leader rank gets the samples."""
        if self.model.shard.is_leader:
            return self.launch(plan).samples()
        self.follow(plan)
        platform_of(self.model.kernels.device).synchronize_stream()
        return []

    @torch.no_grad()
    def launch(self, plan: Plan, previous: Step | None = None, progress: LayerProgress | None = None) -> Step:
        """Launches a step on the leader rank. Raises `MemoryError` if any kind of device runs out.

        `previous` supplies the plan's pending tokens. The host waits for them only if a logits processor
        needs them, and by then the GPU has this step's layers to go on with.
        """
        last_sampled = previous.sampled if previous else None
        try:
            logits, scored = self._forward(plan, last_sampled, progress)
            assert logits is not None
            return Step(self.sampler.sample(logits, sampling_chunks(plan), last_sampled), scored)
        except RuntimeError as error:
            # torch has a type for this on a GPU, and only a message on a CPU.
            if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
                raise MemoryError(str(error)) from None
            raise
        finally:
            if progress:
                progress.end()

    @torch.no_grad()
    def follow(self, plan: Plan, progress: LayerProgress | None = None) -> None:
        """Launches another rank's shard of a step that the leader launches."""
        self._forward(plan, None, progress)

    def _forward(
        self, plan: Plan, last_sampled: SampledTokens | None, progress: LayerProgress | None
    ) -> tuple[torch.Tensor | None, list[_ScoredTokens]]:
        """The logits of the sampled rows and the prompt logprobs. Only the last pipeline stage has them."""
        model = self.model
        if model.spec.vision:
            for work in filter(None, (chunk.encoder_slice for chunk in plan)):
                self.images.encode(work)
            if not (plan := [chunk for chunk in plan if chunk.token_ids]):
                kernels = model.kernels
                return torch.empty(
                    0, model.spec.vocab_size, dtype=kernels.activation_dtype, device=kernels.device
                ), []
        if model.shard.parallel.data:
            return self._forward_own_part(plan, last_sampled, progress)
        host_batch = HostBatch.of(plan)
        batch, graphs = self._load(plan, host_batch, host_batch.chunks, host_batch.bucket)
        if PENDING in host_batch.token_ids:
            if last_sampled:
                _fill_pending(batch.token_ids, plan, host_batch.token_ids, last_sampled)
            model.groups.broadcast(batch.token_ids)
        has_scoring = any(chunk.scoring for chunk in plan)
        if graphs:
            hidden = graphs.replay(batch, len(host_batch.token_ids), progress)
        elif model.shard.is_last_stage and not has_scoring:
            return model(batch, self.cache, progress), []  # Its last layer can skip the unsampled rows.
        else:
            hidden = model.hidden(batch, self.cache, progress)
        if not model.shard.is_last_stage:
            return None, []
        all_are_sampled = len(batch.sampled_rows) == len(hidden)
        logits = model.head(hidden if all_are_sampled else hidden.index_select(0, batch.sampled_rows))
        return logits, self._score(plan, hidden) if has_scoring else []

    def _forward_own_part(
        self, plan: Plan, last_sampled: SampledTokens | None, progress: LayerProgress | None
    ) -> tuple[torch.Tensor | None, list[_ScoredTokens]]:
        """Under data-parallel attention. The leader gathers the hidden states, and alone makes the logits."""
        model, groups, device = self.model, self.model.groups, self.model.kernels.device
        own = OwnPart.of(plan, model.shard, self.cache)
        host_batch = HostBatch.of(own.plan)
        batch, graphs = self._load(own.plan, host_batch, own.all_chunks, own.bucket)
        if any(chunk.token_ids[0] == PENDING for chunk in plan):
            host_token_ids = [token_id for chunk in plan for token_id in chunk.token_ids]
            token_ids = to_device(host_token_ids, torch.int64, device)
            if last_sampled:
                _fill_pending(token_ids, plan, host_token_ids, last_sampled)
            groups.broadcast(token_ids)
            if len(own.rows):
                batch.token_ids[: len(own.rows)] = token_ids[to_device(own.rows, torch.int64, device)]
        groups.step_tokens = own.tokens  # A graph has the sizes that it was captured with.
        try:
            if graphs:
                hidden = graphs.replay(batch, len(host_batch.token_ids), progress)
            else:
                hidden = model.hidden(batch, self.cache, progress)
            if not model.shard.is_last_stage:
                return None, []
            gathered, first_rows = groups.gather_tokens(hidden), np.array(groups.first_rows(len(hidden)))
        finally:
            groups.step_tokens = ()
        if not model.shard.is_leader:
            return None, []
        rows = first_rows[own.order[0]] + own.order[1]
        logits = model.head(
            gathered.index_select(0, to_device(rows[sampled_rows(plan)], torch.int64, device))
        )
        if not any(chunk.scoring for chunk in plan):
            return logits, []
        return logits, self._score(plan, gathered.index_select(0, to_device(rows, torch.int64, device)))

    def _load(
        self, plan: Plan, host_batch: HostBatch, all_chunks: Chunks, least_bucket: Bucket
    ) -> tuple[Batch, StepGraphs | None]:
        """Puts a step's inputs on the device. Also returns the graphs, if one of them will run it.

        The last two arguments are the same on all of a stage's ranks, so that they choose alike.
        """
        graphs = self.graphs
        tables = (
            graphs.block_tables if graphs and graphs.block_tables.holds(all_chunks) else self._eager_tables
        )
        tables.update(plan, host_batch.chunks)
        has_images = self.model.spec.vision and any(chunk.tiles for chunk in plan)
        if graphs and tables is graphs.block_tables and not has_images:
            bucket = graphs.bucket_for(least_bucket)
            if bucket:
                return graphs.load(host_batch, bucket), graphs
        batch = host_batch.to_device(self.model.kernels, tables, host_batch.bucket)
        return self.images.add_to(batch, plan) if has_images else batch, None

    def _score(self, plan: Plan, hidden: torch.Tensor) -> list[_ScoredTokens]:
        """Computes prompt logprobs a few rows at a time, so that a long prompt needs little memory."""
        scored = []
        first_row = 0
        for chunk in plan:
            if scoring := chunk.scoring:
                for start in range(0, len(scoring.token_ids), ROWS_AT_ONCE):
                    token_ids = scoring.token_ids[start : start + ROWS_AT_ONCE]
                    logits = self.model.head(hidden[first_row + start :][: len(token_ids)])
                    targets = to_device(token_ids, torch.int64, hidden.device)
                    scores = Scores.of(logits, targets, scoring.top_count)
                    scored.append(
                        _ScoredTokens(chunk.request_id, chunk.position + start + 1, token_ids, scores)
                    )
            first_row += len(chunk.token_ids)
        return scored


def _fill_pending(
    token_ids: torch.Tensor, plan: Plan, host_token_ids: list[int], last_sampled: SampledTokens
) -> None:
    """Copies, on the device, the input tokens that the last step sampled and the host has not seen yet."""
    pending = [chunk.request_id for chunk in plan if chunk.token_ids[0] == PENDING]
    streams = len(pending)
    # Most often they lead the step, in the order in which the last one sampled them.
    if pending == last_sampled.request_ids[:streams] and host_token_ids[:streams].count(PENDING) == streams:
        token_ids[:streams].copy_(last_sampled.token_ids[:streams])
        return
    targets = [row for row, token_id in enumerate(host_token_ids) if token_id == PENDING]
    sources = [last_sampled.row_of[request_id] for request_id in pending]
    target, source = to_device(np.array([targets, sources]), torch.int64, token_ids.device)
    token_ids.index_copy_(0, target, last_sampled.token_ids.index_select(0, source))
