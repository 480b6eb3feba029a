"""Loads and measures the model, sizes the KV pool, and builds a worker around them."""

import platform
import time
from collections.abc import Callable

import psutil
import torch

from cluster.limits import Derivation
from cluster.messages import Event, Notice, Ready
from cluster.worker import Worker
from cluster.worker_config import WorkerConfig
from cluster.worker_policy import WorkerPolicy
from engine import host, profiling
from engine.errors import SetupError
from engine.kv_cache import KVCache, block_bytes
from engine.loading import choose_dtype, choose_kernels, load_model
from engine.memory import MemoryBudget
from engine.models.files import fetch_weights
from engine.runner import Runner
from kvtransfer.channel import NCCL_COMMUNICATOR_BYTES
from kvtransfer.packing import staging_bytes

_FRONT_END_BYTES = 768 << 20  # Left on a CPU node for the front end and Ray.
_PROGRESS_EVERY_S = 5.0


def build_worker(config: WorkerConfig, send: Callable[[list[Event]], None]) -> tuple[Worker, Ready]:
    spec, knobs, device = config.spec, config.knobs, torch.device(config.device)
    threads = knobs.cpu_threads or max(1, min(config.cores, host.usable_cores() // config.workers_on_node))
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise SetupError(
                "this build of torch sees no CUDA device; install a CUDA build, or pass --device cpu"
            )
        device = torch.device("cuda", 0)  # The launcher shows each worker its own GPU alone.
        gpu = torch.cuda.get_device_properties(device)
        gpu_bytes, machine = gpu.total_memory, gpu.name
    else:
        gpu_bytes, machine = None, f"{platform.machine()} CPU, {threads} thread(s)"
    derivation = Derivation(knobs, spec, config.role, gpu_bytes)
    dtype = choose_dtype(knobs.dtype, spec, device)
    kernels = choose_kernels(spec, device, dtype, threads)

    before = _allocated_bytes(device)
    model = load_model(spec, fetch_weights(config.model), kernels, _progress(send))
    weights = _allocated_bytes(device) - before
    send(
        [
            Notice(
                "weights loaded; preparing kernels and timing steps, slow only the first time", warning=False
            )
        ]
    )
    profiling.warm_up(model, dtype)
    identity = f"{machine} {host.processor_name()} shared by {config.workers_on_node}"
    cost, cached = profiling.step_costs(model, dtype, derivation.largest_chunk, identity)
    step = derivation.step_limits(cost)

    block = block_bytes(spec, dtype)
    total, used = _device_bytes(device, config.workers_on_node)
    memory = MemoryBudget(
        total=total,
        weights=weights,
        runtime=max(0, used - weights),
        activations=profiling.activation_peak_bytes(
            model, dtype, step.max_batch_prefill_tokens, derivation.max_num_seqs, derivation.max_model_len
        ),
        links=config.links * (staging_bytes(block) + (NCCL_COMMUNICATOR_BYTES if gpu_bytes else 0)),
        utilization=derivation.utilization(),
        static_fraction=knobs.mem_fraction_static,
    )
    limits = derivation.worker_limits(step, memory, block)
    runner = Runner(model, KVCache(spec, limits.pool.kv_blocks, dtype, device))
    worker = Worker(WorkerPolicy(config.role, limits, cost), runner, config.host, send)
    summary = [
        f"{machine}, {str(dtype).removeprefix('torch.')}, {type(kernels).__name__}",
        f"steps ({'cached' if cached else 'new'} profile): {1000 * cost.decodes_s(1, 128):.1f} ms for one "
        f"stream, {1000 * cost.shape_s([(0, step.max_batch_prefill_tokens)]):.0f} ms for a full chunk",
        *derivation.lines(),
        *memory.table(limits.pool.kv_blocks * block),
    ]
    ready = Ready(
        limits.pool.kv_blocks,
        derivation.max_model_len,
        config.host,
        worker.mover.rendezvous.port,
        "\n".join(f"    {line}" for line in summary),
    )
    return worker, ready


def _progress(send: Callable[[list[Event]], None]) -> Callable[[float], None]:
    last = time.monotonic()

    def report(share: float) -> None:
        nonlocal last
        if time.monotonic() - last > _PROGRESS_EVERY_S:
            last = time.monotonic()
            send([Notice(f"loading weights, {share:.0%}", warning=False)])

    return report


def _allocated_bytes(device: torch.device) -> int:
    return (
        torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
    )


def _device_bytes(device: torch.device, workers_on_node: int) -> tuple[int, int]:
    """This worker's share of memory, and how much of that is taken."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return total, total - free
    return (host.usable_memory_bytes() - _FRONT_END_BYTES) // workers_on_node, _allocated_bytes(device)
