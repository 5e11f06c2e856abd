"""Jobs that outlive servers, and servers that share them."""

import contextlib
import itertools
import json
import resource
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from mstar.jobs.attempt import MOST_FRUITLESS_ATTEMPTS
from test.support.disks import filled, inside, small_disks
from test.support.job_model import answer, create, deployment, files, wait_for_job
from test.support.llama import openai_client
from test.support.programs import PASSWORD, nginx
from test.support.ranks import free_port
from test.support.server import MSTAR, Server, config_path, run_mstar


def stop_half_way(server, folder, name="gate", **params):
    """Start a job, and wait until its snapshot is stored. Returns its route and what lets it go on."""
    route = create(server, stop_at=2, until=str(folder / name), **params)
    wait_for_job(server, route, 50)

    def is_saved():
        saved = folder.rglob(f"{route.rpartition('/')[2]}.*.snapshot")
        return any(json.loads(each.read_bytes().partition(b"\n")[0])["progress"] == 0.5 for each in saved)

    server.wait_for(is_saved, "the snapshot")
    return route, (folder / name).touch


def listed(server):
    jobs = server.http.get("/v1/videos", params={"order": "asc", "limit": 100}).json()["data"]
    return [f"/v1/videos/{job['id']}" for job in jobs]


@pytest.mark.parametrize("ending", ["SIGKILL", "SIGTERM", "failed"])
def test_the_next_server_goes_on_with_all_jobs_as_they_were_accepted(tmp_path, ending):
    with Server(deployment(tmp_path, request_defaults={"steps": 4}, max_restarts=0), tmp_path) as server:
        result = answer(server, done := create(server))
        running, release = stop_half_way(server, tmp_path, seed=5)
        queued = create(server, stop_at=0, until=str(tmp_path / "gate"))
        seed = server.http.get(queued).json()["seed"]
        if ending == "failed":
            server.rank(0).kill()
        else:
            server.process.send_signal(signal.Signals[ending])
        assert server.wait_exit(10) == {"SIGKILL": -9, "SIGTERM": 0, "failed": 1}[ending]

    loading = {"on_load": {"do": "wait", "until": str(tmp_path / "loaded")}}
    with Server(deployment(tmp_path, model_kwargs=loading), tmp_path, healthy=False) as server:
        server.wait_for(lambda: listed(server), "the list")
        assert (listed(server), answer(server, done)) == ([done, running, queued], result)
        assert (server.http.get(running).json()["progress"], server.health()["status"]) == (50, "starting")

    release()
    with Server(deployment(tmp_path, request_defaults={"steps": 9}), tmp_path) as server:
        own = {"steps": 4, "server": server.process.pid}
        assert answer(server, running) == own | {"seed": 5, "resumed_at": 2}
        assert answer(server, queued) == own | {"seed": seed, "resumed_at": 0}
        assert [server.http.get(each).json()["restarts"] for each in (done, running, queued)] == [0, 1, 0]
        server.wait_for(lambda: files(tmp_path) == [".result"] * 3, "only the results to be left", 5)


def test_a_job_that_kills_its_servers_ends_and_takes_no_other_with_it(tmp_path):
    config, gate = deployment(tmp_path, heartbeat_timeout_s=1), tmp_path / "gate"
    with Server(config, tmp_path) as server:
        deadly, _ = stop_half_way(server, tmp_path, kills_server_at=2)
        innocent = create(server, steps=20, step_seconds=0.02, stop_at=1, until=str(gate))
    gate.touch()
    for deaths in itertools.count(1):
        with Server(config, tmp_path, healthy=False) as server:
            with contextlib.suppress(AssertionError):  # the server has died
                job = wait_for_job(server, deadly)
                assert answer(server, innocent)["steps"] == 20
                break
            assert deaths < MOST_FRUITLESS_ATTEMPTS, server.log
    assert (job["error"]["code"], deaths) == ("servers_lost", MOST_FRUITLESS_ATTEMPTS)


