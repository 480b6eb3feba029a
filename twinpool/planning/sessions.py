"""How many agent sessions at once some GPUs serve within the SLOs."""

import logging
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise, repeat
from statistics import fmean
from typing import Any

from cluster.protocol.messages import TIERS
from cluster.topology import TopologyConfig
from engine.errors import SetupError
from twinpool.bench.report import JSON_FORMAT, Summary, table
from twinpool.bench.sessions import Sessions, best_of, most_sessions
from twinpool.planning.question import Question
from twinpool.planning.simulation.deployment import Deployment
from twinpool.planning.simulation.sessions import SessionRun
from twinpool.planning.simulation.simulator import Simulation

log = logging.getLogger("twinpool")

PRECISION = 0.06
HOST_GIB_PER_GPU = 128  # What the default takes of a node with 2 TiB and eight GPUs.
_USUAL_LOAD = 0.6  # Of the rough capacity.


@dataclass(frozen=True)
class SessionCapacity:
    deployment: Deployment
    sessions: int  # 0 if even one misses the SLOs.
    summary: Summary
    hit_tokens: Counter[str]

    @property
    def hit_shares(self) -> dict[str, float]:
        return {tier: self.hit_tokens[tier] / max(1, self.hit_tokens.total()) for tier in TIERS}


def simulate(
    question: Question, deployment: Deployment, sessions: Sessions, clients: int, give_up: bool = False
) -> tuple[Summary, Counter[str]]:
    profile, for_prefill = question.profile_of(deployment), question.profile_of(deployment, "prefill")
    simulation = Simulation(
        profile, deployment, question.workload, question.slos, prefill_profile=for_prefill
    )
    return SessionRun(simulation, sessions, clients).run(give_up)


def capacity(
    question: Question, deployment: Deployment, sessions: Sessions, estimate: float | None = None
) -> SessionCapacity:
    hits: dict[int, Counter[str]] = {}

    def run(clients: int) -> Summary:
        summary, hits[clients] = simulate(question, deployment, sessions, clients, give_up=True)
        log.info(
            "%s: with %d sessions, %.0f%% met the SLOs", deployment.name, clients, 100 * summary.attainment
        )
        return summary

    start, stride = (estimate, 1) if estimate else (_estimate(question, deployment, sessions), 3)
    attainment = question.slos.attainment
    most, summary = best_of(most_sessions(run, start, PRECISION, stride, attainment), attainment)
    return SessionCapacity(deployment, most, summary, hits[most or min(hits)])


def rank(
    question: Question, topology: TopologyConfig, gpus: int, sessions: Sessions, cores: int
) -> list[SessionCapacity]:
    """The pools that were given, or else one layout for each shape of worker. The best comes first."""
    topologies = [topology]
    if not topology.count:
        topologies = [
            replace(topology.with_shapes(each, each), workers=gpus // each.ranks)
            for each in question.decode_shapes
            # Data-parallel ranks have no tiers, which are what sessions need most.
            if gpus // each.ranks > (topology.mode == "disaggregated")
            and (not each.data or len(question.decode_shapes) == 1)
        ]
    if not topologies:
        raise SetupError(f"{gpus} GPU(s) cannot be divided into those workers")
    deployments = [_with_host_memory(question, each) for each in topologies]
    with ProcessPoolExecutor(min(cores, len(deployments)), multiprocessing.get_context("spawn")) as pool:
        each_map = pool.map if len(deployments) > 1 else map
        found = list(each_map(capacity, repeat(question), deployments, repeat(sessions)))
    return sorted(found, key=lambda each: -each.sessions)


def as_text(found: list[SessionCapacity], lines: list[str]) -> str:
    rows = [
        [
            "layout",
            "sessions at once",
            "requests/s",
            "TTFT p90, ms",
            "cached",
            *(f"from {tier}" for tier in TIERS),
        ]
    ]
    for each in found:
        summary, shares = each.summary, (each.summary.cached_share, *each.hit_shares.values())
        ttft = f"{summary.ttft_ms.p90:,.0f}" if summary.ttft_ms else ""
        figures = [
            f"{each.sessions:,}",
            f"{summary.requests_per_s:.3g}",
            ttft,
            *(f"{share:.0%}" for share in shares),
        ]
        rows.append([each.deployment.name, *figures])
    best, config = found[0], found[0].deployment.engine_config
    disk = f"{config.disk_gib:g} GiB of disk" if config.kv_disk_path else "no disk (see --kv-disk-path)"
    answer = (
        f"Simulated: {best.deployment.name} serves {best.sessions:,} sessions at once within the SLOs. "
        f"Each worker has {config.kv_offload_gib or 0:g} GiB of host memory for KV, and {disk}."
    )
    return "\n".join([*lines, "", table(rows), "", answer])


def as_json(found: list[SessionCapacity], lines: list[str]) -> dict[str, Any]:
    layouts = [
        {"layout": each.deployment.name, "sessions": each.sessions, "hit_shares": each.hit_shares}
        | each.summary.as_json()
        for each in found
    ]
    return {"format": JSON_FORMAT, "simulated": True, "notes": lines, "layouts": layouts}


def _with_host_memory(question: Question, topology: TopologyConfig) -> Deployment:
    config, shape = question.engine_config, topology.parallel("decode")
    if config.kv_offload_gib is None and question.profiles[shape].gpu_bytes:
        config = replace(config, kv_offload_gib=HOST_GIB_PER_GPU * shape.ranks)
    return Deployment(topology, config, question.early_refusal)


def _estimate(question: Question, deployment: Deployment, sessions: Sessions) -> float:
    """By Little's law, if every turn finds the one before it cached; with no tier, what fits the pools."""
    prices, pauses_s, work_s = question.profile_of(deployment).prices, [], []
    for before, turn in (pair for each in sessions.sessions for pair in pairwise(each.turns)):
        length = turn.input_tokens
        new = max(1, length - before.input_tokens) if length >= before.input_tokens else length // 2 + 1
        pauses_s.append(turn.arrival_s)
        work_s.append(
            prices.step_s(1, new, length, new * length) + turn.output_tokens * length * prices.context_s
        )
    config, profile = deployment.engine_config, question.profile_of(deployment)
    each = _USUAL_LOAD * (1 + fmean(pauses_s) / fmean(work_s)) if work_s else 1
    if not (config.kv_offload_gib or config.kv_disk_path):
        each = min(
            each, (config.max_batch_total_tokens or profile.kv_tokens) / question.workload.mean_tokens[0]
        )
    return each * (deployment.topology.count or 1)
