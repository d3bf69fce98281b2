"""Switches traces on by the OTEL_* variables. Without them, OpenTelemetry is never imported."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gateway.telemetry.spans import RequestTracer

log = logging.getLogger("slotpool")

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_PROTOCOLS = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_EXPORTER = "OTEL_TRACES_EXPORTER"
# The version, the trace's id, the parent's id and the flags. A later version may have more.
_TRACEPARENT = re.compile(
    r"(?!ff)(?P<version>[0-9a-f]{2})-(?!0{32})(?P<trace>[0-9a-f]{32})"
    r"-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(?P<more>-.*)?"
)


def trace_id_of(traceparent: str) -> str | None:
    """Return the trace's id in a `traceparent` header, or None if the header is malformed."""
    found = _TRACEPARENT.fullmatch(traceparent)
    if not found or (found["more"] and found["version"] == "00"):
        return None
    return found["trace"]


def choose_exporter(environment: Mapping[str, str]) -> str | None:
    """Return "otlp", "console", or None for no traces. Raise ValueError for a bad variable."""
    if environment.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    endpoint_variable, endpoint = _first_set(environment, *_ENDPOINTS)
    _, exporter = _first_set(environment, _EXPORTER)
    if exporter == "none" or not (exporter or endpoint):
        return None
    if exporter == "console":
        return exporter
    if exporter not in ("", "otlp"):
        raise ValueError(f"{_EXPORTER} is {exporter!r}; give otlp, console or none")
    protocol_variable, protocol = _first_set(environment, *_PROTOCOLS)
    if protocol not in ("", "http/protobuf"):
        advice = "give http/protobuf, and the collector's HTTP port, which is usually 4318"
        raise ValueError(f"{protocol_variable} is {protocol!r}; {advice}")
    if endpoint and not endpoint.startswith(("http://", "https://")):
        raise ValueError(f"{endpoint_variable} must start with http:// or https://")
    return "otlp"


@contextmanager
def open_tracer() -> Iterator["RequestTracer | None"]:
    """Yield a tracer if the variables ask for one. A bad variable stops only the traces."""
    tracer = None
    try:
        if exporter := choose_exporter(os.environ):
            from gateway.telemetry.otel_sdk import start_provider
            from gateway.telemetry.spans import RequestTracer

            tracer = RequestTracer(start_provider(exporter))
            log.info("traces are on, with the %s exporter", exporter)
    except ValueError as error:
        log.error("traces are off: %s", error)
    try:
        yield tracer
    finally:
        if tracer:
            tracer.close()


def _first_set(environment: Mapping[str, str], *names: str) -> tuple[str, str]:
    """Return the first of these variables that is not empty, and its value in lower case."""
    for name in names:
        if value := environment.get(name, "").strip():
            return name, value.lower()
    return "", ""
