"""Times one placement among 256 busy workers, with hashing the prompt and counting its load.

python -m benchmarks.placement
"""

import random
import statistics
import time

from cluster.protocol.worker_config import EngineConfig
from cluster.topology import TopologyConfig
from engine import collector
from engine.models.config import built_in_spec
from twinpool.bench.report import Slos
from twinpool.bench.workload import Item, Workload
from twinpool.planning.prices.gpus import GPUS
from twinpool.planning.profiles.hardware import estimate_profile
from twinpool.planning.simulation.deployment import Deployment
from twinpool.planning.simulation.simulator import Simulation

WORKERS, REQUESTS = 256, 4000


def measure(mode: str, tokens: int, rate_rps: float) -> str:
    """All prompts begin alike, and two share each conversation."""
    rng, blocks, times_s = random.Random(0), tokens // 512, []
    conversations = [(0, *range(blocks * each + 1, blocks * (each + 1))) for each in range(REQUESTS // 2)]
    items = [Item(at / rate_rps, tokens + 10, 200, rng.choice(conversations)) for at in range(REQUESTS)]
    profile = estimate_profile(built_in_spec("llama-3.1-8b"), GPUS["h100"])
    deployment = Deployment(TopologyConfig(mode, workers=WORKERS), EngineConfig(itl_slo_ms=25))
    simulation = Simulation(profile, deployment, Workload(items), Slos(1500, 25))
    router = simulation._router
    choose, submit = router.placer.choose, router.submit

    def timed_choose(request):
        times_s.append(-time.perf_counter())
        return choose(request)

    def timed_submit(*arguments):
        handle = submit(*arguments)
        times_s[-1] += time.perf_counter()
        return handle

    router.placer.choose, router.submit = timed_choose, timed_submit
    with collector.paused():
        simulation.run()
    cuts = statistics.quantiles(times_s[REQUESTS // 2 :], n=100)
    return f"{mode}, {tokens:,} tokens: median {1000 * cuts[49]:.2f} ms, p99 {1000 * cuts[98]:.2f} ms"


if __name__ == "__main__":
    for mode in ("auto", "colocated"):
        for tokens, rate_rps in ((2048, 1200), (12_288, 250)):
            print(measure(mode, tokens, rate_rps), flush=True)
