"""The layouts that are worth simulating, and a rough capacity for each.

A shape is how a worker's ranks divide the model.
"""

import math
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from cluster.topology import TopologyConfig
from engine.distributed.parallel import Parallel
from twinpool.planning.profiles.profile import Profile
from twinpool.planning.question import Question
from twinpool.planning.simulation.deployment import Deployment, limits_of

_MAX_SPLITS = 7
_MAX_SHAPES = 3  # Of colocated workers.
_MAX_PAIRS = 6  # Of a prefill shape and a decode shape, where there is a choice.


@dataclass(frozen=True)
class Work:
    """Roughly how much of a prefill worker's time a request takes, and of a decode worker's."""

    prefill_s: float
    decode_s: float
    # On an idle worker: whether enough prompts would meet the TTFT SLO, and a stream the ITL SLO.
    meets_ttft: bool
    meets_itl: bool

    @classmethod
    def on(cls, profile: Profile, question: Question) -> "Work":
        items, stages = question.workload.items, profile.parallel.pipeline
        limits, _ = limits_of(profile, question.engine_config, "decode")
        inputs, outputs = question.workload.mean_tokens
        pairs = sum(each.input_tokens**2 for each in items) / 2 / len(items)
        chunk, context = limits.step.max_batch_prefill_tokens, round(inputs + outputs / 2)
        prefill_s = inputs / chunk * profile.prices.step_s(1, chunk, 0, 0) + profile.prices.pair_s * pairs

        def step_s(decodes: int) -> float:
            return profile.prices.step_s(decodes, decodes, decodes * context, decodes * context)

        most = max(1, min(limits.pool.max_num_seqs, profile.kv_tokens // context) // stages)
        decodes = max(
            (each for each in range(1, most + 1) if 1000 * step_s(each) < 0.9 * limits.step.itl_slo_ms),
            default=1,
        )
        decode_s, at_once = (
            max(outputs - 1, 0.1) * step_s(decodes) / decodes,
            stages * profile.parallel.data_ranks,
        )
        long = round(np.quantile([each.input_tokens for each in items], question.slos.attainment))
        alone_ms = 1000 * profile.step_s([(1, long, long, long**2 / 2)]) / stages
        return cls(
            prefill_s / at_once,
            decode_s / at_once,
            meets_ttft=alone_ms < (question.slos.ttft_slo_ms or math.inf),
            meets_itl=1000 * step_s(1) < limits.step.itl_slo_ms,
        )


class Layouts:
    def __init__(self, question: Question) -> None:
        self._question = question
        self._work = {shape: Work.on(profile, question) for shape, profile in question.profiles.items()}

    @property
    def gpu_s(self) -> float:
        """The fewest GPU-seconds that a request takes, in any shape."""
        prefill = min(self._work[shape].prefill_s * shape.ranks for shape in self._question.prefill_shapes)
        return prefill + min(
            self._work[shape].decode_s * shape.ranks for shape in self._question.decode_shapes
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
        return (topology.workers or 1) / (prefill_s + decode_s), f"colocated {decode_shape}"

    def promise(self, deployment: Deployment) -> tuple[bool, float]:
        prefill, decode = (self._work[deployment.topology.parallel(role)] for role in ("prefill", "decode"))
        return prefill.meets_ttft and decode.meets_itl, self.capacity(deployment)[0]

    def one_pool(self, gpus: int) -> list[Deployment]:
        """In auto mode, for each of the most promising shapes."""
        question = self._question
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
        question = self._question
        pairs = [
            self._splits(gpus, *pair) for pair in product(question.prefill_shapes, question.decode_shapes)
        ]
        if len(pairs) == 1:
            return pairs[0]
        best_splits = [max(splits, key=self.capacity) for splits in pairs if splits]
        return sorted(best_splits, key=self.promise, reverse=True)[:_MAX_PAIRS]

    def of(self, gpus: int) -> list[Deployment]:
        question, found = self._question, list[Deployment]()
        shared = [] if question.prefill_workers or question.decode_workers else self.one_pool(gpus)
        for topology in (each.topology for each in shared):
            shape = topology.parallel("decode")
            if question.mode == "auto" and gpus >= 2 * shape.ranks:
                found.append(Deployment(topology, question.engine_config))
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
        engine_config = self._question.engine_config
        if engine_config.max_num_batched_tokens or engine_config.max_batch_prefill_tokens:
            return []
        budgets = (512, 2048, 8192) if profile.gpu_bytes else (64, 256, 1024)
        # Budgets behave alike from the first that the ITL SLO would never let a step fill.
        fillable = profile.cost_model.tokens_within(0, (engine_config.itl_slo_ms or math.inf) / 1000)
        distinct = budgets[: 1 + sum(each < fillable for each in budgets)]
        return [each for each in distinct if each >= (engine_config.max_num_seqs or 0)]

    def _splits(self, gpus: int, prefill_shape: Parallel, decode_shape: Parallel) -> list[Deployment]:
        """Every split of the GPUs into pools. Of many, those near where the pools' work balances."""
        question, most = self._question, (gpus - decode_shape.ranks) // prefill_shape.ranks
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
