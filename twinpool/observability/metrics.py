"""A front end's own Prometheus metrics. No label holds anything that a client chose."""

import time
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from cluster.cluster import Cluster
from cluster.timeline import Timeline
from twinpool.serving.admission import RequestContext
from twinpool.serving.choices import Choice

_ITL_BUCKETS_S = (0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 15)
_LATENCY_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 40, 80, 160, 640)


class Metrics(Collector):
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.registry = registry = CollectorRegistry()
        # The library's histogram would cost more for each token than routing it does.
        self._itl_counts = [0] * (len(_ITL_BUCKETS_S) + 1)
        self._itl_sum_s = 0.0
        self.prompt_tokens = self.cached_tokens = 0

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"twinpool_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(name, text, labels, buckets=buckets, registry=registry)

        self._requests = counter(
            "requests", "Requests that have ended. 499 is a client that left.", "route", "status"
        )
        self._tenant_requests = counter("tenant_requests", "Requests that have ended.", "tenant", "status")
        self._tenant_tokens = counter(
            "tenant_tokens", "Tokens of the requests that have ended.", "tenant", "kind"
        )
        self._tenant_misses = counter("tenant_slo_misses", "Requests that missed an SLO.", "tenant")
        self._slo_requests = counter(
            "slo_requests", "Finished choices, and requests that were refused or failed."
        )
        met = counter("slo_met", "Finished choices that met the SLO.", "target")
        self._met = {slo: met.labels(slo) for slo in ("ttft", "itl", "both")}
        self._ttft = histogram("gen_ai_server_time_to_first_token_seconds", "TTFT.", _LATENCY_BUCKETS_S)
        self._tpot = histogram(
            "gen_ai_server_time_per_output_token_seconds", "A choice's mean ITL.", _ITL_BUCKETS_S
        )
        self._duration = histogram(
            "gen_ai_server_request_duration_seconds",
            "Duration of the requests that succeeded.",
            _LATENCY_BUCKETS_S,
        )
        text = "Queue and prefill make up TTFT. Transfer is what the second token waits for."
        stages = histogram("twinpool_stage_seconds", text, _LATENCY_BUCKETS_S, "stage")
        self._stages = [stages.labels(stage) for stage in ("queue", "prefill", "transfer")]
        ProcessCollector(registry=registry)
        registry.register(self)

    def token(self, call: RequestContext, choice: Choice, now_s: float) -> None:
        itl_s = now_s - choice.last_token_s
        choice.last_token_s = now_s
        if choice.tokens == 1:
            self._ttft.observe(now_s - call.arrived_s)
            return
        self._itl_counts[bisect_left(_ITL_BUCKETS_S, itl_s)] += 1
        self._itl_sum_s += itl_s
        if 1000 * itl_s > self._cluster.view.itl_slo_ms:
            choice.late_tokens += 1
        if itl_s > call.longest_itl_s:
            call.longest_itl_s = itl_s

    def choice_ended(self, call: RequestContext, choice: Choice, timeline: Timeline) -> None:
        first_s = timeline.first_token_s or call.arrived_s
        intervals = choice.tokens - 1
        marks = (call.arrived_s, timeline.started_s, first_s, timeline.received_s)
        for stage, start_s, end_s in zip(self._stages, marks, marks[1:], strict=False):
            if start_s and end_s:
                stage.observe(end_s - start_s)
        if intervals:
            self._tpot.observe((choice.last_token_s - first_s) / intervals)
        met_ttft = 1000 * (first_s - call.arrived_s) <= self._cluster.view.ttft_slo_ms
        met_itl = choice.late_tokens <= intervals // 100  # The SLO is for the 99th percentile.
        call.missed_slo |= not (met_ttft and met_itl)
        self._slo_requests.inc()
        for slo, met in (("ttft", met_ttft), ("itl", met_itl), ("both", met_ttft and met_itl)):
            if met:
                self._met[slo].inc()

    def call_ended(self, call: RequestContext) -> None:
        self._requests.labels(call.route, call.status).inc()
        if call.status == 429 or call.status >= 500:
            self._slo_requests.inc()
        if call.timelines:
            self.prompt_tokens += call.prompt_tokens
            self.cached_tokens += call.cached_tokens
            if call.status == 200:
                self._duration.observe(time.monotonic() - call.arrived_s)
        if call.tenant.name:
            self._count_for_tenant(call.tenant.name, call)

    def _count_for_tenant(self, name: str, call: RequestContext) -> None:
        self._tenant_requests.labels(name, call.status).inc()
        if call.timelines:
            self._tenant_misses.labels(name).inc(call.missed_slo)
            tokens = {
                "prompt": call.prompt_tokens,
                "cached": call.cached_tokens,
                "completion": call.completion_tokens,
            }
            for kind, count in tokens.items():
                self._tenant_tokens.labels(name, kind).inc(count)

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily(
            "twinpool_prompt_tokens", "Prompt tokens of the requests that have ended.", self.prompt_tokens
        )
        yield CounterMetricFamily(
            "twinpool_prefix_cache_hit_tokens",
            "Prompt tokens that the prefix cache supplied.",
            self.cached_tokens,
        )
        bounds = [*(str(float(bound)) for bound in _ITL_BUCKETS_S), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._itl_counts), strict=True))
        yield HistogramMetricFamily("twinpool_token_gap_seconds", "ITL.", buckets, self._itl_sum_s)
