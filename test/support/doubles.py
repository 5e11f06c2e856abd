"""`python -m test.support.doubles NAME serve ...`: the server, with one part swapped for a broken one."""

import asyncio
import ctypes
import sys

from mstar.cli import main
from mstar.cluster import local
from mstar.cluster.cluster import Cluster
from mstar.cluster.launcher import Launcher
from mstar.protocol.template import Kill
from mstar.supervisor.generation import Generation

PR_SET_CHILD_SUBREAPER = 36


def unkillable_ranks():
    """Stands in for ranks that are stuck in a driver, where SIGKILL has no effect."""

    class Powerless(Launcher):
        def send(self, command):
            if not isinstance(command, Kill):
                super().send(command)

        def kill(self):
            pass

        def close(self):
            super().kill()
            return super().close()

    local.REAP_TIMEOUT_S = 1
    local.Launcher = Powerless


def dying_reader():
    """The task that reads the ranks' reports raises once the file "die" is in the private folder."""
    read = local.LocalHost._read_ranks

    async def read_until_told(host):
        reader = asyncio.create_task(read(host))
        await host.clock.until((host.paths.folder / "die").exists)
        reader.cancel()
        raise RuntimeError("the reader has a bug")

    local.LocalHost._read_ranks = read_until_told


def patient_first_start():
    """Lets a test set a `startup_timeout_s` that is shorter than torch's import."""
    wait, find_overdue = Cluster.wait_for_all_hosts, Generation._find_overdue

    async def wait_once_prepared(cluster):
        await cluster.clock.until(lambda: cluster.local.prepared, 120)
        await wait(cluster)

    Cluster.wait_for_all_hosts = wait_once_prepared
    Generation._find_overdue = lambda self, snapshot: find_overdue(self, snapshot) if self.number else None


def adopts_orphans():
    """As PID 1 does, with no need for a namespace."""
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    main(sys.argv[2:])
