"""Measures all that takes a rank's memory beside the KV pool."""

from cluster.protocol.worker_config import WorkerConfig
from cluster.worker.limits import Derivation
from cluster.worker.startup.device import ClaimedDevice
from cluster.worker.startup.draft import LoadedDraft
from cluster.worker.startup.model import LoadedModel
from engine.execution import profiling
from engine.execution.memory import MemoryBudget
from engine.scheduling.budget import StepLimits
from kvtransfer.packing import PIECE_BYTES


def measure_memory(
    config: WorkerConfig,
    claimed: ClaimedDevice,
    loaded: LoadedModel,
    derivation: Derivation,
    *,
    step_limits: StepLimits,
    total_bytes: int,
    graphs_bytes: int,
    draft: LoadedDraft | None,
) -> MemoryBudget:
    """The memory budget, with each use at its largest over the worker's ranks, so all size one pool."""
    weights_bytes = loaded.weights_bytes + (draft.loaded.weights_bytes if draft else 0)
    runtime_bytes = max(0, claimed.used_bytes() - weights_bytes)
    activation_bytes = profiling.activation_peak_bytes(
        loaded.model,
        loaded.dtype,
        prefill_tokens=step_limits.longest_chunk,
        sequences=step_limits.most_rows(derivation.max_num_seqs),
        context_length=derivation.max_model_len,
    )
    if (encoder := loaded.model.encoder) and step_limits.encoder:
        # A tile that is under way keeps its memory while the step's other chunks run.
        kept_tokens = step_limits.encoder.cache_tokens + step_limits.longest_chunk
        activation_bytes += encoder.memory_bytes(derivation.most_tile_tokens, kept_tokens)
    if draft:  # The two models take turns.
        activation_bytes = max(activation_bytes, draft.activation_bytes)
        graphs_bytes += draft.profile.graphs_bytes
    weights, runtime, activations, graphs = loaded.model.groups.all_reduce_max(
        weights_bytes, runtime_bytes, activation_bytes, graphs_bytes
    )
    shard_routes = config.links * config.routes_per_link
    has_host_tier = claimed.platform.is_accelerator and config.engine_config.kv_offload_gib != 0
    return MemoryBudget(
        total=total_bytes,
        weights=int(weights),
        runtime=int(runtime),
        activations=int(activations),
        graphs=int(graphs),
        links=shard_routes * (PIECE_BYTES + claimed.platform.communicator_bytes)
        + has_host_tier * PIECE_BYTES,
        utilization=derivation.utilization(),
        static_fraction=config.engine_config.mem_fraction_static,
    )
