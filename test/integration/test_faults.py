"""Faults in a server that is running: each is named, and the server recovers."""

import base64
import contextlib
import json
import os
import signal
import time

import httpx
import psutil
import pytest

from test.support.probe import (
    ask,
    ask_later,
    assert_right,
    data_of,
    deployment,
    held,
    hold_request,
    last_fault,
)
from test.support.server import Server, is_gone

SILENCE_S = 1.5
STEP_S = 3


@pytest.fixture(scope="module", params=["shared_memory", "gloo"])
def any_transport(request, tmp_path_factory):
    config = deployment(shared_memory=request.param == "shared_memory", step_timeout_s=2)
    with Server(config, tmp_path_factory.mktemp("faults")) as server:
        expected = "shared_memory" if request.param == "shared_memory" else "torch"
        assert {group["transport"] for group in server.status()["groups"]} == {expected}
        yield server


@pytest.fixture(scope="module")
def brake(tmp_path_factory):
    """Once the file "on" is in this folder, loading waits for the file "off"."""
    return tmp_path_factory.mktemp("brake")


@pytest.fixture(scope="module")
def server(tmp_path_factory, brake):
    on_load = {"do": "wait", "only_if": str(brake / "on"), "until": str(brake / "off")}
    config = deployment(
        heartbeat_timeout_s=SILENCE_S,
        step_timeout_s=STEP_S,
        dist_timeout_s=4,
        model_kwargs={"on_load": on_load},
    )
    with Server(config, tmp_path_factory.mktemp("faults")) as server:
        yield server


def healthy_generation(server):
    server.wait_healthy()
    return server.health()["generation"]


class TestOnEitherTransport:
    def test_a_rank_killed_in_a_request_costs_its_client_only_time(self, any_transport, tmp_path):
        server, generation = any_transport, healthy_generation(any_transport)
        pids = server.pids()
        running, _ = hold_request(server, tmp_path, rank=2, at=1, steps=3)
        waiting = ask_later(server, steps=2)
        os.kill(pids[2], signal.SIGKILL)
        assert_right(running.result(), steps=3)
        assert_right(waiting.result(), steps=2)
        fault = last_fault(server, generation)
        # Its peers saw their connections break, and are not blamed.
        assert fault["reason"] == "rank 2 was killed by SIGKILL in core.add"
        assert (fault["ranks"], fault["signal"]) == ([2], "SIGKILL")
        assert not set(pids) & set(server.pids())

    def test_a_rank_that_raises_gives_a_prompt_500_with_its_own_error(self, any_transport):
        server, generation = any_transport, healthy_generation(any_transport)
        reply = ask(server, misdeed={"do": "raise", "rank": 3, "message": "secret \x1b[2J text"})
        assert (reply.status_code, reply.headers["x-should-retry"]) == (500, "false")
        assert reply.json()["error"]["message"].startswith("rank 3 raised RuntimeError in core.add: secret")
        assert "secret" not in server.http.get("/health").text + server.http.get("/metrics").text
        fault = last_fault(server, generation)
        assert fault["ranks"] == [3]
        assert "in misbehave" in fault["stack"]
        assert "\x1b" not in server.log
        assert_right(ask(server))

    def test_running_out_of_memory_on_all_ranks_fails_that_request_alone(self, any_transport):
        server, generation = any_transport, healthy_generation(any_transport)
        other = ask_later(server, steps=20, step_seconds=0.02)
        reply = ask(server, steps=2, misdeed={"do": "out_of_memory", "at": 1})
        assert (reply.status_code, reply.json()["error"]["code"]) == (500, "out_of_memory")
        assert "ran out of memory in core.add" in reply.json()["error"]["message"]
        assert_right(other.result(), 20)
        server.wait_for(
            lambda: not any(each["requests"] for each in server.status()["ranks"]), "its state to go"
        )
        assert server.health()["generation"] == generation

    def test_running_out_of_memory_while_peers_wait_is_that_ranks_fault(self, any_transport):
        server, generation = any_transport, healthy_generation(any_transport)
        assert ask(server, misdeed={"do": "out_of_memory", "rank": 2}).status_code == 500
        fault = last_fault(server, generation)
        assert fault["ranks"] == [2] and fault["reason"].startswith("rank 2 raised")
        assert_right(ask(server))

    def test_a_stuck_main_thread_is_named_with_its_stack(self, any_transport, tmp_path):
        server, generation = any_transport, healthy_generation(any_transport)
        stuck, _ = hold_request(server, tmp_path, rank=2)
        assert_right(stuck.result())
        fault = last_fault(server, generation)
        assert fault["reason"].startswith(
            "rank 2 has not finished core.add after 2 s; rank 0, rank 1 and rank 3 wait"
        )
        assert fault["ranks"] == [2]
        assert "in misbehave" in fault["stack"]


