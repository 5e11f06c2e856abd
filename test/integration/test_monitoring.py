"""Following a request through the log, the trace and the metrics, on two replicas of one rank."""

import json
import re
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from test.support import job_model
from test.support.collector import Collector
from test.support.probe import ROUTE, ask, held
from test.support.server import ROOT, Server, run_mstar

PARENT = "00f067aa0ba902b7"
SECRET = "a prompt that is nobody's business"


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def slowness(tmp_path_factory):
    """While this file exists, the first step of a request is slow on replica 1."""
    return tmp_path_factory.mktemp("slowness") / "on"


@pytest.fixture(scope="module")
def server(collector, slowness, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    config = job_model.deployment(
        folder,
        node_groups=[{"node_names": ["core"], "ranks": [0, 1]}],
        model_kwargs={"on_step": {"do": "sleep", "seconds": 0.1, "rank": 1, "only_if": str(slowness)}},
        max_concurrent_requests=2,
        max_queued_requests=0,
        heartbeat_timeout_s=30,
    )
    flags = ("--log-format", "json", "--served-model-name", "acme/counter", "--served-model-name", "old")
    with Server(config, folder, *flags, env=collector.environment, api_key="key") as server:
        yield server
        server.process.terminate()
        assert server.wait_exit() == 0
        assert all({"time", "level", "logger", "message"} <= each.keys() for each in records(server))
        assert SECRET not in server.log and SECRET.encode() not in collector.raw


def records(server):
    return [json.loads(line) for line in server.log.split("\n")[:-1]]


def endings(server, request_id, count=1):
    def found():
        lines = [each for each in records(server) if each.get("request_id") == request_id]
        return len(lines) >= count and lines

    return server.wait_for(found, f"the log line of {request_id}", 30)


def traced(server, route, **fields):
    """The reply, and the id of both the request and its trace."""
    name = uuid.uuid4().hex
    headers = {"X-Request-Id": name, "traceparent": f"00-{name}-{PARENT}-01"}
    return server.http.post(route, json={"prompt": SECRET, **fields}, headers=headers), name


def spans_of(server, collector, trace, last):
    def found():
        spans = [each for each in collector.spans if each.trace == trace]
        return any(each.name == last for each in spans) and spans

    return server.wait_for(found, f"the span {last}", 30)


def test_a_request_that_meets_a_fault_has_one_line_and_one_trace(server, collector, tmp_path):
    kill = {"do": "kill", "at": 2, "once": str(tmp_path / "once")}
    reply, name = traced(server, ROUTE, steps=4, step_seconds=0.05, misdeed=kill)
    assert (reply.status_code, reply.headers["x-request-id"]) == (200, name)

    (line,) = endings(server, name)
    fault = server.status()["recent_faults"][0]
    assert (line["route"], line["status"], line["restarts"], line["trace_id"]) == (ROUTE, 200, 1, name)
    assert line["faults"] == [fault["reason"]] and line["replica"] == 1 - fault["ranks"][0]
    assert line["node_seconds"]["core"] >= 0.2 and 0 <= line["queue_seconds"] < line["seconds"]

    *children, root = spans_of(server, collector, name, f"POST {ROUTE}")
    assert (root.parent, root.service, root.error) == (PARENT, "mstar", "")
    assert root.events == [("fault", {"mstar.reason": fault["reason"]})]
    assert {each.parent for each in children} == {root.id}
    step, lost = ("core.add", ""), ("core.add", fault["reason"])
    assert [(each.name, each.error) for each in children] == [("queue", ""), step, step, lost, step, step]

    assert server.metric("mstar_redone_steps_total") == server.metric("mstar_resumed_requests_total") == 1
    assert server.metric("mstar_redone_seconds_total") > 0
    server.wait_healthy(1)
    assert server.metric("mstar_domain_state", state="serving") == server.metric("mstar_domain_state") == 2


def test_a_job_carries_the_ids_of_the_request_that_made_it(server, collector):
    reply, name = traced(server, "/v1/videos", steps=130)
    job = job_model.wait_for_job(server, f"/v1/videos/{reply.json()['id']}")
    created, ran = endings(server, name, 2)
    assert created["job_id"] == ran["job_id"] == job["id"]
    assert (ran["status"], ran["trace_id"], list(ran["node_seconds"])) == (200, name, ["core"])
    assert ran["seconds"] >= ran["queue_seconds"] + ran["node_seconds"]["core"] - 0.01

    spans = spans_of(server, collector, name, "job")
    by_name = {each.name: each for each in spans}
    assert by_name["job"].parent == by_name["POST /v1/videos"].id
    assert [each.attributes["mstar.steps"] for each in spans if each.name == "core.add"] == [1] * 100 + [30]


def test_every_refusal_is_counted_under_its_route_and_has_an_id(server, tmp_path):
    def count(route, status):
        return server.metric("mstar_http_requests_total", route=route, status=str(status))

    assert count(ROUTE, 429) == 0
    gates = [held(tmp_path, name) for name in "ab"]
    with ThreadPoolExecutor(2) as pool:
        running = []
        for misdeed, reached, _ in gates:
            del misdeed["rank"]
            running.append(pool.submit(ask, server, misdeed=misdeed))
            server.wait_for(reached.exists, "the step to be held")
        shed = [ask(server) for _ in range(5)]
        assert server.metric("mstar_queued_work_seconds") > 0
        for *_, release in gates:
            release.touch()
        assert [each.result().status_code for each in running] == [200, 200]
    assert count(ROUTE, 429) == 5 and server.metric("mstar_queued_work_seconds") == 0
    assert endings(server, shed[0].headers["x-request-id"])[0]["code"] == "queue_full"

    keyless = server.http.get(f"/v1/videos/{SECRET}/content", headers={"Authorization": ""})
    assert endings(server, keyless.headers["x-request-id"])[0]["code"] == "invalid_api_key"
    assert count("/v1/videos/{video_id}/content", 401) == 1
    assert all("x-request-id" in server.http.get(f"/no/{number}").headers for number in range(3))
    assert count("other", 404) == 3
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port), 30) as raw:
        raw.sendall(b"not http\r\n\r\n")
        assert b"\r\nx-request-id: " in raw.recv(4096)
    assert count("other", 400) == 1


