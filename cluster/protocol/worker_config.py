"""What each rank of a worker is told when it is launched."""

from dataclasses import dataclass, field
from typing import Literal

from cluster.protocol.messages import Role
from engine.distributed.parallel import WHOLE, Parallel, Shard
from engine.errors import SetupError
from engine.models.spec import ModelSpec
from engine.platforms.accelerators import DeviceName
from engine.scheduling.kv.manager import Admission

# The "cuda" entries serve every accelerator.
DEFAULT_TTFT_SLO_MS = {"cuda": 2000.0, "cpu": 10_000.0}
DEFAULT_ITL_SLO_MS = {"cuda": 50, "cpu": 250}
DEFAULT_DISK_GIB = 64
JOIN_ATTEMPT_S = 6.0  # The longest that one attempt to join a controller takes.


@dataclass(frozen=True)
class EngineConfig:
    """The operator's choices, under their settings' names. The worker derives those left None."""

    dtype: str = "auto"
    quantization: Literal["none", "int8", "fp8", "int4", "checkpoint"] = "none"
    load_format: Literal["safetensors", "dummy"] = "safetensors"
    enforce_eager: bool | None = None
    cuda_graph_max_bs: int | None = None
    cpu_threads: int | None = None
    itl_slo_ms: float | None = None
    max_num_batched_tokens: int | None = None
    max_batch_prefill_tokens: int | None = None
    dynamic_chunking_smooth_factor: float | None = None
    long_prefill_token_threshold: int | None = None
    max_num_partial_prefills: int | None = None
    max_long_partial_prefills: int | None = None
    max_model_len: int | None = None
    max_input_tokens: int | None = None
    max_batch_total_tokens: int | None = None
    max_num_seqs: int | None = None
    gpu_memory_utilization: float | None = None
    mem_fraction_static: float | None = None
    kv_admission: Admission | None = None
    enable_prefix_caching: bool | None = None
    handoff_timeout_s: float | None = None
    speculative_tokens: int | None = None
    speculative_model: str | None = None
    kv_offload_gib: float | None = None
    kv_disk_path: str | None = None
    kv_disk_gib: float | None = None

    @property
    def disk_gib(self) -> float:
        return (self.kv_disk_gib or DEFAULT_DISK_GIB) if self.kv_disk_path else 0


@dataclass(frozen=True)
class ModelSource:
    name: str  # A folder, or a hub name where the worker's node may not have the folder.
    spec: ModelSpec
    eos_token_ids: tuple[int, ...] = ()  # Empty for a built-in shape, which has no files.
    commit: str | None = None  # On the hub. Every worker loads this one, wherever its branch has moved since.
    weights_id: str | None = None  # Of the weights at the cluster's start, if the front end's node has them.
    tokenizer: str | None = None  # A folder or a hub name, if it is not the model's own.
    tokenizer_commit: str | None = None
    download_dir: str | None = None
    draft: "ModelSource | None" = None  # Of `--speculative-model`.

    def check_weights(self, weights_id: str) -> None:
        """Refuses changed weights: workers exchange KV and resume each other's requests."""
        if self.weights_id not in (None, weights_id):
            raise SetupError(
                f"the weights in {self.name} are not those that the server started with; "
                "restore them, or restart the server"
            )


@dataclass(frozen=True)
class WorkerConfig:
    id: str
    role: Role  # What it derives its limits for. The router decides what it is given.
    model: ModelSource
    engine_config: EngineConfig
    device: DeviceName
    cores: int  # This rank's part of the node's cores.
    ranks_on_node: int
    ranks_on_gpu: int
    links: int  # The most that it may have.
    late_timeout_s: float  # How long a step or a KV transfer may be overdue.
    host: str  # The address that its own sockets listen on.
    controller_address: str
    controller_token: str = field(repr=False)  # For this launch. Each controller takes it once.
    link_secret: str = field(repr=False)  # The same for the whole cluster.
    times_steps: bool = False  # It reports each step as `StepTimed`.
    parallel: Parallel = WHOLE
    rank: int = 0
    routes_per_link: int = 1
    context_is_agreed: bool = False  # `engine_config.max_model_len` is what the running cluster serves.
    silence_timeout_s: float = 10.0  # After this, it looks for a new controller or gives a front end up.
    claim_timeout_s: float = 0.0  # How long it waits while nothing listens at the controller's address.

    @property
    def draft(self) -> ModelSource | None:
        """The draft model, if this worker could ever use it."""
        return None if self.role == "prefill" else self.model.draft

    @property
    def shard(self) -> Shard:
        return Shard(self.model.spec, self.parallel, self.rank)
