"""Processes that have ended. Finding those that nobody has reaped needs Linux."""

import contextlib
import os
import signal
import sys
from pathlib import Path

UNCLAIMED_S = 10


def signal_name(number: int) -> str:
    return {member.value: member.name for member in signal.Signals}.get(number, f"signal {number}")


def describe_exit(code: int) -> str:
    return f"exited with code {code}" if code >= 0 else f"was killed by {signal_name(-code)}"


def unreaped_exit_code(pid: int, parent: int) -> int | None:
    """Return the exit code of a child whose threads have all ended. It is negative for a signal."""
    with contextlib.suppress(OSError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        state, its_parent, threads, status = fields[0], int(fields[1]), int(fields[17]), int(fields[49])
        if state == b"Z" and its_parent == parent and threads <= 1:
            return os.waitstatus_to_exitcode(status)
    return None


class Reaper:
    """Reaps the orphans of a dead template or rank, which a server that is PID 1 inherits."""

    def __init__(self) -> None:
        self._sessions: set[int] = set()
        self._unclaimed = (0, 0.0)  # a pid, and since when

    def reap(self, now: float, template: int | None) -> None:
        """Any other child may be a library's, which wants its exit code, so only PID 1 takes it, and late."""
        self._sessions |= {template} if template else set()  # it leads the session of all that it starts
        takes_all = False  # only the first zombie can be seen, so those behind it share its wait
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            while (pid := _first_zombie()) and pid != template:
                if pid != self._unclaimed[0]:
                    self._unclaimed = pid, now
                takes_all |= os.getpid() == 1 and now - self._unclaimed[1] > UNCLAIMED_S
                if os.getsid(pid) not in self._sessions and not takes_all:
                    return
                os.waitpid(pid, os.WNOHANG)


def _first_zombie() -> int | None:
    if sys.platform != "linux":
        return None
    found = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return found.si_pid if found else None
