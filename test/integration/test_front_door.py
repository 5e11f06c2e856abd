"""One server with few descriptors, behind a prefix, among clients that send too much or too little."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from test.support import wire
from test.support.probe import ROUTE, ask, assert_right, deployment, hold_request
from test.support.server import Server

MB = 2**20
SITE = "https://site.example"
KEY = "Authorization: Bearer key"
PROBE = b"GET /health/live HTTP/1.1\r\nHost: x\r\n\r\n"
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    groups = [{"node_names": ["core", "tail"], "ranks": [0]}]
    config = deployment(node_groups=groups, limits={"max_total_body_bytes": 8 * MB})
    flags = "--root-path", "/llm/", "--allowed-origins", SITE
    folder, command = tmp_path_factory.mktemp("door"), wire.with_descriptors(1024)
    with Server(config, folder, *flags, api_key="key", command=command) as server:
        yield server
        assert "Traceback" not in server.log and "DeprecationWarning" not in server.log


def upload(server, size, *more):
    """A connection that has sent the head of a body."""
    return wire.connect(server, wire.head(ROUTE, size, "application/json", KEY, *more))


def error_of(reply):
    return reply.status_code, reply.json()["error"]["param"]


@pytest.mark.parametrize(
    "first_bytes", [b"", wire.head(ROUTE, 999, "text/plain", KEY)], ids=["silent", "stalled"]
)
def test_a_crowd_stops_no_probe_and_no_recovery(server, first_bytes):
    generation, (pid,) = server.health()["generation"], server.pids()
    with wire.crowd(server, 1100, first_bytes):
        with wire.connect(server, PROBE) as client:
            assert wire.reply_to(client).status_code == 200
        assert psutil.Process(server.process.pid).num_fds() < 512
        os.kill(pid, signal.SIGKILL)
        server.wait_healthy(generation + 1)
        assert_right(ask(server), ranks=[0])


def test_past_the_budget_uploads_get_a_clean_429_and_small_requests_pass(server, tmp_path):
    def send(_):
        with upload(server, len(body)) as client:
            client.sendall(body)
            return wire.reply_to(client)

    body = json.dumps({"prompt": "x", "padding": "x" * 3 * MB}).encode()
    held, release = hold_request(server, tmp_path, padding="x" * 6 * MB)
    with upload(server, len(body), "Expect: 100-continue") as client:
        assert client.recv(12) == b"HTTP/1.1 429"
    with ThreadPoolExecutor(20) as pool:
        replies = list(pool.map(send, range(20)))
    assert {(each.json()["error"]["code"], each.headers["retry-after"]) for each in replies} == {
        ("server_busy", "2")
    }
    assert error_of(ask(server, "bad")) == (400, "prompt")
    release()
    assert_right(held.result(), ranks=[0])
    assert_right(send(0), ranks=[0])


def test_pipelined_and_chunked_requests_are_answered_in_order(server):
    body = b'{"prompt": "x"}'
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body.rjust(3000)) + b"0\r\n\r\n"
    last = b"GET /status HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"
    plain = wire.head(ROUTE, 100_000, "application/json", KEY) + body.rjust(100_000)
    sent = PROBE * 50 + plain + wire.head(ROUTE, None, "application/json", KEY) + chunks + last
    with wire.connect(server, sent) as client, client.makefile("rb") as replies:
        assert [each[:3] for each in replies.read().split(b"HTTP/1.1 ")[1:]] == [b"200"] * 52 + [b"401"]


@pytest.mark.parametrize(
    "sent",
    [b"hello\r\n\r\n", PROBE[:-2] + b"a: b\r\n" * 200 + b"\r\n", wire.head(ROUTE, None, "", KEY) + b"zz\r\n"],
    ids=["no HTTP", "many headers", "a bad chunk"],
)
def test_broken_http_gets_a_400_in_openais_shape(server, sent):
    with wire.connect(server, sent) as client:
        assert error_of(wire.reply_to(client)) == (400, None)


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/generate", {"request_id": json.loads("[" * 600 + "]" * 600)}, None),
        ("/generate", {"request_id": {}}, "request_id"),
        ("/generate", {"output_modalities": list(map(str, range(190_000)))}, "output_modalities"),
        ("/generate", {"text": ["x"]}, "text"),
        ("/generate", {"model_kwargs": [1]}, "model_kwargs"),
        ("/generate", {"model_kwargs": {"max_tokens": "many"}}, "max_tokens"),
        (CHAT, {"messages": "hello"}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": 3}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0]"),
        (CHAT, {"messages": [{"role": "user", "content": "x"}], "stop": [1]}, "stop[0]"),
    ],
)
def test_odd_standard_fields_never_reach_the_model(server, route, body, param):
    reply = server.http.post(route, json=body)
    assert error_of(reply) == (400, param) and len(reply.content) < 1000


def test_a_bad_range_gets_a_416(server):
    job = "/v1/videos/" + server.http.post("/v1/videos", json={"prompt": "x", "file_bytes": 10}).json()["id"]
    server.wait_for(lambda: server.http.get(job).json()["status"] == "completed", "the job to finish")
    for wanted in ("bytes=10-", "bytes=5-2", "bytes=x", "pages"):
        reply = server.http.get(f"{job}/content", headers={"Range": wanted})
        assert (*error_of(reply), reply.headers["content-range"]) == (416, None, "bytes */10")
    assert len(server.http.get(f"{job}/content", headers={"Range": "bytes=2-5"}).content) == 4


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_routes_answer_with_or_without_the_prefix_and_keep_their_guard(server, prefix):
    def status_without_key(route):
        return server.http.get(prefix + route, headers={"Authorization": ""}).status_code

    assert server.http.get(f"{prefix}/v1/models/").json() == server.http.get("/v1/models").json()
    assert list(map(status_without_key, ["/", "/health", "/status", "/v1/models/"])) == [200, 200, 401, 401]
    assert server.http.get(f"{prefix}/status/").headers["location"].endswith("/llm/status")


def test_only_an_allowed_origin_passes_a_preflight_and_can_read_errors(server):
    def preflight(origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        reply = server.http.options(ROUTE, headers={"Origin": origin, "Authorization": "", **asked})
        return reply.is_success, reply.headers.get("access-control-allow-origin")

    assert (preflight(SITE), preflight("https://other.example")) == ((True, SITE), (False, None))
    refused = server.http.post(ROUTE, headers={"Origin": SITE, "Authorization": ""})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, SITE)


def test_a_drain_waits_for_no_trickle_and_cuts_off_a_client_that_stops_reading(server):
    """The last, since it ends the server."""
    body = json.dumps({"prompt": "x", "file_bytes": 50 * MB}).encode()
    with upload(server, len(body)) as deaf, upload(server, 999, "Expect: 100-continue") as trickle:
        assert trickle.recv(100).startswith(b"HTTP/1.1 100")
        deaf.sendall(body)
        assert deaf.recv(12) == b"HTTP/1.1 200"
        server.process.terminate()
        assert wire.reply_to(trickle).json()["error"]["code"] == "draining"
        assert server.wait_exit() == 0
    assert "has stopped reading its reply" in server.log
