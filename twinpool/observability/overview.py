"""What the monitoring routes show: the cluster, and the requests of all front ends together."""

import time
from collections import Counter
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import Metric

from cluster.cluster import Cluster
from cluster.errors import UnservedError
from cluster.snapshot import ClusterSnapshot
from twinpool.errors import RequestError, unserved
from twinpool.observability.cluster_json import cluster_json
from twinpool.observability.cluster_metrics import cluster_metrics, gateway_gauges
from twinpool.observability.explanation import explanation, summary
from twinpool.observability.history import KEPT_CHOICES, History, Kind, recent_json
from twinpool.observability.last_hour import LastHour
from twinpool.observability.metrics import Metrics
from twinpool.serving.peers import Peers

LISTED_REQUESTS = 50


class Overview:
    """A `viewer` is the name of the tenant whose requests may be seen, or None for an admin."""

    def __init__(self, cluster: Cluster, peers: Peers, history: History, metrics: Metrics) -> None:
        self._cluster, self._history, self._metrics = cluster, history, metrics
        self.last_hour = LastHour(cluster, peers, history, metrics)
        self._all_recent, self._all_latest = peers.on_all(self._recent), peers.on_all(self._latest)
        self._all_found, self._all_metrics = peers.on_all(self._find), peers.on_all(self._own_metrics)

    async def describe(self) -> dict[str, Any]:
        snapshot, recent, view = await self._snapshot(), await self._all_recent(), self._cluster.view
        failures = Counter[str]()
        for each in recent:
            failures.update(each["failures"])
        return {
            **cluster_json(snapshot),
            "front_ends": [{"pid": each.pid, "node": each.node} for each in view.front_ends],
            "adapters": list(view.adapters),
            "targets": {"ttft_slo_ms": view.ttft_slo_ms, "itl_slo_ms": view.itl_slo_ms},
            "recent": recent_json([each["latencies"] for each in recent]),
            "failures": dict(failures),
        }

    async def hour(self) -> dict[str, Any]:
        return await self.last_hour.describe(await self._snapshot())

    async def latest(self, kind: Kind, viewer: str | None) -> list[dict[str, Any]]:
        lists = await self._all_latest(kind, viewer)
        if len(lists) == 1:
            return list(lists[0])
        calls = sorted((call for each in lists for call in each), key=lambda call: call["seconds_ago"])
        if kind == "slow":
            calls.sort(key=lambda call: call["status"] is not None)
        return calls[:LISTED_REQUESTS]

    async def explain(self, call_id: str, viewer: str | None) -> dict[str, Any]:
        found: list[dict[str, Any]] = list(filter(None, await self._all_found(call_id, viewer)))
        if not found:
            message = f"No request {call_id[:200]!r} is known; the last {KEPT_CHOICES} are kept."
            raise RequestError(message, code="request_not_found", status=404)
        return min(found, key=lambda each: each["seconds_ago"])

    async def metrics_text(self) -> bytes:
        """Of the front ends on this port. The cluster's are on one port alone, so that sums are right."""
        cluster, families = self._cluster, dict[str, Metric]()
        own_port = cluster.info.port_id
        for answer in await self._all_metrics(own_port):
            for name, text, kind, samples in answer:
                family = families.setdefault(name, Metric(name, text, kind))
                for sample in samples:
                    family.add_sample(*sample)
        metrics = list(families.values())
        try:
            snapshot = await cluster.snapshot()
        except UnservedError:
            pass  # It has not yet reached the controller. A liveness probe reads this page.
        else:
            if all(oldest.port_id == own_port for oldest in cluster.view.front_ends[:1]):
                metrics += cluster_metrics(snapshot)
            metrics += gateway_gauges(snapshot)
        return generate_latest(_Collected(metrics))

    async def _snapshot(self) -> ClusterSnapshot:
        try:
            return await self._cluster.snapshot()
        except UnservedError as error:
            raise unserved(error.why) from None

    def _recent(self) -> dict[str, Any]:
        return {"latencies": self._history.recent_latencies(), "failures": self._history.failures}

    def _latest(self, kind: Kind, viewer: str | None) -> list[dict[str, Any]]:
        calls = self._history.latest(kind, viewer, LISTED_REQUESTS, self._cluster.view.ttft_slo_ms)
        return [summary(call, time.monotonic()) for call in calls]

    def _find(self, call_id: str, viewer: str | None) -> dict[str, Any] | None:
        call, view = self._history.find(viewer, call_id), self._cluster.view
        return explanation(call, time.monotonic(), view.ttft_slo_ms, view.itl_slo_ms) if call else None

    def _own_metrics(self, port_id: str) -> list[Any]:
        info = self._cluster.info
        if port_id != info.port_id:
            return []
        label = {"front_end": info.label} if info.label else {}
        return [
            (
                each.name,
                each.documentation,
                each.type,
                [(one.name, one.labels | label, one.value) for one in each.samples],
            )
            for each in self._metrics.registry.collect()
        ]


class _Collected:
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics
