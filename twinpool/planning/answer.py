"""What `twinpool plan` prints and writes."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from cluster.protocol.messages import Role
from cluster.topology import SHAPE, TopologyConfig
from twinpool.bench.report import JSON_FORMAT, table
from twinpool.planning.planner import PRECISION, Candidate
from twinpool.planning.prices.gpus import GPUS_PER_NODE
from twinpool.planning.question import MAX_SIMULATED, Question
from twinpool.planning.simulation.deployment import limits_of
from twinpool.settings.written_files import write_yaml

FRONT_END_TOKENS_PER_S = 20_000  # What docs/performance.md shows one to carry.
_CHART_OWNS = ("host", "port", "grpc-port", "shutdown-grace-s", "launcher")
_POOLS: tuple[Role, ...] = ("prefill", "decode")
_PRICE_KEYS = ("price_per_million_tokens", "price_per_million_output_tokens")
_COUNTS = ("workers", "min-workers", "max-workers", "prefill-workers", "decode-workers")


@dataclasses.dataclass(frozen=True)
class Answer:
    question: Question
    gpus: int
    candidates: list[Candidate]  # Best first.
    gpu_name: str = "GPU"
    wanted_rps: float | None = None  # The rate that the fewest GPUs were sought for.
    gpu_hour_price: float | None = None

    @property
    def sentence(self) -> str:
        best, share = self.candidates[0], f"{100 * self.question.slos.attainment:g}%"
        gpus, nodes = best.deployment.gpus, len(best.deployment.nodes)
        if best.goodput_rps == 0:
            return f"On {self.gpus} {self.gpu_name}, no layout meets the SLOs for {share} of requests."
        share = f"{best.summary.attainment:.1%}" if best.goodput_rps is None else share
        parts = [
            f"{gpus} {self.gpu_name} on {nodes} node{'s' * (nodes > 1)}, as {best.deployment.name}, "
            f"serve{'s' * (gpus == 1)} {_rate(best.goodput_rps or best.rate_rps)} "
            f"requests a second with {share} within the SLOs"
        ]
        if self.wanted_rps and best.goodput_rps:
            parts.append(
                f"which is {best.goodput_rps / self.wanted_rps:.2f} times the {self.wanted_rps:g} asked for"
            )
        if prices := self.prices(best):
            parts.append(f"at {prices[0]:.3g} for a million tokens, or {prices[1]:.3g} if only output counts")
        return ", ".join(parts) + f"{self._margin()}."

    def prices(self, candidate: Candidate) -> tuple[float, float] | None:
        """For a million tokens, and for a million of output. Only requests that are served count."""
        summary, (inputs, outputs) = candidate.summary, self.question.workload.mean_tokens
        rate_rps = self.wanted_rps or (
            candidate.rate_rps if candidate.goodput_rps is None else candidate.goodput_rps
        )
        served_rps = rate_rps * (1 - sum(summary.errors.values()) / summary.requests)
        if not (self.gpu_hour_price and served_rps):
            return None
        price = 1e6 * self.gpu_hour_price * candidate.deployment.gpus / 3600 / served_rps
        return price / (inputs + outputs), price / outputs

    def _margin(self) -> str:
        """Over the best layout with the other number of pools."""
        best = self.candidates[0]
        rival = next(
            (each for each in self.candidates if each.deployment.in_pools != best.deployment.in_pools), None
        )
        if not (rival and best.goodput_rps):
            return ""
        other = f"{'one pool' if best.deployment.in_pools else 'two pools'} ({rival.deployment.name})"
        if not rival.goodput_rps:
            return f"; nothing in {other} meets the SLOs"
        return f"; that is {best.goodput_rps / rival.goodput_rps:.2f} times the best in {other}"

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
        if question.engine_config.speculative_tokens or question.engine_config.speculative_model:
            notes.append(
                "speculation is not simulated, since a workload of lengths has no text to draft from"
            )
        profile = question.profile_of(best.deployment)
        if (question.engine_config.quantization != "none" or profile.spec.quantized) and not profile.measured:
            notes.append("Twinpool multiplies most narrow weights in 16 bits, so its prefill may be slower")
        if (model := profile.spec.transformers) and model.unbatched and not profile.measured:
            notes.append(f"{model.unbatched[0]} is priced as batched attention, and is far slower here")
        if best.goodput_rps == 0:
            notes.append("no layout meets the SLOs at any rate; the figures are of a nearly idle cluster")
        tokens_per_s = best.rate_rps * question.workload.mean_tokens[1]
        if tokens_per_s > FRONT_END_TOKENS_PER_S:
            notes.append(
                f"{best.rate_rps:,.1f} requests a second are {tokens_per_s:,.0f} tokens, more than the "
                f"{FRONT_END_TOKENS_PER_S:,} that one front end is known to carry: run "
                f"{math.ceil(tokens_per_s / FRONT_END_TOKENS_PER_S)} front ends"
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
            "answer": self.sentence,
            "attainment": self.question.slos.attainment,
            "notes": self.notes,
            "candidates": [
                {
                    "mode": (topology := each.deployment.topology).mode,
                    "workers": topology.count,
                    "gpus": each.deployment.gpus,
                    "nodes": len(each.deployment.nodes),
                    **dict(zip(_PRICE_KEYS, self.prices(each) or (None, None), strict=True)),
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
        return "\n".join(
            [*self.premises(), "", table(self.rows()), "", *self.note_lines(), "", self.sentence]
        )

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
                    _rate(rate or 0),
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
            notes.append(f"goodput is found to within {PRECISION:.0%}; of closer layouts the simplest wins")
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
            if name not in _COUNTS and not name.replace("-", "_").endswith(SHAPE)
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
            groups = {}
            for role, size in zip(_POOLS, sizes, strict=True):
                shape = topology.parallel(role)
                in_pod = (
                    math.gcd(shape.tensor, GPUS_PER_NODE) if shape.tensor > GPUS_PER_NODE else shape.tensor
                )
                groups[role] = {"replicas": size * shape.ranks // in_pod, **pod(in_pod)}
            chart |= {"topology": "cluster", "workerGroups": groups}
        write_yaml(values, "plan", remark, chart)

    def _budget(self, candidate: Candidate) -> int:
        deployment = candidate.deployment
        role: Role = "prefill" if deployment.topology.mode == "disaggregated" else "colocated"
        limits, _ = limits_of(self.question.profile_of(deployment, role), deployment.engine_config, role)
        return limits.step.max_num_batched_tokens


def _rate(rps: float) -> str:
    return f"{rps:,.3g}" if rps < 100 else f"{rps:,.0f}"


def _pool_shapes(topology: TopologyConfig) -> dict[str, int]:
    return {
        f"{role}_{name}": value
        for role in _POOLS
        for name, value in zip(SHAPE, dataclasses.astuple(topology.parallel(role)), strict=True)
    }


def _shape_settings(topology: TopologyConfig) -> dict[str, int]:
    """The fewest settings that give these shapes."""
    chosen = {
        name if topology.shapes_differ else name.split("_", 1)[1]: value
        for name, value in _pool_shapes(topology).items()
    }
    return {name.replace("_", "-"): value for name, value in chosen.items() if value is True or value > 1}