def test_listing_jobs_is_counted_apart_from_creating_them(server):
    created = server.metric("mstar_http_requests_total", route="/v1/videos")
    server.http.get("/v1/videos")
    assert server.metric("mstar_http_requests_total", route="/v1/videos?list") == 1
    assert server.metric("mstar_http_requests_total", route="/v1/videos") == created


def test_a_client_that_leaves_is_no_success(server, tmp_path):
    misdeed, reached, release = held(tmp_path)
    del misdeed["rank"]
    form = {
        "output_modalities": "image",
        "model_kwargs": json.dumps({"misdeed": misdeed}),
        "request_id": "left",
    }
    with server.http.stream("POST", "/generate", data=form) as reply:
        assert (reply.status_code, reply.headers["x-request-id"]) == (200, "left")
        server.wait_for(reached.exists, "the step to be held")
    assert endings(server, "left")[0]["status"] == 499
    release.touch()
    assert server.metric("mstar_http_requests_total", route="/generate", status="200") == 0


@pytest.mark.parametrize("given", ["two words", 'a"b', "<b>", "x" * 201, "é".encode()])
def test_an_id_that_is_not_safe_text_is_replaced(server, given):
    reply = server.http.get("/health", headers=httpx.Headers({"X-Request-Id": given}))
    assert re.fullmatch("[0-9a-f]{32}", reply.headers["x-request-id"])


def test_all_that_a_rank_writes_becomes_json(server):
    assert ask(server, misdeed={"do": "chatter"}).status_code == 200
    server.wait_for_log("warned")
    by_message = {each["message"]: each for each in records(server)}
    assert by_message["printed"]["logger"] == by_message['{"half a line of C++ \ufffd']["logger"] == "output"
    assert (by_message["logged by\ntorch"]["logger"], "rank" in by_message["logged by\ntorch"]) == (
        "torch",
        True,
    )


def test_a_slow_replica_shows(server, slowness):
    slowness.touch()
    for _ in range(12):
        assert ask(server, steps=1, padding="so that these steps are a kind of their own" * 20).is_success
    slowness.unlink()
    assert server.metric("mstar_replica_slowdown", node="core", replica="1") > 1.5
    assert server.status()["instances"][1]["slowdown"] > 1.5


def test_only_the_served_names_are_served(server):
    assert [each["id"] for each in server.http.get("/v1/models").json()["data"]] == ["acme/counter", "old"]
    assert server.http.get("/v1/models/acme/counter").is_success
    assert [ask(server, model=name).status_code for name in ("old", None, "new", 7)] == [200, 200, 404, 404]
    refusal = server.http.post("/v1/videos", data={"prompt": "x", "model": "new"}).json()["error"]
    assert (refusal["code"], refusal["param"]) == ("model_not_found", "model")
    assert job_model.wait_for_job(server, job_model.create(server))["model"] == "acme/counter"


def test_the_alerts_and_the_dashboard_name_only_metrics_that_exist(server):
    shipped = "".join(
        (ROOT / "docker/monitoring" / name).read_text() for name in ("alerts.yaml", "grafana.json")
    )
    named = {re.sub("_(bucket|count|sum)$", "", name) for name in re.findall(r"mstar_\w+", shipped)}
    assert named <= set(re.findall(r"# TYPE (\S+)", server.http.get("/metrics").text))


def test_a_start_that_fails_says_why_in_json():
    done = run_mstar("serve", "no-such-file.yaml", "--log-format", "json")
    (record,) = map(json.loads, done.stderr.splitlines())
    assert (done.returncode, record["level"]) == (2, "critical") and "no-such-file.yaml" in record["message"]
