"""Finding and reaping processes that have ended."""

import os
import signal
import subprocess
import sys
from unittest import mock

import psutil
import pytest

from mstar.cluster.children import UNCLAIMED_S, Reaper, unreaped_exit_code
from test.support.server import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.mark.parametrize(("script", "code"), [("exit 7", 7), ("kill -9 $$", -signal.SIGKILL)])
def test_an_exit_is_seen_before_the_parent_reaps(script, code):
    with subprocess.Popen(["sh", "-c", f"read line; {script}"], stdin=subprocess.PIPE) as child:
        assert unreaped_exit_code(child.pid, os.getpid()) is None
        child.stdin.close()
        assert wait_until(lambda: unreaped_exit_code(child.pid, os.getpid()), "the exit") == code
        assert unreaped_exit_code(child.pid, os.getppid()) is None


def test_a_librarys_child_keeps_its_exit_code():
    with subprocess.Popen(["sh", "-c", "exit 7"]) as child:
        wait_until(lambda: unreaped_exit_code(child.pid, os.getpid()), "the exit")
        reaper = Reaper()
        for now in (0, 2 * UNCLAIMED_S):
            reaper.reap(now, None)
        assert child.wait(30) == 7


def test_pid_1_reaps_all_that_nobody_has_claimed_after_one_wait():
    pids = [os.posix_spawnp("true", ["true"], os.environ) for _ in range(3)]
    wait_until(lambda: all(unreaped_exit_code(pid, os.getpid()) == 0 for pid in pids), "the exits")
    reaper = Reaper()
    with mock.patch.object(os, "getpid", return_value=1):
        reaper.reap(0, None)
        assert all(map(psutil.pid_exists, pids))
        reaper.reap(UNCLAIMED_S + 1, None)
    assert not any(map(psutil.pid_exists, pids))
