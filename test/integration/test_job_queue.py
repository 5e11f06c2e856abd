"""What clients of a job store with default settings can rely on."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from test.support.job_model import answer, create, deployment, wait_for_job
from test.support.ranks import free_port
from test.support.server import Server

MB = 10**6


def listed(server, **query):
    return [f"/v1/videos/{job['id']}" for job in server.http.get("/v1/videos", params=query).json()["data"]]


def create_with_key(server, key, **fields):
    return server.http.post("/v1/videos", json={"prompt": "x", **fields}, headers={"Idempotency-Key": key})


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_the_same_command_finds_its_jobs_again_and_a_neighbour_does_not(tmp_path, ending):
    config, port, gate = deployment("", results={}), free_port(), tmp_path / "gate"
    with Server(config, tmp_path, "--port", port) as server:
        result = answer(server, done := create(server))
        queued = [create(server, stop_at=1, until=str(gate), seed=seed) for seed in range(4)]
        keyed = create_with_key(server, "kept").json()["id"]
        server.process.send_signal(ending)
        server.wait_exit(10)
    gate.touch()
    with (
        Server(config, tmp_path, healthy=False) as neighbour,
        Server(config, tmp_path, "--port", port) as server,
    ):
        assert answer(server, done) == result
        assert [answer(server, each)["seed"] for each in queued] == [0, 1, 2, 3]
        assert create_with_key(server, "kept").json()["id"] == keyed
        neighbour.wait_healthy()
        assert listed(neighbour) == []


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("queue")
    config = deployment("", results={"max_bytes": 50 * MB}, max_concurrent_requests=2, max_queued_requests=8)
    with Server(config, folder) as server:
        yield server


@pytest.fixture
def server(shared):
    yield shared
    for route in listed(shared, limit=100):
        shared.http.delete(route)
    shared.wait_healthy()


def hang_up_on(server, route):
    host, port = server.url.removeprefix("http://").split(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(f"GET {route} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")


def test_only_results_that_were_fetched_whole_make_room(server, tmp_path):
    large = {"bytes": 30 * MB, "stop_at": 0, "until": str(tmp_path / "gate")}
    first, second, waiting = create(server, **large), create(server, **large), create(server)
    (tmp_path / "gate").touch()
    assert [wait_for_job(server, each)["expires_at"] for each in (first, second)] == [None, None]
    hang_up_on(server, f"{first}/content")
    assert server.http.get(f"{second}/content", headers={"Range": "bytes=0-99"}).status_code == 206

    refused = server.http.post("/v1/videos", json={"prompt": "x"})
    assert (refused.status_code, refused.json()["error"]["code"]) == (507, "store_full")
    assert "DELETE /v1/videos/ID, or raise results.max_bytes" in refused.json()["error"]["message"]
    assert server.wait_for_health("degraded", "nobody has fetched").status_code == 200
    assert server.metric("mstar_claims_paused", reason="store_full") == 1
    assert [server.http.get(each).json()["expires_at"] for each in (first, second)] == [None, None]

    answer(server, first)
    assert answer(server, waiting)["steps"] == answer(server, create(server))["steps"] == 4
    answer(server, second)
    job = server.http.get(second).json()
    assert 0 <= job["expires_at"] - job["completed_at"] - 86400 < 60


@pytest.mark.parametrize("when", ["alone", "among collectives"])
def test_jobs_wait_while_another_program_holds_the_memory(tmp_path, when):
    short = {"do": "out_of_memory", "at": 2, "rank": 0, "only_if": str(held := tmp_path / "held")}
    ranks = [0, 1] if when == "among collectives" else [0]
    groups = [{"node_names": ["core"], "ranks": ranks, "tp_size": len(ranks)}]
    with Server(deployment(tmp_path, node_groups=groups, max_concurrent_requests=1), tmp_path) as server:
        held.touch()
        routes = [create(server, misdeed=short, seed=seed) for seed in range(2)]
        server.wait_for_health("degraded", "ran out of memory")
        assert [server.http.get(each).json()["error"] for each in routes] == [None, None]
        held.unlink()
        if when == "alone":  # after a crash they are in quarantine for minutes
            assert [answer(server, each)["resumed_at"] for each in routes] == [2, 2]


def test_a_repeated_request_is_one_job_and_another_under_its_key_is_refused(server):
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda _: create_with_key(server, "one").json(), range(6)))
    assert len({(each["id"], each["seed"]) for each in replies}) == len(listed(server)) == 1
    other = create_with_key(server, "one", steps=5)
    assert (other.status_code, other.json()["error"]["code"]) == (422, "idempotency_key_reused")
    assert create_with_key(server, "two").json()["id"] != replies[0]["id"]


def test_metadata_is_given_back_and_the_list_filters_by_status(server):
    metadata = {"row": "17", "scene": "<b>é</b>"}
    done = create(server, metadata=metadata)
    failed = create(server, misdeed={"do": "refuse"})
    form = server.http.post("/v1/videos", data={"prompt": "x", "metadata[row]": "18"}).json()
    assert (wait_for_job(server, done)["metadata"], form["metadata"]) == (metadata, {"row": "18"})
    assert wait_for_job(server, failed)["error"]["message"] == "the node says no"
    server.wait_for(lambda: server.metric("mstar_request_seconds_count", status="422") == 1, "its count", 5)
    assert listed(server, status="failed") == [failed]
    assert done in listed(server, status="completed")
    assert server.http.get("/v1/videos?status=lost").status_code == 400
    assert server.http.post("/v1/videos", json={"prompt": "x", "metadata": {"a": 1}}).status_code == 400


def test_a_full_backlog_delays_a_direct_request_by_a_step_and_turns_none_away(server):
    slow = {"prompt": "x", "steps": 1000, "step_seconds": 0.05}
    routes = []
    while (reply := server.http.post("/v1/videos", json=slow)).status_code == 200:
        routes.append(f"/v1/videos/{reply.json()['id']}")
    assert (reply.status_code, len(routes)) == (429, 10)
    wait_for_job(server, routes[0], 1)
    image = server.http.post("/v1/images/generations", json={"prompt": "x"})
    assert image.status_code == 200
    assert sum(server.http.get(each).json()["progress"] for each in routes) < 20
