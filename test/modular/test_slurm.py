"""`--slurm`, on the variables that srun sets."""

import os
import subprocess

import pytest

from mstar.cli import hosts
from mstar.cli.slurm import read_node_list
from test.support.server import ROOT

STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NODELIST": "gpu[08-10]",
    "SLURM_JOB_NUM_NODES": "3",
    "SLURM_STEP_NODELIST": "gpu[09-10]",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    "SLURM_NODEID": "1",
    "MSTAR_CLUSTER_TOKEN": "secret",
}
OUTSIDE = dict.fromkeys(STEP)


@pytest.fixture(params=["serve", "check"])
def launch(request, mstar, monkeypatch):
    """Runs a command in STEP until it would start ranks. Gives (index, count, leader) or 2, and the log."""
    find_endpoint, seen = hosts.find_endpoint, {}

    def record(*arguments):
        seen["endpoint"] = find_endpoint(*arguments)
        return seen["endpoint"]

    def start(config, index, count, **_):
        seen["place"] = index, count, seen["endpoint"] and seen["endpoint"].leader
        raise SystemExit(0)

    monkeypatch.setattr(hosts, "find_endpoint", record)
    monkeypatch.setattr("mstar.cluster.local.LocalHost.start", start)

    def run(*flags, **variables):
        clean = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "LWS"))}
        given = {name: value for name, value in (STEP | variables).items() if value is not None}
        monkeypatch.setattr(os, "environ", clean | given)
        port = ("--port", 0) if request.param == "serve" else ()
        code, _, errors = mstar(request.param, "cosmos3_tiny_tp2", *port, *flags)
        return code or seen["place"], errors

    return run


@pytest.mark.parametrize(
    ("text", "first", "count"),
    [
        ("gpu1", "gpu1", 1),
        ("b,a", "b", 2),
        ("n[08-10]", "n08", 3),
        ("n[8-10]", "n8", 3),
        ("n[098-101,7]", "n098", 5),
        ("n[3,07,9-11],m5,k[1-2]", "n3", 8),
        ("login-1,n[1,3]", "login-1", 3),
        ("r[1-2]n[01-03]", "r1n01", 6),
        ("a[1-2]b[3,4][5-6]", "a1b35", 8),
        ("n[1-2]-ib.example,m", "n1-ib.example", 3),
        ("10.0.0.[4-5]", "10.0.0.4", 2),
        ("[1-3]", "1", 3),
        ("n[0-999999999999]", "n0", 10**12),
    ],
)
def test_node_lists(text, first, count):
    assert read_node_list(text) == (first, count)


@pytest.mark.parametrize(
    "text", ["", "a,", "n[]", "n[1-2", "n1]", "n[a-b]", "n[3-1]", "n[1,]", "n[[1]]", "a b"]
)
def test_malformed_node_lists(text):
    with pytest.raises(ValueError, match=r"is not a name|backwards"):
        read_node_list(text)


def test_the_step_and_not_the_job_gives_the_hosts(launch):
    place, log = launch("--slurm")
    assert place == (1, 2, "gpu09") and "alone" not in log
    assert launch("--slurm", "--nnodes", 2, "--node-rank", 1)[0] == (1, 2, "gpu09")
    assert launch("--slurm", "--master-addr", "gpu09-ib")[0] == (1, 2, "gpu09-ib")


def test_a_step_of_one_node_needs_no_token_and_no_notice(launch):
    alone = OUTSIDE | {"SLURM_STEP_NODELIST": "gpu09", "SLURM_NODEID": "0"}
    assert launch("--slurm", **alone)[0] == (0, 1, None)
    assert "alone" not in launch(**alone)[1]


def test_without_the_flag_a_host_says_that_it_stands_alone(launch):
    place, log = launch()
    assert place == (0, 1, None) and log.count("stands alone") == 1 and "2 nodes" in log
    place, log = launch("--nnodes", 2, "--node-rank", 0, "--master-addr", "a")
    assert place == (0, 2, "a") and "alone" not in log
    assert launch(SLURM_STEP_NODELIST="n[")[0] == (0, 1, None)


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ((), OUTSIDE, "not a Slurm step"),
        ((), {"SLURM_STEP_NODELIST": None}, "a job's script or shell"),
        ((), {"SLURM_STEP_NODELIST": "gpu[2-1]"}, "SLURM_STEP_NODELIST=gpu[2-1]: the range"),
        ((), {"SLURM_STEP_NUM_NODES": "3"}, "SLURM_STEP_NUM_NODES is 3"),
        ((), {"SLURM_NODEID": "2"}, "SLURM_NODEID is 2"),
        ((), {"SLURM_NODEID": None}, "SLURM_NODEID is not set"),
        ((), {"SLURM_STEP_TASKS_PER_NODE": "1,2"}, "--ntasks-per-node=1"),
        ((), {"MSTAR_CLUSTER_TOKEN": None}, "2 nodes needs MSTAR_CLUSTER_TOKEN"),
        (("--nnodes", 1), {}, "--nnodes 1 conflicts with --slurm"),
        (("--node-rank", 0), {}, "--node-rank 0 conflicts with --slurm"),
        ((), {"LWS_GROUP_SIZE": "4"}, "LWS_GROUP_SIZE=4 conflicts with --slurm"),
    ],
)
def test_what_cannot_be_right_is_exit_2_with_the_cause(launch, flags, variables, message):
    code, log = launch("--slurm", *flags, **variables)
    assert code == 2 and message in log


@pytest.mark.parametrize("launch", ["serve"], indirect=True)
def test_no_follower_waits_for_a_leader_that_lacks_a_key(launch):
    code, log = launch("--slurm", "--host", "0.0.0.0")
    assert code == 2 and "--no-auth" in log


def test_the_example_outlives_a_node_and_its_allocation_and_needs_a_key(tmp_path):
    def run(**variables):
        job = {
            "PATH": f"{tmp_path}:{os.defpath}",
            "HOME": "/h",
            "SLURMD_NODENAME": "a",
            "SLURM_JOB_NAME": "fox",
        }
        return subprocess.run(["bash", script, "tiny"], env=job | variables, capture_output=True, text=True)

    script, srun = ROOT / "examples/serve.sbatch", tmp_path / "srun"
    srun.write_text('#!/bin/sh\necho "$MSTAR_RESULTS_FOLDER" "$@"\n')
    srun.chmod(0o755)
    step = run(MSTAR_API_KEY="key").stdout.splitlines()[-1]
    folder, *flags = step.partition(" mstar serve tiny ")[0].split()
    # sbatch's --no-kill keeps the allocation, and is not passed on to the steps.
    assert "\n#SBATCH --no-kill\n" in script.read_text()
    assert set(flags) == {"--no-kill", "--kill-on-bad-exit=0", "--wait=0"}
    assert folder == "/h/.local/state/mstar/slurm-fox"
    keyless = run()
    assert keyless.returncode and not keyless.stdout and "MSTAR_API_KEY" in keyless.stderr
