"""What the supervisor's events mean for requests: steps that end, and domains that fail or change state."""

from mstar.mesh import Domain
from mstar.protocol.ranks import Stored
from mstar.refusal import Refused
from mstar.scheduler.crash_tracker import Crash
from mstar.scheduler.evidence import gather_evidence
from mstar.scheduler.scheduler import Scheduler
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


class MeshEvents:
    def __init__(self, scheduler: Scheduler) -> None:
        context, self._scheduler = scheduler.context, scheduler
        self._sessions, self._canaries, self._crashes = (
            scheduler.sessions,
            scheduler.canaries,
            scheduler.crashes,
        )
        self._cluster, self._clock, self._router = context.cluster, context.cluster.clock, context.router
        self._executor, self._handles, self._memory = context.executor, context.handles, context.memory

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
                self._scheduler.probe(event)
        if self._scheduler.retirement.domains:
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
        self._scheduler.requeue_unstarted(
            [each for each in self._sessions if each.accepted.fingerprint in evidence.fingerprints]
        )
        for ticket in dict.fromkeys(call.ticket for call in calls if call.ticket in self._sessions):
            # One that has come as far as a snapshot has more likely met a device's error than made its own.
            # A stored job is not failed on a likelihood at all: a second crash and the canary decide.
            is_likely_cause = len(evidence.requests) == 1 and not (ticket.snapshot or ticket.is_stored)
            if fault.kind is FaultKind.RAISED and is_likely_cause:
                self._scheduler.finish(
                    ticket, Refused(str(fault), status=500, code="step_failed", retry=False)
                )
            else:
                self._scheduler.retry(ticket, fault.reason)
        self._refuse_quarantined()
        self._scheduler.admit()
        return evidence

    def _drop(self, domain: Domain, reason: str) -> None:
        self._executor.drop_domain(domain.index, reason)
        self._handles.lose_ranks(domain.ranks, reason)
        for session in self._sessions.values():
            session.lose_domain(domain.index, reason)

    def _change_state(self, changed: Domain, state: State) -> None:
        domain, before = changed.index, self._router.states.get(changed.index)
        self._scheduler.retirement.set_state(changed, state)
        if state is State.STOPPING and before is not State.DIAGNOSING:
            self._drop(changed, "its ranks made way for another mesh")
        elif before is State.STOPPING:
            self._handles.sweep(changed.ranks)
        self._memory.set_state(changed, state)
        self._router.set_state(changed, state, self._cluster.placement.layout)
        self._router.absent_ranks = self._cluster.absent_ranks()
        if state in (State.SERVING, State.RETIRED):
            self._crashes.record_sound_domain(domain, self._clock.now())
            self._refuse_quarantined()
            self._scheduler.requeue_unstarted(list(self._sessions))  # so that they can choose this domain too
        elif state is State.SPENT or (
            state is State.DIAGNOSING and before in (State.STARTING, State.PROBING)
        ):
            self._crashes.record_broken_domain(domain)
        if before in (State.PROBING, State.SERVING):
            for canary in [
                each for each, probe in self._canaries.under_way.items() if probe.domain.index == domain
            ]:
                self._scheduler.finish(
                    canary, Refused("its domain failed", status=500, code="interrupted", retry=True)
                )
        self._scheduler.admit()
        self._clock.notify()  # for the calls that wait for a replica

    def _refuse_quarantined(self) -> None:
        for ticket in self._scheduler.queue:
            if self._crashes.is_quarantined(ticket.accepted.fingerprint):
                self._scheduler.finish(
                    ticket, self._crashes.quarantine_error(ticket.accepted.fingerprint, ticket.number)
                )
