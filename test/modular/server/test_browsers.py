"""Which pages and which names a server with no key lets in."""

import asyncio
from dataclasses import dataclass
from types import SimpleNamespace

import httpx
import pytest

from mstar.config import Limits
from mstar.server.app import follower_app
from mstar.server.browsers import refuse_foreign
from mstar.server.settings import HttpSettings

SITE, OTHER = "https://site.example", "https://other.example"
LET_IN = "not_the_leader"  # what a follower answers behind the guard, which is the leader's too


@dataclass
class Healthy:
    status: str = "healthy"
    groups_ready: bool = True


def ask(method, headers, route="/v1/videos", **settings):
    async def send():
        transport = httpx.ASGITransport(follower_app(host, HttpSettings(**settings), lambda: False))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:8000") as client:
            return await client.request(method, route, headers=headers)

    host = SimpleNamespace(
        config=SimpleNamespace(limits=Limits()),
        endpoint=SimpleNamespace(leader="leader"),
        health=Healthy,
    )
    return asyncio.run(send())


def code_of(reply):
    return reply.json()["error"]["code"]


@pytest.mark.parametrize("method", ["POST", "DELETE"])
@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": OTHER, "Content-Type": "text/plain"},
        {
            "Origin": OTHER,
            "Content-Type": "application/x-www-form-urlencoded",
            "Sec-Fetch-Site": "cross-site",
        },
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:8888"},
        {"Origin": "http://127.0.0.1:8888", "Sec-Fetch-Site": "same-site"},
        {"Origin": "https://127.0.0.1:8000", "Sec-Fetch-Site": "cross-site"},
        {"Origin": f"{SITE}.other.example"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_a_foreign_page_changes_nothing(method, headers):
    reply = ask(method, headers, allowed_origins=(SITE,))
    assert (reply.status_code, code_of(reply)) == (403, "origin_not_allowed")
    assert "--allowed-origins" in reply.text


@pytest.mark.parametrize(
    ("headers", "settings"),
    [
        pytest.param({}, {}, id="no browser"),
        pytest.param({"Origin": "http://127.0.0.1:8000"}, {}, id="its own page"),
        pytest.param({"Origin": "http://localhost:9000", "Host": "localhost:9000"}, {}, id="a tunnel"),
        pytest.param({"Origin": SITE, "Sec-Fetch-Site": "same-origin"}, {}, id="a proxy that rewrites Host"),
        pytest.param({"Origin": "https://a", "Host": "a"}, {"allowed_hosts": ("a",)}, id="one that keeps it"),
        pytest.param(
            {"Origin": SITE, "Sec-Fetch-Site": "cross-site"}, {"allowed_origins": (SITE,)}, id="allowed"
        ),
        pytest.param({"Origin": "null"}, {"allowed_origins": ("*",)}, id="all are allowed"),
        pytest.param(
            {"Origin": OTHER, "Host": "a", "Authorization": "Bearer k"}, {"api_key": "k"}, id="a key"
        ),
    ],
)
def test_who_may_post(headers, settings):
    assert code_of(ask("POST", headers, **settings)) == LET_IN


@pytest.mark.parametrize(
    "host",
    ["localhost", "LocalHost.:1", "a.localhost", "192.0.2.1:80", "[::1]", "[::1]:80", "GPU1.example:8", ""],
)
def test_names_that_no_site_can_take(host):
    assert code_of(ask("GET", {"Host": host}, allowed_hosts=("gpu1.example",))) == LET_IN


@pytest.mark.parametrize(
    "host", ["other.example:8000", "localhost.example", "notlocalhost", "127.0.0.1.example", "a.gpu1.example"]
)
def test_a_name_that_was_pointed_here_gets_only_the_probes(host):
    headers = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
    for route in ("/v1/videos", "/status", "/"):
        reply = ask("GET", headers, route, allowed_hosts=("gpu1.example",), allowed_origins=("*",))
        assert (reply.status_code, code_of(reply)) == (403, "host_not_allowed")
        assert "--allowed-hosts" in reply.text
    for route in ("/health", "/health/live", "/health/groups", "/llm/metrics"):
        assert ask("GET", headers, route, root_path="/llm").status_code != 403
    assert code_of(ask("GET", headers, allowed_hosts=("*",))) == LET_IN


@pytest.mark.parametrize(
    ("referer", "may_embed"), [("", False), (f"{OTHER}/{SITE}", False), (f"{SITE}/a", True)]
)
def test_only_an_allowed_page_may_embed_a_reply(referer, may_embed):
    reply = ask("GET", {"Referer": referer}, allowed_origins=(SITE,))
    found = [reply.headers.get(name) for name in ("cross-origin-resource-policy", "x-frame-options")]
    assert found == ([None, None] if may_embed else ["same-origin", "SAMEORIGIN"])


@pytest.mark.parametrize(("origin", "is_refused"), [(b"http://localhost", False), (OTHER.encode(), True)])
def test_a_websocket_counts_as_a_change(origin, is_refused):
    scope = {"type": "websocket", "headers": [(b"host", b"localhost"), (b"origin", origin)]}
    assert bool(refuse_foreign(scope, HttpSettings())) == is_refused
