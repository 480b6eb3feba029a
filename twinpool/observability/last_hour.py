"""An hour of the cluster's state, sampled for the dashboard's charts."""

import asyncio
import time
from collections import Counter, deque
from typing import Any

from cluster.cluster import Cluster
from twinpool.observability.history import WINDOW_S, History
from twinpool.observability.metrics import Metrics

HOUR_S = 3600.0


class LastHour:
    def __init__(self, cluster: Cluster, history: History, metrics: Metrics) -> None:
        self._cluster, self._history, self._metrics = cluster, history, metrics
        self._samples: deque[tuple[float, dict[str, Any]]] = deque(maxlen=round(HOUR_S / WINDOW_S))
        self._counted: Counter[str] = Counter()

    async def sample_forever(self) -> None:
        while True:
            await asyncio.sleep(WINDOW_S)
            self._sample()

    def describe(self) -> dict[str, Any]:
        now_s = time.monotonic()
        return {
            "every_s": WINDOW_S,
            "samples": [{"seconds_ago": round(now_s - at_s, 1), **sample} for at_s, sample in self._samples],
            "deaths": [
                {"seconds_ago": round(now_s - each.at_s, 1), "worker": each.worker_id, "reason": each.reason}
                for each in reversed(self._cluster.snapshot().deaths)
                if each.at_s > now_s - HOUR_S
            ],
        }

    def _sample(self) -> None:
        """Counts are of the time since the sample before."""
        snapshot, times = self._cluster.snapshot(), self._history.recent_times()
        counted = Counter(
            generated_tokens=snapshot.totals.tokens.total(),
            prompt_tokens=self._metrics.prompt_tokens,
            cached_tokens=self._metrics.cached_tokens,
            **self._history.failures,
        )
        sample = {name: total - self._counted[name] for name, total in counted.items()} | {
            "ttft_ms": times["ttft_ms"],
            "longest_gap_ms": times["longest_gap_ms"],
            "running": snapshot.running_requests,
            "waiting": snapshot.waiting_requests,
        }
        self._counted = counted
        self._samples.append((snapshot.taken_s, sample))
