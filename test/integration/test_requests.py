"""Requests on a healthy server: the queue, the limits, the key, replicas and video jobs."""

import base64
import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from test.support.probe import ROUTE, answer_of, ask, ask_later, assert_right, deployment, held, hold_request
from test.support.server import Server

KEY = "a key"
BODY_BYTES = 2**20


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return tmp_path_factory.mktemp("results")


@pytest.fixture(scope="module")
def server(tmp_path_factory, results):
    config = deployment(
        max_concurrent_requests=4,
        max_queued_requests=2,
        limits={"max_body_bytes": BODY_BYTES},
        results={"folder": str(results)},
    )
    with Server(config, tmp_path_factory.mktemp("requests"), api_key=KEY) as server:
        yield server


def samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_the_key_guards_all_but_the_open_routes(server):
    with httpx.Client(base_url=server.url, trust_env=False) as anonymous:
        for route in ("/health", "/health/groups", "/health/live", "/metrics", "/", "/docs"):
            assert anonymous.get(route).status_code == 200, route
        for route in ("/status", "/v1/models", "/v1/videos", "/openapi.json", "/nothing"):
            assert anonymous.get(route).status_code == 401, route
        for header in (b"Bearer wrong", b"Basic a key", b"Bearer \xff", b"a key"):
            reply = anonymous.post(ROUTE, json={"prompt": "x"}, headers={"Authorization": header})
            assert reply.json()["error"]["code"] == "invalid_api_key"
    assert server.http.get("/v1/models").json()["data"][0]["id"] == "test.support.probe_model:Probe"
    assert ROUTE in server.http.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize(("key", "status"), [("wrong", b"401"), (KEY, b"413")])
def test_key_and_size_are_checked_before_the_body_is_read(server, key, status):
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 10) as client:
        head = [
            f"POST {ROUTE} HTTP/1.1",
            "Host: x",
            f"Authorization: Bearer {key}",
            "Content-Length: 9999999",
        ]
        client.sendall("\r\n".join([*head, "", ""]).encode())
        assert client.recv(100).split()[1] == status


def test_a_chunked_body_is_limited_too(server):
    assert server.http.post(ROUTE, content=iter([b" " * BODY_BYTES, b"{}"])).status_code == 413


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (b"", None),
        (b"[1]", None),
        (b'{"prompt": "\xff"}', None),
        (b'{"prompt": "\\ud800"}', None),
        (b'{"prompt": "x", "a": NaN}', None),
        pytest.param(b'{"a":' * 100_000, None, id="deep"),
        pytest.param(b'{"a": [' + b"1," * 300_000 + b"1]}", None, id="wide"),
        (b"{}", "prompt"),
        (b'{"prompt": 3}', "prompt"),
        (b'{"prompt": "bad"}', "prompt"),
        (b'{"prompt": "x", "seed": -2}', "seed"),
        (b'{"prompt": "x", "seed": true}', "seed"),
        (b'{"prompt": "x", "seed": 9223372036854775808}', "seed"),
    ],
)
def test_a_bad_request_gets_a_400_in_openais_shape(server, body, param):
    reply = server.http.post(ROUTE, content=body)
    assert reply.status_code == 400
    error = reply.json()["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert set(error) == {"message", "type", "param", "code"}


def test_openais_other_routes_answer_or_say_that_they_are_not_served(server):
    (model,) = server.http.get("/v1/models").json()["data"]
    assert server.http.get(f"/v1/models/{model['id']}").json() == model
    assert server.http.get("/v1/models/other").json()["error"]["code"] == "model_not_found"
    for route in ("/v1/images/edits", "/v1/videos/video_1/remix"):
        reply = server.http.post(route)
        assert (reply.status_code, "not served" in reply.json()["error"]["message"]) == (400, True)


def test_a_seed_is_picked_and_returned(server):
    replies = [ask(server, seed=None) for _ in range(3)]
    assert len({assert_right(reply)["total"] for reply in replies}) == 3


def test_the_oldest_runs_first_and_only_a_much_cheaper_one_overtakes(server, tmp_path):
    first, release = hold_request(server, tmp_path, steps=20, cost=100)
    second, similar, cheap = (
        ask_later(server, steps=n, cost=cost) for n, cost in ((10, 100), (2, 11), (2, 1))
    )
    release()
    named = {"first": first, "second": second, "similar": similar, "cheap": cheap}
    order = sorted(named, key=lambda name: answer_of(named[name].result())["finished_at"])
    assert order == ["cheap", "first", "second", "similar"]


def test_waiting_calls_to_a_batched_step_are_merged(server, tmp_path):
    first, release = hold_request(server, tmp_path, steps=3, batched=True)
    others = [ask_later(server, steps=2, batched=True) for _ in range(2)]
    release()
    assert assert_right(first.result(), steps=3)["batch"] == 3
    assert [assert_right(other.result(), steps=2)["batch"] for other in others] == [3, 3]


def test_a_full_queue_refuses_with_429_and_stays_ready(server, tmp_path):
    first, release = hold_request(server, tmp_path)
    others = [ask_later(server) for _ in range(5)]
    reply = ask(server)
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "2")
    assert server.http.get("/health").status_code == 200
    seen = samples(server)
    assert (seen["mstar_requests_running",], seen["mstar_queue_depth",]) == (1, 5)
    release()
    for future in (first, *others):
        assert_right(future.result())


