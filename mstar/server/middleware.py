"""ASGI middleware that checks who is asking and the body's size before anything is read."""

import hashlib
import hmac
import os
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mstar.config import Limits
from mstar.refusal import Refused
from mstar.server.body import Body, too_large
from mstar.server.browsers import embedding_headers, refuse_foreign
from mstar.server.budget import BodyBudget
from mstar.server.errors import refusal_response
from mstar.server.health import PROBES
from mstar.server.settings import HttpSettings

MONITORED_ROUTES = frozenset({*PROBES, "/metrics"})
OPEN_ROUTES = MONITORED_ROUTES | {"", "/", "/docs", "/docs/swagger-ui-bundle.js", "/docs/swagger-ui.css"}


def path_within_root(path: str, root_path: str) -> str:
    """A proxy may or may not have stripped it."""
    return path.removeprefix(root_path) if f"{path}/".startswith(f"{root_path}/") else path


class RequestGuard:
    """Gives each request its `Body`, as `scope["body"]`."""

    def __init__(
        self,
        app: ASGIApp,
        settings: HttpSettings,
        limits: Callable[[], Limits],
        budget: BodyBudget,
        is_crowded: Callable[[], bool],
    ) -> None:
        self._app, self._settings, api_key = app, settings, settings.api_key
        self._key_digest = None if api_key is None else hashlib.sha256(os.fsencode(api_key)).digest()
        self._limits, self._budget, self._is_crowded = limits, budget, is_crowded

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        prefix = scope["root_path"] = (
            self._settings.root_path
        )  # in the path too, for redirects through a proxy
        route = path_within_root(scope["path"], prefix)
        headers = Headers(scope=scope)
        declared, limit = int(headers.get("content-length", 0)), self._limits().max_body_bytes
        if refusal := self._refusal(scope, route, headers) or (
            too_large(limit) if declared > limit else None
        ):
            return await refusal_response(scope, refusal)(scope, receive, send)
        scope["path"], scope["body"] = prefix + route, Body(receive, declared, limit, self._budget)

        async def send_private(message: Message) -> None:
            if message["type"] == "http.response.start":
                added = embedding_headers(headers, self._settings)
                message = {**message, "headers": [*message.get("headers", ()), *added]}
            await send(message)

        try:
            return await self._app(scope, receive, send_private)
        finally:
            scope["body"].release()

    def _refusal(self, scope: Scope, route: str, headers: Headers) -> Refused | None:
        if "access-control-request-method" in headers:  # with --allowed-origins, it has been answered
            return Refused(
                "pages of other origins may call this server only with --allowed-origins", status=403
            )
        is_http = scope["type"] == "http"  # a websocket at / is no page, and needs the key
        if not (is_http and route in MONITORED_ROUTES) and (foreign := refuse_foreign(scope, self._settings)):
            return foreign
        if not (is_http and route in OPEN_ROUTES) and not self._is_allowed(headers.get("authorization", "")):
            return Refused(
                "send the API key as Authorization: Bearer KEY", status=401, code="invalid_api_key"
            )
        if route not in MONITORED_ROUTES and self._is_crowded():
            message = "the server has as many requests under way as it has connections for"
            return Refused(message, status=429, code="server_busy", retry=True)
        return None

    def _is_allowed(self, authorization: str) -> bool:
        if self._key_digest is None:
            return True
        scheme, _, key = authorization.partition(" ")
        # Digests, so that the time taken does not tell even the key's length.
        is_right = hmac.compare_digest(
            hashlib.sha256(key.strip().encode("latin-1")).digest(), self._key_digest
        )
        return is_right and scheme.lower() in ("bearer", "api-key")  # the latter is OpenPI's
