"""The server's outermost layer: every request gets an id and a request log, and every reply is counted."""

import logging
import re
from collections.abc import Iterable

from fastapi import APIRouter, FastAPI
from prometheus_client import CollectorRegistry, Counter
from starlette.datastructures import Headers
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from mstar.refusal import CLIENT_CLOSED
from mstar.scheduler.metrics import WATCHED_STATUSES
from mstar.scheduler.request_log import Outcome, RequestLog
from mstar.server.middleware import MONITORED_ROUTES, path_within_root
from mstar.tracing import CONTEXT_HEADERS, Tracer

SAFE_ID = re.compile(r"""(?:(?!["'\\<>])[!-~]){1,200}""")
OTHER_ROUTE = "other"
METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
JOBS_ROUTE = "/v1/videos"
LISTING_ROUTE = "/v1/videos?list"  # counted apart, or its polls would hide the refusals of new jobs
POLLED_ROUTES = MONITORED_ROUTES | {"/status", LISTING_ROUTE, "/v1/videos/{video_id}"}
WATCHED_REPLIES = (*WATCHED_STATUSES, 429)  # accepted work never ends with a 429


class Recorder:
    """Gives each request its `RequestLog`, as `scope["request_log"]`."""

    def __init__(
        self,
        app: FastAPI,
        routers: Iterable[APIRouter],
        registry: CollectorRegistry,
        tracer: Tracer,
    ) -> None:
        self.app, self._tracer = app, tracer
        self._routes = [
            each for router in (*routers, app.router) for each in router.routes if isinstance(each, Route)
        ]
        self._replies = Counter(
            "mstar_http_requests", "Replies, refusals included.", ["route", "status"], registry=registry
        )
        for route in self._routes:
            for status in WATCHED_REPLIES if route.include_in_schema and _takes(route, "POST") else ():
                self._replies.labels(route.path_format, status)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":  # each of its messages is a request, and gets a log
            scope["request_log"] = RequestLog()
            return await self.app(scope, receive, send)
        request_log = self._request_log_of(scope)
        status: int | None = None

        async def send_recorded(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = [*message.get("headers", ()), (b"x-request-id", request_log.request_id.encode())]
                message = {**message, "headers": headers}
            elif not message.get("more_body"):  # before the client has it, and looks for it in the metrics
                self._end(request_log, status)
            await send(message)

        try:
            await self.app(scope, receive, send_recorded)
        except Exception:
            request_log.outcome = Outcome(500)
            raise
        finally:
            self._end(request_log, status)

    def record_malformed(self, scope: Scope | None) -> str:
        """For bytes that are not HTTP, in the body of `scope`'s request if any. Returns the reply's id."""
        request_log = self._request_log_of(scope) if scope else RequestLog(route=OTHER_ROUTE, method="OTHER")
        self._end(request_log, 400)
        return request_log.request_id

    def _request_log_of(self, scope: Scope) -> RequestLog:
        request_log: RequestLog = scope.get("request_log") or self._begin(scope)
        scope["request_log"] = request_log
        return request_log

    def _begin(self, scope: Scope) -> RequestLog:
        headers, method = Headers(scope=scope), scope["method"] if scope["method"] in METHODS else "OTHER"
        request_log = RequestLog(
            route=self._route_of(path_within_root(scope["path"], self.app.state.root_path), method),
            method=method,
        )
        if SAFE_ID.fullmatch(given := headers.get("x-request-id", "")):
            request_log.request_id = given
        if not _is_poll(request_log):
            parent = {name: headers[name] for name in CONTEXT_HEADERS if name in headers}
            request_log.span = self._tracer.start(f"{method} {request_log.route}", parent, is_http=True)
        return request_log

    def _route_of(self, path: str, method: str) -> str:
        """The router cannot tell, since the guard refuses requests before they get there."""
        matching = [route for route in self._routes if route.path_regex.match(path)]
        best = [route for route in matching if _takes(route, method)] or matching
        template = best[0].path_format if best else OTHER_ROUTE
        return LISTING_ROUTE if template == JOBS_ROUTE and method in ("GET", "HEAD") else template

    def _end(self, request_log: RequestLog, sent_status: int | None) -> None:
        """A stream that fails or is left after its 200 counts as what it came to."""
        if request_log.has_ended:
            return
        outcome = request_log.outcome or Outcome(CLIENT_CLOSED, "cancelled")
        if sent_status and (sent_status >= 400 or not (request_log.outcome or request_log.number)):
            outcome = outcome if outcome.status == sent_status else Outcome(sent_status)
        self._replies.labels(request_log.route, outcome.status).inc()
        is_routine = _is_poll(request_log) and (outcome.status < 400 or request_log.route in MONITORED_ROUTES)
        is_routine |= request_log.method == "OTHER"  # as from a port scanner
        request_log.end(outcome, logging.DEBUG if is_routine else logging.INFO)


def _takes(route: Route, method: str) -> bool:
    return method in (route.methods or ())


def _is_poll(request_log: RequestLog) -> bool:
    return request_log.method in ("GET", "HEAD") and request_log.route in POLLED_ROUTES
