"""The runner's own policy, on trivial stages."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from test.gpu.runner.schedule import Schedule
from test.gpu.runner.stage import ROOT, Stage, stage_files
from test.support.server import is_gone, wait_until

PRELUDE = """
import os, pathlib, signal, subprocess, sys, pytest
HERE = pathlib.Path(__file__)

def start_a_server():
    server = subprocess.Popen(["sleep", "120"], start_new_session=True)
    HERE.with_suffix(".new").write_text(str(server.pid))
    HERE.with_suffix(".new").rename(HERE.with_suffix(".pid"))

def test_it(record_property, tmp_path):
"""
HANG = "start_a_server(); signal.pause()"


def write_stages(folder, **bodies):
    for name, body in bodies.items():
        (folder / f"test_{name}.py").write_text(f"{PRELUDE}    {body}\n")


def server_of(folder, name):
    wait_until((file := folder / f"test_{name}.pid").exists, f"the stage {name} to start its server")
    return int(file.read_text())


def has_ended(pid):
    try:
        return is_gone(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def start_runner(tmp_path):
    runners = []

    def start(*arguments, device="cpu", **environment):
        options = ["--device", device, "--folder", tmp_path, "--out", tmp_path / "out", *arguments]
        runner = subprocess.Popen(
            [sys.executable, "-m", "test.gpu.runner", *options],
            cwd=ROOT,
            env=os.environ | {"TMPDIR": str(tmp_path)} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        runners.append(runner)
        return runner

    yield start
    for runner in runners:
        runner.kill()
        runner.communicate(timeout=30)


def report_in(folder):
    return file.read_text() if (file := folder / "out/report.md").exists() else ""


def test_no_stage_hides_another_and_an_interrupted_run_has_its_report(start_runner, tmp_path):
    write_stages(
        tmp_path,
        crashes="start_a_server(); os.kill(os.getpid(), signal.SIGKILL)",
        fails="(tmp_path / 'server.log').write_text('its last words'); assert 1 == 2, 'a wrong sum'",
        malformed="(",
        passes="record_property('peak', 1.25)",
        stuck=f"record_property('so far', 7); (tmp_path / 'a.log').write_text('still here'); {HANG}",
        waits="pass",
    )
    runner = start_runner("--jobs", "1")
    servers = [server_of(tmp_path, name) for name in ("crashes", "stuck")]
    wait_until(lambda: "| so far | 7 |" in report_in(tmp_path), "the report to follow the running stage")
    wait_until(lambda: "still here" in (tmp_path / "out/stuck.log").read_text(), "its log to follow it")
    assert "| stuck | running |" in report_in(tmp_path)
    runner.send_signal(signal.SIGINT)
    printed, report = runner.communicate(timeout=60)[0], report_in(tmp_path)

    assert runner.returncode == 1 and all(map(has_ended, servers))
    results = {"crashes": "crashed", "fails": "failed", "malformed": "failed", "passes": "passed"}
    for name, result in (results | {"stuck": "interrupted"}).items():
        assert f"| {name} | {result} |" in report
        assert [name, result] in [line.split()[:2] for line in printed.splitlines()]
    for text in (
        "| waits | not run |",
        "| peak | 1.25 |",
        "a wrong sum",
        "SyntaxError",
        "'Killed' in test_it",
    ):
        assert text in report
    assert "its last words" in (tmp_path / "out/fails.log").read_text()


@pytest.mark.parametrize(
    ("arguments", "code", "line"),
    [
        (["passes"], 0, "1 of 1 stages passed"),
        (["skips"], 1, "| skips | skipped |"),
        (["passes", "--deadline", "0"], 1, "| passes | not run |"),
    ],
)
def test_the_exit_code_is_0_only_if_every_chosen_stage_passed(start_runner, tmp_path, arguments, code, line):
    write_stages(tmp_path, passes="pass", skips="pytest.skip('no reason')")
    runner = start_runner(*arguments)
    printed = runner.communicate(timeout=60)[0]
    assert (runner.returncode, line in report_in(tmp_path)) == (code, True), printed


def test_a_runner_that_is_killed_leaves_no_process(start_runner, tmp_path):
    write_stages(tmp_path, stuck=HANG)
    runner = start_runner()
    server_of(tmp_path, "stuck")
    descendants = psutil.Process(runner.pid).children(recursive=True)
    runner.kill()
    wait_until(lambda: all(map(is_gone, descendants)), "the stage's processes to end")


def test_without_a_gpu_it_says_so_in_one_line(start_runner, tmp_path):
    write_stages(tmp_path, passes="pass")
    runner = start_runner(device="cuda", CUDA_VISIBLE_DEVICES="")
    (line,) = runner.communicate(timeout=60)[0].splitlines()
    assert runner.returncode == 1 and "finds no GPU" in line and "DEVICE=cpu" in line


def test_a_hang_ends_at_its_deadline_and_only_then_do_stages_have_the_gpu_in_turn(tmp_path):
    alone = "from test.gpu.runner.turn import wait_until_alone; start_a_server(); wait_until_alone()"
    write_stages(tmp_path, early=alone, late=alone, stuck=HANG)
    early, late, stuck = stages = [
        Stage(name, file, "cpu", tmp_path, tmp_path) for name, file in stage_files(tmp_path).items()
    ]
    schedule = Schedule(stages, jobs=1, stage_deadline_s=100)
    try:
        wait_until(lambda: schedule.advance(0) or stuck.result == "running", "two stages to make room")
        servers = [server_of(tmp_path, stage.name) for stage in stages]
        assert schedule.advance(99) == [] and early.turn.is_wanted and late.turn.is_wanted
        assert wait_until(lambda: schedule.advance(101), "the hung stage to end") == [stuck]
        assert early.turn.is_wanted and not late.turn.is_wanted
        assert wait_until(lambda: schedule.advance(200), "the first turn to end") == [late]
        assert wait_until(lambda: schedule.advance(299), "the second turn to end") == [early]
    finally:
        schedule.stop(299, "interrupted")
        wait_until(lambda: schedule.advance(299) is not None and schedule.is_over, "the stages to end")

    assert [stage.result for stage in stages] == ["passed", "passed", "timed out"]
    assert all(map(has_ended, servers))
    ((cause, stacks),) = stuck.problems
    assert cause == "timed out after 101 s in test_it"
    assert 'test_stuck.py", line' in stacks
