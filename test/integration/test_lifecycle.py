"""How a server starts, fails to start, and stops."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import tempfile
import termios
import time
from pathlib import Path

import httpx
import psutil
import pytest

from mstar.cluster.machine import usable_cores
from test.support.probe import ask, ask_later, assert_right, deployment, hold_request
from test.support.server import MSTAR, Server, config_path, environment, is_gone, run_mstar, wait_until


@pytest.fixture
def temp():
    """A TMPDIR of the test's own, short enough for socket paths."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


def with_double(name):
    return [sys.executable, "-m", "test.support.doubles", name]


def codes(server):
    return [server.http.get(route).status_code for route in ("/health/live", "/health/groups", "/health")]


def test_health_follows_start_up_and_sigkill_leaves_nothing(tmp_path, temp):
    loading = {"do": "advance", "rank": 2, "until": str(tmp_path / "loaded")}
    config = deployment(model_kwargs={"on_load": loading})
    # Kubernetes injects MSTAR_PORT for a Service named mstar.
    env = {"TMPDIR": str(temp), "MSTAR_PORT": "tcp://10.0.0.1:8000"}
    with Server(config, tmp_path, env=env, healthy=False, command=MSTAR) as server:
        assert codes(server) == [200, 503, 503]
        assert server.health()["status"] == "starting"
        refused = ask(server)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "2")

        server.wait_for(
            lambda: server.health()["reason"].startswith("rank 2 has been loading"), "rank 2 to be late"
        )
        assert codes(server) == [200, 200, 503]
        status = server.status()
        assert [rank["phase"] for rank in status["ranks"]] == ["loading"] * 4  # nobody warms up early
        assert [(each["ranks"], each["ready"]) for each in status["groups"]] == [
            (ranks, True) for ranks in ([0, 1], [0, 2], [1, 3], [2, 3])
        ]

        (tmp_path / "loaded").touch()
        server.wait_healthy()
        assert codes(server) == [200, 200, 200]
        assert assert_right(ask(server))["threads"] == max(1, usable_cores() // 4)
        phases = ["rendezvous", "cpu_groups", "device_groups", "verifying", "loading", "warming", "ready"]
        assert [line.split()[-1] for line in server.log.splitlines() if "rank 2: " in line] == phases

        descendants = server.descendants()
        everyone = [psutil.Process(server.process.pid), *descendants]
        listening = {
            each.laddr.ip for p in everyone for each in p.net_connections() if each.status == "LISTEN"
        }
        assert listening == {"127.0.0.1"}
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()

        descendants[-1].suspend()
        server.process.kill()
        wait_until(lambda: all(map(is_gone, descendants)), "every descendant to end", 5)
        assert list(temp.glob("mstar-*")) == []
        port = server.url.rpartition(":")[2]
    with Server(deployment(), tmp_path, "--port", port, healthy=False) as successor:
        assert successor.url == server.url
        assert codes(successor)[0] == 200
        successor.process.terminate()
        assert successor.wait_exit() == 0


def test_two_servers_start_at_once_and_drain(tmp_path, temp):
    abandoned = temp / "mstar-run-old"
    abandoned.mkdir()
    (abandoned / ".owned").touch()
    config, env = deployment(), {"TMPDIR": str(temp)}
    first, second = (
        Server(config, tmp_path, env=env),
        Server(config, tmp_path, env=env | {"OMP_NUM_THREADS": "2"}),
    )
    try:
        with first, second:
            assert not abandoned.exists()
            assert assert_right(ask(second))["threads"] == 2
            drain_gracefully(first, tmp_path)
            stop_at_a_second_interrupt(second, tmp_path)
    finally:
        second.close()
    assert list(temp.glob("mstar-*")) == []


def drain_gracefully(server, folder):
    running, release = hold_request(server, folder, "drained")
    queued, descendants = ask_later(server), server.descendants()
    os.killpg(server.process.pid, signal.SIGTERM)
    assert (queued.result().status_code, queued.result().headers["x-should-retry"]) == (503, "true")
    assert server.health()["status"] == "draining"
    assert codes(server)[::2] == [200, 503]
    assert ask(server).status_code == 503
    release()
    assert_right(running.result())
    assert server.wait_exit() == 0
    assert all(map(is_gone, descendants))


def stop_at_a_second_interrupt(server, folder):
    running, _ = hold_request(server, folder)
    os.killpg(server.process.pid, signal.SIGINT)
    server.wait_for(lambda: server.health()["status"] == "draining", "the drain")
    os.killpg(server.process.pid, signal.SIGINT)
    assert running.result().status_code == 503
    assert server.wait_exit(10) == 0
    assert "Traceback" not in server.log


def test_a_drain_answers_probes_over_a_stalled_download_and_ends_at_its_deadline(tmp_path):
    with Server(deployment(drain_timeout_s=1.5), tmp_path) as server:
        body = {"prompt": "x", "file_bytes": 10**8}
        with server.http.stream("POST", "/v1/images/generations", json=body):
            server.process.send_signal(signal.SIGHUP)
            server.wait_for(lambda: server.health()["status"] == "draining", "the drain")
            began = time.monotonic()
            while time.monotonic() - began < 0.7:
                assert codes(server)[::2] == [200, 503]
            assert server.wait_exit(20) == 0
        assert "drain_timeout_s" in server.log
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"on_load": {"do": "kill", "rank": 1}}, "error: rank 1 was killed by SIGKILL while loading"),
        (
            {"on_load": {"do": "bad_checkpoint", "rank": 0}},
            "error: rank 0 raised ConfigError while loading: the weights are cut short",
        ),
        (
            {"on_warm_up": {"do": "raise", "rank": 3, "message": "two\nlines"}},
            "error: rank 3 raised RuntimeError in core.warm_up: two lines",
        ),
    ],
)
def test_a_failure_in_the_first_start_is_not_retried(tmp_path, fields, cause):
    with Server(deployment(model_kwargs=fields), tmp_path, healthy=False) as server:
        server.wait_for(lambda: server.health()["status"] == "failed", "the failure")
        assert codes(server) == [503, 503, 503]
        assert server.wait_exit() == 1
        assert server.log.splitlines()[-1] == cause
        assert ("most recent call" in server.log) == ("RuntimeError" in cause)
        assert "starting generation" not in server.log


