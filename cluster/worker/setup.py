"""Takes a rank from its config to a loaded, measured model with a KV pool, and builds a worker on it."""

import dataclasses
from collections.abc import Callable

from cluster.protocol.messages import LeaderAddress, Machine, Ready, Starting
from cluster.protocol.worker_config import WorkerConfig
from cluster.worker.data_parallel import DataParallelPolicy
from cluster.worker.limits import Derivation
from cluster.worker.loop import Worker
from cluster.worker.policy import WorkerLimits, WorkerPolicy
from cluster.worker.rank_group import RankGroup
from cluster.worker.startup.device import ClaimedDevice, claim_device
from cluster.worker.startup.draft import LoadedDraft, draft_bytes_per_block, load_draft
from cluster.worker.startup.memory import measure_memory
from cluster.worker.startup.model import LoadedModel, load_model
from cluster.worker.startup.progress import SendEvents
from cluster.worker.startup.steps import StepProfile, build_runner, profile_steps
from cluster.worker.startup.tiers import OpenTiers, open_tiers
from engine.execution.kv_cache import KVCache, block_bytes
from engine.execution.runner import Runner
from engine.kernels.reference import ReferenceKernels
from engine.models.files import fetch_tokenizer
from engine.platforms import host
from engine.sampling.grammars import Grammars
from engine.sampling.loading import create_sampler
from engine.scheduling.budget import StepLimits
from kvtransfer.channel import LinkSettings
from kvtransfer.tiers.copier import Copier


@dataclasses.dataclass(frozen=True)
class Rank:
    """A rank that is ready to run steps. All of a worker's ranks have derived the same limits."""

    config: WorkerConfig
    rank_group: RankGroup
    runner: Runner
    links: LinkSettings
    limits: WorkerLimits
    machine: Machine
    max_model_len: int
    summary: str  # For the log: each limit and its origin, and the memory budget.
    tiers: OpenTiers | None = None
    draft_runner: Runner | None = None

    @property
    def copier(self) -> Copier | None:
        return self.tiers.copier if self.tiers else None


def prepare_rank(config: WorkerConfig, send: SendEvents, leader: Callable[[], LeaderAddress]) -> Rank:
    """Runs each stage of the start. A worker's ranks call it together, since the stages all-reduce."""
    claimed = claim_device(config)
    platform = claimed.platform
    if config.parallel.ranks > 1:
        send([Starting("connecting to its other ranks")])
    rank_group = RankGroup.gather(config, platform.device, send, leader)
    (negated_least_bytes,) = rank_group.groups.all_reduce_max(-claimed.memory_bytes)
    total_bytes = -int(negated_least_bytes)
    gpu_bytes = total_bytes if platform.is_accelerator else None
    derivation = Derivation(
        config.engine_config,
        config.model.spec,
        config.role,
        gpu_bytes,
        stages=config.parallel.pipeline,
        context_is_agreed=config.context_is_agreed,
    )

    loaded = load_model(config, claimed, rank_group.groups, send)
    profile = profile_steps(config, claimed, loaded, derivation, send)
    step_limits = derivation.step_limits(profile.cost, profile.encoder_flop_s)
    draft = load_draft(config, claimed, derivation, send)

    send([Starting("sizing its KV pool")])
    memory = measure_memory(
        config,
        claimed,
        loaded,
        derivation,
        step_limits=step_limits,
        total_bytes=total_bytes,
        graphs_bytes=profile.graphs_bytes,
        draft=draft,
    )
    shard_block_bytes = block_bytes(config.shard.spec, loaded.dtype)
    state_blocks = config.shard.spec.state_blocks(loaded.dtype.itemsize)
    pool_block_bytes = shard_block_bytes + draft_bytes_per_block(config, claimed)
    limits = derivation.worker_limits(step_limits, memory, pool_block_bytes, state_blocks)
    cache = KVCache(config.shard.spec, limits.pool.kv_blocks, loaded.dtype, platform.device)
    runner = build_runner(loaded.model, cache, profile.graph_limits, send)
    draft_runner = None
    if draft:
        draft_runner, draft_limits = draft.open(config, limits, send)
        limits = dataclasses.replace(limits, draft=draft_limits)

    links = _link_settings(config, claimed, loaded)
    (negated_host_bytes,) = rank_group.groups.all_reduce_max(
        -host.usable_memory_bytes() / config.ranks_on_node
    )
    tiers = None
    if not config.parallel.data and (
        tier_limits := derivation.tier_limits(
            limits, shard_block_bytes, config.parallel.ranks, -negated_host_bytes
        )
    ):
        send([Starting("opening its host memory and disk for KV")])
        limits = dataclasses.replace(limits, tiers=tier_limits)
        tiers = open_tiers(config, tier_limits, loaded, cache, links, rank_group)

    description = _describe(config, claimed, loaded)
    summary = [
        description
        + (
            f"; memory{' and limits are' if config.parallel.data else ' is'} for each rank"
            if config.parallel.ranks > 1
            else ""
        ),
        _describe_steps(profile, step_limits, draft),
        *derivation.lines(),
        *memory.table(limits.pool.kv_blocks * pool_block_bytes),
    ]
    return Rank(
        config=config,
        rank_group=rank_group,
        runner=runner,
        links=links,
        tiers=tiers,
        draft_runner=draft_runner,
        limits=limits,
        machine=Machine(description, gpu_bytes, block_bytes(config.model.spec, loaded.dtype), profile.cost),
        max_model_len=derivation.max_model_len,
        summary="\n".join(f"    {line}" for line in summary),
    )


