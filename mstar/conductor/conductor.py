"""The conductor: it takes requests to the scheduler, and passes events between that and the supervisor."""

import asyncio
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter

from mstar import __version__
from mstar.cluster.channel import ControlEndpoint
from mstar.cluster.leader_link import HostLost
from mstar.cluster.local import LocalHost
from mstar.conductor.config_watcher import ConfigWatcher
from mstar.conductor.leader import Leader
from mstar.conductor.memory_check import MemoryCheck
from mstar.config import ConfigError, DeploymentConfig
from mstar.config.live import LIVE_FIELDS, check_live_edit
from mstar.models import Model, Refused, Request
from mstar.protocol.hosts import SERVING_STATUSES, Health
from mstar.protocol.ranks import FromRank
from mstar.scheduler.canaries import make_canary
from mstar.scheduler.errors import Unserved
from mstar.scheduler.intake import make_job
from mstar.scheduler.metrics import RequestMetrics
from mstar.scheduler.scheduler import Scheduler
from mstar.scheduler.ticket import Job, Snapshot, Ticket
from mstar.scheduler.trail import Trail
from mstar.storage.manifest import check_small_files, check_weight_files
from mstar.supervisor.events import DomainFailed, MeshSettled, StateChanged
from mstar.supervisor.states import State
from mstar.supervisor.supervisor import Supervisor
from mstar.threads import on_daemon_thread
from mstar.tracing import Tracer

NOT_BEGUN = "the server is stopping and had not begun this request"


class OpenModel(NamedTuple):
    model: Model[Any]
    canary: Job | None = None
    memory: MemoryCheck | None = None


