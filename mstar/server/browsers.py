"""What keeps other sites' pages out of a server with no key, which a visitor's browser can reach for them."""

import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import Scope

from mstar.models import Refused
from mstar.server.settings import HttpSettings

READING_METHODS = ("GET", "HEAD", "OPTIONS")  # without CORS headers, a page cannot see their replies
NO_EMBEDDING = ((b"cross-origin-resource-policy", b"same-origin"), (b"x-frame-options", b"SAMEORIGIN"))


def refuse_foreign(scope: Scope, settings: HttpSettings) -> Refused | None:
    """For a request, or a websocket's handshake: that has no method, and CORS does not protect it."""
    if settings.api_key:  # which a browser never sends by itself
        return None
    headers = Headers(scope=scope)
    if not _is_our_host(host := headers.get("host", ""), settings):
        message = f"a server with no API key answers to the host {host!r} only if --allowed-hosts names it"
        return Refused(message, status=403, code="host_not_allowed")
    if scope.get("method") in READING_METHODS or _is_own_page_or_none(headers):
        return None
    if _is_allowed(origin := headers.get("origin", "null"), settings):
        return None
    message = f"a page of the origin {origin!r} may call this server only if --allowed-origins names it"
    return Refused(message, status=403, code="origin_not_allowed")


def embedding_headers(headers: Headers, settings: HttpSettings) -> tuple[tuple[bytes, bytes], ...]:
    """For the reply. A <video> or a frame needs no CORS and sends no `Origin`, so the browser must refuse."""
    page = "/".join(headers.get("referer", "").split("/", 3)[:3])  # a page can withhold it, but not forge it
    return () if settings.api_key or _is_allowed(page, settings) else NO_EMBEDDING


def _is_our_host(host: str, settings: HttpSettings) -> bool:
    """A site can point a name of its own at this machine, and is then of the same origin as the server."""
    name = re.sub(r":[0-9]*$", "", host).lower().removesuffix(".")
    if not name or f".{name}".endswith(".localhost") or {name, "*"} & set(settings.allowed_hosts):
        return True
    try:
        ipaddress.ip_address(name.removeprefix("[").removesuffix("]"))
    except ValueError:
        return False
    return True


def _is_own_page_or_none(headers: Headers) -> bool:
    # The browser's own verdict holds behind a proxy that rewrites Host. It comes only to HTTPS and loopback.
    if site := headers.get("sec-fetch-site"):
        return site in ("same-origin", "none")
    origin, host = headers.get("origin"), headers.get("host", "").lower()
    return origin is None or origin.lower() in (f"http://{host}", f"https://{host}")


def _is_allowed(origin: str, settings: HttpSettings) -> bool:
    return origin in settings.allowed_origins or "*" in settings.allowed_origins
