"""Simulates agent sessions on H200s: with the KV pool alone, with the tiers, and with a cache of no limit.

That cache is a host tier that never evicts, and whose copies take no time, also from a peer.

python -m benchmarks.sessions FOLDER --model NAME_OR_FOLDER TP ... [--gpus 8 32] [--half 1]
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from cluster.protocol.worker_config import EngineConfig
from cluster.topology import TopologyConfig
from engine.distributed.parallel import Parallel
from engine.models.config import built_in_spec, read_spec
from engine.models.dummy import is_built_in
from engine.models.files import fetch_description
from engine.platforms.host import usable_cores
from twinpool.bench.report import Slos, table
from twinpool.bench.traces.sessions import read_sessions
from twinpool.planning.prices.gpus import GPUS
from twinpool.planning.profiles.hardware import estimate_profile
from twinpool.planning.question import Question
from twinpool.planning.sessions import HOST_GIB_PER_GPU, capacity, simulate
from twinpool.planning.simulation.deployment import Deployment

SLOS, CONTEXT, DISK_GIB_PER_GPU, UNLIMITED_GIB = Slos(10_000, 100), 1 << 18, 3500, 1e9
DESIGNS = ("pool alone", "tiers", "unlimited cache")


def rows_of(
    folder: Path, half: int, model: str, tensor: int, design: str, all_gpus: list[int]
) -> list[list[str]]:
    sessions = read_sessions(folder)
    sessions = replace(sessions, sessions=sessions.sessions[half::2]).within(CONTEXT)
    longer, shape = {"max_position_embeddings": CONTEXT}, Parallel(tensor)
    spec = built_in_spec(model, longer) if is_built_in(model) else read_spec(fetch_description(model), longer)
    config = EngineConfig(itl_slo_ms=SLOS.itl_slo_ms)
    if design == "tiers":
        sizes = {"kv_offload_gib": HOST_GIB_PER_GPU * tensor, "kv_disk_gib": DISK_GIB_PER_GPU * tensor}
        config = replace(config, kv_disk_path="disk", **sizes)
    if design == "unlimited cache":
        config = replace(config, kv_offload_gib=UNLIMITED_GIB)
    rows, per_gpu = [], None
    for gpus in all_gpus:
        question = Question(
            {shape: estimate_profile(spec, GPUS["h200"], "infiniband" if gpus > 8 else None, shape)},
            sessions.workload,
            SLOS,
            config,
        )
        deployment = Deployment(
            TopologyConfig(mode="colocated", workers=gpus // tensor, tensor_parallel_size=tensor),
            config,
            free_copies=design == "unlimited cache",
        )
        found = capacity(question, deployment, sessions, per_gpu and per_gpu * gpus)
        per_gpu, (light, _) = found.sessions / gpus, simulate(question, deployment, sessions, gpus)
        assert light.ttft_ms
        shares = " / ".join(f"{each:.0%}" for each in found.hit_shares.values())
        at_low_load = f"{light.attainment:.1%}, {light.ttft_ms.p50:,.0f}, {light.ttft_ms.p90:,.0f}"
        rows.append(
            [
                Path(model).name,
                str(gpus),
                design,
                str(found.sessions),
                f"{found.summary.cached_share:.0%}",
                shares,
                at_low_load,
            ]
        )
        print(*rows[-1], sep=" | ", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", nargs=2, action="append", required=True, metavar=("MODEL", "TP"))
    parser.add_argument("--gpus", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--half", type=int, choices=(0, 1), default=1, help="0 is for development")
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=DESIGNS)
    given = parser.parse_args()
    with ProcessPoolExecutor(usable_cores()) as pool:
        jobs = [
            pool.submit(rows_of, given.folder, given.half, model, int(tensor), design, given.gpus)
            for model, tensor in given.model
            for design in given.designs
        ]
        rows = [row for job in jobs for row in job.result()]
    heads = ["model", "GPUs", "design", "sessions", "cached", "pool / host / disk / peer"]
    print(
        table(
            [
                [*heads, "a session a GPU: met, TTFT p50 and p90"],
                *sorted(rows, key=lambda row: (row[0], int(row[1]))),
            ]
        )
    )


if __name__ == "__main__":
    main()
