"""Child processes that never outlive their parent."""

import contextlib
import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable

PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15
SERVER_DIED = signal.SIGUSR2  # to the template. Not one that an operator would send to end it


def _prctl(option: int, value: int | bytes) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def signal_on_parent_death(number: signal.Signals, parent: int) -> None:
    _prctl(PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:  # it died before the request took hold
        os.kill(os.getpid(), number)


def name_process(name: str) -> None:
    """What `top` and `ps -o comm` show. Forked ranks otherwise all look like the template."""
    _prctl(PR_SET_NAME, name.encode())


def pass_on_exec(descriptors: Iterable[int], *, passed: bool) -> None:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, passed)


def fork(work: Callable[[], object]) -> int:
    """Run `work` in a child that leads a process group of its own, so that its own children end with it."""
    parent = os.getpid()
    if pid := os.fork():
        return pid
    code = 1
    try:
        signal.set_wakeup_fd(-1)
        for number in (SERVER_DIED, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        os.setpgid(0, 0)
        signal_on_parent_death(signal.SIGKILL, parent)
        work()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def kill(pid: int) -> None:
    """End a child that has not been reaped, and whatever it started."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)  # it may not have made its group yet
    kill_group(pid)


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
