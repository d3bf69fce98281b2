"""Starts and stops OpenTelemetry's SDK. The SDK reads most of the OTEL_* variables itself."""

import logging
import math
import threading
import time
from importlib.metadata import version

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

log = logging.getLogger("slotpool")

_QUIET_SECONDS = 60.0  # after one of the SDK's warnings has been logged
_FLUSH_SECONDS = 1.0  # the longest that the last spans may delay an exit


class _WarningRelay(logging.Handler):
    """Passes on one of the SDK's warnings a minute. A collector that is down causes many."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._logged_at = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("opentelemetry.trace"):  # it quotes a client's bad `tracestate`
            return
        if record.name == "opentelemetry.util.re":  # it quotes the header, which may hold a token
            log.warning("traces: a header in OTEL_EXPORTER_OTLP_HEADERS is not name=value")
            return
        now = time.monotonic()
        if now >= self._logged_at + _QUIET_SECONDS:
            self._logged_at = now
            log.warning("traces: %s", record.getMessage())


def start_provider(exporter_name: str) -> TracerProvider:
    """Return a provider whose thread exports spans from a queue, and drops those that overflow."""
    sdk_log = logging.getLogger("opentelemetry")
    sdk_log.handlers = [_WarningRelay()]
    sdk_log.propagate = False

    ours = Resource.create({"service.name": "slotpool", "service.version": version("slotpool")})
    resource = ours.merge(OTELResourceDetector().detect())  # the operator's values win
    exporter = ConsoleSpanExporter() if exporter_name == "console" else OTLPSpanExporter()
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def stop_provider(provider: TracerProvider) -> None:
    """Export the last spans. The SDK itself would wait half a minute for a slow collector."""
    stopping = threading.Thread(target=provider.shutdown, daemon=True)
    stopping.start()
    stopping.join(_FLUSH_SECONDS)
