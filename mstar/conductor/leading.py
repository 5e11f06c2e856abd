"""Host 0's process, whether it serves a model or only checks the groups."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from mstar.conductor.diagnosis import Fault
from mstar.conductor.generation import Generation
from mstar.conductor.hosts.channel import Cluster
from mstar.conductor.hosts.local import LocalHost
from mstar.conductor.hosts.roster import Roster
from mstar.conductor.member import Member
from mstar.config import DeploymentConfig
from mstar.protocol.hosts import Health, Shutdown


class Leader(Member):
    def __init__(self, config: DeploymentConfig, local: LocalHost, cluster: Cluster | None) -> None:
        super().__init__(config, local)
        self.roster = Roster(config, local, cluster)
        self.roster.on_drain = self.drain
        self.generation: Generation | None = None

    def current_health(self) -> Health:
        generation = self.generation
        reason = generation.reason() if generation else self.roster.absence() or "the ranks are launching"
        groups_ready = bool(generation and generation.groups_ready)
        return Health("starting", groups_ready, 0, self.config.world_size, 0, reason)

    async def run(self) -> None:
        if self.roster.link:
            self.keep_running(self.roster.link.run(self.health), "the link to the followers")
        await super().run()
        if self.roster.link:
            self.roster.link.close()

    def say_farewell(self) -> None:
        code, message = (self.failure.exit_code, f"host 0: {self.failure}") if self.failure else (0, "")
        self.roster.dismiss_followers(Shutdown(code, message))

    @staticmethod
    async def watch_over(generation: Generation, work: Coroutine[Any, Any, None]) -> Fault | None:
        """Do `work` unless a fault comes first."""
        working, watching = asyncio.create_task(work), asyncio.create_task(generation.watch())
        try:
            await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
            return watching.result() if watching.done() else working.result()
        finally:
            working.cancel()
            watching.cancel()
