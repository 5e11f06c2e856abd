import logging
import socket
import subprocess
import sys
import time

import pytest

from mstar import tracing
from mstar.scheduler.request_log import Outcome, RequestLog, StepPlace
from test.support.collector import Collector
from test.support.server import environment, wait_until

SEND_ONE = """
from mstar.tracing import tracer_from_environment
with tracer_from_environment() as tracer:
    tracer.start("one", {"traceparent": "nonsense"}, is_http=True).end({}, "step_failed")
"""


def test_grpc_and_the_service_name_follow_the_standard_variables():
    with Collector("grpc") as collector:
        variables = collector.environment | {"OTEL_SERVICE_NAME": "ours", "OTEL_BSP_SCHEDULE_DELAY": "99000"}
        subprocess.run([sys.executable, "-c", SEND_ONE], env=environment(variables), check=True, timeout=60)
    (span,) = collector.spans
    assert (span.name, span.service, span.parent, span.error) == ("one", "ours", "", "step_failed")


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        ({}, ""),
        ({"OTEL_TRACES_EXPORTER": "console", "OTEL_SDK_DISABLED": "true"}, ""),
        ({"OTEL_TRACES_EXPORTER": "none", "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}, ""),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "OTEL_TRACES_EXPORTER is 'zipkin'"),
        ({"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "udp"}, "PROTOCOL is 'udp'"),
    ],
)
def test_tracing_that_is_off_or_misconfigured_records_nothing(variables, warning, monkeypatch, caplog):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with tracing.tracer_from_environment() as tracer:
        assert tracer.start("one", {}, is_http=True).trace_id is None
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


def test_without_the_extra_it_says_what_to_install(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with tracing.tracer_from_environment():
        assert "mstar[otel]" in caplog.text


def test_a_collector_that_never_answers_does_not_hold_up_the_exit(monkeypatch, caplog):
    monkeypatch.setattr(tracing, "LAST_EXPORT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with tracing.tracer_from_environment() as tracer:
            tracer.start("one", {}, is_http=True).end({})
    assert "has not taken the last spans" in caplog.text
    wait_until(lambda: "Failed to export" in caplog.text, "the exporter's thread to give up")


def test_the_line_of_text(caplog):
    request_log = RequestLog(
        "abc", "/generate", "POST", number=7, modality="video", began=time.monotonic() - 60
    )
    request_log.leave_queue(2.0)
    request_log.add_step(StepPlace("dit", "denoise", 1, (2, 3)), 50.0)
    request_log.add_step(StepPlace("vae_decoder", "decode", 0, (0,)), 8.0)
    with caplog.at_level(logging.INFO, "mstar.requests"):
        request_log.end(Outcome(200))
    assert caplog.messages[0].startswith("request 7 (video): 200 after 6")
    assert caplog.messages[0].endswith(
        "request_id=abc route=/generate replica=1 restarts=0 queue_seconds=2.0 "
        "dit_seconds=50.0 vae_decoder_seconds=8.0"
    )
