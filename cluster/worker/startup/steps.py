"""Builds a rank's runner, with graphs where it can have them, and times its steps."""

from dataclasses import dataclass

from cluster.protocol.messages import Notice, Starting
from cluster.protocol.worker_config import WorkerConfig
from cluster.worker.limits import Derivation
from cluster.worker.startup.device import ClaimedDevice
from cluster.worker.startup.model import LoadedModel
from cluster.worker.startup.progress import SendEvents
from engine.errors import SetupError, first_line
from engine.execution import profiling
from engine.execution.graph_limits import GraphLimits
from engine.execution.graphs import StepGraphs
from engine.execution.kv_cache import KVCache
from engine.execution.runner import Runner
from engine.models.interface import Model
from engine.platforms import host
from engine.scheduling.cost import CostModel


@dataclass(frozen=True)
class StepProfile:
    cost: CostModel
    was_cached: bool  # An earlier start measured it.
    graph_limits: GraphLimits | None  # None if the rank has no graphs.
    graphs_bytes: int
    encoder_flop_s: float


def profile_steps(
    config: WorkerConfig,
    claimed: ClaimedDevice,
    loaded: LoadedModel,
    derivation: Derivation,
    send: SendEvents,
) -> StepProfile:
    """Times steps over a scratch KV cache, and measures the memory that graphs take.

    Graphs hold the KV cache's addresses, and the cache is sized by the memory that graphs leave. So they
    are captured twice: here, and again over the real cache.
    """
    model = loaded.model
    needs_eager = not (claimed.platform.supports_graphs and model.supports_graphs)
    (any_rank_needs_eager,) = model.groups.all_reduce_max(needs_eager)
    graph_limits = derivation.graph_limits(possible=not any_rank_needs_eager, has_links=config.links > 0)

    scratch = profiling.scratch_cache(model, loaded.dtype)
    bytes_before = claimed.used_bytes()
    runner = build_runner(model, scratch, graph_limits, send)
    graphs_bytes = max(0, claimed.used_bytes() - bytes_before) if runner.graphs else 0

    send([Starting("timing steps")])
    machine = f"{claimed.description} {host.processor_name()} shared by {config.ranks_on_node}"
    cost, was_cached = profiling.step_costs(runner, derivation.largest_chunk, machine)
    (flop_s,) = model.groups.all_reduce_max(model.encoder.flop_s() if model.encoder else 0.0)
    return StepProfile(cost, was_cached, graph_limits if runner.graphs else None, graphs_bytes, flop_s)


def build_runner(model: Model, cache: KVCache, graph_limits: GraphLimits | None, send: SendEvents) -> Runner:
    """A runner with the graphs of `graph_limits`. A lone rank runs eagerly if capture fails."""
    if not graph_limits:
        return Runner(model, cache)
    send([Starting("capturing CUDA graphs")])
    try:
        return Runner(model, cache, StepGraphs(model, cache, graph_limits))
    except RuntimeError as error:
        if model.shard.parallel.ranks > 1:  # The others are in the middle of a collective.
            raise SetupError(
                f"CUDA graphs cannot be captured: {first_line(error)}; pass --enforce-eager"
            ) from error
        send([Notice(f"CUDA graphs cannot be captured, so steps will be slower: {first_line(error)}")])
    return Runner(model, cache)
