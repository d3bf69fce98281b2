"""An OTLP collector on loopback, which keeps the spans that it is sent."""

import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.server import eventually


@dataclass
class Span:
    name: str
    trace_id: str
    id: str
    parent_id: str
    milliseconds: float
    attributes: dict
    resource: dict
    error: str | None


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.bodies = []
        self.spans = []
        self.answering = threading.Event()  # while it is clear, the collector hangs
        self.answering.set()
        self.environment = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "OTEL_BSP_SCHEDULE_DELAY": "20",
        }
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """An exporter may have left before its answer."""

    def trace_of(self, request_id):
        """A request's span, and its children. They are sent before it."""
        [span] = eventually(
            lambda: [s for s in self.spans if s.attributes.get("slotpool.id") == request_id]
        )
        return span, [child for child in self.spans if child.parent_id == span.id]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.path == "/v1/traces"
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies.append(body)
        self.server.answering.wait()
        self.server.spans += list(_read_spans(body))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def _read_spans(body):
    for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
        for scope in batch.scope_spans:
            for span in scope.spans:
                failed = span.status.code == span.status.STATUS_CODE_ERROR
                yield Span(
                    span.name,
                    span.trace_id.hex(),
                    span.span_id.hex(),
                    span.parent_span_id.hex(),
                    (span.end_time_unix_nano - span.start_time_unix_nano) / 1e6,
                    _read_attributes(span),
                    _read_attributes(batch.resource),
                    span.status.message if failed else None,
                )


def _read_attributes(owner):
    return {attribute.key: _read_value(attribute.value) for attribute in owner.attributes}


def _read_value(value):
    if value.HasField("array_value"):
        return [_read_value(each) for each in value.array_value.values]
    return getattr(value, value.WhichOneof("value"))
