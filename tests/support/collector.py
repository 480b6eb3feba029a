"""An OTLP receiver, over gRPC and HTTP, made from OpenTelemetry's own protocol definitions."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.services, collector = [], set(), self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.path == "/v1/traces"
                body = self.rfile.read(int(self.headers["Content-Length"]))
                collector.Export(otlp.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.end_headers()

        self._grpc, self._http = grpc.server(ThreadPoolExecutor(1)), HTTPServer(("127.0.0.1", 0), Handler)
        otlp_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_port, self.http_port = self._grpc.add_insecure_port("127.0.0.1:0"), self._http.server_port
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()

    def Export(self, request, context):
        for resource in request.resource_spans:
            self.services.add(attributes(resource.resource)["service.name"])
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return otlp.ExportTraceServiceResponse()

    def trace(self, trace_id):
        return [span for span in self.spans if span.trace_id.hex() == trace_id]

    def close(self):
        self._grpc.stop(None)
        self._http.shutdown()
        self._http.server_close()
