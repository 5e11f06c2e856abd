"""The scheduler: each accepted request's way from the queue, through its sessions, to its one end."""

import asyncio
import itertools
from collections.abc import Set

from mstar.cluster.cluster import Cluster
from mstar.config import DeploymentConfig
from mstar.refusal import CLIENT_CLOSED, Refused
from mstar.scheduler.admission import admit
from mstar.scheduler.canaries import Canaries
from mstar.scheduler.crash_tracker import CrashTracker, retry_decision
from mstar.scheduler.executor import Executor
from mstar.scheduler.handles import Handles
from mstar.scheduler.memory_ledger import MemoryLedger
from mstar.scheduler.metrics import RequestMetrics
from mstar.scheduler.queue import RequestQueue
from mstar.scheduler.request_log import RequestLog
from mstar.scheduler.retirement import Retirement
from mstar.scheduler.routing import Replica, Route, Router
from mstar.scheduler.session import (
    FlowEnded,
    MeshSession,
    SessionContext,
    SessionEvent,
    SnapshotKept,
    StateLost,
)
from mstar.scheduler.ticket import Accepted, Snapshot, Ticket
from mstar.storage.objects import ObjectFolder
from mstar.supervisor.events import (
    CanaryWanted,
)
from mstar.supervisor.states import State
from mstar.supervisor.supervisor import Supervisor


