"""ASGI middleware that checks the API key and the body's size, and cuts off clients that stall."""

import asyncio
import contextlib
import hashlib
import hmac
import logging
import os
from collections.abc import Callable
from functools import partial

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mstar.models import Refused
from mstar.server.errors import error_response

log = logging.getLogger("mstar.server")

OPEN_ROUTES = frozenset({"/health", "/health/groups", "/health/live", "/metrics", "/", "/docs"})
BODY_SILENCE_S = 60.0


class _NotReading(BaseException):
    """Not an `Exception`, whose handlers would try to answer this client."""


async def _send_in_time(send: Send, message: Message) -> None:
    try:
        async with asyncio.timeout(BODY_SILENCE_S):
            await send(message)
    except TimeoutError:
        log.warning("a client has read nothing of its reply for %g s, and is cut off", BODY_SILENCE_S)
        raise _NotReading from None


class RequestGuard:
    def __init__(self, app: ASGIApp, api_key: str | None, max_body_bytes: Callable[[], int]) -> None:
        self._app = app
        self._key_digest = None if api_key is None else hashlib.sha256(os.fsencode(api_key)).digest()
        self._max_body_bytes = max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        if scope["path"] not in OPEN_ROUTES and not self._is_allowed(headers.get("authorization", "")):
            refusal = Refused(
                "send the API key as Authorization: Bearer KEY", status=401, code="invalid_api_key"
            )
            return await error_response(refusal)(scope, receive, send)
        if int(headers.get("content-length", 0)) > self._max_body_bytes():
            return await error_response(self._too_large())(scope, receive, send)
        with contextlib.suppress(_NotReading):  # uvicorn then closes the connection
            await self._app(scope, self._bounded(receive), partial(_send_in_time, send))
        return None

    def _bounded(self, receive: Receive) -> Receive:
        """A chunked body declares no length, and any body may stop coming."""
        received, is_whole = 0, False

        async def bounded() -> Message:
            nonlocal received, is_whole
            try:  # after the body, the wait is for a hang-up and lasts as long as the request
                async with asyncio.timeout(None if is_whole else BODY_SILENCE_S):
                    message = await receive()
            except TimeoutError:
                raise Refused(f"no more of the body came for {BODY_SILENCE_S:g} s", status=408) from None
            received += len(message.get("body", b""))
            is_whole = not message.get("more_body")
            if received > self._max_body_bytes():
                raise self._too_large()
            return message

        return bounded

    def _is_allowed(self, authorization: str) -> bool:
        if self._key_digest is None:
            return True
        scheme, _, key = authorization.partition(" ")
        # Digests, so that the time taken does not tell even the key's length.
        is_right = hmac.compare_digest(
            hashlib.sha256(key.strip().encode("latin-1")).digest(), self._key_digest
        )
        return is_right and scheme.lower() == "bearer"

    def _too_large(self) -> Refused:
        message = f"the body is larger than {self._max_body_bytes()} bytes (limits.max_body_bytes)"
        return Refused(message, status=413, code="body_too_large")
