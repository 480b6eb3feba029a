"""An hour of the cluster's state, sampled for the dashboard's charts."""

import asyncio
import time
from collections import Counter, deque
from contextlib import suppress
from typing import Any

from cluster.cluster import Cluster
from cluster.errors import UnservedError
from cluster.snapshot import ClusterSnapshot
from twinpool.observability.history import WINDOW_S, History, recent_json
from twinpool.observability.metrics import Metrics
from twinpool.serving.peers import Peers

HOUR_S = 3600.0


class LastHour:
    """Every front end samples the whole cluster, so the hour lasts as long as any of them does."""

    def __init__(self, cluster: Cluster, peers: Peers, history: History, metrics: Metrics) -> None:
        self._cluster, self._history, self._metrics = cluster, history, metrics
        self._samples: deque[tuple[float, dict[str, Any]]] = deque(maxlen=round(HOUR_S / WINDOW_S))
        self._counted: dict[str, dict[str, int]] = {}  # By the process that counts.
        self._all_counts, self._all_samples = peers.on_all(self._counts), peers.on_all(self._own_samples)

    async def sample_forever(self) -> None:
        while True:
            await asyncio.sleep(WINDOW_S)
            with suppress(UnservedError):
                self._sample(await self._cluster.snapshot(), await self._all_counts())

    async def describe(self, snapshot: ClusterSnapshot) -> dict[str, Any]:
        now_s = snapshot.taken_s
        return {
            "every_s": WINDOW_S,
            "samples": max(await self._all_samples(), key=len),
            "deaths": [
                {"seconds_ago": round(now_s - each.at_s, 1), "worker": each.worker_id, "reason": each.reason}
                for each in reversed(snapshot.deaths)
                if each.at_s > now_s - HOUR_S
            ],
        }

    def _own_samples(self) -> list[dict[str, Any]]:
        now_s = time.monotonic()
        return [{"seconds_ago": round(now_s - at_s, 1), **sample} for at_s, sample in self._samples]

    def _counts(self) -> dict[str, Any]:
        tokens = {"prompt_tokens": self._metrics.prompt_tokens, "cached_tokens": self._metrics.cached_tokens}
        return {
            "id": self._cluster.info.id,
            "counts": tokens | self._history.failures,
            "latencies": self._history.recent_latencies(),
        }

    def _sample(self, snapshot: ClusterSnapshot, front_ends: list[dict[str, Any]]) -> None:
        """Counts are of the time since the sample before."""
        counted = {each["id"]: each["counts"] for each in front_ends}
        counted[str(snapshot.epoch)] = {"generated_tokens": snapshot.totals.tokens.total()}
        counts = Counter[str]()
        for process, totals in counted.items():
            is_baseline = not self._samples and len(front_ends) > 1  # The others may be far older.
            counts.update(totals)
            counts.subtract(totals if is_baseline else self._counted.get(process, {}))
        self._counted |= counted
        times = recent_json([each["latencies"] for each in front_ends])
        sample = dict(counts) | {
            "ttft_ms": times["ttft_ms"],
            "longest_gap_ms": times["longest_gap_ms"],
            "running": snapshot.running_requests,
            "waiting": snapshot.waiting_requests,
        }
        self._samples.append((time.monotonic(), sample))