def test_a_load_may_be_long_but_not_without_progress(tmp_path):
    """Both happen in a recovery, where the deadline need not allow for the imports."""
    slow, stuck = tmp_path / "slow", tmp_path / "stuck"
    misdeeds = {
        "on_load": {"do": "advance", "rank": 1, "only_if": str(slow), "until": str(stuck)},
        "on_warm_up": {"do": "wait", "rank": 2, "only_if": str(stuck)},
    }
    config = deployment(model_kwargs=misdeeds, max_restarts=1, startup_timeout_s=2)
    with Server(config, tmp_path, command=with_double("patient_first_start")) as server:
        slow.touch()
        os.kill(server.pids()[0], signal.SIGKILL)

        def has_loaded_past_the_deadline():
            spans = server.status()["ranks"][1]["timeline"]
            return any(span["phase"] == "loading" and span["seconds"] > 2.5 for span in spans)

        server.wait_for(has_loaded_past_the_deadline, "a long load")
        assert server.health()["status"] == "recovering"
        stuck.touch()
        assert server.wait_exit() == 1
        assert "rank 2 has not finished core.warm_up" in server.log.splitlines()[-1]


def with_site_hook(folder, code):
    """Environment in which every Python process first runs `code`."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": f"{folder}{os.pathsep}{environment()['PYTHONPATH']}"}


STALL_IN_RANK_2 = """
import os, sys, threading, time

def stall(frame, event, _):
    if event == "call" and frame.f_code.co_name == "make_twin" and frame.f_locals["self"].rank == 2:
        time.sleep(600)

os.register_at_fork(after_in_child=lambda: threading.setprofile(stall))
"""


def test_a_rank_that_never_reaches_its_group_is_named(tmp_path):
    env = with_site_hook(tmp_path, STALL_IN_RANK_2)
    with Server(deployment(dist_timeout_s=2), tmp_path, env=env, healthy=False) as server:
        assert server.wait_exit() == 1
        last = server.log.splitlines()[-1]
        assert last.startswith("error: rank 2 has not ")
        assert "the twin of (0, 2) after " in last
        assert "; rank 0 waits for it" in last
        assert "in stall" in server.log


REFUSE_FORKS = """
import sys

if "mstar.worker.template" in sys.orig_argv:
    import mstar.worker.prepare
    mstar.worker.prepare.forked_child_can_use = lambda device_type: False
