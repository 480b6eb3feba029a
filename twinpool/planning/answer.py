"""What `twinpool plan` prints and writes."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from cluster.protocol.messages import Role
from cluster.topology import TopologyConfig
from twinpool.bench.report import JSON_FORMAT, table
from twinpool.planning.planner import PRECISION, Candidate
from twinpool.planning.profiles.hardware import GPUS_PER_NODE
from twinpool.planning.question import MAX_SIMULATED, Question
from twinpool.planning.simulation.deployment import limits_of
from twinpool.settings.written_files import write_yaml

FRONT_END_TOKENS_PER_S = 20_000  # What docs/performance.md shows one to carry.
_CHART_OWNS = ("host", "port", "grpc-port", "shutdown-grace-s", "launcher")
_POOLS: tuple[Role, ...] = ("prefill", "decode")
_COUNTS = ("workers", "min-workers", "max-workers", "prefill-workers", "decode-workers")


@dataclasses.dataclass(frozen=True)
class Answer:
    question: Question
    gpus: int
    candidates: list[Candidate]  # Best first.

    @property
    def notes(self) -> list[str]:
        question, best = self.question, self.candidates[0]
        notes, requests = list(question.workload.notes), len(question.workload.items)
        if refused := best.summary.errors.get("longer than the context"):
            notes.append(f"{refused / best.summary.requests:.1%} of requests are too long, and so misses")
        context = question.context_of(best.deployment)
        whole = question.profile_of(best.deployment).spec.context_length
        if context < whole and not question.engine_config.max_model_len:
            notes.append(
                f"the winner holds requests of only {context:,} tokens, of the model's "
                f"{whole:,}; --max-model-len rules out the workers that hold less than you need"
            )
        if best.goodput_rps != 0 and (copies := question.copies_at(best.rate_rps)) > 1:
            notes.append("the workload is repeated where a rate would finish it before queues could build")
            if copies * requests > MAX_SIMULATED:
                notes.append(
                    f"even {MAX_SIMULATED:,} requests make a short run at this rate, so it is optimistic"
                )
        if question.early_refusal:
            notes.append("every layout refuses early what would be late, and a refused request is a miss")
        if question.engine_config.speculative_tokens:
            notes.append(
                "speculation is not simulated, since a workload of lengths has no text to draft from"
            )
        profile = question.profile_of(best.deployment)
        if (question.engine_config.quantization != "none" or profile.spec.quantized) and not profile.measured:
            notes.append("products are priced at the 16-bit rate; `twinpool profile` measures narrower ones")
        if best.goodput_rps == 0:
            notes.append("no layout meets the SLOs at any rate; the figures are of a nearly idle cluster")
        tokens_per_s = best.rate_rps * question.workload.mean_tokens[1]
        if tokens_per_s > FRONT_END_TOKENS_PER_S:
            notes.append(
                f"{best.rate_rps:,.1f} requests a second are {tokens_per_s:,.0f} tokens, more than the "
                f"{FRONT_END_TOKENS_PER_S:,} that one front end is known to carry: divide the workers among "
                f"{math.ceil(tokens_per_s / FRONT_END_TOKENS_PER_S)} releases behind one Service"
            )
        return notes

    def as_json(self) -> dict[str, Any]:
        profile = self.question.profile_of(self.candidates[0].deployment)
        return {
            "format": JSON_FORMAT,
            "simulated": True,
            "costs": {"measured": profile.measured, "basis": profile.basis},
            "workload": self.question.workload.describe(),
            "gpus": self.gpus,
            "notes": self.notes,
            "candidates": [
                {
                    "mode": (topology := each.deployment.topology).mode,
                    "workers": topology.count,
                    "gpus": each.deployment.gpus,
                    "prefill_workers": topology.prefill_workers or 0,
                    "decode_workers": topology.decode_workers or 0,
                    **_pool_shapes(topology),
                    "max_num_batched_tokens": self._budget(each),
                    "max_model_len": self.question.context_of(each.deployment),
                    "goodput_rps": each.goodput_rps,
                    "rate_rps": each.rate_rps,
                    **each.summary.as_json(),
                }
                for each in self.candidates
            ],
        }

    def text(self) -> str:
        return "\n".join([*self.premises(), "", table(self.rows()), "", *self.note_lines()])

    def rows(self) -> list[list[str]]:
        searched = self.candidates[0].goodput_rps is not None
        rows = [
            [
                "layout",
                "budget",
                "goodput/s" if searched else "rate/s",
                "met",
                "TTFT p50/p90, ms",
                "ITL p50/p99, ms",
            ]
        ]
        for each in self.candidates:
            ttft, itl = each.summary.ttft_ms, each.summary.itl_ms
            rate = each.goodput_rps if searched else each.rate_rps
            rows.append(
                [
                    each.deployment.name,
                    str(self._budget(each)),
                    f"{rate:,.3g}" if (rate or 0) < 100 else f"{rate:,.0f}",
                    f"{each.summary.attainment:.1%}",
                    f"{ttft.p50:,.0f} / {ttft.p90:,.0f}" if ttft else "-",
                    f"{itl.p50:,.1f} / {itl.p99:,.1f}" if itl else "-",
                ]
            )
        return rows

    def premises(self) -> list[str]:
        slos = self.question.slos
        return [
            f"Simulated, with costs from {self.question.profile_of(self.candidates[0].deployment).basis}.",
            f"Workload: {self.question.workload.describe()}.",
            f"SLOs: {slos.ttft_slo_ms:g} ms TTFT, {slos.itl_slo_ms:g} ms ITL.",
        ]

    def note_lines(self) -> list[str]:
        notes = self.notes
        if self.candidates[0].goodput_rps is not None:
            notes.append(f"goodput is found to within {PRECISION:.0%}, so closer layouts are tied")
        return [f"Note: {note}." for note in notes]

    def write(self, config: Path, values: Path, given: dict[str, Any]) -> None:
        """Writes the best layout as a config file and as chart values, on top of the `given` settings."""
        best = self.candidates[0]
        profile = self.question.profile_of(best.deployment)
        topology, budget = best.deployment.topology, best.deployment.engine_config.max_num_batched_tokens
        pools = {"prefill": topology.prefill_workers, "decode": topology.decode_workers}
        settings = {
            name: value
            for name, value in given.items()
            if name not in _COUNTS and not name.endswith("parallel-size")
        } | {
            "mode": topology.mode,
            "early-refusal": best.deployment.early_refusal,
        }
        settings |= {"max-num-batched-tokens": budget} if budget else {}
        settings |= _shape_settings(topology)
        counts = {f"{role}-workers": size for role, size in pools.items() if size} or {
            "workers": topology.count or 1
        }
        remark = (
            f"{best.deployment.name}: {best.summary.attainment:.0%} of requests meet the SLOs at "
            f"{best.rate_rps:.4g} a second. Simulated, with costs from {profile.basis}."
        )
        write_yaml(config, "plan", remark, settings | counts)

        def pod(gpus: int) -> dict[str, Any]:
            return {"cpus": 8 * gpus, "memory": f"{48 * gpus}Gi", "gpus": gpus} if profile.gpu_bytes else {}

        chart: dict[str, Any] = {
            "settings": {name: value for name, value in settings.items() if name not in _CHART_OWNS}
        }
        if topology.count == 1 and best.deployment.gpus <= GPUS_PER_NODE:
            chart |= {"topology": "single-node", "frontEnd": pod(best.deployment.gpus)}
        else:  # With no prefill group auto starts colocated, and colocated workers take no notice of roles.
            sizes = (topology.prefill_workers or 0, topology.decode_workers or topology.count or 1)
            groups = {
                role: {
                    "replicas": size * topology.parallel(role).pipeline,
                    **pod(topology.parallel(role).tensor),
                }
                for role, size in zip(_POOLS, sizes, strict=True)
            }
            chart |= {"topology": "cluster", "workerGroups": groups}
        write_yaml(values, "plan", remark, chart)

    def _budget(self, candidate: Candidate) -> int:
        deployment = candidate.deployment
        role: Role = "prefill" if deployment.topology.mode == "disaggregated" else "colocated"
        limits, _ = limits_of(self.question.profile_of(deployment, role), deployment.engine_config, role)
        return limits.step.max_num_batched_tokens


def _pool_shapes(topology: TopologyConfig) -> dict[str, int]:
    return {
        f"{role}_{kind}_parallel_size": size
        for role in _POOLS
        for kind, size in dataclasses.asdict(topology.parallel(role)).items()
    }


def _shape_settings(topology: TopologyConfig) -> dict[str, int]:
    """The fewest settings that give these parallel sizes."""
    sizes = {
        name if topology.shapes_differ else name.split("_", 1)[1]: size
        for name, size in _pool_shapes(topology).items()
    }
    return {name.replace("_", "-"): size for name, size in sizes.items() if size > 1}