def test_a_store_that_cannot_be_used_stops_the_start(tmp_path):
    def error_of(results, **env):
        result = run_mstar(
            "serve", config_path(deployment("", results=results), tmp_path), "--port", 0, env=env
        )
        assert result.returncode == 2 and PASSWORD not in result.stderr
        return result.stderr

    url = f"postgresql://mstar:{PASSWORD}@127.0.0.1/jobs"
    assert "needs results.folder" in error_of({}, MSTAR_DATABASE_URL=url)
    assert "write postgresql://" in error_of({"folder": str(tmp_path), "database": url.replace("post", "")})
    assert "where a mapping belongs" in error_of(url)


@pytest.mark.parametrize("outage", ["stopped", "frozen"])
def test_an_outage_of_the_database_costs_only_the_job_routes_and_heals(postgres, tmp_path, outage):
    env = {"MSTAR_DATABASE_URL": postgres.new_database()}
    with Server(deployment(tmp_path), tmp_path, "--log-level", "debug", env=env) as server:
        route, release = stop_half_way(server, tmp_path)
        with getattr(postgres, outage)(), ThreadPoolExecutor() as pool:
            calls = [
                ("GET", route),
                ("GET", "/v1/videos"),
                ("POST", "/v1/videos"),
                ("GET", f"{route}/content"),
            ]
            replies = [pool.submit(server.http.request, *call, json={"prompt": "x"}) for call in calls]
            release()
            server.wait_for(lambda: ".result" in files(tmp_path), "the running job to be written")
            assert server.http.post("/v1/images/generations", json={"prompt": "x"}).status_code == 200
            assert server.http.get("/health", timeout=1).status_code == 200
            for reply in (each.result() for each in replies):
                assert (reply.status_code, reply.headers["x-should-retry"]) == (503, "true")
                assert "127.0.0.1" not in reply.text
        assert (answer(server, route)["resumed_at"], answer(server, create(server))["steps"]) == (0, 4)
        assert len(listed(server)) == 2  # the one that got a 503 has not been stored after all
        assert server.log.count("the job database is away, and") == 1
        assert PASSWORD not in server.log + server.http.get("/status").text


def test_a_volume_that_is_away_fails_no_job(postgres, tmp_path):
    with Server(deployment(volume := tmp_path / "volume", postgres.new_database()), tmp_path) as server:
        result = answer(server, done := create(server))
        (running, release), queued = stop_half_way(server, tmp_path), create(server)
        volume.rename(tmp_path / "away")
        release()
        server.wait_for_log("handed video_.* back")
        assert (server.status()["job_store"], server.http.get(f"{done}/content").status_code) == (
            "folder_away",
            503,
        )
        (tmp_path / "away").rename(volume)
        assert [answer(server, each)["resumed_at"] for each in (running, queued)] == [2, 0]
        assert answer(server, done) == result


def test_jobs_keep_their_work_while_the_disk_is_full_and_sqlite_can_still_make_room(tmp_path):
    disk = tmp_path / "disk"
    with Server(deployment(disk), tmp_path, command=[*small_disks(disk), *MSTAR]) as server:
        answer(server, kept := create(server, bytes=2**21))
        running, queued = create(server, stop_at=2, until=str(tmp_path / "gate"), bytes=2**20), create(server)
        wait_for_job(server, running, 50)
        with filled(inside(server.process, disk)):
            assert server.http.post("/v1/videos", json={"prompt": "x"}).status_code == 507
            (tmp_path / "gate").touch()
            server.wait_for_log("its result cannot be stored yet")
            assert server.wait_for_health("degraded", "is full").status_code == 200
            assert server.metric("mstar_claims_paused", reason="folder_full") == 1
            assert server.http.get(running).json()["status"] == "in_progress"
            assert server.http.delete(kept).status_code == 200
            assert [answer(server, each)["resumed_at"] for each in (running, queued)] == [0, 0]
        assert server.http.get(running).json()["restarts"] == 0


def test_a_server_on_which_every_request_fails_leaves_the_jobs_to_another(tmp_path):
    broken = {"fails_while": str(tmp_path / "broken")}
    with Server(deployment(tmp_path, model_kwargs=broken), tmp_path) as bad:
        (tmp_path / "broken").touch()
        routes = [create(bad) for _ in range(3)]
        assert bad.wait_for_health("recovering", "canary").status_code == 503
        assert "claims none for now" in bad.http.get(routes[2]).json()["notice"]
        with Server(deployment(tmp_path), tmp_path) as good:
            assert {answer(bad, each)["server"] for each in routes} == {good.process.pid}
        (tmp_path / "broken").unlink()
        bad.wait_healthy()
        assert (
            "TypeError" in wait_for_job(bad, create(bad, steps="many"))["error"]["message"]
        )  # its own fault


