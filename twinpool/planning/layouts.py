"""The layouts that are worth simulating, and a rough capacity for each.

A shape is how a worker's ranks divide the model.
"""

import math
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from cluster.protocol.messages import Role
from cluster.throughput import RequestTimes, Traffic
from cluster.topology import TopologyConfig
from engine.distributed.parallel import Parallel
from twinpool.planning.prices.gpus import GPUS_PER_NODE
from twinpool.planning.profiles.profile import Profile
from twinpool.planning.question import Question
from twinpool.planning.simulation.deployment import Deployment, limits_of

_MAX_SPLITS = 7
_MAX_SHAPES = 3  # Of colocated workers.
_MAX_PAIRS = 6  # Of a prefill shape and a decode shape, where there is a choice.


@dataclass(frozen=True)
class Work:
    """Roughly how much of a worker's time a request takes, in each role."""

    prefill_s: float
    decode_s: float
    colocated_s: float
    in_time: frozenset[Role]  # The roles in which it could meet the SLOs at all.

    @classmethod
    def on(cls, profile: Profile, question: Question) -> "Work":
        items, stages, slos = question.workload.items, profile.parallel.pipeline, question.slos
        limits, _ = limits_of(profile, question.engine_config, "decode")
        inputs, outputs = question.workload.mean_tokens
        lengths, context = np.array([each.input_tokens for each in items]), inputs + outputs / 2
        position = float(np.mean(lengths**2.0)) / 2 / inputs  # Of a prompt's mean token.

        def step_s(streams: float, tokens: float) -> float:
            sequences, read = streams + bool(tokens), streams * context
            return profile.prices.step_s(sequences, max(1, streams + tokens), read, read + tokens * position)

        most = max(1, min(limits.pool.max_num_seqs, profile.kv_tokens / context) / stages)
        times = RequestTimes.of(
            Traffic(inputs, outputs),
            step_s,
            most,
            limits.step.max_batch_prefill_tokens,
            limits.step.step_budget_s,
        )
        long, ttft_s = round(np.quantile(lengths, slos.attainment)), (slos.ttft_slo_ms or math.inf) / 1000
        streams_in_time = 1000 * step_s(1, 0) < limits.step.itl_slo_ms
        in_time: dict[Role, bool] = {
            "prefill": profile.step_s([(1, long, long, long**2 / 2)]) / stages < ttft_s,
            "decode": streams_in_time,
            "colocated": streams_in_time and long / times.chunked_tokens_per_s < ttft_s,
        }
        at_once = stages * profile.parallel.data_ranks
        roles = frozenset(role for role, is_in_time in in_time.items() if is_in_time)
        return cls(times.prefill_s / at_once, times.decode_s / at_once, times.colocated_s / at_once, roles)


