"""Host 0's process, whether it serves a model or only checks the groups."""

from abc import abstractmethod
from collections.abc import Callable

from mstar.cluster.channel import ControlEndpoint
from mstar.cluster.cluster import Cluster
from mstar.cluster.host_process import HostProcess
from mstar.cluster.leader_link import HostLost, LeaderLink
from mstar.cluster.local import LocalHost
from mstar.config import DeploymentConfig
from mstar.protocol.hosts import AskToDrain, Shutdown
from mstar.protocol.ranks import FromRank
from mstar.storage.objects import ObjectFolder


class Leader(HostProcess):
    def __init__(self, config: DeploymentConfig, local: LocalHost, endpoint: ControlEndpoint | None) -> None:
        super().__init__(config, local)
        silence_s, objects = config.heartbeat_timeout_s, ObjectFolder(local.paths.objects)
        self._link = (
            LeaderLink(endpoint, local.host_count, local.clock, silence_s, objects) if endpoint else None
        )
        self.cluster = Cluster(config, local, self._link)

    @abstractmethod
    def handle(self, event: FromRank | HostLost) -> None: ...

    async def run(self, has_clients: Callable[[], bool] = lambda: False) -> None:
        if self._link:
            self.keep_running(self._link.run(self.health), "the link to the followers")
        self.keep_running(self.cluster.run(), "the reader of the hosts")
        self.keep_running(self._read_cluster(), "the reader of the cluster's events")
        await super().run(has_clients)
        if self._link:
            self._link.close()

    def notify_shutdown(self) -> None:
        code, message = (self.failure.exit_code, f"host 0: {self.failure}") if self.failure else (0, "")
        if self._link:
            self._link.dismiss_all(Shutdown(code, message))

    async def _read_cluster(self) -> None:
        while True:
            event = await self.cluster.events.get()
            if isinstance(event, AskToDrain):
                self.drain()
            elif not self.has_stopped:  # after that, the ranks die because we kill them
                self.handle(event)