def test_a_job_waits_for_the_options_that_accepted_it(tmp_path):
    with Server(deployment(tmp_path, model_kwargs={"style": "oil"}), tmp_path) as oil:
        route, release = stop_half_way(oil, tmp_path)
        with Server(
            deployment(
                tmp_path, model_kwargs={"style": "ink"}, max_concurrent_requests=1, max_queued_requests=0
            ),
            tmp_path,
        ) as ink:
            oil.process.terminate()
            oil.wait_exit()
            release()
            ink.wait_for(lambda: ink.metric("mstar_jobs_unservable") == 1, "its count")
            assert answer(ink, create(ink))["server"] == ink.process.pid
            assert (
                "it needs the model_kwargs that it was accepted with" in ink.http.get(route).json()["notice"]
            )


def test_an_edit_whose_mesh_fails_has_no_effect(tmp_path):
    config = deployment(tmp_path, model_kwargs={"on_load": {"do": "raise", "rank": 1}})
    file = Path(config_path(config, tmp_path))
    with Server(file, tmp_path, "--watch-config") as server:
        result = answer(server, done := create(server))
        edit = {
            "node_groups": [{"node_names": ["core"], "ranks": [0, 1], "tp_size": 2}],
            "results": config["results"] | {"max_age_s": 0.01},
        }
        file.write_text(json.dumps(config | edit))
        server.wait_for(lambda: server.status()["config"]["state"] == "rejected", "the edit to fail")
        assert answer(server, done) == result


def test_a_recovery_that_drags_on_hands_its_job_to_another_server(tmp_path):
    stuck = {"on_load": {"do": "wait", "only_if": str(tmp_path / "stuck")}}
    with Server(deployment(tmp_path, model_kwargs=stuck), tmp_path) as first:
        route, release = stop_half_way(first, tmp_path)
        (tmp_path / "stuck").touch()
        first.rank(0).kill()
        first.wait_for_health("recovering")
        release()
        with Server(deployment(tmp_path), tmp_path) as second:
            assert answer(first, route)["server"] == second.process.pid


def test_a_job_too_large_for_one_server_waits_for_another(tmp_path):
    with Server(deployment(tmp_path), tmp_path) as large:
        route, release = stop_half_way(large, tmp_path, peaks=20)
        with Server(deployment(tmp_path, device_memory="10GB"), tmp_path) as small:
            large.process.terminate()
            large.wait_exit()
            release()
            small.wait_for_log("is left for a server that can run it: .* which has 10.0 GB")
            assert answer(small, create(small))["server"] == small.process.pid
            with Server(deployment(tmp_path), tmp_path) as other:
                result = answer(small, route)
                assert (result["server"], result["resumed_at"]) == (other.process.pid, 2)
            assert small.log.count("is left for a server") == 1


def test_a_result_that_this_server_cannot_write_is_left_for_another(tmp_path):
    with Server(deployment(tmp_path), tmp_path) as limited:
        psutil.Process(limited.process.pid).rlimit(resource.RLIMIT_FSIZE, (2**21, 2**21))
        large = create(limited, bytes=2**22)
        limited.wait_for(lambda: "not be stored" in limited.http.get(large).json().get("notice", ""), "it")
        assert answer(limited, create(limited))["server"] == limited.process.pid
        with Server(deployment(tmp_path), tmp_path) as other:
            assert answer(limited, large)["server"] == other.process.pid


