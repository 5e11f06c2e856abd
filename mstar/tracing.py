"""Traces. OpenTelemetry's SDK is imported only where the standard variables ask for them."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import wait
from typing import TYPE_CHECKING, Any

from mstar import __version__
from mstar.threads import start_daemon_thread

if TYPE_CHECKING:
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

log = logging.getLogger("mstar.tracing")

CONTEXT_HEADERS = ("traceparent", "tracestate")
LAST_EXPORT_S = 3.0

Attributes = Mapping[str, Any]


class Span:
    """One that records nothing."""

    trace_id: str | None = None

    def context(self) -> dict[str, str]:
        """The headers with which another span becomes its child."""
        return {}

    def add_child(
        self, name: str, began: float, ended: float, attributes: Attributes, error: str = ""
    ) -> None:
        """One that is over. Its times are by `time.time`."""

    def add_event(self, name: str, attributes: Attributes) -> None:
        pass

    def end(self, attributes: Attributes, error: str = "") -> None:
        pass


class Tracer:
    """One whose spans record nothing."""

    def start(self, name: str, parent: Mapping[str, str], *, is_http: bool, age_s: float = 0) -> Span:
        """`parent` has any of `CONTEXT_HEADERS`. If they are malformed, a new trace begins."""
        return Span()


@contextlib.contextmanager
def tracer_from_environment() -> Iterator[Tracer]:
    """Tracing that cannot be had is a warning, since a cluster may set these variables for every pod."""
    try:
        provider = _provider() if _is_wanted() else None
    except ImportError:
        log.warning("OTEL_* asks for traces, which need the extra: pip install 'mstar[otel]'")
        provider = None
    except (ValueError, OSError) as error:
        log.warning("no traces are sent, since an OTEL_* variable is wrong: %s", error)
        provider = None
    try:
        yield _SdkTracer(provider.get_tracer("mstar", __version__)) if provider else Tracer()
    finally:
        if provider and wait([start_daemon_thread(provider.shutdown)], LAST_EXPORT_S).not_done:
            log.warning("the collector has not taken the last spans after %g s", LAST_EXPORT_S)


def _setting(*names: str) -> str:
    return next(filter(None, (os.environ.get(f"OTEL_{name}", "").strip().lower() for name in names)), "")


def _is_wanted() -> bool:
    if _setting("SDK_DISABLED") == "true" or _setting("TRACES_EXPORTER") == "none":
        return False
    return bool(_setting("TRACES_EXPORTER", "EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT"))


def _provider() -> "TracerProvider":
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    ours = Resource.create({"service.name": "mstar", "service.version": __version__})
    # Not the global provider, or FastAPI would add a span of its own to every probe.
    provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
    for name in (_setting("TRACES_EXPORTER") or "otlp").split(","):
        provider.add_span_processor(BatchSpanProcessor(_exporter(name.strip())))
    return provider


def _exporter(name: str) -> "SpanExporter":
    if name == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter()
    if name != "otlp":
        raise ValueError(f"OTEL_TRACES_EXPORTER is {name!r}, and not otlp, console or none")
    protocol = _setting("EXPORTER_OTLP_TRACES_PROTOCOL", "EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol != "http/protobuf":
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}, and not http/protobuf or grpc")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


class _SdkTracer(Tracer):
    def __init__(self, tracer: "trace.Tracer") -> None:
        self._tracer = tracer

    def start(self, name: str, parent: Mapping[str, str], *, is_http: bool, age_s: float = 0) -> Span:
        from opentelemetry.trace import SpanKind
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        context = TraceContextTextMapPropagator().extract(parent)
        kind = SpanKind.SERVER if is_http else SpanKind.CONSUMER
        began = time.time_ns() - int(age_s * 1e9)
        return _SdkSpan(self._tracer, self._tracer.start_span(name, context, kind, start_time=began))


class _SdkSpan(Span):
    def __init__(self, tracer: "trace.Tracer", span: "trace.Span") -> None:
        from opentelemetry.trace import set_span_in_context

        self._tracer, self._span, self._context = tracer, span, set_span_in_context(span)
        self.trace_id = f"{span.get_span_context().trace_id:032x}"

    def context(self) -> dict[str, str]:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        headers: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(headers, self._context)
        return headers

    def add_child(
        self, name: str, began: float, ended: float, attributes: Attributes, error: str = ""
    ) -> None:
        if self._span.is_recording():
            child = self._tracer.start_span(name, self._context, start_time=int(began * 1e9))
            _end(child, ended, attributes, error)

    def add_event(self, name: str, attributes: Attributes) -> None:
        self._span.add_event(name, attributes)

    def end(self, attributes: Attributes, error: str = "") -> None:
        _end(self._span, time.time(), attributes, error)


def _end(span: "trace.Span", at: float, attributes: Attributes, error: str) -> None:
    from opentelemetry.trace import StatusCode

    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
    if error:
        span.set_status(StatusCode.ERROR, error)
    span.end(int(at * 1e9))