class Scheduler:
    def __init__(
        self,
        needed_nodes: Set[str],
        cluster: Cluster,
        supervisor: Supervisor,
        metrics: RequestMetrics,
        timeout_s: float | None,
    ) -> None:
        config = cluster.config
        self.queue = RequestQueue(config.max_concurrent_requests, config.max_queued_requests)
        self._cluster = cluster
        self._clock = cluster.clock
        self._supervisor = supervisor
        self._metrics = metrics
        self._timeout_s = timeout_s
        self._router = Router(needed_nodes)
        self.objects = ObjectFolder(cluster.local.paths.objects)
        self._handles = Handles(self.objects)
        self._executor = Executor(supervisor, cluster.clock, self._handles, metrics)
        self.memory = MemoryLedger(cluster.memory_limit, cluster.settled)
        self.context = SessionContext(
            cluster,
            supervisor,
            self._router,
            self._executor,
            self._handles,
            self.memory,
            metrics,
            asyncio.Queue(),
        )
        self.crashes = CrashTracker()
        self.canaries = Canaries(needed_nodes, supervisor)
        self.sessions: dict[Ticket, MeshSession] = {}
        self.retirement = Retirement(self.context)
        self._timers: dict[Ticket, asyncio.TimerHandle] = {}
        self._cancellations: asyncio.Queue[Ticket] = asyncio.Queue()
        self._request_numbers = itertools.count(1)
        self._session_numbers = itertools.count(1)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._read_cancellations())
            tasks.create_task(self.retirement.run(self.sessions.values()))
            while True:
                self._handle_session_event(await self.context.events.get())

    def use_canary(self, accepted: Accepted | None) -> None:
        self.canaries.models_own = accepted

    def reconfigure(self, config: DeploymentConfig) -> None:
        self.queue.max_running, self.queue.max_queued = (
            config.max_concurrent_requests,
            config.max_queued_requests,
        )
        self.admit()

    def check_not_quarantined(self, accepted: Accepted) -> None:
        self.crashes.forget_old(self._clock.now(), (each.accepted.fingerprint for each in self.queue))
        if self.crashes.is_quarantined(accepted.fingerprint):
            raise self.crashes.quarantine_error(accepted.fingerprint, None)

    def add(self, accepted: Accepted, *, stream: bool, request_log: RequestLog | None = None) -> Ticket:
        return self._enqueue(self._new_ticket(accepted, stream, self._clock.now(), request_log))

    def resume(
        self,
        accepted: Accepted,
        snapshot: Snapshot | None,
        age_s: float,
        request_log: RequestLog | None = None,
    ) -> Ticket:
        """A job from the job store, which was accepted `age_s` ago."""
        ticket = self._new_ticket(accepted, False, self._clock.now() - age_s, request_log)
        ticket.snapshot, ticket.progress_elsewhere = snapshot, snapshot.progress if snapshot else 0
        ticket.is_stored = True
        return self._enqueue(ticket)

    async def run_canary(self) -> None:
        """Raises `Refused` where it fails. With no canary, nothing is run."""
        if canary := self.probe(self.canaries.on_demand()):
            await canary.result()

    def adopt_snapshot(self, packed: bytes, progress: float) -> Snapshot:
        """One whose tensors the caller has put in `objects`."""
        return Snapshot(packed, self._handles.adopt_written(packed), progress, 0, 0)

    def serving_replicas(self, node: str) -> list[Replica]:
        return self._router.serving_replicas(node)

    def slowdowns(self) -> dict[Replica, float]:
        return self._metrics.paces.slowdowns(self._clock.now())

    def work_left_s(self) -> float:
        return self._metrics.forecast.seconds_for(list(self.queue), self.queue.backlog)

    def has_room_on(self, node: str) -> bool:
        """Whether one more request would get more work out of the ranks, and not only wait."""
        dispatcher = self._executor.dispatcher
        is_batched = any(batched == node for batched, _ in dispatcher.batched)
        return is_batched or any(
            dispatcher.are_idle(each.ranks) for each in self._router.serving_replicas(node)
        )

    def turn_away(self, error: Refused, *, started_too: bool) -> None:
        # The youngest first, or each would be given the ranks that an older one has just left.
        for ticket in reversed([*self.canaries.under_way, *self.queue]):
            if started_too or not ticket.has_started:
                self.finish(ticket, error)
        self.admit()

    def _new_ticket(
        self, accepted: Accepted, stream: bool, accepted_at: float, request_log: RequestLog | None
    ) -> Ticket:
        self.check_not_quarantined(accepted)
        number = next(self._request_numbers)
        return Ticket(
            number,
            accepted,
            stream,
            accepted_at,
            self._cancellations,
            request_log=request_log or RequestLog(),
        )

    def _enqueue(self, ticket: Ticket) -> Ticket:
        self.queue.add(ticket)
        ticket.request_log.number, ticket.request_log.modality = ticket.number, ticket.request.modality
        if self._timeout_s:
            self._set_deadline(ticket, self._timeout_s, "--timeout")
        running = [each for each in self.queue if each in self.sessions]
        if len(running) >= self.queue.max_running:  # it takes the place of one that it has overtaken
            self.requeue_unstarted([each for each in running if each.position > ticket.position][-1:])
        self.admit()
        return ticket

    def _handle_session_event(self, event: SessionEvent) -> None:
        session, ticket = event.session, event.session.ticket
        if self.sessions.get(ticket) is not session:
            return  # it has been closed meanwhile
        match event:
            case FlowEnded():
                self.finish(ticket, event.error)
                if event.error and (replica := session.ran_out_of_memory_on):
                    is_serving = self._router.states.get(replica.domain) is State.SERVING
                    if wanted := self.canaries.record_out_of_memory(replica, is_serving=is_serving):
                        self.probe(wanted)
            case StateLost():
                self.retry(ticket, event.reason)
            case SnapshotKept():
                if ticket.is_stored:
                    self.queue.reorder()
                if self.crashes.record_progress(ticket.accepted.fingerprint, event.progress):
                    self._clear_suspect(session)
                    self._end_isolation(session)
                elif self._holds_up_higher_priority(ticket) and not ticket.has_unsaved_outputs:
                    self.sessions.pop(ticket).close()  # it goes on from this snapshot in its turn
                else:
                    return
        self.admit()

    def _holds_up_higher_priority(self, ticket: Ticket) -> bool:
        """Whether one that comes before it by priority waits for memory, or for a place among the running."""
        is_full = len(self.sessions) >= self.queue.max_running
        return any(
            each in self.memory.waiting or (is_full and each not in self.sessions)
            for each in itertools.takewhile(lambda each: each.priority < ticket.priority, self.queue)
        )

    def _end_isolation(self, session: MeshSession) -> None:
        """Free the domain of a suspect that is past its crash, so that the other suspects need not wait."""
        ticket = session.ticket
        waiting = (each.accepted.fingerprint for each in self.queue if each not in self.sessions)
        is_awaited = any(map(self.crashes.crashes_of, waiting))
        if session.route.isolated_on is not None and is_awaited and not ticket.has_unsaved_outputs:
            self.sessions.pop(ticket).close()
        session.route = Route(probed_ranks=session.route.probed_ranks)

    def probe(self, wanted: CanaryWanted) -> Ticket | None:
        if not (accepted := self.canaries.choose_for(wanted)):
            self._supervisor.end_probe(wanted.domain)
            return None
        number, now = next(self._request_numbers), self._clock.now()
        canary = Ticket(number, accepted, False, now, self._cancellations, position=-1, has_started=True)
        self.canaries.under_way[canary] = wanted
        self._set_deadline(canary, self._cluster.config.startup_timeout_s, "startup_timeout_s")
        self.admit()
        return canary

    def admit(self) -> None:
        if self._router.can_serve_on(self._router.domains_in(State.SERVING, State.PROBING)):
            for canary, probe in self.canaries.under_way.items():
                if canary not in self.sessions:
                    self._start(canary, Route(probed_ranks=probe.ranks))
        running = {
            ticket: each.route
            for ticket, each in self.sessions.items()
            if ticket not in self.canaries.under_way
        }
        admission = admit(self.queue, running, self.queue.max_running, self._router, self.crashes)
        self._router.reserved = admission.reserved
        for ticket, route in admission.starts.items():
            self._start(ticket, route)

    def _start(self, ticket: Ticket, route: Route) -> None:
        self.sessions[ticket] = MeshSession(next(self._session_numbers), ticket, route, self.context)
        self.sessions[ticket].start()

    def retry(self, ticket: Ticket, reason: str) -> None:
        session = self.sessions.pop(ticket)
        has_run = session.has_sent_step
        session.close()  # which may yet commit a snapshot
        if ticket.snapshot and any(map(self._handles.is_lost, ticket.snapshot.handles)):
            ticket.snapshot = None
        ticket.restarts += has_run
        ticket.restarts_in_place += has_run
        if error := retry_decision(ticket, reason):
            self.finish(ticket, error)
            return
        lost = ticket.restart()
        if has_run and ticket not in self.canaries.under_way:
            ticket.request_log.restarts += 1
            self._metrics.record_restart(lost)

    def requeue_unstarted(self, tickets: list[Ticket]) -> None:
        for ticket in sorted(tickets, key=lambda ticket: -ticket.position):
            if not self.sessions[ticket].has_sent_step and not ticket.has_unsaved_outputs:
                self.sessions.pop(ticket).close()

    def _set_deadline(self, ticket: Ticket, seconds: float, setting: str) -> None:
        def expire() -> None:
            message = f"no answer within {seconds:g} s ({setting})"
            self.finish(ticket, Refused(message, status=504, code="timeout", retry=False))
            self.admit()

        # From now, since a stored job is not to blame for its wait in the store.
        self._timers[ticket] = asyncio.get_running_loop().call_later(seconds, expire)

    async def _read_cancellations(self) -> None:
        while True:
            if not (ticket := await self._cancellations.get()).is_finished:
                self.finish(ticket, None)
                self.admit()

    def finish(self, ticket: Ticket, error: Refused | None) -> None:
        if ticket.is_cancelled:
            error = Refused("the request was cancelled", status=CLIENT_CLOSED, code="cancelled", retry=False)
        if session := self.sessions.pop(ticket, None):
            if not error:
                self._record_success(session, self._clock.now() - ticket.accepted_at)
            session.close()
        if timer := self._timers.pop(ticket, None):
            timer.cancel()
        ticket.finish(error and error.with_traceback(None))  # whose frames hold the flow's handles
        if ticket.is_cancelled:
            ticket.discard_outputs()
        if ticket in self.canaries.under_way:
            self.canaries.end(ticket)
            return
        self.queue.remove(ticket)
        self._metrics.record_end(ticket)

    def _record_success(self, session: MeshSession, seconds: float) -> None:
        self.crashes.record_success(session.ticket.accepted.fingerprint)
        self.canaries.record_success(session.ticket.accepted, session.replicas_used, seconds)
        self._clear_suspect(session)

    def _clear_suspect(self, session: MeshSession) -> None:
        ranks = {rank for each in session.replicas_used for rank in each.ranks}
        self._supervisor.record_success(session.ticket.number, ranks)
