"""Run a command, and end all that it started: python -m test.gpu.runner.keeper PARENT_PID COMMAND...

Servers lead sessions of their own, so killing a process group would miss them. As a subreaper, this process
inherits them when their parent dies. SIGTERM ends the command early, and so does the parent's death.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time

import psutil

from mstar.worker.processes import signal_on_parent_death

PR_SET_CHILD_SUBREAPER = 36
LAST_WORDS_S = 2
SWEEP_S = 10


def sweep():
    """Kill and reap every descendant. Returns those that outlast the deadline."""
    deadline = time.monotonic() + SWEEP_S
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        time.sleep(0.01)
    return left


def main(parent, *command):
    stop = []
    signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
    signal_on_parent_death(signal.SIGTERM, int(parent))
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = subprocess.Popen(command)
    while child.poll() is None and not stop:  # the parent holds the deadline
        time.sleep(0.02)
    child.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(LAST_WORDS_S)
    code = -signal.SIGKILL if child.returncode is None else child.returncode
    if left := sweep():
        sys.exit(f"the processes {[process.pid for process in left]} outlived SIGKILL by {SWEEP_S} s")
    sys.exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main(*sys.argv[1:])
