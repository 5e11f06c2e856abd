"""One deployment on two hosts: on loopback, and in two network namespaces."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import uuid

import pytest

from test.support.probe import ask, assert_right, data_of, deployment, hold_request, last_fault, replicas
from test.support.ranks import free_port
from test.support.server import MSTAR, Server, config_path, environment, is_gone, run_mstar, wait_until

TOKEN = {"MSTAR_CLUSTER_TOKEN": "a shared secret"}


def flags(index, port, address="127.0.0.1"):
    return ["--nnodes", "2", "--node-rank", str(index), "--master-addr", address, "--master-port", str(port)]


@pytest.fixture
def start(tmp_path):
    """Starts host `index` of one deployment, without waiting for it."""
    port = free_port()
    with contextlib.ExitStack() as servers:

        def start(index, config, *more, env=TOKEN, address="127.0.0.1"):
            server = Server(config, tmp_path, *flags(index, port, address), *more, env=env, healthy=False)
            return servers.enter_context(server)

        start.port = port
        yield start


def test_two_hosts_serve_recover_and_drain_together(start, tmp_path):
    config = deployment()
    # The follower comes first, with its place from LeaderWorkerSet's variables.
    lws = {"LWS_GROUP_SIZE": "2", "LWS_WORKER_INDEX": "1", "LWS_LEADER_ADDRESS": "localhost"}
    with Server(config, tmp_path, "--master-port", start.port, env=TOKEN | lws, healthy=False) as follower:
        follower.wait_for(lambda: "waits for host 0" in follower.health()["reason"], "the follower to wait")
        assert follower.http.get("/health/live").status_code == 200
        leader = start(0, config)
        leader.wait_healthy()
        follower.wait_healthy()
        assert [rank["node_rank"] for rank in leader.status()["ranks"]] == [0, 0, 1, 1]
        transports = [group["transport"] for group in leader.status()["groups"]]
        assert transports == ["shared_memory", "torch", "torch", "shared_memory"]
        assert {child.pid for child in follower.descendants()} >= set(leader.pids()[2:])
        assert_right(ask(leader, steps=3), steps=3)
        refused = ask(follower)
        assert refused.status_code == 503
        assert "the leader, at localhost" in refused.json()["error"]["message"]
        # `tail` is on the follower, so its file crosses in chunks.
        assert data_of(ask(leader, seed=1, file_bytes=3_500_000)) == b"10".ljust(3_500_000, b"\0")

        os.kill(leader.pids()[3], signal.SIGKILL)
        assert last_fault(leader, 0)["reason"] == "rank 3 was killed by SIGKILL while idle"

        running, _ = hold_request(leader, tmp_path, rank=2)
        descendants = follower.descendants()
        follower.process.kill()
        leader.wait_for(
            lambda: "host 1 (rank 2 and rank 3) has not joined" in leader.health()["reason"], "the loss"
        )
        assert leader.health()["status"] == "recovering"
        assert [rank["phase"] for rank in leader.status()["ranks"]] == ["down"] * 4
        assert leader.pids()[2:] == [None, None]
        wait_until(lambda: all(map(is_gone, descendants)), "the follower's ranks to end", 5)

    # One that comes back with another config is turned away alone.
    stranger = start(1, deployment(max_seq_len=7))
    assert stranger.wait_exit() == 2
    assert "max_seq_len (host 0 has 8192, host 1 has 7)" in stranger.log
    follower = start(1, config)
    assert_right(running.result())
    assert last_fault(leader, 1)["ranks"] == [2, 3]

    running, release = hold_request(leader, tmp_path, "drain", rank=2)
    follower.process.terminate()
    leader.wait_for(lambda: leader.health()["status"] == "draining", "the leader to drain")
    release()
    assert_right(running.result())
    assert (leader.wait_exit(), follower.wait_exit()) == (0, 0)


def test_a_slurm_step_drains_though_every_process_is_signalled(tmp_path):
    config, given = deployment(), ("--slurm", "--master-port", free_port())

    def node(index):
        step = {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "SLURM_NODEID": str(index)}
        return Server(config, tmp_path, *given, env=TOKEN | step, healthy=False)

    with node(0) as leader, node(1) as follower:
        leader.wait_healthy()
        running, release = hold_request(leader, tmp_path, rank=2)
        for process in (*leader.descendants(), *follower.descendants(), leader.process, follower.process):
            process.terminate()
        leader.wait_for_health("draining")
        release()
        assert_right(running.result())
        assert (leader.wait_exit(), follower.wait_exit()) == (0, 0)
        assert "SIGTERM" not in leader.log + follower.log


def test_a_follower_outlives_its_leader_and_joins_the_next(start, tmp_path):
    config = deployment(heartbeat_timeout_s=2)
    address = "::1" if has_ipv6() else "127.0.0.1"
    leader, follower = start(0, config, address=address), start(1, config, address=address)
    leader.wait_healthy()
    follower.wait_healthy()
    leader.process.send_signal(signal.SIGSTOP)
    follower.wait_for(lambda: follower.health()["status"] == "recovering", "the follower to give up")
    leader.process.send_signal(signal.SIGCONT)
    assert last_fault(leader, 0)["reason"].startswith("host 0 was paused for ")

    ranks = [child for child in follower.descendants() if child.pid in leader.pids()]
    leader.close()
    follower.wait_for(lambda: follower.health()["status"] == "recovering", "the follower to notice", 5)
    assert follower.http.get("/health/live").status_code == 200
    wait_until(lambda: all(map(is_gone, ranks)), "its ranks to end", 5)
    leader = start(0, config, address=address)
    leader.wait_healthy()
    assert_right(ask(leader))

    # A drain does not wait for a host that has died.
    running, _ = hold_request(leader, tmp_path)
    leader.process.terminate()
    follower.close()
    assert (running.result().status_code, leader.wait_exit(20)) == (503, 0)


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def test_a_lost_host_takes_only_its_own_replica(start, tmp_path):
    config = replicas()
    leader, follower = start(0, config), start(1, config)
    leader.wait_healthy()
    pids = leader.pids()
    here, release = hold_request(leader, tmp_path, "here", rank=0)
    there, _ = hold_request(leader, tmp_path, "there", rank=2)
    follower.close()
    reply = leader.wait_for_health("degraded", "host 1 (rank 2 and rank 3) has not joined")
    assert reply.status_code == 200
    release()
    for request in (here, there):
        assert_right(request.result(), ranks=[0, 1])
    start(1, config)
    leader.wait_healthy(1)
    assert leader.pids()[:2] == pids[:2]


def test_replicas_that_each_span_both_hosts_restart_alone(start, tmp_path):
    config = replicas([0, 2, 1, 3])
    leader, _ = start(0, config), start(1, config)
    leader.wait_healthy()
    pids = leader.pids()
    running, release = hold_request(leader, tmp_path, rank=2, steps=2)
    os.kill(pids[3], signal.SIGKILL)
    assert last_fault(leader, 0)["reason"] == "rank 3 was killed by SIGKILL while idle"
    assert_right(ask(leader), ranks=[1, 3])
    release()
    assert_right(running.result(), steps=2, ranks=[0, 2])
    assert [new == old for new, old in zip(leader.pids(), pids, strict=True)] == [True, False, True, False]


def test_hosts_that_differ_all_stop_and_name_the_fields(start, tmp_path):
    for name in ("ours", "theirs"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(name))
    leader = start(0, deployment(checkpoint=str(tmp_path / "ours")))
    follower = start(1, deployment(checkpoint=str(tmp_path / "theirs"), dtype="bfloat16"))
    for host in (leader, follower):
        assert host.wait_exit() == 2
        assert 'dtype (host 0 has "auto", host 1 has "bfloat16")' in host.log.splitlines()[-1]
        assert "checkpoint (host 0 has " in host.log.splitlines()[-1]
        assert "rendezvous" not in host.log


def test_a_wrong_token_never_joins_and_both_sides_say_so(start, tmp_path):
    config = deployment(startup_timeout_s=3)
    patient = [sys.executable, "-m", "test.support.doubles", "patient_first_start"]
    follower = start(1, deployment(), env={"MSTAR_CLUSTER_TOKEN": "a guess"})
    follower.wait_for(lambda: "waits for host 0" in follower.health()["reason"], "the follower to knock")
    with Server(config, tmp_path, *flags(0, start.port), env=TOKEN, healthy=False, command=patient) as leader:
        follower.wait_for_log("MSTAR_CLUSTER_TOKEN must be the same")
        assert leader.wait_exit() == 1
        assert "host 1 (rank 2 and rank 3) has not joined after 3 s" in leader.log.splitlines()[-1]


def test_check_runs_across_hosts(tmp_path):
    command, port = ["check", config_path(deployment(), tmp_path), "--json"], free_port()
    follower = subprocess.Popen([*MSTAR, *command, *flags(1, port)], env=environment(TOKEN))
    try:
        result = run_mstar(*command, *flags(0, port), env=TOKEN)
        assert (result.returncode, follower.wait(30)) == (0, 0), result.stderr
    finally:
        follower.kill()
        follower.wait(30)
    assert [group["ok"] for group in json.loads(result.stdout)["groups"]] == [True] * 4


IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")


@pytest.fixture
def namespaces():
    """Two namespaces that are joined to each other and to nothing else."""
    if not IP or os.geteuid():
        pytest.skip("network namespaces need root and iproute2")
    names = [f"mstar-{uuid.uuid4().hex[:8]}" for _ in range(2)]

    def ip(index, words):
        subprocess.run([IP, "-n", names[index], *words.split()], check=True, timeout=30)

    with contextlib.ExitStack() as cleanup:
        for name in names:
            if subprocess.run([IP, "netns", "add", name], timeout=30).returncode:
                pytest.skip("this machine does not allow network namespaces")
            cleanup.callback(subprocess.run, [IP, "netns", "delete", name], timeout=30)
        ip(0, f"link add wire type veth peer name wire netns {names[1]}")
        for index in (0, 1):
            ip(index, f"address add 10.77.0.{index + 1}/24 dev wire")
            ip(index, "link set lo up")
            ip(index, "link set wire up")
        yield [[IP, "netns", "exec", name] for name in names], ip


def fetch_inside(enter, url, body=None):
    """The JSON of a request made from inside a namespace, or None while the port is closed."""
    script = (
        "import http.client, sys\n"
        "client = http.client.HTTPConnection('127.0.0.1', 8000, timeout=60)\n"
        "client.request('POST' if sys.argv[2] else 'GET', sys.argv[1], sys.argv[2] or None)\n"
        "sys.stdout.buffer.write(client.getresponse().read())"
    )
    command = [*enter, sys.executable, "-S", "-c", script, url, json.dumps(body) if body else ""]
    return json.loads(subprocess.run(command, capture_output=True, timeout=90).stdout or "{}")


def test_a_link_that_is_cut_and_restored(namespaces, tmp_path):
    enters, ip = namespaces
    config = deployment(heartbeat_timeout_s=2, max_restarts=1)
    hosts = [
        Server(
            config,
            tmp_path,
            *flags(index, 29500, "10.77.0.1"),
            "--port",
            8000,
            env=TOKEN,
            command=enter + MSTAR,
        )
        for index, enter in enumerate(enters)
    ]

    def wait_for(index, status):
        def reached():
            health = fetch_inside(enters[index], "/health")
            return health if health.get("status") == status else None

        return hosts[index].wait_for(reached, f"host {index} to be {status}")

    def assert_serves():
        reply = fetch_inside(enters[0], "/v1/images/generations", {"prompt": "x", "seed": 1, "file_bytes": 3})
        assert reply["data"][0]["b64_json"] == "MTAA"  # "10\0"

    try:
        wait_for(0, "healthy")
        transports = [group["transport"] for group in fetch_inside(enters[0], "/status")["groups"]]
        assert transports == ["shared_memory", "torch", "torch", "shared_memory"]
        assert_serves()
        ip(1, "link set wire down")
        assert wait_for(0, "recovering")["reason"].startswith(
            "host 1, which runs rank 2 and rank 3, has been silent"
        )
        wait_for(1, "recovering")
        ip(1, "link set wire up")
        assert wait_for(0, "healthy")["generation"] == 1
        wait_for(1, "healthy")
        assert_serves()
    finally:
        for host in hosts:
            host.close()
