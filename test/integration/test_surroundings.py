"""One server, from under which things are taken: its folders, its template and its devices."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from test.support.job_model import create, wait_for_job
from test.support.probe import ask, data_of, deployment, held, hold_request, last_fault
from test.support.server import Server, environment, is_gone, wait_until

# For a GPU that dies, each file in BASE/device is what rank 1's next trial does. For a debugger, SIGUSR1
# holds the template.
STAND_INS = """
import os, pathlib, signal, sys

if "mstar.worker.template" in sys.orig_argv:
    from mstar.worker.device_trial import DeviceTrial
    from test.support.probe_nodes import misbehave

    base = pathlib.Path(os.environ["BASE"])

    def run(trial, run=DeviceTrial.run):
        if pathlib.Path("/proc/self/comm").read_text() == "mstar-rank-1\\n":
            for file in (base / "device").iterdir():
                file.unlink()
                misbehave({"do": file.name}, 1)
        run(trial)

    DeviceTrial.run = run
    hold = {"do": "wait", "once": base / "held", "until": base / "freed"}
    signal.signal(signal.SIGUSR1, lambda *_: misbehave(hold, 0))
"""


@pytest.fixture(scope="module")
def base():
    """Short enough for socket paths."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for name in ("temp", "work", "site", "device"):
            Path(folder, name).mkdir()
        yield Path(folder)


@pytest.fixture(scope="module")
def server(base):
    (base / "site/sitecustomize.py").write_text(STAND_INS)
    env = {
        "TMPDIR": str(base / "temp"),
        "BASE": str(base),
        "PYTHONPATH": f"{base / 'site'}{os.pathsep}{environment()['PYTHONPATH']}",
    }
    groups = [{"node_names": ["core"], "ranks": [0, 1], "tp_size": 2}, {"node_names": ["tail"], "ranks": [1]}]
    config = deployment(node_groups=groups, heartbeat_timeout_s=1.5)
    command = [sys.executable, "-m", "test.support.doubles", "adopts_orphans"]
    with Server(config, base, env=env, command=command, cwd=base / "work") as server:
        yield server


@pytest.fixture
def generation(server):
    server.wait_healthy()
    return server.health()["generation"]


def remove_everything(folder):
    shutil.rmtree(folder, ignore_errors=True)  # the server may be making it again by then


def remove_empty_folders(folder):
    for each in sorted(folder.rglob("*"), reverse=True):
        with contextlib.suppress(OSError):
            each.rmdir()


def remove_files(folder):
    for parent, _, names in os.walk(folder):
        for name in names:
            Path(parent, name).unlink(missing_ok=True)


def video_of(server, route):
    assert (job := wait_for_job(server, route))["status"] == "completed", job
    return server.http.get(f"{route}/content").content


def assert_serves(server):
    assert data_of(ask(server, seed=1, file_bytes=1)) == b"3"
    assert video_of(server, create(server, seed=2, file_bytes=1)) == b"6"


@pytest.mark.parametrize("clean", [remove_everything, remove_empty_folders, remove_files])
def test_a_cleaner_of_temporary_files_costs_no_request(server, base, generation, tmp_path, clean):
    misdeed, reached, release = held(tmp_path)
    running = create(server, seed=3, file_bytes=1, misdeed=misdeed)
    server.wait_for(reached.exists, "the job to run")
    clean(base / "temp")
    release.touch()
    assert video_of(server, running) == b"9"
    assert_serves(server)
    assert server.health()["generation"] == generation
    assert [each.stat().st_mode & 0o777 for each in (base / "temp").glob("mstar-run-*")] == [0o700]


def test_a_fault_is_diagnosed_and_survived_without_either_folder(server, base, generation, tmp_path):
    running, _ = hold_request(server, tmp_path, seed=1, file_bytes=1)
    remove_everything(base / "work")
    remove_everything(base / "temp")
    server.rank(0).send_signal(signal.SIGSEGV)
    assert "in misbehave" in last_fault(server, generation)["stack"]
    assert data_of(running.result()) == b"3"


def test_a_stopped_template_hides_no_exit(server, generation):
    server.template().suspend()
    server.rank(1).kill()
    assert last_fault(server, generation)["reason"] == "rank 1 was killed by SIGKILL while idle"
    assert "the template process was stopped by a signal" in server.log


def test_a_template_that_does_not_run_hides_no_exit(server, base, generation):
    assert_serves(server)  # so that no back-off is due
    server.template().send_signal(signal.SIGUSR1)
    server.wait_for((base / "held").exists, "the template to be held")
    server.rank(1).kill()
    server.wait_for_health("recovering", "rank 1 was killed by SIGKILL")
    server.wait_for_log("the template process does not answer")
    assert [rank["phase"] for rank in server.status()["ranks"]] == ["down", "down"]
    (base / "freed").touch()
    server.wait_healthy(generation + 1)


@pytest.mark.parametrize(
    ("deed", "reason"),
    [
        ("raise", "rank 1 raised RuntimeError while trying its device"),
        ("wait", "rank 1 has been trying its device"),
    ],
)
def test_a_dead_device_is_found_with_no_request(server, base, generation, deed, reason):
    assert_serves(server)  # so that no back-off is due
    (base / "device" / deed).touch()
    fault = last_fault(server, generation)
    assert fault["reason"].startswith(reason)
    assert "in misbehave" in fault["stack"]


def test_a_new_template_needs_neither_folder_and_the_old_one_leaves_no_zombie(server, base, generation):
    assert_serves(server)
    old = server.descendants()
    remove_everything(base / "work")
    remove_everything(base / "temp")
    server.template().kill()
    reason = "the template process of host 0 was killed by SIGKILL, which ended rank 0 and rank 1"
    assert last_fault(server, generation)["reason"] == reason
    wait_until(lambda: not any(each.is_running() for each in old), "the old processes to be reaped")
    assert_serves(server)


def test_stopping_is_no_fault(server, base, generation):
    descendants, logged = server.descendants(), len(server.log)
    server.process.terminate()
    assert server.wait_exit() == 0
    assert "ERROR" not in server.log[logged:] and "Traceback" not in server.log[logged:]
    assert all(map(is_gone, descendants))
    assert not list((base / "temp").glob("mstar-*"))
