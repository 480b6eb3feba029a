"""Works out every limit that the operator left unset, and records where each came from. Pure."""

from bisect import bisect_right
from dataclasses import replace
from typing import Any, TypeVar

from cluster.protocol.messages import Role
from cluster.protocol.worker_config import DEFAULT_ITL_SLO_MS, EngineConfig
from cluster.worker.policy import WorkerLimits
from engine.errors import SetupError, ShortOfMemoryError
from engine.execution.graph_limits import MAX_GRAPH_TOKENS, GraphLimits
from engine.execution.memory import MemoryBudget
from engine.models.spec import ModelSpec
from engine.scheduling.blocks import BLOCK_SIZE, blocks_for
from engine.scheduling.budget import EncoderLimits, StepLimits
from engine.scheduling.cost import CostModel
from engine.scheduling.kv.manager import Admission, PoolLimits
from engine.scheduling.tiers.copies import CopySpeeds, TierLimits
from kvtransfer.protocol import MIN_LAYER_PIECES
from prefill_worker.role import PrefillLimits

CHUNKING_OFF = -1
UNCHUNKED_MARGIN = 50
_GIB = 1 << 30
_CPU_CHUNK_S = 0.5
_ENCODER_CACHE_TOKENS = 8192
_CPU_POOL_FRACTION = 1 / 8  # Of memory, that a CPU's KV pool takes unless it is asked for more.
# The fraction of memory by which two workers' measurements may differ. A late worker may overdraw by as much.
_MEASURING_NOISE = 0.02
# Of a rank's part of the node's memory: what the host tier takes by default on a GPU, and at most.
_HOST_TIER_FRACTION, _MOST_HOST_FRACTION = 0.5, 0.9
_HOST_TIER_POOLS = 8  # The default's limit, in sizes of the KV pool.
_COPY_BYTES = 64 << 20
_DRAFT_MODEL_TOKENS = 8

_Value = TypeVar("_Value")


