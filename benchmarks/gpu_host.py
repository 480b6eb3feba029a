"""Counts a step's launches and times the host's share of it, on Llama-3.1-8B's shape.

`make bench-cuda` runs it on the emulated GPU with no values, where kernels take no time. A worker's own step
loop runs each case: it plans, launches, reads tokens, commits and encodes the message to the router.

`launches` is the most in any one step, of graph replays, kernels, copies and memsets. `host_ms` is the median
CPU time of the loop's thread for one step. Nothing is subtracted from it: the emulator's cost, a line of
trace for each launch, stands in for the driver's. The last line is JSON.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections import Counter
from dataclasses import dataclass, replace

import torch

from cluster.protocol import wire
from cluster.protocol.messages import Event, Submit
from cluster.worker.loop import Worker
from cluster.worker.policy import WorkerLimits, WorkerPolicy
from engine import collector
from engine.execution.graph_limits import MAX_GRAPH_TOKENS, GraphLimits
from engine.execution.graphs import StepGraphs
from engine.execution.kv_cache import KVCache
from engine.execution.runner import Runner
from engine.kernels.cuda.attention import TritonAttention
from engine.kernels.cuda.kernels import TritonKernels
from engine.kernels.cuda.tiles import Architecture
from engine.models.config import built_in_spec
from engine.models.decoder import Decoder
from engine.models.dummy import RandomWeights
from engine.platforms.registry import platform_of
from engine.sampling.loading import create_sampler
from engine.scheduling.budget import StepLimits
from engine.scheduling.cost import CostModel
from engine.scheduling.request import Request, Sample, SamplingParams, Token
from engine.scheduling.scheduler import PoolLimits
from kvtransfer.channel import LinkSettings
from kvtransfer.protocol import MIN_LAYER_PIECES
from prefill_worker.role import PrefillLimits
from tests.support.emulated_gpu.trace import IS_EMULATED, Trace

MAX_NUM_SEQS = 256
KV_BLOCKS = 28_000  # 55 GiB, about what an H100 has left.
OWN_CONTEXT = 1024  # The rest of a longer context is a prefix that all streams share, or it would not fit.
WARM_UP_STEPS = 20
LAUNCHES = ("graph", "kernel", "copy", "pageable copy", "nccl")
GREEDY, TOP_P = SamplingParams(), SamplingParams(temperature=1.0, top_p=0.9)
COST = CostModel(step_s=0.006, sequence_s=1e-5, token_s=3e-5, context_s=5e-8, pair_s=1e-9)


@dataclass(frozen=True)
class Case:
    streams: int
    context: int = OWN_CONTEXT
    sampling: SamplingParams = GREEDY
    chunk: int = 0  # Each step also admits and prefills a new prompt of this length.


CASES = {
    "greedy_256": Case(256),
    "top_p_256": Case(256, sampling=TOP_P),
    "mixed_8_128": Case(8, chunk=128),
    "greedy_256_8k": Case(256, context=8192),
}


def build_runner() -> Runner:
    """A worker that may send KV, so its steps with chunks are cut into graphs by groups of layers."""
    spec, device, dtype = built_in_spec("llama-3.1-8b"), torch.device("cuda", 0), torch.bfloat16
    # With no values the kernels cannot pass their start-up check, so they are not put to it.
    kernels = TritonKernels(device, dtype, TritonAttention(spec, dtype, Architecture.of(device)))
    model = Decoder(spec, RandomWeights(dtype, device), kernels)
    cache = KVCache(spec, KV_BLOCKS, dtype, device)
    limits = GraphLimits(
        MAX_NUM_SEQS, MAX_GRAPH_TOKENS, MAX_NUM_SEQS, spec.context_length, layer_groups=MIN_LAYER_PIECES
    )
    platform = platform_of(device)
    bytes_before, began_s = platform.used_bytes(shares_device=False), time.thread_time()
    graphs = StepGraphs(model, cache, limits)
    capture_s = time.thread_time() - began_s
    graphs_mib = (platform.used_bytes(shares_device=False) - bytes_before) >> 20
    buckets = len(limits.decode_sizes()) + len(limits.chunk_sizes())
    print(f"{buckets} buckets captured in {capture_s:.1f} s of host time, with {graphs_mib} MiB of tensors")
    return Runner(model, cache, graphs)


def loaded_policy(case: Case, steps: int) -> WorkerPolicy:
    """A policy whose streams have all been prefilled, with a queue of prompts if the case has chunks."""
    prefill_tokens = case.chunk or 8192
    limits = WorkerLimits(
        StepLimits(prefill_tokens + MAX_NUM_SEQS, prefill_tokens, itl_slo_ms=1e9),
        PoolLimits(KV_BLOCKS, MAX_NUM_SEQS),
        PrefillLimits(long_prefill_token_threshold=1 << 20),
    )
    policy = WorkerPolicy("colocated", limits, COST)

    def submit(id: int, prompt: list[int], max_tokens: int) -> None:
        sampling = replace(case.sampling, seed=id)
        policy.handle(Submit(Request(tuple(prompt), max_tokens, sampling=sampling, id=id, arrival=id)), 0)

    for id in range(1, case.streams + 1):
        # Lengths differ, so that in every step some streams fill a block and take another.
        submit(id, [0] * (case.context - OWN_CONTEXT) + [id] * (OWN_CONTEXT + id % 16), max_tokens=1 << 16)
    while len(policy.decode.running) < case.streams:
        plan = policy.plan(0)
        policy.commit([Sample(0) for chunk in plan if chunk.sampling], 0.01, 0)
    if case.chunk:
        for id in range(case.streams + 1, case.streams + steps + 3):
            submit(id, [id] * case.chunk, max_tokens=1)
    policy.take_outbox()
    return policy


def measure(runner: Runner, case: Case, steps: int) -> tuple[Counter[str], list[float]]:
    """The launches of the step that had most, by kind, and each step's CPU seconds."""
    kernels, trace = runner.model.kernels, Trace()
    launches: list[Counter[str]] = []
    seconds: list[float] = []
    began_s = 0.0

    def send(events: list[Event]) -> None:
        nonlocal began_s
        wire.EVENTS.encode(events)
        ended_s = time.thread_time()
        tokens = sum(isinstance(each, Token) for each in events)
        if not tokens or len(seconds) == WARM_UP_STEPS + steps:
            return
        assert tokens == case.streams + bool(case.chunk), f"a step of {case} gave {tokens} tokens"
        seconds.append(ended_s - began_s)
        launches.append(Counter(entry.kind for entry in trace.take() if entry.kind in LAUNCHES))
        if len(seconds) == WARM_UP_STEPS + steps:
            worker.stop()
        began_s = time.thread_time()

    runner.sampler = create_sampler(kernels, runner.model.spec.vocab_size, MAX_NUM_SEQS)
    worker = Worker(
        loaded_policy(case, WARM_UP_STEPS + steps),
        runner,
        LinkSettings("127.0.0.1", "", kernels),
        send,
        overlap=True,
    )
    collector.settle()
    worker.run()
    worker.transfers.close()
    return max(launches[WARM_UP_STEPS:], key=Counter.total), seconds[WARM_UP_STEPS:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="timed steps for each case")
    arguments = parser.parse_args()
    if not IS_EMULATED or os.environ.get("EMULATED_GPU_VALUES") != "0":
        sys.exit("this needs the emulated GPU with no values: run `make bench-cuda`")
    runner, results = build_runner(), {}
    for name, case in CASES.items():
        launches, seconds = measure(runner, case, arguments.steps)
        host_ms = 1000 * statistics.median(seconds)
        kinds = ", ".join(f"{kind} {count}" for kind, count in sorted(launches.items()))
        print(
            f"{name:<14} {host_ms:5.2f} ms (mean {1000 * statistics.mean(seconds):.2f}), "
            f"{launches.total():3} launches ({kinds})"
        )
        results[name] = {"launches": launches.total(), "host_ms": round(host_ms, 3)}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
