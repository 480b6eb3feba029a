"""Loads and measures the model, sizes the KV pool, and builds a worker around them."""

import dataclasses
import gc
import platform
import time
from collections.abc import Callable

import psutil
import torch

from cluster.limits import Derivation
from cluster.messages import Event, Machine, Notice, Ready
from cluster.worker import Worker
from cluster.worker_config import WorkerConfig
from cluster.worker_policy import WorkerPolicy
from engine import host, profiling
from engine.errors import SetupError, first_line
from engine.grammars import Grammars
from engine.graphs import CudaCapture, DecodeGraphs
from engine.kernels.reference import ReferenceKernels
from engine.kv_cache import KVCache, block_bytes
from engine.loading import choose_dtype, choose_kernels
from engine.memory import MemoryBudget
from engine.models.checkpoint import Checkpoint
from engine.models.dummy import RandomWeights
from engine.models.files import fetch_description, fetch_weights
from engine.models.llama import Llama
from engine.runner import Runner
from engine.steering import Steerer
from kvtransfer.channel import NCCL_COMMUNICATOR_BYTES, prepare_process
from kvtransfer.mover import LinkSettings
from kvtransfer.packing import PIECE_BYTES

_FRONT_END_BYTES = 768 << 20  # Left on a CPU node for the front end and Ray.
_CUDA_CONTEXT_BYTES = 768 << 20  # Assumed where other workers' use of a GPU hides this one's.
_PROGRESS_EVERY_S = 5.0


def build_worker(config: WorkerConfig, send: Callable[[list[Event]], None]) -> tuple[Worker, Ready]:
    source, spec, knobs = config.model, config.model.spec, config.knobs
    threads = knobs.cpu_threads or max(1, min(config.cores, host.usable_cores() // config.workers_on_node))
    device, machine, gpu_bytes = _claim_device(config, threads)
    derivation = Derivation(knobs, spec, config.role, gpu_bytes)
    dtype = choose_dtype(knobs.dtype, spec, device)
    kernels = choose_kernels(spec, device, dtype, threads, lambda text: send([Notice(text)]))

    folder = fetch_description(source.name) if source.eos_token_ids else None
    grammars = Grammars(folder, spec.vocab_size, source.eos_token_ids)

    before = _allocated_bytes(device)
    if knobs.load_format == "dummy":
        model = Llama(spec, RandomWeights(getattr(torch, spec.dtype), device), kernels)
    else:
        model = Llama(spec, Checkpoint(fetch_weights(source.name), _progress(send)), kernels)
    weights = _allocated_bytes(device) - before
    send(
        [
            Notice(
                "weights loaded; preparing kernels and timing steps, slow only the first time", warning=False
            )
        ]
    )
    profiling.warm_up(model, dtype)

    # Graphs hold the cache's addresses, and the cache is sized by what they leave. So they are
    # captured twice, first over a small cache, which also serves for timing steps.
    largest_graph = derivation.largest_graph(
        possible=bool(gpu_bytes) and type(kernels) is not ReferenceKernels
    )
    scratch = profiling.scratch_cache(model, dtype)
    before = _used_bytes(device, config)
    trial = _runner(model, scratch, largest_graph, derivation.max_model_len, send)
    graphs = max(0, _used_bytes(device, config) - before) if trial.graphs else 0
    identity = f"{machine} {host.processor_name()} shared by {config.workers_on_node}"
    cost, cached = profiling.step_costs(trial, derivation.largest_chunk, identity)
    largest_graph *= bool(trial.graphs)
    del trial, scratch
    step = derivation.step_limits(cost)

    block = block_bytes(spec, dtype)
    memory = MemoryBudget(
        total=gpu_bytes or (host.usable_memory_bytes() - _FRONT_END_BYTES) // config.workers_on_node,
        weights=weights,
        runtime=max(0, _used_bytes(device, config) - weights),
        activations=profiling.activation_peak_bytes(
            model, dtype, step.max_batch_prefill_tokens, derivation.max_num_seqs, derivation.max_model_len
        ),
        graphs=graphs,
        links=config.links * (PIECE_BYTES + (NCCL_COMMUNICATOR_BYTES if gpu_bytes else 0)),
        utilization=derivation.utilization(),
        static_fraction=knobs.mem_fraction_static,
    )
    limits = derivation.worker_limits(step, memory, block)
    cache = KVCache(spec, limits.pool.kv_blocks, dtype, device)
    runner = _runner(model, cache, largest_graph, derivation.max_model_len, send)
    # Triton's interpreter, if in use, cannot run on the links' threads beside the step's.
    copier = kernels if gpu_bytes else ReferenceKernels(device, kernels.activation_dtype)
    worker = Worker(
        policy := WorkerPolicy(config.role, limits, cost),
        dataclasses.replace(runner, steerer=Steerer(grammars)),
        LinkSettings(config.host, config.link_secret, copier, config.patience_s),
        send,
        overlap=bool(gpu_bytes),
        step_slack_s=config.patience_s,
        times_steps=config.times_steps,
    )
    summary = [
        f"{machine}, {str(dtype).removeprefix('torch.')}, {type(kernels).__name__}",
        f"steps ({'cached' if cached else 'new'} profile): {1000 * cost.decodes_s(1, 128):.1f} ms for one "
        f"stream, {1000 * cost.shape_s([(0, step.max_batch_prefill_tokens)]):.0f} ms for a full chunk",
        *derivation.lines(),
        *memory.table(limits.pool.kv_blocks * block),
    ]
    text = "\n".join(f"    {line}" for line in summary)
    port = worker.mover.rendezvous.port
    return worker, Ready(
        limits.pool.kv_blocks,
        derivation.max_model_len,
        config.host,
        port,
        text,
        policy.abilities,
        config.links,
        step.itl_slo_ms,
        Machine(summary[0], gpu_bytes, block, cost),
    )


def _claim_device(config: WorkerConfig, threads: int) -> tuple[torch.device, str, int | None]:
    """The device, its name, and this worker's share of its memory if it is a GPU."""
    if config.device == "cpu":
        return torch.device("cpu"), f"{platform.machine()} CPU, {threads} thread(s)", None
    prepare_process(shares_gpu=config.workers_on_gpu > 1)
    if not torch.cuda.is_available():
        raise SetupError(
            "this build of torch sees no CUDA device; install a CUDA build, or pass --device cpu"
        )
    device = torch.device("cuda", 0)  # The launcher shows each worker its own GPU alone.
    gpu = torch.cuda.get_device_properties(device)
    return device, gpu.name, gpu.total_memory // config.workers_on_gpu


def _runner(
    model: Llama, cache: KVCache, largest_graph: int, context_length: int, send: Callable[[list[Event]], None]
) -> Runner:
    try:
        if largest_graph:
            return Runner(
                model, cache, DecodeGraphs(model, cache, largest_graph, context_length, CudaCapture())
            )
    except RuntimeError as error:
        send([Notice(f"CUDA graphs cannot be captured, so decoding will be slower: {first_line(error)}")])
    return Runner(model, cache)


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


def _used_bytes(device: torch.device, config: WorkerConfig) -> int:
    """How much of this worker's share of memory is taken, by tensors or otherwise."""
    if device.type == "cpu":
        return _allocated_bytes(device)
    gc.collect()  # Graphs are in reference cycles.
    torch.cuda.empty_cache()
    if config.workers_on_gpu > 1:
        return torch.cuda.memory_reserved(device) + _CUDA_CONTEXT_BYTES
    free, total = torch.cuda.mem_get_info(device)
    return total - free
