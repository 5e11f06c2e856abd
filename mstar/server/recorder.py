"""The server's outermost layer: every request gets an id and a trail, and every reply is counted."""

import logging
import re
from collections.abc import Iterable

from fastapi import APIRouter, FastAPI
from prometheus_client import CollectorRegistry, Counter
from starlette.datastructures import Headers
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from mstar.scheduler.errors import CLIENT_CLOSED
from mstar.scheduler.metrics import WATCHED_STATUSES
from mstar.scheduler.trail import Outcome, Trail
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
    """Gives each request its `Trail`, as `scope["trail"]`."""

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
        trail = self._trail_of(scope)
        status: int | None = None

        async def send_recorded(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = [*message.get("headers", ()), (b"x-request-id", trail.request_id.encode())]
                message = {**message, "headers": headers}
            elif not message.get("more_body"):  # before the client has it, and looks for it in the metrics
                self._end(trail, status)
            await send(message)

        try:
            await self.app(scope, receive, send_recorded)
        except Exception:
            trail.outcome = Outcome(500)
            raise
        finally:
            self._end(trail, status)

    def record_malformed(self, scope: Scope | None) -> str:
        """For bytes that are not HTTP, in the body of `scope`'s request if any. Returns the reply's id."""
        trail = self._trail_of(scope) if scope else Trail(route=OTHER_ROUTE, method="OTHER")
        self._end(trail, 400)
        return trail.request_id

    def _trail_of(self, scope: Scope) -> Trail:
        trail: Trail = scope.get("trail") or self._begin(scope)
        scope["trail"] = trail
        return trail

    def _begin(self, scope: Scope) -> Trail:
        headers, method = Headers(scope=scope), scope["method"] if scope["method"] in METHODS else "OTHER"
        trail = Trail(
            route=self._route_of(path_within_root(scope["path"], self.app.state.root_path), method),
            method=method,
        )
        if SAFE_ID.fullmatch(given := headers.get("x-request-id", "")):
            trail.request_id = given
        if not _is_poll(trail):
            parent = {name: headers[name] for name in CONTEXT_HEADERS if name in headers}
            trail.span = self._tracer.start(f"{method} {trail.route}", parent, is_http=True)
        return trail

    def _route_of(self, path: str, method: str) -> str:
        """The router cannot tell, since the guard refuses requests before they get there."""
        matching = [route for route in self._routes if route.path_regex.match(path)]
        best = [route for route in matching if _takes(route, method)] or matching
        template = best[0].path_format if best else OTHER_ROUTE
        return LISTING_ROUTE if template == JOBS_ROUTE and method in ("GET", "HEAD") else template

    def _end(self, trail: Trail, sent_status: int | None) -> None:
        """A stream that fails or is left after its 200 counts as what it came to."""
        if trail.has_ended:
            return
        outcome = trail.outcome or Outcome(CLIENT_CLOSED, "cancelled")
        if sent_status and (sent_status >= 400 or not (trail.outcome or trail.number)):
            outcome = outcome if outcome.status == sent_status else Outcome(sent_status)
        self._replies.labels(trail.route, outcome.status).inc()
        is_routine = _is_poll(trail) and (outcome.status < 400 or trail.route in MONITORED_ROUTES)
        is_routine |= trail.method == "OTHER"  # as from a port scanner
        trail.end(outcome, logging.DEBUG if is_routine else logging.INFO)


def _takes(route: Route, method: str) -> bool:
    return method in (route.methods or ())


def _is_poll(trail: Trail) -> bool:
    return trail.method in ("GET", "HEAD") and trail.route in POLLED_ROUTES
