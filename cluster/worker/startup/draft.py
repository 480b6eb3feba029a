"""Loads and times a draft model. It is whole, and on the leader rank of each worker that decodes."""

from dataclasses import dataclass, replace

from cluster.protocol.worker_config import WorkerConfig
from cluster.worker.limits import Derivation
from cluster.worker.policy import WorkerLimits
from cluster.worker.startup.device import ClaimedDevice
from cluster.worker.startup.model import LoadedModel, load_model
from cluster.worker.startup.progress import SendEvents
from cluster.worker.startup.steps import StepProfile, build_runner, profile_steps
from decode_worker.draft_model import DraftLimits
from engine.distributed.parallel import WHOLE
from engine.distributed.process_groups import ProcessGroups
from engine.execution import profiling
from engine.execution.kv_cache import KVCache, block_bytes
from engine.execution.loading import choose_dtype
from engine.execution.runner import Runner
from engine.scheduling.kv.manager import PoolLimits

_CHUNK_TOKENS = 512  # In which it reads what a stream has so far.


@dataclass(frozen=True)
class LoadedDraft:
    loaded: LoadedModel
    profile: StepProfile
    chunk_tokens: int
    context_length: int
    activation_bytes: int

    def open(
        self, config: WorkerConfig, limits: WorkerLimits, send: SendEvents
    ) -> tuple[Runner, DraftLimits]:
        """Gives it a KV pool for as many tokens as the main model's."""
        model, main_spec = self.loaded.model, config.model.spec
        layout = model.spec.kv_layout
        pool = PoolLimits(
            kv_blocks=limits.pool.kv_blocks // main_spec.kv_layout.token_groups * layout.token_groups,
            max_num_seqs=limits.pool.max_num_seqs,
            prefix_caching=limits.pool.prefix_caching,
            group_windows=layout.group_windows,
        )
        cache = KVCache(model.spec, pool.kv_blocks, self.loaded.dtype, model.kernels.device)
        vocab_size = min(model.spec.vocab_size, main_spec.vocab_size)
        draft_limits = DraftLimits(
            pool, self.profile.cost, self.chunk_tokens, self.context_length, vocab_size
        )
        return build_runner(model, cache, self.profile.graph_limits, send), draft_limits


def draft_bytes_per_block(config: WorkerConfig, claimed: ClaimedDevice) -> int:
    """Of draft KV, for each block of the main model's pool. Every rank counts it, so that all agree."""
    if not (source := config.draft):
        return 0
    dtype = choose_dtype(config.engine_config.dtype, source.spec, claimed.platform.device)
    all_groups_bytes = block_bytes(source.spec, dtype) * source.spec.kv_layout.token_groups
    return -(-all_groups_bytes // config.model.spec.kv_layout.token_groups)


def load_draft(
    config: WorkerConfig, claimed: ClaimedDevice, main: Derivation, send: SendEvents
) -> LoadedDraft | None:
    if not (config.draft and config.shard.is_leader):
        return None
    spec, quantization = config.draft.spec, config.engine_config.quantization
    if quantization in ("none", "checkpoint"):
        # Rounding a draft model changes no output, and on a CPU it shortens its steps by a third.
        quantization = "none" if claimed.platform.is_accelerator else "int8"
    context_length = min(main.max_model_len, spec.context_length)
    chunk_tokens = max(main.max_num_seqs, _CHUNK_TOKENS)
    engine_config = replace(
        config.engine_config,
        quantization=quantization,
        max_model_len=context_length,
        max_num_seqs=main.max_num_seqs,
        max_batch_prefill_tokens=chunk_tokens,
        max_num_batched_tokens=chunk_tokens,
    )
    own = replace(config, model=config.draft, engine_config=engine_config, parallel=WHOLE, rank=0, links=0)
    gpu_bytes = claimed.memory_bytes if claimed.platform.is_accelerator else None
    loaded = load_model(own, claimed, ProcessGroups(), send)
    profile = profile_steps(
        own, claimed, loaded, Derivation(engine_config, spec, "colocated", gpu_bytes), send
    )
    activation_bytes = profiling.activation_peak_bytes(
        loaded.model, loaded.dtype, chunk_tokens, main.max_num_seqs, context_length
    )
    return LoadedDraft(loaded, profile, chunk_tokens, context_length, activation_bytes)