"""


def test_ranks_are_spawned_where_a_fork_cannot_use_the_device(tmp_path):
    config = deployment(node_groups=[{"node_names": ["core"], "ranks": [0, 1], "tp_size": 2}], max_restarts=0)
    with Server(config, tmp_path, env=with_site_hook(tmp_path, REFUSE_FORKS)) as server:
        assert "each rank starts afresh" in server.log
        assert "mstar.worker.rank" in psutil.Process(server.pids()[1]).cmdline()
        assert_right(ask(server), ranks=[0, 1])
        os.kill(server.pids()[1], signal.SIGKILL)
        assert server.wait_exit() == 1
        assert server.log.splitlines()[-1] == "error: rank 1 was killed by SIGKILL while idle"


def test_no_generation_starts_beside_a_rank_that_survives_sigkill(tmp_path):
    with Server(deployment(), tmp_path, command=with_double("unkillable_ranks")) as server:
        pids = server.pids()
        os.kill(pids[0], signal.SIGKILL)
        server.wait_for(lambda: server.health()["status"] == "failed", "the failure")
        assert f"rank 1 (host {socket.gethostname()}, pid {pids[1]}, device cpu)" in server.health()["reason"]
        assert server.wait_exit() == 1
        assert "starting generation" not in server.log


def test_health_fails_with_a_background_task(tmp_path, temp):
    with Server(
        deployment(), tmp_path, env={"TMPDIR": str(temp)}, command=with_double("dying_reader")
    ) as server:
        (next(temp.glob("mstar-*")) / "die").touch()
        server.wait_for(lambda: codes(server) == [503, 503, 503], "health to fail")
        assert "background task" in server.health()["reason"]
        assert server.wait_exit() == 1


def test_a_taken_port_fails_at_once():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_mstar("serve", "--port", taken.getsockname()[1])
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: --port: ")


def test_more_ranks_than_devices_is_refused_before_any_rank_starts(tmp_path):
    config = config_path(deployment(device="cuda"), tmp_path)
    result = run_mstar("serve", config, "--port", 0, "--gpus", "GPU-0f3a,MIG-77c1")
    assert result.returncode == 2
    assert "this host runs 4 ranks" in result.stderr
    assert "CUDA_VISIBLE_DEVICES=GPU-0f3a,MIG-77c1" in result.stderr
    assert "rendezvous" not in result.stderr


def test_a_terminal_shows_the_phases_live_and_cannot_hold_up_the_probes(tmp_path):
    config = config_path(deployment(model_kwargs={"on_load": {"do": "wait", "rank": 0}}), tmp_path)
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    env = environment({"TERM": "xterm", "COLUMNS": "100"})
    process = subprocess.Popen([*MSTAR, "serve", config, "--port", "0"], stderr=theirs, env=env)
    screen = bytearray()

    def shows_a_late_rank():
        with open(ours, "rb", buffering=0, closefd=False) as terminal:
            screen.extend(terminal.read(2**16) or b"")
        return b"rank 0 has been loading" in screen

    try:
        wait_until(shows_a_late_rank, lambda: screen.decode(errors="replace"))
        assert "━━".encode() in screen
        assert b"rank 0: loading" not in screen
        termios.tcflow(theirs, termios.TCOOFF)  # as Ctrl-S does
        url, began = re.search(rb"listening at (http\S+)", screen)[1].decode(), time.monotonic()
        while time.monotonic() - began < 0.5:
            assert httpx.get(f"{url}/health/live", timeout=5, trust_env=False).status_code == 200
    finally:
        process.kill()
        process.wait(10)
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize("strategy", ["two_pass", "mixed"])
def test_check_verifies_and_times_each_group_with_no_model(tmp_path, strategy):
    groups = [
        {"node_names": ["a"], "ranks": [2, 0, 1], "tp_size": 3},
        {"node_names": ["b"], "ranks": [0, 1], "sp_size": 2},
        {"node_names": ["c"], "ranks": [3]},
    ]
    config = config_path({"model": "anything", "node_groups": groups}, tmp_path)
    result = run_mstar("check", config, "--json", "--device", "cpu", "--group-strategy", strategy)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["ok"], report["strategy"]) == (True, strategy)
    assert [(group["ranks"], group["ok"]) for group in report["groups"]] == [
        ([0, 1], True),
        ([0, 1, 2], True),
    ]
    for group in report["groups"]:
        assert min(group["creation_s"], group["latency_s"], group["bandwidth_bytes_per_s"]) > 0
    ((cpu,),) = (host["devices"] for host in report["hosts"])
    assert 0 < cpu["free_bytes"] <= cpu["total_bytes"] and cpu["attention"] == "flash"


def test_check_fails_and_names_a_missing_rank(tmp_path):
    config = config_path(deployment(dist_timeout_s=1), tmp_path)
    result = run_mstar("check", config, env=with_site_hook(tmp_path, STALL_IN_RANK_2))
    assert result.returncode == 1
    assert "(0, 2)  FAILED" in result.stdout and "attention kernel: flash" in result.stdout
    assert result.stderr.splitlines()[-1].startswith("error: rank 2 has not ")