def build_worker(rank: Rank, send: SendEvents) -> tuple[Worker, Ready]:
    """Builds the worker on its leader rank, with the message that tells the router it is ready."""
    send([Starting("opening its port for links")])
    config = rank.config
    source = config.model
    name, commit = (
        (source.tokenizer, source.tokenizer_commit) if source.tokenizer else (source.name, source.commit)
    )
    folder = fetch_tokenizer(name, commit, source.download_dir) if source.eos_token_ids else None
    grammars = Grammars(folder, source.spec.vocab_size, source.eos_token_ids)
    kernels, data_ranks = rank.runner.model.kernels, config.parallel.data_ranks
    rank.runner.sampler = create_sampler(
        kernels, source.spec.vocab_size, data_ranks * rank.limits.pool.max_num_seqs, grammars
    )
    policies = [WorkerPolicy(config.role, rank.limits, rank.machine.cost) for _ in range(data_ranks)]
    if rank.tiers and (tiers := policies[0].scheduler.tiers):
        tiers.restore(rank.tiers.files)
    policy = DataParallelPolicy(policies) if data_ranks > 1 else policies[0]
    worker = Worker(
        policy,
        rank.runner,
        rank.links,
        send,
        overlap=bool(rank.machine.gpu_bytes),
        step_slack_s=config.late_timeout_s,
        times_steps=config.times_steps,
        rank_group=rank.rank_group,
        copier=rank.copier,
        draft_runner=rank.draft_runner,
    )
    ready = Ready(
        kv_blocks_total=data_ranks * rank.limits.pool.kv_blocks,
        max_model_len=rank.max_model_len,
        rendezvous_host=config.host,
        rendezvous_port=worker.transfers.rendezvous.port,
        summary=rank.summary,
        capacity=policy.capacity,
        max_links=config.links,
        itl_slo_ms=rank.limits.step.itl_slo_ms,
        machine=rank.machine,
        parallel=config.parallel,
        peer=rank.tiers.peer if rank.tiers else None,
        host_blocks_total=rank.limits.tiers.host_blocks if rank.limits.tiers else 0,
        disk_blocks_total=rank.limits.tiers.disk_blocks if rank.limits.tiers else 0,
    )
    return worker, ready


def _link_settings(config: WorkerConfig, claimed: ClaimedDevice, loaded: LoadedModel) -> LinkSettings:
    kernels = loaded.model.kernels
    if not claimed.platform.is_accelerator:
        # Triton's interpreter, if in use, cannot run on the links' threads beside the step's.
        kernels = ReferenceKernels(kernels.device, kernels.activation_dtype)
    return LinkSettings(
        host=config.host,
        secret=config.link_secret,
        kernels=kernels,
        piece_timeout_s=config.late_timeout_s,
        weights_id=loaded.weights_id,
    )


def _describe(config: WorkerConfig, claimed: ClaimedDevice, loaded: LoadedModel) -> str:
    """The device, the types, the kernels and the parallelism, in one line."""
    types = str(loaded.dtype).removeprefix("torch.")
    spec = config.model.spec
    if (weights := spec.quantized.method if spec.quantized else loaded.model.quantization) != "none":
        types += f" with {weights} weights"
    if spec.fp8_kv:
        types += ", FP8 KV"
    parts = [claimed.description, types, loaded.model.kernels.name]
    if spec.transformers:
        parts.append("transformers' layers")
    if spec.vision:
        parts.append("images")
    if config.parallel.ranks > 1:
        parts.append(str(config.parallel))
    return ", ".join(parts)


def _describe_steps(profile: StepProfile, step_limits: StepLimits, draft: LoadedDraft | None) -> str:
    decode_ms = 1000 * profile.cost.decodes_s(1, 128)
    chunk_ms = 1000 * profile.cost.shape_s([(0, step_limits.max_batch_prefill_tokens)])
    return (
        f"steps ({'cached' if profile.was_cached else 'new'} profile): "
        f"{decode_ms:.1f} ms for one stream, {chunk_ms:.0f} ms for a full chunk"
        + (f", {1000 * draft.profile.cost.decodes_s(1, 128):.1f} ms for a draft token" if draft else "")
    )
