"""The conductor: it takes requests to the scheduler, and passes events between that and the supervisor."""

import asyncio
import hashlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import structs
from prometheus_client import CollectorRegistry, Counter

from mstar.checkpoint.locate import Checkpoint
from mstar.cluster.channel import ControlEndpoint
from mstar.cluster.leader_link import HostLost
from mstar.cluster.local import LocalHost
from mstar.conductor.config_watcher import ConfigWatcher
from mstar.conductor.edits import Editor
from mstar.conductor.leader import Leader
from mstar.conductor.open_model import OpenModel
from mstar.config import DeploymentConfig
from mstar.config.live import LIVE_FIELDS
from mstar.models import Model, Request
from mstar.protocol.hosts import SERVING_STATUSES, Health
from mstar.protocol.ranks import FromRank
from mstar.refusal import Refused
from mstar.scheduler.mesh_events import MeshEvents
from mstar.scheduler.metrics import RequestMetrics
from mstar.scheduler.request_log import RequestLog
from mstar.scheduler.scheduler import Scheduler
from mstar.scheduler.ticket import Accepted, Snapshot, Ticket
from mstar.supervisor.events import DomainFailed, MeshSettled, StateChanged
from mstar.supervisor.states import State
from mstar.supervisor.supervisor import Supervisor
from mstar.threads import on_daemon_thread
from mstar.tracing import Tracer

NOT_BEGUN = "the server is stopping and had not begun this request"