def test_metrics_follow_requests_and_restarts(server):
    before = samples(server)
    assert_right(ask(server, steps=3), steps=3)
    generation = server.health()["generation"]
    os.kill(server.pids()[0], signal.SIGKILL)
    server.wait_healthy(generation + 1)
    server.wait_for(lambda: samples(server)["mstar_rank_peak_memory_bytes", "3"] > 10**7, "a heartbeat")
    after = samples(server)
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    assert grown["mstar_restarts_total",] == 1
    assert grown["mstar_step_seconds_count", "core.add"] == 3
    assert grown["mstar_request_seconds_count", "image", "200"] == 1
    assert grown["mstar_queue_wait_seconds_count",] == 1
    assert (after["mstar_state", "healthy"], after["mstar_state", "starting"]) == (1, 0)
    assert after["mstar_ranks", "ready"] == 4
    assert after["mstar_startup_phase_seconds", "cpu_groups"] > 0


def test_a_stopped_rank_fails_readiness_long_before_it_is_restarted(server):
    generation, pid = server.health()["generation"], server.pids()[1]
    os.kill(pid, signal.SIGSTOP)
    server.wait_for(lambda: server.http.get("/health").status_code == 503, "readiness to fail", 10)
    assert server.health()["reason"].startswith("rank 1 has been stopped by a signal")
    os.kill(pid, signal.SIGCONT)
    server.wait_healthy()
    assert server.health()["generation"] == generation


def test_probes_are_answered_during_a_large_reply(server):
    size = 300 * 10**6

    def download():
        with server.http.stream("POST", ROUTE, json={"prompt": "x", "file_bytes": size}) as reply:
            return sum(map(len, reply.iter_raw()))

    slowest = 0
    with ThreadPoolExecutor(1) as pool:
        length = pool.submit(download)
        while not length.done():
            slowest = max(slowest, server.http.get("/health").elapsed.total_seconds())
    assert length.result() > size * 4 / 3
    assert 0 < slowest < 1