def test_a_rank_killed_while_idle_fails_health_within_a_second(server, brake):
    generation = healthy_generation(server)
    (brake / "on").touch()  # or the recovery could be over between two probes
    pid, began = server.pids()[1], time.monotonic()
    os.kill(pid, signal.SIGKILL)
    reply = server.wait_for(
        lambda: [r for r in [server.http.get("/health")] if r.status_code != 200], "a 503"
    )[0]
    assert time.monotonic() - began < 1
    assert (reply.status_code, reply.json()["status"]) == (503, "recovering")
    assert reply.json()["reason"].startswith("rank 1 was killed by SIGKILL while idle")
    assert server.http.get("/health/live").status_code == 200
    (brake / "off").touch()
    assert last_fault(server, generation)["ranks"] == [1]
    assert_right(ask(server))


@pytest.mark.parametrize(
    ("deed", "field", "value"), [("segfault", "signal", "SIGSEGV"), ("exit", "exit_code", 7)]
)
def test_a_crash_is_kept_with_its_signal_or_code(server, tmp_path, deed, field, value):
    generation = healthy_generation(server)
    assert_right(ask(server, misdeed={"do": deed, "rank": 1, "once": str(tmp_path / "once")}))
    fault = last_fault(server, generation)
    assert (fault["ranks"], fault[field]) == ([1], value)
    assert ("in misbehave" in fault["stack"]) == (deed == "segfault")


def test_a_stopped_rank_is_named_and_not_those_who_wait(server):
    generation = healthy_generation(server)
    frozen = server.rank(2)
    frozen.suspend()
    assert_right(ask(server))
    fault = last_fault(server, generation)
    assert fault["reason"].startswith("rank 2 has been stopped by a signal")
    assert fault["ranks"] == [2]
    assert is_gone(frozen)


def test_an_idle_rank_whose_main_thread_is_jammed_does_not_stay_green(server):
    generation = healthy_generation(server)
    os.kill(server.pids()[3], signal.SIGUSR2)
    fault = last_fault(server, generation)
    assert fault["reason"] == f"rank 3 has not answered for {SILENCE_S} s while idle"
    assert "in misbehave" in fault["stack"]


def test_the_end_of_the_template_is_survived(server):
    generation = healthy_generation(server)
    server.template().send_signal(signal.SIGHUP)
    fault = last_fault(server, generation)
    assert fault["reason"].startswith(
        "the template process of host 0 was killed by SIGHUP, which ended rank 0,"
    )
    assert (fault["ranks"], fault["signal"]) == ([0, 1, 2, 3], "SIGHUP")
    assert data_of(ask(server, seed=1, file_bytes=2)) == b"10"


def test_background_work_that_waits_its_turn_is_no_stall(server):
    generation = healthy_generation(server)
    slow = {"do": "sleep", "seconds": 0.4 * STEP_S}
    for future in [ask_later(server, seed=1, file_bytes=2, in_background=slow) for _ in range(3)]:
        assert data_of(future.result()) == b"10"
    assert server.health()["generation"] == generation