class Conductor(Leader):
    def __init__(
        self,
        config: DeploymentConfig,
        model: Model[Any],
        local: LocalHost,
        endpoint: ControlEndpoint | None = None,
        request_timeout_s: float | None = None,
        watcher: ConfigWatcher | None = None,
        tracer: Tracer | None = None,
    ) -> None:
        super().__init__(config, local, endpoint)
        self.model = model
        self.watcher = watcher
        self.tracer = tracer or Tracer()
        self._good = OpenModel(model)  # what an edit that fails goes back to
        self._latest = self._good
        if watcher:  # the leader's file then rules, and a follower's copy may lag behind it
            self.cluster.uncompared_facts = LIVE_FIELDS
        self.registry = registry = CollectorRegistry()
        self._restarts = Counter("mstar_restarts", "Generations started after the first.", registry=registry)
        needed = model.needed_nodes()
        self.supervisor = Supervisor(self.cluster, list(model.nodes), needed)
        self.metrics = RequestMetrics(registry, self.clock)
        self.metrics.expect(sorted(model.modalities))
        self.scheduler = Scheduler(needed, self.cluster, self.supervisor, self.metrics, request_timeout_s)

    def current_health(self) -> Health:
        return self.supervisor.health()

    async def submit(self, request: Request, *, stream: bool = False, chosen_by: str = "model") -> Ticket:
        """Accept a request into the queue, or raise `Refused`. The field `chosen_by` set its modality."""
        return self.scheduler.add(await self.accept(request, chosen_by=chosen_by), stream=stream)

    async def accept(self, request: Request, *, chosen_by: str = "model", check_room: bool = True) -> Job:
        """Check a request, or raise `Refused`."""
        if request.modality not in self.model.modalities:
            gives = " and ".join(sorted(self.model.modalities))
            raise Refused(f"the model {self.config.model} gives {gives}, not {request.modality}", chosen_by)
        if request.also and not self.model.joint_modalities.issuperset(request.modalities):
            joint = ", ".join(sorted(self.model.joint_modalities))
            can = f"one output modality{f', or for any of {joint}' if joint else ''}"
            raise Refused(f"ask for {can}, not {' and '.join(request.modalities)}", chosen_by)
        self._check_ready()
        if check_room:
            self.scheduler.queue.check_room()
        job = await asyncio.to_thread(self._make_job, self._latest, request)
        if self.draining or self.failure:
            self._check_ready()
        self.scheduler.check_not_quarantined(job)
        return job

    def resume(self, job: Job, snapshot: Snapshot | None, age_s: float, trail: Trail | None = None) -> Ticket:
        """Queue a job from the job store, or raise `Refused`."""
        if self.draining or self.failure:
            raise Unserved(NOT_BEGUN, 503, "draining", retry=True)
        return self.scheduler.resume(job, snapshot, age_s, trail)

    def model_identity(self) -> dict[str, str]:
        """What two servers must have in common for one to go on from the other's snapshot."""
        host = self.cluster.present[0]
        # A hash, since options may hold a token.
        options = hashlib.sha256(host.facts["model_kwargs"].encode()).hexdigest()[:16]
        return {
            "version": __version__,
            "checkpoint": host.facts["checkpoint"],
            "dtype": self.config.dtype_on(host.device_type),
            "model_kwargs": options,
        }

    async def work(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._open_model())
            tasks.create_task(self.supervisor.run())
            tasks.create_task(self.scheduler.run())
            if self.watcher:
                tasks.create_task(self._apply_edits(self.watcher))
            while True:
                event = await self.supervisor.next_event()
                if isinstance(event, DomainFailed):
                    self.supervisor.recover(event, self.scheduler.interrupt(event))
                    continue
                if isinstance(event, MeshSettled):
                    self._settle_edit(event.failure)
                    continue
                self.scheduler.handle(event)
                if isinstance(event, StateChanged):
                    self._restarts.inc(event.state is State.STARTING and self.supervisor.has_served)
                    self._abandon_hopeless_drain()

    def handle(self, event: FromRank | HostLost) -> None:
        self.supervisor.handle(event)

    def drain(self) -> None:
        super().drain()
        self.supervisor.is_draining = True
        error = Unserved(NOT_BEGUN, 503, "draining", retry=True)
        self.scheduler.turn_away(error, started_too=False)
        self._abandon_hopeless_drain()

    def is_drained(self) -> bool:
        return not self.scheduler.queue

    def notify_shutdown(self) -> None:
        why = f"has failed: {self.failure.reason}" if self.failure else "stopped before this request finished"
        self.scheduler.turn_away(Unserved(f"the server {why}", 503, "stopped", retry=True), started_too=True)
        self.supervisor.has_stopped = True
        super().notify_shutdown()

    @staticmethod
    def _make_job(opened: OpenModel, request: Request) -> Job:
        job = make_job(opened.model, request)
        if opened.memory:
            opened.memory.check(job)
        return job

    def _check_ready(self) -> None:
        health = self.health()
        # A change of mesh is planned and no fault, so requests wait in the queue for it.
        can_wait = health.status == "recovering" and self.supervisor.is_changing_mesh
        if health.status not in SERVING_STATUSES and not can_wait:
            raise Unserved(f"the server is {health.status}: {health.reason}", 503, "not_ready", retry=True)

    async def _open_model(self) -> None:
        await self.clock.until(lambda: self.local.prepared)
        opened = await on_daemon_thread(lambda: self._open(self.model))
        await self.clock.until(lambda: not self.cluster.absent_ranks())  # the supervisor holds the deadline
        self._good = await on_daemon_thread(lambda: self._plan_memory(opened))
        self._use(self._good)
        self.supervisor.allow_loading()

    def _open(self, model: Model[Any]) -> OpenModel:
        assert self.local.prepared
        checkpoint = self.local.prepared.checkpoint
        model.open(Path(checkpoint[0]) if checkpoint else None)
        return OpenModel(model, make_canary(model))

    def _plan_memory(self, opened: OpenModel) -> OpenModel:
        if memory := MemoryCheck.of(opened.model, self.cluster):
            memory.log_what_fits()
        return opened._replace(memory=memory)

    def _use(self, opened: OpenModel) -> None:
        self._latest, self.model, self.config = opened, opened.model, opened.model.config
        self.scheduler.use_canary(opened.canary)
        self.scheduler.memory.use(opened.memory.planner if opened.memory else None)
        self.scheduler.reconfigure(self.config)

    async def _apply_edits(self, watcher: ConfigWatcher) -> None:
        await self.clock.until(lambda: self.supervisor.has_served)
        async for _ in watcher.edits():
            try:
                edited = await on_daemon_thread(lambda: self._open_edited(watcher.load()))
                edited.model.inherit(self.model)
            except Exception as error:  # a model's own code runs here, and no edit may end the server
                watcher.record_outcome(str(error) if isinstance(error, ConfigError) else repr(error))
                continue
            if not self.draining:
                watcher.record_applying()
                self.supervisor.reconfigure(edited.model.config)
                self._use(edited)

    def _open_edited(self, model: Model[Any]) -> OpenModel:
        check_live_edit(self.config, model.config)
        self.cluster.check_room_for(model.config.world_size)
        check_small_files((host := self.cluster.present[0]).manifest)
        if model.config.node_groups != self.config.node_groups and not host.kept_capacity:
            check_weight_files(host.manifest)  # or not even the old mesh could start again
        return self._plan_memory(self._open(model))

    def _settle_edit(self, failure: str | None) -> None:
        assert self.watcher
        if failure:
            self._use(self._good)
        self._good = self._latest
        if failure or self.watcher.status.state == "applying":  # a later edit may have been rejected since
            self.watcher.record_outcome(failure and f"its mesh failed to start: {failure}")

    def _abandon_hopeless_drain(self) -> None:
        """A drain does not wait for a host to come back: another server will be quicker."""
        if self.draining and (absence := self.supervisor.describe_awaited_hosts()):
            error = Unserved(f"the server is stopping, and {absence}", 503, "draining", retry=True)
            self.scheduler.turn_away(error, started_too=True)