class Layouts:
    def __init__(self, question: Question) -> None:
        self.question = question
        self._work = {shape: Work.on(profile, question) for shape, profile in question.profiles.items()}

    @property
    def gpu_s(self) -> float:
        """The fewest GPU-seconds that a request takes, in any shape."""
        prefill = min(self._work[shape].prefill_s * shape.ranks for shape in self.question.prefill_shapes)
        return prefill + min(
            self._work[shape].decode_s * shape.ranks for shape in self.question.decode_shapes
        )

    def capacity(self, deployment: Deployment) -> tuple[float, str]:
        """Roughly the request rate that saturates the deployment, and which pool is the bottleneck."""
        topology = deployment.topology
        prefill_shape, decode_shape = topology.parallel("prefill"), topology.parallel("decode")
        prefill_s, decode_s = self._work[prefill_shape].prefill_s, self._work[decode_shape].decode_s
        if topology.prefill_workers and topology.decode_workers:
            return min(
                (topology.prefill_workers / prefill_s, f"prefill {prefill_shape}"),
                (topology.decode_workers / decode_s, f"decode {decode_shape}"),
            )
        return (topology.workers or 1) / self._work[decode_shape].colocated_s, f"colocated {decode_shape}"

    def promise(self, deployment: Deployment) -> tuple[bool, float]:
        topology = deployment.topology
        roles: tuple[Role, ...] = ("prefill", "decode") if topology.prefill_workers else ("colocated",)
        in_time = all(role in self._work[topology.parallel(role)].in_time for role in roles)
        return in_time, self.capacity(deployment)[0]

    def for_auto(self, gpus: int, prefill_shape: Parallel, decode_shape: Parallel) -> Deployment:
        """Auto mode with these shapes. It starts in pools if they promise more, at their likeliest split."""
        starts = self._splits(gpus, prefill_shape, decode_shape)
        if prefill_shape == decode_shape:
            starts = starts if gpus > GPUS_PER_NODE else []  # On one node it always starts colocated.
            topology = TopologyConfig(workers=gpus // decode_shape.ranks).with_shapes(
                decode_shape, decode_shape
            )
            starts.append(Deployment(topology, self.question.engine_config))
        start = max(starts, key=self.promise)
        return replace(start, topology=replace(start.topology, mode="auto"))

    def one_pool(self, gpus: int) -> list[Deployment]:
        """For each of the most promising shapes."""
        question = self.question
        found = [
            Deployment(
                TopologyConfig(workers=gpus // shape.ranks).with_shapes(shape, shape), question.engine_config
            )
            for shape in question.decode_shapes
            if shape in question.prefill_shapes and shape.ranks <= gpus
        ]
        return sorted(found, key=self.promise, reverse=True)[:_MAX_SHAPES]

    def two_pools(self, gpus: int) -> list[Deployment]:
        """With a choice of shapes: each pair's most promising split, for the most promising pairs."""
        question = self.question
        pairs = [
            self._splits(gpus, *pair) for pair in product(question.prefill_shapes, question.decode_shapes)
        ]
        if len(pairs) == 1:
            return pairs[0]
        best_splits = [max(splits, key=self.capacity) for splits in pairs if splits]
        return sorted(best_splits, key=self.promise, reverse=True)[:_MAX_PAIRS]

    def of(self, gpus: int) -> list[Deployment]:
        question, found = self.question, list[Deployment]()
        shared = [] if question.prefill_workers or question.decode_workers else self.one_pool(gpus)
        for topology in (each.topology for each in shared):
            shape = topology.parallel("decode")
            if question.mode == "auto" and gpus >= 2 * shape.ranks:
                found.append(self.for_auto(gpus, shape, shape))
            if question.mode != "disaggregated":
                budgets = self._budgets(question.profiles[shape]) if len(shared) == 1 else []
                variants = [replace(question.engine_config, max_num_batched_tokens=each) for each in budgets]
                found += [
                    Deployment(replace(topology, mode="colocated"), each)
                    for each in variants or [question.engine_config]
                ]
        if question.mode != "colocated":
            found += self.two_pools(gpus)
        return [replace(each, early_refusal=question.early_refusal) for each in found]

    def _budgets(self, profile: Profile) -> list[int]:
        """The values of `max_num_batched_tokens` to try, unless the user has set one."""
        engine_config = self.question.engine_config
        if engine_config.max_num_batched_tokens or engine_config.max_batch_prefill_tokens:
            return []
        budgets = (512, 2048, 8192) if profile.gpu_bytes else (64, 256, 1024)
        # Budgets behave alike from the first that the ITL SLO would never let a step fill.
        fillable = profile.cost_model.tokens_within(0, (engine_config.itl_slo_ms or math.inf) / 1000)
        distinct = budgets[: 1 + sum(each < fillable for each in budgets)]
        return [each for each in distinct if each >= (engine_config.max_num_seqs or 0)]

    def _splits(self, gpus: int, prefill_shape: Parallel, decode_shape: Parallel) -> list[Deployment]:
        """Every split of the GPUs into pools. Of many, those near where the pools' work balances."""
        question, most = self.question, (gpus - decode_shape.ranks) // prefill_shape.ranks
        splits = list(range(1, most + 1))
        if question.prefill_workers or question.decode_workers:
            splits = [
                question.prefill_workers
                or (gpus - (question.decode_workers or 0) * decode_shape.ranks) // prefill_shape.ranks
            ]
        elif most > 2 * _MAX_SPLITS + 1:
            balance = (
                self._work[prefill_shape].prefill_s
                * prefill_shape.ranks
                / (self._work[decode_shape].decode_s * decode_shape.ranks)
            )
            odds = [balance * 1.4 ** (step - _MAX_SPLITS // 2) for step in range(_MAX_SPLITS)]
            splits = sorted(
                {min(most, max(1, round(gpus / prefill_shape.ranks * each / (1 + each)))) for each in odds}
            )
        shapes = TopologyConfig("disaggregated").with_shapes(prefill_shape, decode_shape)
        sizes = [
            (prefill, (gpus - prefill * prefill_shape.ranks) // decode_shape.ranks)
            for prefill in splits
            if 0 < prefill <= most
        ]
        return [
            Deployment(
                replace(shapes, prefill_workers=prefill, decode_workers=decode), question.engine_config
            )
            for prefill, decode in sizes
        ]
