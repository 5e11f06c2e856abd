"""The conductor: it takes requests to the scheduler, and passes events between that and the supervisor."""

import asyncio
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter

from mstar.cluster.channel import ControlEndpoint
from mstar.cluster.leader_link import HostLost
from mstar.cluster.local import LocalHost
from mstar.conductor.leader import Leader
from mstar.conductor.threads import on_daemon_thread
from mstar.config import DeploymentConfig
from mstar.models import Model, Refused, Request
from mstar.protocol.hosts import SERVING_STATUSES, Health
from mstar.protocol.ranks import FromRank
from mstar.scheduler.errors import Unserved
from mstar.scheduler.metrics import RequestMetrics
from mstar.scheduler.scheduler import Scheduler
from mstar.scheduler.ticket import Ticket
from mstar.supervisor.events import DomainFailed, StateChanged
from mstar.supervisor.states import State
from mstar.supervisor.supervisor import Supervisor


class Conductor(Leader):
    def __init__(
        self,
        config: DeploymentConfig,
        model: Model[Any],
        local: LocalHost,
        endpoint: ControlEndpoint | None = None,
        request_timeout_s: float | None = None,
    ) -> None:
        super().__init__(config, local, endpoint)
        self.model = model
        self.registry = registry = CollectorRegistry()
        self._restarts = Counter("mstar_restarts", "Generations started after a fault.", registry=registry)
        needed = model.needed_nodes()
        self.supervisor = Supervisor(config, self.cluster, needed)
        self.scheduler = Scheduler(
            model, needed, self.cluster, self.supervisor, RequestMetrics(registry), request_timeout_s
        )

    def current_health(self) -> Health:
        return self.supervisor.health()

    async def submit(self, request: Request, *, stream: bool = False, chosen_by: str = "model") -> Ticket:
        """Accept a request into the queue, or raise `Refused`. The field `chosen_by` set its modality."""
        if request.modality not in self.model.modalities:
            gives = " and ".join(sorted(self.model.modalities))
            raise Refused(f"the model {self.config.model} gives {gives}, not {request.modality}", chosen_by)
        self._check_ready()
        job = await self.scheduler.prepare(request)
        if self.draining or self.failure:
            self._check_ready()
        return self.scheduler.add(job, stream=stream)

    async def work(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._open_model())
            tasks.create_task(self.supervisor.run(list(self.model.nodes)))
            tasks.create_task(self.scheduler.run())
            while True:
                event = await self.supervisor.next_event()
                if isinstance(event, DomainFailed):
                    self.supervisor.recover(event, self.scheduler.interrupt(event))
                    continue
                self.scheduler.handle(event)
                if isinstance(event, StateChanged):
                    self._restarts.inc(event.state is State.STARTING and self.supervisor.has_served)
                    self._abandon_hopeless_drain()

    def handle(self, event: FromRank | HostLost) -> None:
        self.supervisor.handle(event)

    def drain(self) -> None:
        super().drain()
        error = Unserved("the server is stopping and had not begun this request", 503, "draining", retry=True)
        self.scheduler.turn_away(error, started_too=False)
        self._abandon_hopeless_drain()

    def is_drained(self) -> bool:
        return not self.scheduler.queue

    def notify_shutdown(self) -> None:
        why = f"has failed: {self.failure.reason}" if self.failure else "stopped before this request finished"
        self.scheduler.turn_away(Unserved(f"the server {why}", 503, "stopped", retry=True), started_too=True)
        super().notify_shutdown()

    def _check_ready(self) -> None:
        health = self.health()
        if health.status not in SERVING_STATUSES:
            raise Unserved(f"the server is {health.status}: {health.reason}", 503, "not_ready", retry=True)

    async def _open_model(self) -> None:
        await self.clock.until(lambda: self.local.prepared)
        assert self.local.prepared
        checkpoint = self.local.prepared.checkpoint

        def open_model() -> None:
            self.model.open(Path(checkpoint[0]) if checkpoint else None)
            self.scheduler.prepare_canary()

        await on_daemon_thread(open_model)
        self.supervisor.allow_loading()

    def _abandon_hopeless_drain(self) -> None:
        """A drain does not wait for a host to come back: another server will be quicker."""
        if self.draining and (absence := self.supervisor.describe_awaited_hosts()):
            error = Unserved(f"the server is stopping, and {absence}", 503, "draining", retry=True)
            self.scheduler.turn_away(error, started_too=True)
