"""Chooses a rank's kernels, loads its shard of the weights, and runs a first step."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from cluster.protocol.messages import Notice, Starting
from cluster.protocol.worker_config import WorkerConfig
from cluster.worker.startup.device import ClaimedDevice
from cluster.worker.startup.progress import SendEvents
from engine.distributed.process_groups import ProcessGroups
from engine.execution import profiling
from engine.execution.loading import choose_dtype, choose_kernels, would_gain_from_bfloat16
from engine.models.checkpoint import Checkpoint
from engine.models.dummy import RandomWeights
from engine.models.files import fetch_weights
from engine.models.interface import Model
from engine.models.layer_builder import Weights
from engine.models.loading import build_model

_PROGRESS_EVERY_S = 5.0
_WITH_COMPACT_COPY = 1.75


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    dtype: torch.dtype
    weights_id: str
    weights_bytes: int  # Of this rank's shard, on its device.


def load_model(
    config: WorkerConfig, claimed: ClaimedDevice, groups: ProcessGroups, send: SendEvents
) -> LoadedModel:
    platform = claimed.platform
    shard = config.shard
    quantization = config.engine_config.quantization
    dtype = choose_dtype(config.engine_config.dtype, config.model.spec, platform.device)

    send([Starting("checking its kernels")])
    kernels = choose_kernels(
        shard.spec,
        platform.device,
        dtype,
        threads=claimed.cpu_threads,
        warn=lambda text: send([Notice(text)]),
        quantization=quantization,
        has_spare_memory=_has_spare_memory(config, claimed, dtype),
    )

    is_cpu_default = config.engine_config.dtype == "auto" and not platform.is_accelerator
    if shard.is_leader and is_cpu_default and would_gain_from_bfloat16(shard.spec, quantization):
        text = "this CPU has bfloat16 instructions: --dtype bfloat16 would prefill faster than float32"
        send([Notice(text, warning=False)])

    weights = _open_weights(config, platform.device, send)
    weights_id = weights.weights_id()
    config.model.check_weights(weights_id)
    bytes_before = platform.allocated_bytes()
    model = build_model(shard, weights, kernels, groups, quantization)
    weights_bytes = platform.allocated_bytes() - bytes_before
    if shard.is_leader:
        backend = f", with {kernels.attention.name} for attention" if platform.is_accelerator else ""
        text = f"weights loaded{backend}; preparing kernels and timing steps, slow only the first time"
        send([Notice(text, warning=False)])

    send([Starting("compiling kernels and running its first step")])
    profiling.warm_up(model, dtype)
    return LoadedModel(model, dtype, weights_id, weights_bytes)


def _has_spare_memory(config: WorkerConfig, claimed: ClaimedDevice, dtype: torch.dtype) -> bool:
    """Whether the weights, a compact copy of them and the least KV pool fit in half the allowed memory."""
    asked, spec = config.engine_config, config.model.spec
    weights_bytes = (
        spec.layer_bytes(2, asked.quantization) + 2 * spec.embedding_weights
    ) / config.parallel.ranks
    kv_tokens = asked.max_batch_total_tokens or asked.max_model_len or spec.context_length
    kv_bytes = kv_tokens * config.shard.spec.kv_values_per_token * spec.kv_value_bytes(dtype.itemsize)
    allowed_bytes = claimed.memory_bytes * (asked.mem_fraction_static or asked.gpu_memory_utilization or 1)
    return _WITH_COMPACT_COPY * weights_bytes + kv_bytes <= allowed_bytes / 2


def _open_weights(config: WorkerConfig, device: torch.device, send: SendEvents) -> Weights:
    if config.engine_config.load_format == "dummy":
        send([Starting("making random weights")])
        return RandomWeights(getattr(torch, config.model.spec.dtype), device)
    send([Starting("downloading weights")])
    files = fetch_weights(config.model.name, config.model.commit, config.model.download_dir)
    send([Starting("loading weights")])
    return Checkpoint(files, _loading_reporter(send))


def _loading_reporter(send: SendEvents) -> Callable[[float], None]:
    """A function that logs the fraction of the weights loaded, at most every few seconds."""
    last_report_s = time.monotonic()

    def report(fraction: float) -> None:
        nonlocal last_report_s
        if time.monotonic() - last_report_s > _PROGRESS_EVERY_S:
            last_report_s = time.monotonic()
            send([Notice(f"loading weights, {fraction:.0%}", warning=False), Starting()])

    return report
