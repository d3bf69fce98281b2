"""Which variables switch traces on, and what a bad variable or a bad collector costs."""

import logging
import os
import subprocess
import sys

import pytest

from gateway.http.errors import ApiError
from gateway.http.request_log import RequestRecord
from gateway.telemetry.tracing import choose_exporter, open_tracer, trace_id_of
from tests.collector import Collector
from tests.server import eventually

ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
PARENT = "00f067aa0ba902b7"


@pytest.fixture
def collector(monkeypatch):
    with Collector() as collector:
        for name, value in collector.environment.items():
            monkeypatch.setenv(name, value)
        yield collector


def trace(tracer, id="id", status=200, error=None, **headers):
    record = RequestRecord(id, "POST", "/completion", trace_headers=headers)
    if error:
        record.keep_error(error)
    record.mark_ended(status)
    return tracer.add_request(record, None, record.fields("caller"), [])


@pytest.mark.parametrize(
    ("environment", "exporter"),
    [
        ({}, None),
        ({"OTEL_SERVICE_NAME": "llm", "OTEL_EXPORTER_OTLP_ENDPOINT": ""}, None),
        (ENDPOINT, "otlp"),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "https://127.0.0.1/v1/traces"}, "otlp"),
        ({"OTEL_TRACES_EXPORTER": " OTLP "}, "otlp"),
        ({"OTEL_TRACES_EXPORTER": "console"}, "console"),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, None),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "True"}, None),
    ],
)
def test_the_standard_variables_choose_the_exporter(environment, exporter):
    assert choose_exporter(environment) == exporter


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("OTEL_TRACES_EXPORTER", "jaeger", "OTEL_TRACES_EXPORTER is 'jaeger'"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "give http/protobuf"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "127.0.0.1:4318", "must start with http://"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1", "max_queue_size"),
    ],
)
def test_a_bad_variable_is_named_and_stops_only_the_traces(
    collector, monkeypatch, caplog, name, value, words
):
    monkeypatch.setenv(name, value)
    with open_tracer() as tracer:
        assert tracer is None
    assert words in caplog.text


def test_a_mistyped_header_is_reported_without_its_token(collector, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: Bearer my-token")
    with open_tracer():
        assert "my-token" not in caplog.text
        assert "OTEL_EXPORTER_OTLP_HEADERS is not name=value" in caplog.text


def test_without_the_variables_opentelemetry_is_not_imported():
    script = (
        "import sys, gateway.cli\n"
        "with gateway.cli.open_tracer():\n"
        "    sys.exit('opentelemetry' in sys.modules)"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    assert subprocess.run([sys.executable, "-c", script], env=env, check=False).returncode == 0


@pytest.mark.parametrize(
    ("header", "is_valid"),
    [
        (f"00-{TRACE}-{PARENT}-01", True),
        (f"01-{TRACE}-{PARENT}-01-more", True),
        (f"00-{TRACE}-{PARENT}-01-more", False),
        (f"ff-{TRACE}-{PARENT}-01", False),
        (f"00-{TRACE.upper()}-{PARENT}-01", False),
        (f"00-{TRACE}-{'0' * 16}-01", False),
        (f"00-{'0' * 32}-{PARENT}-01", False),
        ("\udcff", False),
        ("", False),
    ],
)
def test_the_log_and_the_sdk_agree_on_a_traceparent(collector, header, is_valid):
    assert trace_id_of(header) == (TRACE if is_valid else None)
    with open_tracer() as tracer:
        assert (trace(tracer, traceparent=header) == TRACE) == is_valid


def test_a_parent_that_is_not_sampled_gets_no_span(collector):
    with open_tracer() as tracer:
        assert trace(tracer, traceparent=f"00-{TRACE}-{PARENT}-00") is None


def test_a_servers_error_marks_the_span_of_the_service_that_the_operator_names(
    collector, monkeypatch
):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "llm")
    with open_tracer() as tracer:
        trace(tracer, status=503, error=ApiError(503, "no worker of \udcff"))
        span, _ = collector.trace_of("id")
    assert (span.error, span.attributes["error.type"]) == ("no worker of ?", "503")
    assert span.resource["service.name"] == "llm"


def test_a_collector_that_hangs_costs_the_oldest_spans_and_one_warning(
    collector, monkeypatch, caplog
):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "8")
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "8")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    collector.answering.clear()
    with open_tracer() as tracer:
        trace(tracer, "first")
        eventually(lambda: collector.bodies)
        for number in range(100):
            trace(tracer, str(number))
        collector.answering.set()
        collector.trace_of("99")
    ids = [span.attributes["slotpool.id"] for span in collector.spans]
    assert ids == ["first", *map(str, range(92, 100))]
    assert len([each for each in caplog.records if each.levelno >= logging.WARNING]) == 1