@pytest.mark.filterwarnings("ignore:The Sora API")
def test_the_sdk_behind_nginx_notices_no_rolling_restart(postgres, tmp_path):
    slow, ports = {"steps": 10, "step_seconds": 0.05}, [free_port(), free_port()]
    config = deployment(tmp_path / "results", postgres.new_database(), request_defaults=slow)
    done, answers = threading.Event(), []

    def keep_asking(client):
        while not done.is_set():
            fields = {"seed": len(answers)}
            key = {"Idempotency-Key": uuid.uuid4().hex}  # lets nginx take it past a server that drains
            video = client.videos.create_and_poll(
                prompt="x", poll_interval_ms=20, extra_body=fields, extra_headers=key
            )
            answers.append(result := client.videos.download_content(video.id).json())
            assert (video.status, result["seed"]) == ("completed", fields["seed"])

    with contextlib.ExitStack() as stack:

        def start(port):
            return stack.enter_context(Server(config, tmp_path, "--port", port))

        def wait_for_a_job_on(server):
            def is_running():
                assert not any(each.done() and each.exception() for each in clients), clients[0].result()
                return server.status()["requests"]["running"] and "in attempt" in server.log

            server.wait_for(is_running, "a job to run there")

        servers = list(map(start, ports))
        front = SimpleNamespace(url=stack.enter_context(nginx(tmp_path, ports)))
        client = stack.enter_context(openai_client(front).with_options(max_retries=2))
        pool = stack.enter_context(ThreadPoolExecutor(3))
        stack.callback(done.set)
        clients = [pool.submit(keep_asking, client) for _ in range(3)]
        for old, port in zip(servers, ports, strict=True):
            wait_for_a_job_on(old)
            began = time.monotonic()
            old.process.terminate()
            assert (old.wait_exit(), time.monotonic() - began < 10) == (0, True)
            wait_for_a_job_on(start(port))
        done.set()
        for each in clients:
            each.result()
    assert len({each["server"] for each in answers}) >= 3


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def url(request):
    return request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None


@pytest.fixture(scope="module")
def folder(tmp_path_factory, url):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="module")
def servers(folder, url):
    config = deployment(folder, url, max_concurrent_requests=1, max_queued_requests=2)
    with Server(config, folder, healthy=False) as a, Server(config, folder) as b:
        a.wait_healthy()
        yield a, b


def by_ownership(servers):
    return sorted(servers, key=lambda each: -each.status()["requests"]["running"])


def test_two_servers_share_one_queue_and_answer_for_each_others_jobs(servers, folder):
    a, b = servers
    (first, release), (second, _) = stop_half_way(a, folder), stop_half_way(a, folder)
    waiting = [create(a), create(b)]
    refused = a.http.post("/v1/videos", json={"prompt": "x"})
    assert (refused.status_code, listed(b)[-4:]) == (429, [first, second, *waiting])
    assert a.status()["requests"]["running"] == b.status()["requests"]["running"] == 1
    assert b.http.delete(waiting[0]).status_code == 200 and a.http.get(waiting[0]).status_code == 404
    release()
    assert {answer(b, first)["server"], answer(a, second)["server"]} == {a.process.pid, b.process.pid}
    assert answer(a, waiting[1]) == answer(b, waiting[1])


def test_a_delete_on_one_server_stops_the_work_on_the_other(servers, folder):
    route, _ = stop_half_way(servers[0], folder, "never")
    owner, other = by_ownership(servers)
    assert other.http.delete(route).status_code == 200
    owner.wait_for(lambda: not owner.status()["requests"]["running"], "the work to stop", 5)
    assert set(files(folder)) <= {".result"}


def test_a_frozen_server_loses_its_job_and_cannot_publish(servers, folder, url):
    route, release = stop_half_way(servers[0], folder, "thaw")
    owner, other = by_ownership(servers)
    while True:  # with SQLite, one that is frozen in a write blocks the other, which the docs say
        owner.process.send_signal(signal.SIGSTOP)
        if url or other.http.delete(f"/v1/videos/video_{'0' * 32}").status_code == 404:
            break
        owner.process.send_signal(signal.SIGCONT)
    try:
        release()
        result = answer(other, route)
    finally:
        owner.process.send_signal(signal.SIGCONT)
    assert (result["server"], result["resumed_at"]) == (other.process.pid, 2)
    owner.wait_for_log(f"{route.rpartition('/')[2]}.* deleted or taken over")
    assert answer(owner, route) == result
    assert len(list(folder.rglob(f"{route.rpartition('/')[2]}*"))) == 1
