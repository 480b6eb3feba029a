"""OpenTelemetry traces. A request's spans are all made when it ends, so a token costs nothing more."""

import os
import time
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from twinpool import __version__
from twinpool.serving.admission import RequestContext

_TRACED_CHOICES = 8  # Of one request. More would hold up the event loop.
_EXPORT_TIMEOUT_S = 2.0  # A collector that is down delays the server's exit by so much.
_HTTP_PATH = "/v1/traces"


class Tracing:
    def __init__(self, endpoint: str, service_name: str | None, model: str) -> None:
        name = service_name or os.environ.get("OTEL_SERVICE_NAME") or "twinpool"
        resource = Resource.create({"service.name": name, "service.version": __version__})
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("twinpool")
        self._model = model

    def close(self) -> None:
        """Sends what is still queued. It blocks."""
        self._provider.shutdown()

    def record(self, call: RequestContext) -> None:
        assert call.ended_s
        epoch_ns = time.time_ns() - time.monotonic_ns()

        def ns(monotonic_s: float) -> int:
            return epoch_ns + round(1e9 * monotonic_s)

        attributes = {
            "gen_ai.request.id": call.id,
            "gen_ai.request.model": call.adapter or self._model,
            "gen_ai.response.id": call.reply_id,
            "gen_ai.usage.input_tokens": call.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": call.cached_tokens,
            "gen_ai.usage.output_tokens": call.completion_tokens,
            "http.response.status_code": call.status,
            "error.type": call.code,
            "twinpool.tenant": call.tenant.name or None,
            "twinpool.ttft_s": call.ttft_s,
            "twinpool.longest_itl_s": call.longest_itl_s,
        }
        root = self._tracer.start_span(
            call.route,
            TraceContextTextMapPropagator().extract(call.trace_headers),
            SpanKind.SERVER,
            {name: value for name, value in attributes.items() if value is not None},
            start_time=ns(call.arrived_s),
        )
        if call.status >= 500:
            root.set_status(StatusCode.ERROR, call.reason)
        for index, timeline in enumerate(call.timelines[:_TRACED_CHOICES] if root.is_recording() else ()):
            for stage in timeline.stages(call.ended_s):
                span = self._tracer.start_span(
                    stage.name,
                    set_span_in_context(root),
                    attributes={"twinpool.choice": index, "twinpool.worker": stage.worker_id},
                    start_time=ns(stage.start_s),
                )
                if stage.interrupted_by:
                    span.set_attribute("twinpool.interrupted_by", stage.interrupted_by)
                span.end(ns(stage.end_s))
        root.end(ns(call.ended_s))


def _exporter(endpoint: str) -> SpanExporter:
    """gRPC as in vLLM, unless the endpoint has a path or OpenTelemetry's variables ask for HTTP."""
    url = urlsplit(endpoint)
    protocol = os.environ.get(
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    )
    has_path = bool(url.path.strip("/"))
    if url.scheme != "grpc" and (has_path or protocol == "http/protobuf"):
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp

        return OverHttp(
            endpoint if has_path else endpoint.rstrip("/") + _HTTP_PATH, timeout=_EXPORT_TIMEOUT_S
        )
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc

    return OverGrpc(url.netloc, insecure=url.scheme != "https", timeout=_EXPORT_TIMEOUT_S)
