"""`--mode auto` against the best fixed layouts, on simulated GPUs.

    python -m benchmarks.auto_mode TRACE MODEL:GPU:COUNT:TTFT_MS:ITL_MS... [--requests N]

MODEL is a built-in shape or a folder with a config.json. Every layout has the same placement, queue order and
early refusal. The fixed ones get their shapes, split and token budget in hindsight. `auto` gets the winner's
shapes, and the start that the planner's formula gives. Goodput is interpolated between two rates.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from cluster.protocol.worker_config import EngineConfig
from engine.models.config import built_in_spec, read_spec
from twinpool.bench.goodput import crossing
from twinpool.bench.report import ATTAINMENT, Slos
from twinpool.bench.traces.files import TraceFormat, read_trace
from twinpool.bench.workload import Workload
from twinpool.planning.layouts import Layouts
from twinpool.planning.prices.gpus import GPUS, GPUS_PER_NODE
from twinpool.planning.profiles.hardware import estimate_profile
from twinpool.planning.question import Question
from twinpool.planning.simulation.deployment import Deployment

LOWEST_FRACTION = 0.2  # Of the rough capacity. What fails there has no goodput to speak of.
BUDGETS = {"colocated": (512, 2048), "disaggregated": (2048, 8192)}
RIVALS = 3  # Shapes, or pairs of them, that each mode tries.


class Case:
    def __init__(self, workload: Workload, case: str) -> None:
        model, gpu, gpus, ttft_ms, itl_ms = case.split(":")
        spec = read_spec(Path(model)) if Path(model).is_dir() else built_in_spec(model)
        self.gpus, slos = int(gpus), Slos(float(ttft_ms), float(itl_ms))
        costs = partial(
            estimate_profile, spec, GPUS[gpu], "infiniband" if self.gpus > GPUS_PER_NODE else None
        )
        question = Question({}, workload, slos, EngineConfig(itl_slo_ms=slos.itl_slo_ms))
        self.question = question.with_shapes(spec, costs, None)
        self.layouts, self.attainment = Layouts(self.question), cache(self._attainment)
        self.title = f"{Path(model).name} | {gpus} {gpu.upper()} | {ttft_ms}/{itl_ms}"

    def capacity(self, layout: Deployment) -> float:
        return self.layouts.capacity(layout)[0]

    def _attainment(self, layout: Deployment, rate: float) -> float:
        layout = replace(layout, early_refusal=True)
        return self.question.simulate(layout, rate, self.capacity(layout), give_up=False).attainment

    def goodput(self, layout: Deployment, rate: float) -> float:
        def surplus(rate: float) -> float:
            return self.attainment(layout, rate) - ATTAINMENT

        return crossing(surplus, rate, LOWEST_FRACTION * self.capacity(layout), 10 * rate, slope=0.6)[0]

    def best(self, mode: str) -> tuple[float, Deployment | None]:
        """Finds the likeliest layout's goodput, and tries its rivals and neighbours at that rate."""
        promising = self.layouts.one_pool if mode == "colocated" else self.layouts.two_pools
        found = [replace(each, topology=replace(each.topology, mode=mode)) for each in promising(self.gpus)]
        if not (rivals := sorted(found, key=self.layouts.promise, reverse=True)[:RIVALS]):
            return 0.0, None
        rate = self.goodput(rivals[0], self.capacity(rivals[0])) or self.capacity(rivals[0]) / 2
        height = partial(self.attainment, rate=rate)
        best = max(rivals, key=height)
        best = climb(height, best, self.neighbours) if mode == "disaggregated" else best
        configs = (replace(best.engine_config, max_num_batched_tokens=each) for each in BUDGETS[mode])
        best = max(best, *(replace(best, engine_config=each) for each in configs), key=height)
        return self.goodput(best, rate), best

    def neighbours(self, layout: Deployment) -> list[Deployment]:
        """The splits with a decode worker more, and with one fewer."""
        topology = layout.topology
        prefill, decode = (topology.parallel(role).ranks for role in ("prefill", "decode"))
        splits = [
            ((self.gpus - each * decode) // prefill, each)
            for each in (topology.decode_workers + 1, topology.decode_workers - 1)
        ]
        return [
            replace(layout, topology=replace(topology, prefill_workers=split[0], decode_workers=split[1]))
            for split in splits
            if min(split) > 0
        ]

    def row(self) -> str:
        together, apart = self.best("colocated"), self.best("disaggregated")
        best, winner = max(together, apart, key=lambda each: each[0])
        if not best:
            return f"| {self.title} | 0 | 0 | 0 | | |"
        shapes = (winner.topology.parallel(role) for role in ("prefill", "decode"))
        auto = self.goodput(self.layouts.for_auto(self.gpus, *shapes), best)
        cells = [f"{goodput:.3g}: {layout.name}" if layout else "-" for goodput, layout in (together, apart)]
        gain = f"{apart[0] / together[0]:.2f}" if together[0] and apart[0] else "-"
        return f"| {self.title} | {' | '.join(cells)} | {gain} | {auto:.3g} | {auto / best:.2f} |"


def climb(height: Callable, at: Deployment, neighbours: Callable) -> Deployment:
    while (higher := max([at, *neighbours(at)], key=height)) != at:
        at = higher
    return at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--requests", type=int)
    options = parser.parse_args()
    workload = read_trace(options.trace, TraceFormat(None, None), None).with_ties_spread(0)
    print("| Model | GPUs | SLOs, ms | Colocated | Pools | Pools / colocated | Auto | Auto / best |")
    for case in options.cases:
        print(Case(workload.slice(0, options.requests), case).row(), flush=True)


if __name__ == "__main__":
    main()