def test_a_stream_that_has_begun_gets_the_error_and_is_not_repeated(server, tmp_path):
    healthy_generation(server)
    misdeed = {"do": "kill", "rank": 1, "at": 2, "once": str(tmp_path / "once")}
    params = json.dumps({"steps": 4, "emit_each": True, "misdeed": misdeed})
    reply = server.http.post("/generate", data={"text": "hello", "model_kwargs": params})
    lines = [json.loads(line) for line in reply.text.splitlines()]
    assert [line["modality"] for line in lines] == ["text", "text", "error"]
    assert lines[-1]["metadata"]["status"] == 500
    assert b"rank 1 was killed" in base64.b64decode(lines[-1]["data"])


def test_a_late_reply_is_dropped_and_state_freed_when_the_client_hangs_up(server, tmp_path):
    generation = healthy_generation(server)
    misdeed, reached, release = held(tmp_path, at=1)
    running = ask_later(server, steps=10**6, misdeed=misdeed, timeout=0.5)
    queued = ask_later(server, steps=10**6, timeout=0.5)
    for abandoned in (running, queued):
        assert isinstance(abandoned.exception(), httpx.ReadTimeout)
    assert reached.exists()
    server.wait_for(
        lambda: server.status()["requests"] == {"running": 0, "queued": 0}, "both to be cancelled"
    )
    following = ask_later(server, seed=5, steps=2)
    release.touch()
    assert_right(following.result(), steps=2)
    server.wait_for(
        lambda: not any(rank["requests"] for rank in server.status()["ranks"]), "state to be freed"
    )
    assert server.health()["generation"] == generation


