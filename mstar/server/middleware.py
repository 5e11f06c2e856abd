"""ASGI middleware that checks the API key and the body's size before anything is read."""

import hashlib
import hmac
import os
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from mstar.config import Limits
from mstar.models import Refused
from mstar.scheduler.errors import Unserved
from mstar.server.body import Body, too_large
from mstar.server.budget import BodyBudget
from mstar.server.errors import error_response
from mstar.server.health import PROBES

MONITORED_ROUTES = frozenset({*PROBES, "/metrics"})
OPEN_ROUTES = MONITORED_ROUTES | {"", "/", "/docs"}


class RequestGuard:
    """Gives each request its `Body`, as `scope["body"]`."""

    def __init__(
        self,
        app: ASGIApp,
        api_key: str | None,
        limits: Callable[[], Limits],
        budget: BodyBudget,
        is_crowded: Callable[[], bool],
    ) -> None:
        self._app = app
        self._key_digest = None if api_key is None else hashlib.sha256(os.fsencode(api_key)).digest()
        self._limits, self._budget, self._is_crowded = limits, budget, is_crowded

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # A proxy may or may not have stripped the prefix. With it, redirects lead back through the proxy.
        prefix, path = scope.get("root_path", ""), scope["path"]
        route = path.removeprefix(prefix) if f"{path}/".startswith(f"{prefix}/") else path
        headers = Headers(scope=scope)
        declared, limit = int(headers.get("content-length", 0)), self._limits().max_body_bytes
        if refusal := self._refusal(route, headers) or (too_large(limit) if declared > limit else None):
            return await error_response(refusal)(scope, receive, send)
        scope["path"], scope["body"] = prefix + route, Body(receive, declared, limit, self._budget)
        try:
            return await self._app(scope, receive, send)
        finally:
            scope["body"].release()

    def _refusal(self, route: str, headers: Headers) -> Refused | None:
        if "access-control-request-method" in headers:  # with --allowed-origins, it has been answered
            return Refused(
                "pages of other origins may call this server only with --allowed-origins", status=403
            )
        if route not in OPEN_ROUTES and not self._is_allowed(headers.get("authorization", "")):
            return Refused(
                "send the API key as Authorization: Bearer KEY", status=401, code="invalid_api_key"
            )
        if route not in MONITORED_ROUTES and self._is_crowded():
            message = "the server has as many requests under way as it has connections for"
            return Unserved(message, 429, "server_busy", retry=True)
        return None

    def _is_allowed(self, authorization: str) -> bool:
        if self._key_digest is None:
            return True
        scheme, _, key = authorization.partition(" ")
        # Digests, so that the time taken does not tell even the key's length.
        is_right = hmac.compare_digest(
            hashlib.sha256(key.strip().encode("latin-1")).digest(), self._key_digest
        )
        return is_right and scheme.lower() == "bearer"