class Derivation:
    """A worker's limits, derived in order, since each needs a measurement that depends on the one before.

    The largest chunk comes first, then the step's limits, and then the KV pool.
    """

    def __init__(
        self,
        engine_config: EngineConfig,
        spec: ModelSpec,
        role: Role,
        gpu_bytes: int | None,
        stages: int = 1,
        context_is_agreed: bool = False,
    ) -> None:
        """With `context_is_agreed`, the config's `max_model_len` is the running cluster's, not a flag's."""
        self._stages, self._context_is_agreed = stages, context_is_agreed
        self._config, self._spec = engine_config, spec
        self._role, self._gpu_bytes = role, gpu_bytes
        self._lines: dict[str, tuple[Any, str]] = {}
        self.max_model_len = self._set("max_model_len", spec.context_length, "the model's context")
        if context_is_agreed:
            self._lines["max_model_len"] = (self.max_model_len, "that of the running cluster")
        most, why = (256, "default for a GPU") if gpu_bytes else (64, "default for a CPU")
        if engine_config.max_num_batched_tokens and engine_config.max_num_batched_tokens < most:
            most, why = engine_config.max_num_batched_tokens, "--max-num-batched-tokens"
        self.max_num_seqs = self._set("max_num_seqs", most, why)
        self._set("speculative_model", "none")
        most, why_not_0 = (
            (_DRAFT_MODEL_TOKENS, "a draft model") if engine_config.speculative_model else (0, None)
        )
        self._speculative_tokens = self._set("speculative_tokens", most, why_not_0)

    @property
    def largest_chunk(self) -> int:
        """The prefill ceiling as far as it is known before the profile."""
        config = self._config
        if config.max_batch_prefill_tokens == CHUNKING_OFF:
            return (config.max_input_tokens or self.max_model_len - 1) + UNCHUNKED_MARGIN
        given = (config.max_batch_prefill_tokens, config.max_num_batched_tokens)
        if any(given):
            return min(each for each in given if each)
        wants_short_steps = self._role == "colocated" or self._stages > 1
        if wants_short_steps or not self._gpu_bytes or self._gpu_bytes < 20 * _GIB:
            return 2048
        return 4096 if self._gpu_bytes < 60 * _GIB else 8192

    def step_limits(self, cost: CostModel, encoder_flop_s: float = 0.0) -> StepLimits:
        config = self._config
        ceiling = self.largest_chunk
        chunking = config.max_batch_prefill_tokens != CHUNKING_OFF
        if not chunking:
            origin = f"derived: chunking is off, so the longest prompt + {UNCHUNKED_MARGIN}"
            if (config.max_num_batched_tokens or ceiling) < ceiling:
                raise SetupError(
                    f"with chunking off a step must hold a whole prompt, {ceiling} tokens, but "
                    f"--max-num-batched-tokens is {config.max_num_batched_tokens}; raise it or "
                    "lower --max-input-tokens"
                )
        elif ceiling == config.max_batch_prefill_tokens:
            origin = "given"
        elif config.max_num_batched_tokens:
            origin = "derived: --max-num-batched-tokens"
        elif self._gpu_bytes:
            origin = "derived: device memory and role"
        else:
            # Far fewer than 64 rows would leave a CPU waiting for the weights.
            in_time = int(min(ceiling, cost.tokens_within(0, _CPU_CHUNK_S)))
            ceiling = max(64, in_time // BLOCK_SIZE * BLOCK_SIZE)
            origin = f"measured: about {_CPU_CHUNK_S} s of work"
        self._lines["max_batch_prefill_tokens"] = (ceiling, origin)
        device, why = ("cuda", "default for a GPU") if self._gpu_bytes else ("cpu", "default for a CPU")
        slo_ms = DEFAULT_ITL_SLO_MS[device]
        three_steps_ms = round(3000 * cost.decodes_s(1, 1024))
        if three_steps_ms > slo_ms:
            slo_ms, why = three_steps_ms, "three decode steps of this model"
        batched = self._set(
            "max_num_batched_tokens", ceiling + self.max_num_seqs, "prompt tokens + sequences"
        )
        if self._speculative_tokens and self._spec.states:
            raise SetupError(
                f"--speculative-{'model' if config.speculative_model else 'tokens'} cannot be used with this "
                "model: some of its layers keep a state, which cannot go back when a draft token is rejected"
            )
        return StepLimits(
            max_num_batched_tokens=batched,
            max_batch_prefill_tokens=ceiling,
            itl_slo_ms=self._set("itl_slo_ms", slo_ms, why),
            chunking=chunking,
            dynamic_chunking_smooth_factor=self._set("dynamic_chunking_smooth_factor", 0.75),
            stages=self._stages,
            speculative_tokens=self._speculative_tokens,
            encoder=self._encoder_limits(encoder_flop_s),
        )

    @property
    def most_tile_tokens(self) -> int:
        return min(self._spec.vision.most_tile_tokens, self.max_model_len) if self._spec.vision else 0

    def _encoder_limits(self, flop_s: float) -> EncoderLimits | None:
        if not (vision := self._spec.vision):
            return None
        cache_tokens = max(self.most_tile_tokens, _ENCODER_CACHE_TOKENS)
        return EncoderLimits(flop_s, cache_tokens, 0 if vision.two_way == "none" else self.most_tile_tokens)

    def graph_limits(self, possible: bool, has_links: bool = False) -> GraphLimits | None:
        """Which steps get CUDA graphs, or None if none does. A fixed role gets those of its own phase."""
        obstacles = {
            "graphs need a GPU, the Triton kernels and a model that allows them": not possible,
            "--enforce-eager": self._set("enforce_eager", False),
        }
        if obstacle := next((why for why, applies in obstacles.items() if applies), None):
            self._lines["cuda_graph_max_bs"] = (0, f"derived: {obstacle}")
            return None
        asked = self._set("cuda_graph_max_bs", min(256, self.max_num_seqs), "--max-num-seqs, up to 256")
        if not asked:
            return None
        step_tokens = self._config.max_num_batched_tokens or self.largest_chunk + self.max_num_seqs
        if self._role == "decode":  # Its only longer chunks are decodes with draft tokens.
            step_tokens = self._speculative_tokens and max(self.max_num_seqs, 1 + self._speculative_tokens)
        return GraphLimits(
            max_batch_size=min(asked, self.max_num_seqs),
            max_tokens=min(step_tokens, MAX_GRAPH_TOKENS),
            max_num_seqs=self.max_num_seqs,
            context_length=self.max_model_len,
            decode_graphs=self._role != "prefill",
            layer_groups=MIN_LAYER_PIECES if has_links else 1,
        )

    def utilization(self) -> float:
        # The static fraction leaves room for the rest by itself.
        return self._set("gpu_memory_utilization", 1.0 if self._config.mem_fraction_static else 0.9)

    def worker_limits(
        self, step: StepLimits, memory: MemoryBudget, block_bytes: int, state_blocks: int = 0
    ) -> WorkerLimits:
        """Sizes the KV pool, and fits the context to it."""
        if self._config.mem_fraction_static:
            self._set("mem_fraction_static", self._config.mem_fraction_static)
        pool = self._unsized_pool(state_blocks)

        def request_blocks(length: int) -> int:
            return pool.request_blocks(length, step.longest_chunk)

        longest_request = request_blocks(self.max_model_len)
        blocks = self._pool_blocks(memory, block_bytes, longest_request, request_blocks(0))
        if blocks < longest_request and self._context_is_agreed:
            blocks = self._stretch_pool(longest_request, memory, block_bytes)
        elif blocks < longest_request:
            lengths = range(BLOCK_SIZE, self.max_model_len, BLOCK_SIZE)
            self._shrink_context(BLOCK_SIZE * bisect_right(lengths, blocks, key=request_blocks))
        self._set("max_input_tokens", self.max_model_len - 1, "--max-model-len - 1")
        return WorkerLimits(step, replace(pool, kv_blocks=blocks), self._prefill_limits())

    def tier_limits(
        self, limits: WorkerLimits, block_bytes: int, ranks: int, host_bytes: float
    ) -> TierLimits | None:
        """`block_bytes` are one rank's, and `host_bytes` is that rank's part of its node's memory."""
        config, pool, worker_block_gib = self._config, limits.pool, ranks * block_bytes / _GIB
        if not pool.prefix_caching:
            return None
        if self._gpu_bytes:
            blocks = min(_HOST_TIER_FRACTION * host_bytes / block_bytes, _HOST_TIER_POOLS * pool.kv_blocks)
            why = "half of the host's memory, up to eight KV pools"
        else:
            longest = pool.request_blocks(self.max_model_len, limits.step.longest_chunk)
            blocks = (
                min(2 * longest, _CPU_POOL_FRACTION * host_bytes / block_bytes) if config.kv_disk_path else 0
            )
            why = "on a CPU, only room for what is read from disk"
        self._set("kv_offload_gib", round(blocks * worker_block_gib, 2), why)
        gib = blocks * worker_block_gib if config.kv_offload_gib is None else config.kv_offload_gib
        if gib * _GIB > _MOST_HOST_FRACTION * ranks * host_bytes:
            most_gib = _MOST_HOST_FRACTION * ranks * host_bytes / _GIB
            raise SetupError(
                f"--kv-offload-gib {gib:g} is over this worker's {most_gib:.1f} GiB of the host's memory"
            )
        self._set("kv_disk_path", "none")
        self._set("kv_disk_gib", config.disk_gib)
        host_blocks, disk_blocks = (int(each / worker_block_gib) for each in (gib, config.disk_gib))
        at_once = max(1, _COPY_BYTES // block_bytes)
        return (
            TierLimits(host_blocks, disk_blocks, at_once, CopySpeeds.assumed(block_bytes))
            if host_blocks
            else None
        )

    def lines(self) -> list[str]:
        """For the start-up log: each setting's value, and where it came from."""
        return [
            f"{'--' + name.replace('_', '-'):<33} {value!s:>10}  {origin}"
            for name, (value, origin) in self._lines.items()
        ]

    def _unsized_pool(self, state_blocks: int) -> PoolLimits:
        windows = self._spec.kv_layout.group_windows
        admission: Admission = self._set("kv_admission", "optimistic")
        if admission == "reserve" and windows and all(windows):
            # A block that slides out of the window is reused for new tokens, unless it is shared.
            if self._config.enable_prefix_caching:
                raise SetupError(
                    "with a sliding window, --kv-admission reserve excludes --enable-prefix-caching"
                )
            caching = self._set("enable_prefix_caching", False, "a reserved window cannot share its blocks")
        else:
            caching = self._set("enable_prefix_caching", True)
        state_groups = self._spec.kv_layout.state_groups
        return PoolLimits(
            0, self.max_num_seqs, admission, caching, windows, BLOCK_SIZE, state_groups, state_blocks
        )

    def _prefill_limits(self) -> PrefillLimits:
        threshold = self._set(
            "long_prefill_token_threshold", self.max_model_len // 25, "4% of --max-model-len"
        )
        long = self._set("max_long_partial_prefills", 1)
        partial = self._set("max_num_partial_prefills", long + 1, "the long ones + 1")
        return PrefillLimits(threshold, partial, long, self._set("handoff_timeout_s", 60.0))

    def _pool_blocks(
        self, memory: MemoryBudget, block_bytes: int, longest_request: int, state_blocks: int
    ) -> int:
        """The pool's size. One that is given in tokens also gets the `state_blocks` of one request."""
        config, groups = self._config, self._spec.kv_layout.token_groups
        if tokens := config.max_batch_total_tokens:
            self._set("max_batch_total_tokens", tokens)
            blocks = groups * blocks_for(tokens) + state_blocks
            purpose = f"--max-batch-total-tokens {tokens}"
            memory.require(blocks * block_bytes, purpose, "lower it, or leave it unset")
            return blocks
        memory.require(
            (2 * groups + state_blocks) * block_bytes,
            "the smallest pool",
            "use a smaller model or a larger device",
        )
        blocks, origin = memory.room // block_bytes, "measured: the memory that is left"
        if not (self._gpu_bytes or config.gpu_memory_utilization or config.mem_fraction_static):
            useful = self.max_num_seqs * longest_request
            modest = max(longest_request, min(int(_CPU_POOL_FRACTION * memory.total) // block_bytes, useful))
            if modest < blocks:
                blocks, origin = modest, "derived: a modest share of memory"
        self._record_pool(blocks, origin)
        return blocks

    def _stretch_pool(self, blocks: int, memory: MemoryBudget, block_bytes: int) -> int:
        """Overdraws memory a little, since the context may have been shrunk to fit another worker exactly."""
        if blocks * block_bytes > memory.room + _MEASURING_NOISE * memory.total:
            memory.require(
                blocks * block_bytes,
                f"the running cluster's context of {self.max_model_len} tokens",
                "free memory on this worker's device, or restart the server with a shorter context",
            )
        self._record_pool(blocks, "derived: one request of full length")
        return blocks

    def _record_pool(self, blocks: int, origin: str) -> None:
        tokens = blocks // self._spec.kv_layout.token_groups * BLOCK_SIZE
        self._lines["max_batch_total_tokens"] = (tokens, origin)

    def _shrink_context(self, longest_that_fits: int) -> None:
        for name, needed in (
            ("max-model-len", self._config.max_model_len),
            ("max-input-tokens", self._config.max_input_tokens),
        ):
            if needed and needed >= longest_that_fits:
                raise ShortOfMemoryError(
                    f"--{name} {needed} does not fit in a KV pool of {longest_that_fits} tokens; lower it, "
                    "or raise --max-batch-total-tokens or --gpu-memory-utilization"
                )
        self.max_model_len = self._set("max_model_len", longest_that_fits, "shrunk to fit the KV pool")

    def _set(self, name: str, otherwise: _Value, why: str | None = None) -> _Value:
        """Returns the operator's value for a setting, or else `otherwise`, and records which it was."""
        given = getattr(self._config, name)
        value: _Value = otherwise if given is None else given
        origin = "given" if given is not None else f"derived: {why}" if why else "default"
        self._lines[name] = (value, origin)
        return value
