"""Makes a request's span, and a child for each phase, from the fields of its line in the log.

The spans are made when the request has ended, so tracing adds no work while it runs.
"""

import heapq
import time
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway.generation.use import ModelUse
from gateway.http.request_log import RequestRecord
from gateway.telemetry.otel_sdk import stop_provider
from gateway.telemetry.phases import Interval

_MIN_CHILD_SECONDS = 0.001  # a shorter phase is only an attribute
_MAX_CHILDREN = 64
_OPERATIONS = {  # by route
    "/v1/chat/completions": "chat",
    "/v1/messages": "chat",
    "/v1/responses": "chat",
    "/v1/completions": "text_completion",
    "/completion": "text_completion",
    "/infill": "text_completion",
    "/v1/embeddings": "embeddings",
    "/embedding": "embeddings",
}
_STANDARD_NAMES = {  # of the log's fields; any other is `slotpool.FIELD`
    "method": "http.request.method",
    "route": "http.route",
    "status": "http.response.status_code",
    "model": "gen_ai.request.model",
    "reply_id": "gen_ai.response.id",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "generated_tokens": "gen_ai.usage.output_tokens",
}


class RequestTracer:
    """Gives the spans of ended requests to OpenTelemetry's SDK."""

    def __init__(self, provider: TracerProvider) -> None:
        self._provider = provider
        self._tracer = provider.get_tracer("slotpool")
        self._propagator = TraceContextTextMapPropagator()

    def add_request(
        self,
        record: RequestRecord,
        use: ModelUse | None,
        fields: Mapping[str, Any],
        intervals: Sequence[Interval],
    ) -> str | None:
        """Make a request's spans. Return the trace's id, or None if the sampler drops them."""
        epoch = time.time_ns() - time.monotonic_ns()

        def unix_ns(moment: float) -> int:
            return epoch + round(moment * 1e9)

        span = self._tracer.start_span(
            _span_name(record, use),
            self._propagator.extract(record.trace_headers, Context()),
            SpanKind.SERVER,
            start_time=unix_ns(record.arrived_at),
        )
        if not span.is_recording():
            return None
        span.set_attributes(_attributes(record, use, fields))
        if record.status >= 500:  # by the conventions, a 4xx is not the server's error
            span.set_status(StatusCode.ERROR, fields.get("error"))

        parent = set_span_in_context(span)
        long_enough = [each for each in intervals if each.seconds >= _MIN_CHILD_SECONDS]
        for phase, start, end in heapq.nlargest(_MAX_CHILDREN, long_enough, attrgetter("seconds")):
            child = self._tracer.start_span(phase.label, parent, start_time=unix_ns(start))
            child.end(unix_ns(end))
        span.end(unix_ns(record.ended_at))
        return format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        stop_provider(self._provider)


def _span_name(record: RequestRecord, use: ModelUse | None) -> str:
    operation = _OPERATIONS.get(record.route)
    if operation is None:
        return f"{record.method} {record.route}" if record.method else record.route
    return f"{operation} {use.served.name}" if use else operation


def _attributes(
    record: RequestRecord, use: ModelUse | None, fields: Mapping[str, Any]
) -> dict[str, Any]:
    attributes = {
        _STANDARD_NAMES.get(name) or f"slotpool.{name}": value for name, value in fields.items()
    }
    if operation := _OPERATIONS.get(record.route):
        attributes["gen_ai.operation.name"] = operation
        attributes["gen_ai.provider.name"] = "slotpool"
    if use and use.choices and all(choice.job.result for choice in use.choices):
        attributes["gen_ai.response.finish_reasons"] = [each.finish_reason for each in use.choices]
    if record.status >= 500:
        attributes["error.type"] = str(record.status)
    return attributes
