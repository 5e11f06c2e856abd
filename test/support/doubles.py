"""`python -m test.support.doubles NAME serve ...`: the server, with one part swapped for a broken one."""

import asyncio
import functools
import sys

from mstar.cli import main
from mstar.conductor.generation import Generation
from mstar.conductor.hosts import local
from mstar.conductor.hosts.launcher import Launcher
from mstar.conductor.hosts.roster import Roster
from mstar.protocol.template import Kill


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
    local.LocalHost = functools.partial(local.LocalHost, launcher=Powerless)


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
    gather, find_overdue = Roster.gather, Generation._find_overdue

    async def gather_once_prepared(roster, **options):
        await roster.local.clock.until(lambda: roster.local.prepared, 120)
        await gather(roster, **options)

    Roster.gather = gather_once_prepared
    Generation._find_overdue = lambda self, scene: find_overdue(self, scene) if self.number else None


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    main(sys.argv[2:])