def test_generate_streams_lines_or_answers_once(server):
    form = {"text": "héllo", "model_kwargs": '{"steps": 2, "emit_each": true, "seed": 4}'}
    reply = server.http.post("/generate", data=form)
    assert reply.headers["content-type"] == "application/x-ndjson"
    lines = [json.loads(line) for line in reply.text.splitlines()]
    assert [base64.b64decode(line["data"]) for line in lines[:2]] == [b"0", b"1"]
    assert json.loads(base64.b64decode(lines[2]["data"]))["prompt"] == "héllo"
    whole = server.http.post("/generate", data=form | {"streaming": "False", "request_id": "mine"}).json()
    assert whole["request_id"] == "mine"
    assert [part["data"] for part in whole["outputs"]["text"][:2]] == [line["data"] for line in lines[:2]]
    assert whole["outputs"]["text"][0]["metadata"] == {"seed": 4}


@pytest.mark.parametrize(
    "fields",
    [
        {"model_kwargs": "{"},
        {"streaming": "maybe"},
        {"txet": "x"},
        {"files": "/etc/passwd"},
        {"output_modalities": "image,video"},
        {"output_modalities": "audio"},
        {"input_modalities": "audio"},
    ],
)
def test_generate_names_a_bad_field(server, fields):
    reply = server.http.post("/generate", data={"text": "x", **fields})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, *fields)


def start_job(server, **params):
    reply = server.http.post("/v1/videos", json={"prompt": "x", "seed": 1, "file_bytes": 2, **params})
    assert reply.status_code == 200, reply.text
    return f"/v1/videos/{reply.json()['id']}"


def finished(server, job):
    server.wait_for(
        lambda: server.http.get(job).json()["status"] in ("completed", "failed"), "the job to finish"
    )
    return server.http.get(job).json()


def test_a_job_shows_progress_and_survives_a_fault(server, tmp_path):
    misdeed, reached, _ = held(tmp_path, at=1)
    jobs = [start_job(server, steps=4, misdeed=misdeed), *(start_job(server) for _ in range(4))]
    server.wait_for(reached.exists, "the second step")
    first = server.http.get(jobs[0]).json()
    assert (first["status"], first["progress"]) == ("in_progress", 25)
    assert server.http.get(jobs[4]).json()["status"] == "queued"
    assert server.http.get(f"{jobs[0]}/content").status_code == 409
    os.kill(server.pids()[1], signal.SIGKILL)
    assert [finished(server, job)["progress"] for job in jobs] == [100] * 5
    assert server.http.get(f"{jobs[4]}/content").content == b"10"

    page = server.http.get("/v1/videos", params={"limit": 2}).json()
    rest = server.http.get("/v1/videos", params={"after": page["last_id"]}).json()
    assert [f"/v1/videos/{job['id']}" for job in page["data"] + rest["data"]][:5] == jobs[::-1]
    assert (page["has_more"], rest["has_more"]) == (True, False)
    assert server.http.get("/v1/videos", params={"limit": "many"}).json()["error"]["param"] == "limit"


def test_deleting_a_job_cancels_it(server):
    job = start_job(server, steps=10**7)
    server.wait_for(
        lambda: any(rank["requests"] for rank in server.status()["ranks"]), "the job to hold state"
    )
    assert server.http.delete(job).json()["deleted"] is True
    assert server.http.get(job).status_code == 404
    server.wait_for(lambda: not any(rank["requests"] for rank in server.status()["ranks"]), "its state to go")
    assert_right(ask(server))


def test_replicas_share_requests_while_old_results_and_slow_requests_expire(tmp_path):
    groups = [
        {"node_names": ["core"], "ranks": [3, 1, 2, 0], "tp_size": 2},
        {"node_names": ["tail"], "ranks": [0]},
    ]
    config = deployment(node_groups=groups, results={"max_age_s": 1})
    with Server(config, tmp_path, "--timeout", 2) as server:
        job = start_job(server)
        assert finished(server, job)["status"] == "completed"
        began = time.monotonic()
        slow, _ = hold_request(server, tmp_path, rank=2)
        for _ in range(3):
            assert assert_right(ask(server), ranks=[3, 1])["first_rank"] == 3
        assert slow.result().status_code == 504
        assert time.monotonic() - began >= 2
        assert server.http.get(job).status_code == 404
