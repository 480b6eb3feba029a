"""Runs the GPU tests and a benchmark, with no Ray, network or model, and prints a table last.

With no GPU it needs --tiny, and then runs the same code in Triton's interpreter. That shows the
script works, and nothing about speed.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import ceilings
import torch

from engine.graphs import CudaCapture, DecodeGraphs
from engine.kv_cache import KVCache, block_bytes
from engine.loading import choose_kernels
from engine.models.config import built_in_spec
from engine.models.decoder import Decoder
from engine.models.dummy import RandomWeights
from engine.profiling import synthetic_plan
from engine.runner import Runner
from engine.scheduling.blocks import BLOCK_SIZE, blocks_for
from engine.scheduling.cost import Shape

ROOT = Path(__file__).parents[1]
# Each file runs in a process of its own, side by side, so that a crash or a hang costs only its row.
TESTS = ("kernels", "model", "links", "serving")
TESTS_TIMEOUT_S, BENCHMARK_TIMEOUT_S = 300, 150


def start(*arguments: str) -> subprocess.Popen[str]:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
        "HF_HUB_OFFLINE": "1",
    }
    return subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=environment, text=True,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True,
    )  # fmt: skip


def finish(process: subprocess.Popen[str], deadline: float) -> tuple[bool, list[str]]:
    try:
        output, _ = process.communicate(timeout=max(1, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        output = f"{process.communicate()[0]}\nran out of time"
    if process.returncode:
        print(output[-6000:], flush=True)
    return process.returncode == 0, output.splitlines() or ["no output"]


def step_seconds(runner: Runner, shape: Shape, steps: int) -> float:
    """Each step is launched while the one before it runs, as a worker does it."""
    plan = synthetic_plan(shape, runner.cache)
    runner.run(plan)
    running, times, last = runner.launch(plan), [], time.perf_counter()
    for _ in range(steps):
        following = runner.launch(plan)
        running.samples()
        running, now = following, time.perf_counter()
        times.append(now - last)
        last = now
    running.samples()
    return statistics.median(times)


def benchmark(tiny: bool) -> None:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    spec, dtype, batch, context, prompt, steps = (
        built_in_spec("llama-3.1-8b"),
        torch.bfloat16,
        64,
        1024,
        8192,
        40,
    )
    if tiny:
        small = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "heads": 2, "kv_heads": 1}
        spec = replace(spec, **small, layer_windows=(None,))
        dtype, batch, context, prompt, steps = torch.float16, 2, 20, 40, 3
    memory_rate = ceilings.memory_bytes_per_s(device, size=1 << (20 if tiny else 31))
    matrix_rate = ceilings.flop_per_s(device, dtype, side=64 if tiny else 8192)
    kernels = choose_kernels(spec, device, dtype, 1, sys.exit)
    model = Decoder(spec, RandomWeights(dtype, device), kernels)
    cache = KVCache(spec, batch * blocks_for(context), dtype, device)
    cache.storage.normal_()
    graphs = (
        DecodeGraphs(model, cache, batch, spec.context_length, CudaCapture())
        if device.type == "cuda"
        else None
    )
    runner = Runner(model, cache, graphs)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU, interpreted"
    print(f"> {'ceilings':<34} {memory_rate / 1e9:,.0f} GB/s, {matrix_rate / 1e12:,.1f} TFLOP/s on {name}")
    for streams, length in ((1, min(128, context)), (batch, context)):
        seconds = step_seconds(runner, [(length - 1, 1)] * streams, steps)
        read = ceilings.weight_bytes(spec) + streams * length * block_bytes(spec, dtype) / BLOCK_SIZE
        label = f"decode, {streams} x {length} tokens"
        print(
            f"> {label:<34} {1000 * seconds:.2f} ms, {read / seconds / memory_rate:.0%} of memory bandwidth"
        )
    seconds = step_seconds(runner, [(0, prompt)], 3)
    share = ceilings.prefill_flop(spec, prompt) / seconds / matrix_rate
    print(f"> {f'prefill, {prompt} tokens':<34} {1000 * seconds:.1f} ms, {share:.0%} of the matrix rate")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a tiny model in place of Llama-3.1-8B's shape")
    parser.add_argument("--select", default="", help="only the tests that match, as for pytest -k")
    parser.add_argument("--benchmark", action="store_true", help="only the benchmark")
    arguments = parser.parse_args()
    if not torch.cuda.device_count():
        if not arguments.tiny:
            sys.exit("gpu-check: torch sees no GPU; --tiny runs it on the CPU")
        os.environ["TRITON_INTERPRET"] = "1"
    if arguments.benchmark:
        benchmark(arguments.tiny)
        return
    started, table, passed = time.monotonic(), [], True
    options = ("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", arguments.select)
    for name, process in [(name, start(*options, f"tests/gpu/test_{name}.py")) for name in TESTS]:
        ok, lines = finish(process, started + TESTS_TIMEOUT_S)
        ok |= bool(arguments.select) and process.returncode == 5  # Nothing in this file was selected.
        table.append(f"{'tests, ' + name:<34} {'' if ok else 'FAILED: '}{lines[-1]}")
        passed &= ok
    process = start(__file__, "--benchmark", *["--tiny"] * arguments.tiny)
    ok, lines = finish(process, time.monotonic() + BENCHMARK_TIMEOUT_S)
    table += [line[2:] for line in lines if line.startswith("> ")]
    table += [] if ok else [f"{'benchmark':<34} FAILED: {lines[-1]}"]
    print("", *table, f"{'total':<34} {time.monotonic() - started:.0f} s", sep="\n")
    sys.exit(not (passed and ok))


if __name__ == "__main__":
    main()