class Problem(NamedTuple):
    """Something other than the mesh that keeps this server from doing all of its work."""

    code: str
    reason: str  # for the health routes
    fails_requests: bool = False  # and not only keeps it from taking jobs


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
        self.find_problem: Callable[[], Problem | None] = lambda: None
        # What two servers must have in common to give the same results. Empty until the model is open.
        self.identity: dict[str, str] = {}
        self.checkpoint: dict[str, str] | None = None  # its name, digest and dtype, for clients
        self._opened = OpenModel(model)  # which accepts requests
        self._editor: Editor | None = None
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
        health, problem = self.supervisor.health(), self.find_problem()
        if not problem or health.status not in SERVING_STATUSES:
            return health
        reason = problem.reason if health.status == "healthy" else f"{problem.reason}; {health.reason}"
        # One that can still answer stays in its load balancer, or nobody could fetch results to make room.
        return structs.replace(
            health, status="recovering" if problem.fails_requests else "degraded", reason=reason
        )

    async def accept(
        self, request: Request, *, chosen_by: str = "model", check_room: bool = True
    ) -> Accepted:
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
        accepted = await asyncio.to_thread(self._accept, request)
        while accepted.model is not self.model:  # an edit has come meanwhile, and does not wait for this one
            accepted = await asyncio.to_thread(self._accept, request)
        if self.draining or self.failure:
            self._check_ready()
        self.scheduler.check_not_quarantined(accepted)
        return accepted

    def _accept(self, request: Request) -> Accepted:
        opened, good = self._opened, self._editor.good if self._editor else self._opened
        try:
            return opened.accept_request(request)
        except Refused:
            if opened is good:
                raise
        good.accept_request(request)
        message = "an edit of the config is being tried, under which this request could not be served"
        raise Refused(message, status=503, code="not_ready", retry=True)  # since the edit may yet be rejected

    def resume(
        self,
        accepted: Accepted,
        snapshot: Snapshot | None,
        age_s: float,
        request_log: RequestLog | None = None,
    ) -> Ticket:
        """Queue a job from the job store, or raise `Refused`."""
        if self.draining or self.failure:
            raise Refused(NOT_BEGUN, status=503, code="draining", retry=True)
        return self.scheduler.resume(accepted, snapshot, age_s, request_log)

    async def work(self) -> None:
        mesh_events = MeshEvents(self.scheduler)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._open_model())
            tasks.create_task(self.supervisor.run())
            tasks.create_task(self.scheduler.run())
            while True:
                event = await self.supervisor.next_event()
                if isinstance(event, DomainFailed):
                    self.supervisor.recover(event, mesh_events.interrupt(event))
                    continue
                if isinstance(event, MeshSettled):
                    assert self._editor
                    self._editor.settle(event.failure)
                    continue
                mesh_events.handle(event)
                if isinstance(event, StateChanged):
                    self._restarts.inc(event.state is State.STARTING and self.supervisor.has_served)
                    self._abandon_hopeless_drain()

    def handle(self, event: FromRank | HostLost) -> None:
        self.supervisor.handle(event)

    def drain(self) -> None:
        super().drain()
        self.supervisor.is_draining = True
        error = Refused(NOT_BEGUN, status=503, code="draining", retry=True)
        self.scheduler.turn_away(error, started_too=False)
        self._abandon_hopeless_drain()

    def is_drained(self) -> bool:
        return not self.scheduler.queue

    def notify_shutdown(self) -> None:
        why = f"has failed: {self.failure.reason}" if self.failure else "stopped before this request finished"
        self.scheduler.turn_away(
            Refused(f"the server {why}", status=503, code="stopped", retry=True), started_too=True
        )
        self.supervisor.has_stopped = True
        super().notify_shutdown()

    def _check_ready(self) -> None:
        health = self.health() if self.draining or self.failure else self.supervisor.health()
        # A change of mesh is planned and no fault, so requests wait in the queue for it.
        can_wait = health.status == "recovering" and self.supervisor.is_changing_mesh
        if health.status not in SERVING_STATUSES and not can_wait:
            raise Refused(
                f"the server is {health.status}: {health.reason}", status=503, code="not_ready", retry=True
            )

    async def _open_model(self) -> None:
        await self.clock.until(lambda: self.local.prepared)
        opened = await on_daemon_thread(lambda: OpenModel.of(self.model, self.local))
        self._identify_model()
        await self.clock.until(lambda: not self.cluster.absent_ranks())  # the supervisor holds the deadline
        self._use(await on_daemon_thread(lambda: opened.with_memory_plan(self.cluster)))
        self.supervisor.allow_loading()
        if self.watcher:
            await self.clock.until(lambda: self.supervisor.has_served)
            parts = self.cluster, self.supervisor, self.scheduler.queue
            self._editor = Editor(self.watcher, self._opened, self._use, *parts)
            await self._editor.run()

    def _identify_model(self) -> None:
        """No edit can change what this takes."""
        host = self.local.prepared
        assert host
        options = json.dumps(self.model.result_options(), sort_keys=True)
        self.identity = {
            "checkpoint": host.checkpoint_digest,
            "dtype": self.config.dtype_on(host.device_type)
            + " with fp8" * (self.config.quantization == "fp8"),
            "model_kwargs": hashlib.sha256(options.encode()).hexdigest()[:16],  # since they may hold a token
        }
        if host.checkpoint:
            name = Checkpoint(*host.checkpoint).name
            self.checkpoint = {
                "name": name,
                "digest": host.checkpoint_digest,
                "dtype": self.identity["dtype"],
            }

    def _use(self, opened: OpenModel) -> None:
        self._opened, self.model, self.config = opened, opened.model, opened.model.config
        self.scheduler.use_canary(opened.canary)
        self.scheduler.memory.use(opened.memory.planner if opened.memory else None)
        self.cluster.offloading_ranks = opened.memory.offloading_ranks if opened.memory else lambda _: ()
        self.scheduler.reconfigure(self.config)

    def _abandon_hopeless_drain(self) -> None:
        """A drain does not wait for a host to come back: another server will be quicker."""
        if self.draining and (absence := self.supervisor.describe_awaited_hosts()):
            error = Refused(f"the server is stopping, and {absence}", status=503, code="draining", retry=True)
            self.scheduler.turn_away(error, started_too=True)