def test_a_node_that_refuses_is_no_fault_unless_its_ranks_disagree(server):
    generation = healthy_generation(server)
    reply = ask(server, misdeed={"do": "refuse"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (422, "prompt")
    assert ask(server, flow_raises=True).status_code == 500
    assert_right(ask(server))
    assert server.health()["generation"] == generation
    assert ask(server, misdeed={"do": "refuse", "rank": 1}).status_code == 500
    assert server.status()["last_fault"]["reason"].startswith("rank 1 left core.add without a collective")


def test_a_batch_with_too_few_results_is_a_fault_of_its_rank(server):
    generation = healthy_generation(server)
    assert ask(server, batched=True, too_few_results=True).status_code == 500
    assert "returned 0 results for 1 calls" in last_fault(server, generation)["error"]


def test_a_stalled_encode_and_a_cancelled_future_each_fail_one_request(server, tmp_path):
    generation = healthy_generation(server)
    misdeed, _, release = held(tmp_path, rank=3)
    stalled = ask(server, file_bytes=2, in_background=misdeed)
    release.touch()
    assert (stalled.status_code, stalled.json()["error"]["code"]) == (500, "background_stalled")
    assert ask(server, awaits_cancelled=True).json()["error"]["code"] == "flow_failed"
    assert data_of(ask(server, seed=1, file_bytes=2)) == b"10"
    assert server.status()["requests"] == {"running": 0, "queued": 0}
    assert server.health()["generation"] == generation


def test_slow_but_sound_work_restarts_nothing(server, tmp_path):
    generation = healthy_generation(server)
    # The GIL held past the heartbeat deadline, which silences the heartbeats.
    assert_right(ask(server, misdeed={"do": "hold_gil", "rank": 1, "seconds": SILENCE_S + 0.4}))
    # Background work on a rank that `core` shares leaves that rank free for steps.
    misdeed, reached, release = held(tmp_path, rank=3)
    encoding = ask_later(server, seed=1, file_bytes=2, in_background=misdeed)
    server.wait_for(reached.exists, "the background work to begin")
    assert_right(ask(server))
    release.touch()
    assert data_of(encoding.result()) == b"10"
    # A request that outlasts the step deadline, with the conductor itself paused for as long.
    slow = ask_later(server, steps=4, step_seconds=0.1)
    conductor = psutil.Process(server.process.pid)
    conductor.suspend()
    with contextlib.suppress(httpx.ReadTimeout):
        server.http.get("/health", timeout=STEP_S + 0.2)
    conductor.resume()
    assert_right(slow.result(), steps=4)
    assert server.health() | {"reason": ""} == {
        "status": "healthy",
        "groups_ready": True,
        "ranks_ready": 4,
        "world_size": 4,
        "generation": generation,
        "reason": "",
    }


def test_an_idle_server_costs_nothing_and_outlasts_the_collective_timeout(server):
    generation = healthy_generation(server)
    processes = [psutil.Process(server.process.pid), *server.descendants()]
    before = sum(sum(each.cpu_times()[:2]) for each in processes)
    time.sleep(4.5)  # the idleness is what is tested
    assert sum(sum(each.cpu_times()[:2]) for each in processes) - before < 0.45
    assert_right(ask(server))
    assert server.health()["generation"] == generation


def test_a_request_that_always_crashes_is_quarantined_and_spends_no_restart(tmp_path):
    with Server(deployment(max_restarts=1, max_concurrent_requests=2), tmp_path) as server:
        opener, release = hold_request(server, tmp_path)
        poison = {"misdeed": {"do": "exit", "rank": 2, "at": 1}, "steps": 2}
        poisoned = ask_later(server, **poison)
        bystanders = [ask_later(server, steps=3) for _ in range(3)]
        release()
        reply = poisoned.result()
        assert (reply.status_code, reply.headers["x-should-retry"]) == (500, "false")
        assert "hit twice" in reply.json()["error"]["message"]
        assert_right(opener.result())
        for bystander in bystanders:
            assert_right(bystander.result(), steps=3)
        assert ask(server, **poison).json()["error"]["code"] == "request_quarantined"
        assert server.health()["generation"] == 2

        # Nor does one spend any whose stream has begun, or whose client has left, once it is sent again.
        params = json.dumps({"steps": 2, "emit_each": True, "misdeed": {"do": "kill", "rank": 1, "at": 1}})
        for generation in (3, 4):
            assert '"error"' in server.http.post("/generate", data={"model_kwargs": params}).text
            server.wait_healthy(generation)
        assert server.http.post("/generate", data={"model_kwargs": params}).status_code == 422
        for generation in (5, 6):
            misdeed, reached, _ = held(tmp_path, "abandoned")
            reached.unlink(missing_ok=True)
            job = server.http.post("/v1/videos", json={"prompt": "x", "misdeed": misdeed}).json()
            server.wait_for(reached.exists, "the step to hang")
            server.http.delete(f"/v1/videos/{job['id']}")
            os.kill(server.pids()[0], signal.SIGKILL)
            server.wait_healthy(generation)

        # The one restart is still there to spend, and the fault after it is the end.
        os.kill(server.pids()[0], signal.SIGKILL)
        server.wait_healthy(7)
        descendants = server.descendants()
        os.kill(server.pids()[3], signal.SIGKILL)
        server.wait_for(lambda: server.http.get("/health/live").status_code == 503, "liveness to fail")
        assert server.health()["status"] == "failed"
        assert server.wait_exit() == 1
        assert "max_restarts" in server.log.splitlines()[-1]
        assert "rank 3 was killed" in server.log.splitlines()[-1]
        assert all(map(is_gone, descendants))


def test_a_device_that_fails_every_request_ends_the_server(tmp_path):
    config = deployment(max_restarts=2, model_kwargs={"on_step": {"do": "raise", "rank": 1}})
    with Server(config, tmp_path) as server:
        for generation in range(3):
            server.wait_healthy(generation)
            assert ask(server, f"prompt {generation}").status_code == 500
        server.wait_for_health("failed", "max_restarts")
        assert server.wait_exit() == 1
        assert "rank 1 raised RuntimeError in core.add" in server.log.splitlines()[-1]


def test_failed_recoveries_count_and_queued_requests_are_told(tmp_path):
    broken = tmp_path / "broken"
    on_load = {"do": "raise", "rank": 1, "only_if": str(broken)}
    with Server(deployment(max_restarts=2, model_kwargs={"on_load": on_load}), tmp_path) as server:
        running, _ = hold_request(server, tmp_path)
        broken.touch()
        os.kill(server.pids()[0], signal.SIGKILL)
        assert running.result().status_code == 503
        assert server.wait_exit() == 1
        assert server.log.count("starting generation") == 2
        assert "rank 1 raised RuntimeError while loading" in server.log.splitlines()[-1]
