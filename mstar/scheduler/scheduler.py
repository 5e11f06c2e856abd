"""The scheduler: each accepted request's way from the queue, through its sessions, to its one end."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Set

from mstar.cluster.cluster import Cluster
from mstar.config import DeploymentConfig
from mstar.mesh import Domain, name_ranks
from mstar.models import Refused
from mstar.protocol.ranks import Stored
from mstar.scheduler.admission import admit
from mstar.scheduler.canaries import Canaries
from mstar.scheduler.crash_tracker import Crash, CrashTracker, retry_decision
from mstar.scheduler.errors import CLIENT_CLOSED, Unserved
from mstar.scheduler.evidence import gather_evidence
from mstar.scheduler.executor import Executor
from mstar.scheduler.handles import Handles
from mstar.scheduler.memory_ledger import MemoryLedger
from mstar.scheduler.metrics import RequestMetrics
from mstar.scheduler.queue import RequestQueue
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
from mstar.scheduler.ticket import Job, Snapshot, Ticket
from mstar.scheduler.trail import Trail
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

log = logging.getLogger("mstar.requests")

# After this many requests in a row have run out of memory on a replica, the device may be at fault.
OUT_OF_MEMORY_TO_DOUBT = 3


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
        self._needed_nodes = needed_nodes
        self._router = Router(needed_nodes)
        self.objects = ObjectFolder(cluster.local.paths.objects)
        self._handles = Handles(self.objects)
        self._executor = Executor(supervisor, cluster.clock, self._handles, metrics)
        self.memory = MemoryLedger(cluster.memory_limit)
        self._out_of_memory: Counter[Replica] = Counter()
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
        self._canaries = Canaries(needed_nodes)
        self._sessions: dict[Ticket, MeshSession] = {}
        self._probes: dict[Ticket, CanaryWanted] = {}  # the canaries under way, which are not in the queue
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

    def use_canary(self, job: Job | None) -> None:
        self._canaries.models_own = job

    def reconfigure(self, config: DeploymentConfig) -> None:
        self.queue.max_running, self.queue.max_queued = (
            config.max_concurrent_requests,
            config.max_queued_requests,
        )
        self._admit()

    def check_not_quarantined(self, job: Job) -> None:
        self._crashes.forget_old(self._clock.now(), (each.job.fingerprint for each in self.queue))
        if self._crashes.is_quarantined(job.fingerprint):
            raise self._crashes.quarantine_error(job.fingerprint, None)

    def add(self, job: Job, *, stream: bool, trail: Trail | None = None) -> Ticket:
        return self._enqueue(self._new_ticket(job, stream, self._clock.now(), trail))

    def resume(self, job: Job, snapshot: Snapshot | None, age_s: float, trail: Trail | None = None) -> Ticket:
        """A job from the job store, which was accepted `age_s` ago."""
        ticket = self._new_ticket(job, False, self._clock.now() - age_s, trail)
        ticket.snapshot, ticket.progress_elsewhere = snapshot, snapshot.progress if snapshot else 0
        ticket.is_stored = True
        return self._enqueue(ticket)

    async def run_canary(self) -> None:
        """Raises `Refused` where it fails. With no canary, nothing is run."""
        serving = (each.domain for each in self._supervisor.domains if each.state is State.SERVING)
        if not (
            domain := next((each for each in serving if self._needed_nodes & {*each.layout.nodes}), None)
        ):
            raise Unserved("no ranks serve", 503, "not_ready", retry=True)
        if canary := self._probe(CanaryWanted(domain, frozenset(domain.ranks))):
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

    def turn_away(self, error: Unserved, *, started_too: bool) -> None:
        # The youngest first, or each would be given the ranks that an older one has just left.
        for ticket in reversed([*self._probes, *self.queue]):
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
        calls = [call for call in self._executor.calls_in(fault.steps) if call.ticket not in self._probes]
        has_canary = self._canaries.choose(failed.domain.layout.nodes) is not None
        evidence = gather_evidence(domain, calls, self._sessions.values(), has_canary=has_canary)
        self._drop(failed.domain, fault.reason)
        for fingerprint, call in {call.ticket.job.fingerprint: call for call in calls}.items():
            crash = Crash(
                fault, domain, call.replica.node, call.stage, evidence.requests, evidence.has_canary
            )
            self._crashes.record(fingerprint, crash)
        # Copies of a suspect must not take the fault on to another replica.
        self._requeue_unstarted(
            [each for each in self._sessions if each.job.fingerprint in evidence.fingerprints]
        )
        for ticket in dict.fromkeys(call.ticket for call in calls if call.ticket in self._sessions):
            # One that has come as far as a snapshot has more likely met a device's error than made its own.
            # A stored job is not failed on a likelihood at all: a second crash and the canary decide.
            is_likely_cause = len(evidence.requests) == 1 and not (ticket.snapshot or ticket.is_stored)
            if fault.kind is FaultKind.RAISED and is_likely_cause:
                self._finish(ticket, Unserved(str(fault), 500, "step_failed", retry=False))
            else:
                self._retry(ticket, fault.reason)
        self._refuse_quarantined()
        self._admit()
        return evidence

    def _new_ticket(self, job: Job, stream: bool, accepted_at: float, trail: Trail | None) -> Ticket:
        self.check_not_quarantined(job)
        number = next(self._request_numbers)
        return Ticket(number, job, stream, accepted_at, self._cancellations, trail=trail or Trail())

    def _enqueue(self, ticket: Ticket) -> Ticket:
        self.queue.add(ticket)
        ticket.trail.number, ticket.trail.modality = ticket.number, ticket.request.modality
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
                if event.error and session.ran_out_of_memory_on:
                    self._doubt_memory_of(session.ran_out_of_memory_on)
            case StateLost():
                self._retry(ticket, event.reason)
            case SnapshotKept():
                if ticket.is_stored:
                    self.queue.reorder()
                if not self._crashes.record_progress(ticket.job.fingerprint, event.progress):
                    return
                self._clear_suspect(session)
                self._end_isolation(session)
        self._admit()

    def _doubt_memory_of(self, replica: Replica) -> None:
        """Running out of memory restarts nothing, unless even the canary does, as after a leak."""
        self._out_of_memory[replica] += 1
        domain = self._supervisor.supervisor_of(replica.ranks[0])
        is_serving = self._router.states.get(replica.domain) is State.SERVING
        if domain and is_serving and self._out_of_memory[replica] >= OUT_OF_MEMORY_TO_DOUBT:
            del self._out_of_memory[replica]
            self._probe(CanaryWanted(domain.domain, frozenset(replica.ranks)))

    def _end_isolation(self, session: MeshSession) -> None:
        """It has got past its crash. The other suspects of its batch must not wait for it to finish."""
        ticket = session.ticket
        waiting = (each.job.fingerprint for each in self.queue if each not in self._sessions)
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
            for canary in [each for each, probe in self._probes.items() if probe.domain.index == domain]:
                self._finish(canary, Unserved("its domain failed", 500, "interrupted", retry=True))
        self._admit()
        self._clock.notify()  # for the calls that wait for a replica

    def _probe(self, wanted: CanaryWanted) -> Ticket | None:
        instances = (each for each in wanted.domain.instances if not wanted.ranks.isdisjoint(each.ranks))
        if not (job := self._canaries.choose(node for each in instances for node in each.nodes)):
            self._supervisor.end_probe(wanted.domain)
            return None
        number, now = next(self._request_numbers), self._clock.now()
        canary = Ticket(number, job, False, now, self._cancellations, position=-1, has_started=True)
        self._probes[canary] = wanted
        self._set_deadline(canary, self._cluster.config.startup_timeout_s, "startup_timeout_s")
        self._admit()
        return canary

    def _admit(self) -> None:
        if self._router.can_serve_on(self._router.domains_in(State.SERVING, State.PROBING)):
            for canary, probe in self._probes.items():
                if canary not in self._sessions:
                    self._start(canary, Route(probed_ranks=probe.ranks))
        running = {
            ticket: each.route for ticket, each in self._sessions.items() if ticket not in self._probes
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
        if has_run and ticket not in self._probes:
            ticket.trail.restarts += 1
            self._metrics.record_restart(lost)

    def _requeue_unstarted(self, tickets: list[Ticket]) -> None:
        for ticket in sorted(tickets, key=lambda ticket: -ticket.position):
            if not self._sessions[ticket].has_sent_step and not ticket.has_unsaved_outputs:
                self._sessions.pop(ticket).close()

    def _refuse_quarantined(self) -> None:
        for ticket in self.queue:
            if self._crashes.is_quarantined(ticket.job.fingerprint):
                self._finish(ticket, self._crashes.quarantine_error(ticket.job.fingerprint, ticket.number))

    def _set_deadline(self, ticket: Ticket, seconds: float, setting: str) -> None:
        def expire() -> None:
            message = f"no answer within {seconds:g} s ({setting})"
            self._finish(ticket, Unserved(message, 504, "timeout", retry=False))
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
            error = Unserved("the request was cancelled", CLIENT_CLOSED, "cancelled", retry=False)
        if session := self._sessions.pop(ticket, None):
            if not error:
                self._record_success(session, self._clock.now() - ticket.accepted_at)
            session.close()
        if timer := self._timers.pop(ticket, None):
            timer.cancel()
        ticket.finish(error and error.with_traceback(None))  # whose frames hold the flow's handles
        if ticket.is_cancelled:
            ticket.discard_outputs()
        if probe := self._probes.pop(ticket, None):
            self._end_probe(ticket, probe)
            return
        self.queue.remove(ticket)
        self._metrics.record_end(ticket)

    def _record_success(self, session: MeshSession, seconds: float) -> None:
        job, replicas = session.ticket.job, session.replicas_used
        self._crashes.record_success(job.fingerprint)
        for replica in replicas:
            self._out_of_memory.pop(replica, None)
        self._canaries.record_success(job, (each.node for each in replicas), seconds)
        self._clear_suspect(session)

    def _clear_suspect(self, session: MeshSession) -> None:
        ranks = {rank for each in session.replicas_used for rank in each.ranks}
        self._supervisor.record_success(session.ticket.number, ranks)

    def _end_probe(self, canary: Ticket, probe: CanaryWanted) -> None:
        canary.discard_outputs()
        outcome = f"failed: {canary.error.message}" if canary.error else "succeeded"
        log.info("the canary request on %s %s", name_ranks(probe.domain.ranks), outcome)
        if canary.error and canary.error.status < 500 and not isinstance(canary.error, Unserved):
            self._canaries.forget(canary.job)
        self._supervisor.end_probe(probe.domain)
