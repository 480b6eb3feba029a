"""The Prometheus metrics that are read from a snapshot of the cluster, at each scrape."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from cluster.protocol.messages import TIERS
from cluster.snapshot import ClusterSnapshot, Totals, WorkerSnapshot
from cluster.timeline import ResumeCause, Route


def cluster_metrics(snapshot: ClusterSnapshot) -> Iterator[Metric]:
    roles = sorted({worker.role for worker in snapshot.workers} | set(snapshot.totals.tokens))
    yield from _worker_gauges(snapshot.workers, roles)
    yield from _by_worker(snapshot.workers)
    yield from _role_counters(snapshot.totals, roles)
    yield from _router_counters(snapshot.totals)


def _worker_gauges(workers: list[WorkerSnapshot], roles: list[str]) -> Iterator[Metric]:
    def by_role(name: str, text: str, value: Callable[[WorkerSnapshot], int]) -> Metric:
        family = GaugeMetricFamily(f"twinpool_{name}", text, labels=["role"])
        for role in roles:
            family.add_metric([role], sum(value(worker) for worker in workers if worker.role == role))
        return family

    yield by_role("kv_blocks", "KV blocks in the workers' pools.", lambda worker: worker.kv_blocks_total)
    yield by_role(
        "kv_blocks_in_use",
        "KV blocks in use, not counting those that only the prefix cache keeps.",
        lambda worker: worker.status.kv_blocks_in_use,
    )
    yield by_role(
        "kv_host_blocks", "KV blocks kept in host memory.", lambda each: each.status.host_blocks_in_use
    )
    yield by_role("kv_disk_blocks", "KV blocks kept on disk.", lambda each: each.status.disk_blocks_in_use)
    yield by_role("sequences_running", "Admitted sequences.", lambda worker: worker.status.running)
    yield by_role("sequences_waiting", "Sequences queued on workers.", lambda worker: worker.status.waiting)
    family = GaugeMetricFamily("twinpool_workers", "Workers.", labels=["role", "state"])
    for labels, number in Counter((worker.role, worker.state) for worker in workers).items():
        family.add_metric(labels, number)
    yield family


def _by_worker(workers: list[WorkerSnapshot]) -> Iterator[Metric]:
    def family(
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        text: str,
        value: Callable[[WorkerSnapshot], float],
    ) -> Metric:
        metric = kind(f"twinpool_worker_{name}", text, labels=["worker"])
        for worker in workers:
            metric.add_metric([worker.id], value(worker))
        return metric

    gauge, counter = partial(family, GaugeMetricFamily), partial(family, CounterMetricFamily)
    yield gauge("ready", "1 if it takes requests.", lambda each: each.state == "ready")
    yield gauge("sequences_running", "Admitted sequences.", lambda each: each.status.running)
    yield gauge("sequences_waiting", "Queued sequences.", lambda each: each.status.waiting)
    yield gauge(
        "prefill_queue_seconds", "Predicted prefill work in its queue.", lambda each: each.queued_prefill_s
    )
    yield gauge(
        "kv_usage_ratio",
        "Of its KV pool, 0 to 1.",
        lambda each: each.status.kv_blocks_in_use / max(1, each.kv_blocks_total),
    )
    yield counter(
        "generated_tokens", "Tokens generated since it started.", lambda each: each.generated_tokens
    )
    yield counter(
        "preemptions", "Sequences preempted since it started.", lambda each: each.status.preemptions
    )


def _role_counters(totals: Totals, roles: list[str]) -> Iterator[Metric]:
    for name, text, counts in (
        ("generated_tokens", "Tokens generated.", totals.tokens),
        ("preemptions", "Sequences that were preempted.", totals.preemptions),
        ("worker_restarts", "Workers replaced.", totals.restarts),
    ):
        yield _counter(name, text, "role", {role: counts[role] for role in roles})


def _router_counters(totals: Totals) -> Iterator[Metric]:
    accepted = totals.accepted_draft_tokens
    drafts = {"right": accepted, "wrong": totals.draft_tokens - accepted}
    yield _counter("speculative_tokens", "Draft tokens, accepted (right) or not (wrong).", "outcome", drafts)
    hits = {tier: totals.hit_tokens[tier] for tier in TIERS}
    yield _counter("cache_hit_tokens", "Tokens that were not computed, by where their KV was.", "tier", hits)
    resumes = {cause: totals.resumes[cause] for cause in get_args(ResumeCause)}
    yield _counter("resumes", "Requests that were placed again.", "cause", resumes)
    transfers = {"completed": totals.transfers_completed, "failed": totals.transfers_failed}
    yield _counter("kv_transfers", "Hand-offs. One that failed cost a recompute.", "outcome", transfers)
    yield CounterMetricFamily("twinpool_kv_transfer_bytes", "KV that was handed off.", totals.transfer_bytes)
    routes = {route: totals.routes[route] for route in get_args(Route)}
    yield _counter("placements", "Requests placed, resumed ones included.", "route", routes)
    yield CounterMetricFamily(
        "twinpool_early_refusals", "Requests refused because they would miss the TTFT SLO.", totals.refusals
    )
    yield CounterMetricFamily("twinpool_role_changes", "Workers that changed pool.", totals.role_changes)
    yield CounterMetricFamily(
        "twinpool_encoded_tiles",
        "Images, or tiles of them, that the vision encoder read.",
        totals.encoded_tiles,
    )


def gateway_gauges(snapshot: ClusterSnapshot) -> Iterator[Metric]:
    """The gauges that Kubernetes inference gateways read, under vLLM's names."""
    live = [worker for worker in snapshot.workers if worker.ready]
    decode_pool = [worker for worker in live if worker.role != "prefill"] or live
    in_use = sum(worker.status.kv_blocks_in_use for worker in decode_pool)
    usage = in_use / max(1, sum(worker.kv_blocks_total for worker in decode_pool))
    running, waiting = snapshot.running_requests, snapshot.waiting_requests
    yield GaugeMetricFamily("vllm:num_requests_running", "Requests whose prefill has begun.", running)
    yield GaugeMetricFamily("vllm:num_requests_waiting", "Requests that are not running.", waiting)
    yield GaugeMetricFamily("vllm:kv_cache_usage_perc", "KV usage of the workers that decode, 0 to 1.", usage)
    if snapshot.adapter_slots:
        labels = {
            "max_lora": str(snapshot.adapter_slots),
            "running_lora_adapters": ",".join(snapshot.adapters),
            "waiting_lora_adapters": "",
        }
        family = GaugeMetricFamily(
            "vllm:lora_requests_info", "The adapters that are loaded.", labels=list(labels)
        )
        family.add_metric(list(labels.values()), time.time())  # A gateway reads the latest series.
        yield family


def _counter(name: str, text: str, label: str, values: dict[str, int]) -> Metric:
    family = CounterMetricFamily(f"twinpool_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
