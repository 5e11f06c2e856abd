"""The scheduler: each accepted request's way from the queue, through its sessions, to its one end."""

import asyncio
import itertools
from collections.abc import Set

from mstar.cluster.cluster import Cluster
from mstar.config import DeploymentConfig
from mstar.mesh import Domain
from mstar.protocol.ranks import Stored
from mstar.refusal import CLIENT_CLOSED, Refused
from mstar.scheduler.admission import admit
from mstar.scheduler.canaries import Canaries
from mstar.scheduler.crash_tracker import Crash, CrashTracker, retry_decision
from mstar.scheduler.evidence import gather_evidence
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
    BackgroundFinished,
    CanaryWanted,
    DomainFailed,
    NodesLoaded,
    StateChanged,
    StepEvent,
    StepFinished,
)
from mstar.supervisor.fault import FaultKind
from mstar.supervisor.restart_policy import Evidence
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
        self.memory = MemoryLedger(cluster.memory_limit)
        self._context = SessionContext(
            cluster,
            supervisor,
            self._router,
            self._executor,
            self._handles,
            self.memory,
            metrics,
            asyncio.Queue(),
        )
        self._crashes = CrashTracker()
        self._canaries = Canaries(needed_nodes, supervisor)
        self._sessions: dict[Ticket, MeshSession] = {}
        self._retirement = Retirement(self._context)
        self._timers: dict[Ticket, asyncio.TimerHandle] = {}
        self._cancellations: asyncio.Queue[Ticket] = asyncio.Queue()
        self._request_numbers = itertools.count(1)
        self._session_numbers = itertools.count(1)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._read_cancellations())
            tasks.create_task(self._retirement.run(self._sessions.values()))
            while True:
                self._handle_session_event(await self._context.events.get())

    def use_canary(self, accepted: Accepted | None) -> None:
        self._canaries.models_own = accepted

    def reconfigure(self, config: DeploymentConfig) -> None:
        self.queue.max_running, self.queue.max_queued = (
            config.max_concurrent_requests,
            config.max_queued_requests,
        )
        self._admit()

    def check_not_quarantined(self, accepted: Accepted) -> None:
        self._crashes.forget_old(self._clock.now(), (each.accepted.fingerprint for each in self.queue))
        if self._crashes.is_quarantined(accepted.fingerprint):
            raise self._crashes.quarantine_error(accepted.fingerprint, None)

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
        if canary := self._probe(self._canaries.on_demand()):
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
        for ticket in reversed([*self._canaries.under_way, *self.queue]):
            if started_too or not ticket.has_started:
                self._finish(ticket, error)
        self._admit()

    def handle(self, event: StateChanged | CanaryWanted | NodesLoaded | StepEvent | Stored) -> None:
        match event:
            case Stored():
                self._handles.finish_write(event)
            case StepFinished():
                self._executor.finish_step(event)
            case BackgroundFinished():
                self._executor.finish_background(event)
            case NodesLoaded():
                self._executor.dispatcher.batched |= event.batched
            case StateChanged():
                self._change_state(event.domain, event.state)
            case CanaryWanted():
                self._probe(event)
        if self._retirement.domains:
            self._clock.notify()

    def interrupt(self, failed: DomainFailed) -> Evidence:
        """Deal with the requests on a failed domain, and say what they had to do with its fault."""
        domain, fault = failed.domain.index, failed.fault
        calls = [
            call
            for call in self._executor.calls_in(fault.steps)
            if call.ticket not in self._canaries.under_way
        ]
        has_canary = self._canaries.choose(failed.domain.layout.nodes) is not None
        evidence = gather_evidence(domain, calls, self._sessions.values(), has_canary=has_canary)
        self._drop(failed.domain, fault.reason)
        for fingerprint, call in {call.ticket.accepted.fingerprint: call for call in calls}.items():
            crash = Crash(
                fault, domain, call.replica.node, call.stage, evidence.requests, evidence.has_canary
            )
            self._crashes.record(fingerprint, crash)
        # Copies of a suspect must not take the fault on to another replica.
        self._requeue_unstarted(
            [each for each in self._sessions if each.accepted.fingerprint in evidence.fingerprints]
        )
        for ticket in dict.fromkeys(call.ticket for call in calls if call.ticket in self._sessions):
            # One that has come as far as a snapshot has more likely met a device's error than made its own.
            # A stored job is not failed on a likelihood at all: a second crash and the canary decide.
            is_likely_cause = len(evidence.requests) == 1 and not (ticket.snapshot or ticket.is_stored)
            if fault.kind is FaultKind.RAISED and is_likely_cause:
                self._finish(ticket, Refused(str(fault), status=500, code="step_failed", retry=False))
            else:
                self._retry(ticket, fault.reason)
        self._refuse_quarantined()
        self._admit()
        return evidence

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
        running = [each for each in self.queue if each in self._sessions]
        if len(running) >= self.queue.max_running:  # it takes the place of one that it has overtaken
            self._requeue_unstarted([each for each in running if each.position > ticket.position][-1:])
        self._admit()
        return ticket

    def _handle_session_event(self, event: SessionEvent) -> None:
        session, ticket = event.session, event.session.ticket
        if self._sessions.get(ticket) is not session:
            return  # it has been closed meanwhile
        match event:
            case FlowEnded():
                self._finish(ticket, event.error)
                if event.error and (replica := session.ran_out_of_memory_on):
                    is_serving = self._router.states.get(replica.domain) is State.SERVING
                    if wanted := self._canaries.record_out_of_memory(replica, is_serving=is_serving):
                        self._probe(wanted)
            case StateLost():
                self._retry(ticket, event.reason)
            case SnapshotKept():
                if ticket.is_stored:
                    self.queue.reorder()
                if not self._crashes.record_progress(ticket.accepted.fingerprint, event.progress):
                    return
                self._clear_suspect(session)
                self._end_isolation(session)
        self._admit()

    def _end_isolation(self, session: MeshSession) -> None:
        """Free the domain of a suspect that is past its crash, so that the other suspects need not wait."""
        ticket = session.ticket
        waiting = (each.accepted.fingerprint for each in self.queue if each not in self._sessions)
        is_awaited = any(map(self._crashes.crashes_of, waiting))
        if session.route.isolated_on is not None and is_awaited and not ticket.has_unsaved_outputs:
            self._sessions.pop(ticket).close()
        session.route = Route(probed_ranks=session.route.probed_ranks)

    def _drop(self, domain: Domain, reason: str) -> None:
        self._executor.drop_domain(domain.index, reason)
        self._handles.lose_ranks(domain.ranks, reason)
        for session in self._sessions.values():
            session.lose_domain(domain.index, reason)

    def _change_state(self, changed: Domain, state: State) -> None:
        domain, before = changed.index, self._router.states.get(changed.index)
        self._retirement.set_state(changed, state)
        if state is State.STOPPING and before is not State.DIAGNOSING:
            self._drop(changed, "its ranks made way for another mesh")
        elif before is State.STOPPING:
            self._handles.sweep(changed.ranks)
        self.memory.set_state(changed, state)
        self._router.set_state(changed, state, self._cluster.placement.layout)
        self._router.absent_ranks = self._cluster.absent_ranks()
        if state in (State.SERVING, State.RETIRED):
            self._crashes.record_sound_domain(domain, self._clock.now())
            self._refuse_quarantined()
            self._requeue_unstarted(list(self._sessions))  # so that they can choose this domain too
        elif state is State.SPENT or (
            state is State.DIAGNOSING and before in (State.STARTING, State.PROBING)
        ):
            self._crashes.record_broken_domain(domain)
        if before in (State.PROBING, State.SERVING):
            for canary in [
                each for each, probe in self._canaries.under_way.items() if probe.domain.index == domain
            ]:
                self._finish(canary, Refused("its domain failed", status=500, code="interrupted", retry=True))
        self._admit()
        self._clock.notify()  # for the calls that wait for a replica

    def _probe(self, wanted: CanaryWanted) -> Ticket | None:
        if not (accepted := self._canaries.choose_for(wanted)):
            self._supervisor.end_probe(wanted.domain)
            return None
        number, now = next(self._request_numbers), self._clock.now()
        canary = Ticket(number, accepted, False, now, self._cancellations, position=-1, has_started=True)
        self._canaries.under_way[canary] = wanted
        self._set_deadline(canary, self._cluster.config.startup_timeout_s, "startup_timeout_s")
        self._admit()
        return canary

    def _admit(self) -> None:
        if self._router.can_serve_on(self._router.domains_in(State.SERVING, State.PROBING)):
            for canary, probe in self._canaries.under_way.items():
                if canary not in self._sessions:
                    self._start(canary, Route(probed_ranks=probe.ranks))
        running = {
            ticket: each.route
            for ticket, each in self._sessions.items()
            if ticket not in self._canaries.under_way
        }
        admission = admit(self.queue, running, self.queue.max_running, self._router, self._crashes)
        self._router.reserved = admission.reserved
        for ticket, route in admission.starts.items():
            self._start(ticket, route)

    def _start(self, ticket: Ticket, route: Route) -> None:
        self._sessions[ticket] = MeshSession(next(self._session_numbers), ticket, route, self._context)
        self._sessions[ticket].start()

    def _retry(self, ticket: Ticket, reason: str) -> None:
        session = self._sessions.pop(ticket)
        has_run = session.has_sent_step
        session.close()  # which may yet commit a snapshot
        if ticket.snapshot and any(map(self._handles.is_lost, ticket.snapshot.handles)):
            ticket.snapshot = None
        ticket.restarts += has_run
        ticket.restarts_in_place += has_run
        if error := retry_decision(ticket, reason):
            self._finish(ticket, error)
            return
        lost = ticket.restart()
        if has_run and ticket not in self._canaries.under_way:
            ticket.request_log.restarts += 1
            self._metrics.record_restart(lost)

    def _requeue_unstarted(self, tickets: list[Ticket]) -> None:
        for ticket in sorted(tickets, key=lambda ticket: -ticket.position):
            if not self._sessions[ticket].has_sent_step and not ticket.has_unsaved_outputs:
                self._sessions.pop(ticket).close()

    def _refuse_quarantined(self) -> None:
        for ticket in self.queue:
            if self._crashes.is_quarantined(ticket.accepted.fingerprint):
                self._finish(
                    ticket, self._crashes.quarantine_error(ticket.accepted.fingerprint, ticket.number)
                )

    def _set_deadline(self, ticket: Ticket, seconds: float, setting: str) -> None:
        def expire() -> None:
            message = f"no answer within {seconds:g} s ({setting})"
            self._finish(ticket, Refused(message, status=504, code="timeout", retry=False))
            self._admit()

        # From now, since a stored job is not to blame for its wait in the store.
        self._timers[ticket] = asyncio.get_running_loop().call_later(seconds, expire)

    async def _read_cancellations(self) -> None:
        while True:
            if not (ticket := await self._cancellations.get()).is_finished:
                self._finish(ticket, None)
                self._admit()

    def _finish(self, ticket: Ticket, error: Refused | None) -> None:
        if ticket.is_cancelled:
            error = Refused("the request was cancelled", status=CLIENT_CLOSED, code="cancelled", retry=False)
        if session := self._sessions.pop(ticket, None):
            if not error:
                self._record_success(session, self._clock.now() - ticket.accepted_at)
            session.close()
        if timer := self._timers.pop(ticket, None):
            timer.cancel()
        ticket.finish(error and error.with_traceback(None))  # whose frames hold the flow's handles
        if ticket.is_cancelled:
            ticket.discard_outputs()
        if ticket in self._canaries.under_way:
            self._canaries.end(ticket)
            return
        self.queue.remove(ticket)
        self._metrics.record_end(ticket)

    def _record_success(self, session: MeshSession, seconds: float) -> None:
        self._crashes.record_success(session.ticket.accepted.fingerprint)
        self._canaries.record_success(session.ticket.accepted, session.replicas_used, seconds)
        self._clear_suspect(session)

    def _clear_suspect(self, session: MeshSession) -> None:
        ranks = {rank for each in session.replicas_used for rank in each.ranks}
        self._supervisor.record_success(session.ticket.number, ranks)
