"""One way to lay out workers, and the limits that each would derive."""

import math
from dataclasses import dataclass, replace

from cluster.control.layout import Node
from cluster.protocol.messages import Role
from cluster.protocol.worker_config import EngineConfig
from cluster.topology import TopologyConfig
from cluster.worker.limits import Derivation
from cluster.worker.policy import WorkerLimits
from engine.distributed.parallel import Shard
from engine.execution.memory import MemoryBudget
from engine.scheduling.blocks import BLOCK_SIZE
from twinpool.planning.prices.gpus import GPUS_PER_NODE
from twinpool.planning.profiles.profile import Profile


@dataclass(frozen=True)
class Deployment:
    topology: TopologyConfig
    engine_config: EngineConfig
    early_refusal: bool = False
    prefix_aware: bool = True
    free_copies: bool = False  # Between tiers and from peers, for an upper bound.

    @property
    def gpus(self) -> int:
        topology = self.topology
        prefill = topology.prefill_workers or 0
        return (
            prefill * topology.parallel("prefill").ranks
            + ((topology.count or 1) - prefill) * topology.parallel("decode").ranks
        )

    @property
    def in_pools(self) -> bool:
        return self.topology.mode == "disaggregated" or self.topology.starts_at_a_given_split

    @property
    def complexity(self) -> tuple[int, ...]:
        """What an operator must look after: pools, kinds of parallelism, and knobs."""
        topology, shape = self.topology, self.topology.parallel("decode")
        pools = self.in_pools + topology.shapes_differ
        kinds = shape.data + shape.expert + (shape.pipeline > 1)
        return pools, kinds, bool(self.engine_config.max_num_batched_tokens)

    @property
    def nodes(self) -> list[Node]:
        firsts = range(0, self.gpus, GPUS_PER_NODE)
        return [Node(str(first), str(first), 1, GPUS_PER_NODE, not first) for first in firsts]

    @property
    def name(self) -> str:
        topology = self.topology
        prefill_shape = decode_shape = ""
        if self.gpus != topology.count:  # Some worker has several GPUs.
            prefill_shape = f" ({topology.parallel('prefill')})"
            decode_shape = f" ({topology.parallel('decode')})"
        if topology.mode != "disaggregated":
            start = f", from {topology.prefill_workers} prefill" if topology.prefill_workers else ""
            return f"{topology.count} {topology.mode}{decode_shape}{start}"
        prefill, decode = topology.prefill_workers, topology.decode_workers
        return f"{prefill} prefill{prefill_shape} + {decode} decode{decode_shape}"


def limits_of(profile: Profile, engine_config: EngineConfig, role: Role) -> tuple[WorkerLimits, int]:
    """A worker's limits and its `max_model_len`, derived as a real worker derives them."""
    tokens = engine_config.max_batch_total_tokens or profile.kv_tokens
    # A simulated request has no text to draft tokens from.
    engine_config = replace(engine_config, max_batch_total_tokens=tokens, speculative_tokens=0)
    derivation = Derivation(
        engine_config,
        profile.spec,
        role,
        profile.gpu_bytes,
        profile.parallel.pipeline,
    )
    step = derivation.step_limits(profile.cost_model)
    block_bytes = BLOCK_SIZE * profile.kv_bytes_per_token // profile.spec.kv_layout.token_groups
    state_blocks = profile.spec.state_blocks(value_bytes=block_bytes // profile.spec.block_values)
    pool_bytes = (tokens + BLOCK_SIZE) * profile.kv_bytes_per_token
    states_bytes = 2 * profile.spec.kv_layout.state_groups * state_blocks * block_bytes
    room = MemoryBudget(pool_bytes + states_bytes, 0, 0, 0, 0, 0, utilization=1.0)
    limits = derivation.worker_limits(step, room, block_bytes, state_blocks)
    if not profile.parallel.data and (engine_config.kv_offload_gib or engine_config.kv_disk_path):
        rank_block_bytes = (
            block_bytes * Shard(profile.spec, profile.parallel).spec.block_values // profile.spec.block_values
        )
        limits = replace(
            limits, tiers=derivation.tier_limits(limits, rank_block_bytes, profile.parallel.ranks, math.inf)
        )
    return limits, derivation.max_model_len
