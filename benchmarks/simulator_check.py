"""The simulator's predictions beside a real server's figures, on this machine.

    python -m benchmarks.simulator_check TRACE:SCALE:RATE:REQUESTS...

For one colocated worker and for 1+1, with one thread each. SCALE multiplies a trace's lengths, and RATE is in
requests a second. A shared machine's speed drifts, so each slice is played in pieces, and the profile is
measured in the pauses between them. It is fitted to its own made-up load, and sees no step of a trace.
Saturated throughput is that of bursts of the trace's requests, which all arrive at once.
"""

import asyncio
import logging
import sys
import time
from dataclasses import replace
from pathlib import Path

from cluster.protocol.worker_config import EngineConfig
from cluster.topology import TopologyConfig
from twinpool.bench.client import run_load
from twinpool.bench.own_server import OWN_USE, own_server
from twinpool.bench.report import Slos, Summary
from twinpool.bench.traces.files import TraceFormat, read_trace
from twinpool.bench.workload import Workload
from twinpool.planning.profiles.measure import StepTimer, with_link_speed
from twinpool.planning.simulation.deployment import Deployment
from twinpool.planning.simulation.simulator import Simulation
from twinpool.runtime import Runtime, open_runtime
from twinpool.settings.declaration import Settings

LAYOUTS = {"Colocated": {"mode": "colocated", "workers": 1}, "1+1": {"mode": "disaggregated", "workers": 2}}
SETTINGS = {"cpu_threads": 1, "max_num_batched_tokens": 128, "itl_slo_ms": 250}
PIECE_S, PAUSE_S, MARGIN_S = 12.0, 7.0, 1.0
BURSTS, BURST_REQUESTS = 4, 40


def in_pieces(case: str) -> Workload:
    path, scale, rate, requests = case.split(":")
    whole = read_trace(Path(path), TraceFormat(None, None), None).with_ties_spread(0)
    items = whole.slice(0, int(requests)).scale_lengths(float(scale)).at_rate(float(rate)).items
    return Workload(
        [replace(each, arrival_s=each.arrival_s + each.arrival_s // PIECE_S * PAUSE_S) for each in items]
    )


def bursts_of(workload: Workload) -> list[Workload]:
    items = [replace(each, arrival_s=0.0, block_ids=()) for each in workload.items[: BURSTS * BURST_REQUESTS]]
    return [Workload(items[first : first + BURST_REQUESTS]) for first in range(0, len(items), BURST_REQUESTS)]


async def measure(runtime: Runtime, workload: Workload) -> tuple:
    """The summary, the bursts' time, the profile, and how long the trace's steps took against its prices."""
    async with own_server(runtime, runtime.settings, time_steps=True) as (service, endpoint):
        timer, reported, trace_steps = (
            StepTimer(service, endpoint, await service.cluster.snapshot()),
            service.cluster.time_steps(),
            [],
        )
        await timer.time_the_front_end()
        load, piece_ends_s = (
            asyncio.create_task(run_load(endpoint, workload, Slos())),
            time.monotonic() + PIECE_S,
        )
        reported.clear()
        while not load.done():
            await asyncio.sleep(piece_ends_s + 0.1 - time.monotonic())
            await service.limiter.wait_until_empty()
            if (left_s := piece_ends_s + PAUSE_S - MARGIN_S - time.monotonic()) > 1:
                trace_steps += reported
                await timer.run_next_phase(left_s)
                await asyncio.sleep(MARGIN_S / 2)
                reported.clear()
            piece_ends_s += PIECE_S + PAUSE_S
        bursts_s = 0.0
        for burst in bursts_of(workload):
            bursts_s += (await run_load(endpoint, burst, Slos())).duration_s
            await timer.run_next_phase(PAUSE_S / 2)
        profile = timer.profile()
    slowness = sum(each.seconds for each in trace_steps) / sum(map(profile.prices.of, trace_steps))
    return load.result(), bursts_s, with_link_speed(profile), slowness


def figures(summary: Summary) -> list[float]:
    return [
        summary.ttft_ms.p50,
        summary.ttft_ms.p90,
        summary.itl_ms.p50,
        summary.itl_ms.p90,
    ]


def main() -> None:
    logging.disable(logging.INFO)
    print("Predicted / measured, with times in ms:")
    print("| Layout | Trace | Saturated tokens/s | TTFT p50 | p90 | ITL p50 | p90 | Steps against prices |")
    for name, layout in LAYOUTS.items():
        settings = Settings(**layout, **SETTINGS).model_copy(update=OWN_USE)
        for case in sys.argv[1:]:
            with open_runtime(settings) as runtime:
                measured, bursts_s, profile, slowness = asyncio.run(
                    measure(runtime, workload := in_pieces(case))
                )
            deployment = Deployment(settings.part(TopologyConfig), settings.part(EngineConfig))
            predicted = Simulation(profile, deployment, workload, Slos()).run()
            bursts = bursts_of(workload)
            predicted_s = sum(
                Simulation(profile, deployment, each, Slos()).run().duration_s for each in bursts
            )
            tokens = sum(item.input_tokens + item.output_tokens for each in bursts for item in each.items)
            pairs = [
                (tokens / predicted_s, tokens / bursts_s),
                *zip(figures(predicted), figures(measured), strict=True),
            ]
            cells = [f"{guess:,.1f} / {seen:,.1f} ({guess / seen - 1:+.0%})" for guess, seen in pairs]
            print(
                f"| {name} | {Path(case.split(':')[0]).stem} | {' | '.join(cells)} | {slowness:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
