"""Admission: which waiting requests start now. Pure.

A suspect, which is a request that has been in a crash, gets a domain to itself. If the fault comes again
it is the cause, and no other request is hit. The other domains go on as usual.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from mstar.scheduler.crash_tracker import Crash, CrashTracker
from mstar.scheduler.routing import Route, Router
from mstar.scheduler.ticket import Ticket
from mstar.supervisor.fault import FaultKind
from mstar.supervisor.states import State


@dataclass
class Admission:
    starts: dict[Ticket, Route] = field(default_factory=dict)
    set_aside: set[int] = field(default_factory=set)  # domains that ordinary requests keep off


def admit(
    queue: Iterable[Ticket],
    running: Mapping[Ticket, Route],
    limit: int,
    router: Router,
    tracker: CrashTracker,
    now: float,
) -> Admission:
    planner = _Planner(running, limit, router)
    waiting = {
        ticket: tracker.crashes_of(ticket.job.fingerprint, now)
        for ticket in queue
        if ticket not in running and not tracker.is_on_hold(ticket.job.fingerprint, now)
    }
    suspects = [ticket for ticket, crashes in waiting.items() if crashes]
    # Of several copies, one that has not crashed yet goes first: its crash proves more.
    for ticket in sorted(suspects, key=lambda ticket: ticket.restarts):
        planner.place_suspect(ticket, waiting.pop(ticket))
    for ticket in waiting:
        planner.share(ticket)
    return planner.admission


class _Planner:
    def __init__(self, running: Mapping[Ticket, Route], limit: int, router: Router) -> None:
        self._running = dict(running)
        self._limit = limit
        self._router = router
        self._is_one_waiting = False
        isolated = {route.isolated_on for route in running.values() if route.isolated_on is not None}
        self.admission = Admission(set_aside=isolated)

    def place_suspect(self, ticket: Ticket, crashes: list[Crash]) -> None:
        if any(each.job.fingerprint == ticket.job.fingerprint for each in self._running):
            return  # one copy at a time, or a bad request would crash every replica
        if self._must_isolate(ticket, crashes):
            self._isolate(ticket, crashes)
        else:
            self.share(ticket)

    def share(self, ticket: Ticket) -> None:
        if len(self._running) < self._limit and self._router.can_serve_on(self._open):
            self._start(ticket, Route())

    def _must_isolate(self, ticket: Ticket, crashes: list[Crash]) -> bool:
        """One kill from outside is too little to stall a request in mid-flow, or all the others, for."""
        node = crashes[-1].node
        is_weak = len(crashes) == 1 and crashes[0].fault.kind is FaultKind.KILLED
        can_spare_one = any(map(self._can_spare, self._open & self._router.domains_with(node)))
        return not is_weak or (not ticket.snapshot and (can_spare_one or not self._is_restarting(node)))

    def _isolate(self, ticket: Ticket, crashes: list[Crash]) -> None:
        node, crashed = crashes[-1].node, {crash.domain for crash in crashes}
        candidates = self._open & self._router.domains_with(node)
        if not candidates or not self._router.can_serve_on(self._open):
            return
        domain = min(
            candidates,
            key=lambda each: (
                not self._is_idle(each),
                not self._can_spare(each),
                each in crashed,
                self._router.load_of(each),
            ),
        )
        if self._is_idle(domain) and len(self._running) < self._limit:
            self.admission.set_aside.add(domain)
            self._start(ticket, Route(isolated_on=domain))
        elif not self._is_one_waiting and (self._can_spare(domain) or not self._is_restarting(node)):
            # Let it empty. But rather than stop all other requests, wait for a domain that is restarting.
            self.admission.set_aside.add(domain)
            self._is_one_waiting = True

    @property
    def _open(self) -> set[int]:
        return self._router.domains_in(State.SERVING) - self.admission.set_aside

    def _can_spare(self, domain: int) -> bool:
        return self._router.can_serve_on(self._open - {domain})

    def _is_idle(self, domain: int) -> bool:
        """Nothing runs there, and nothing that has started will have to."""
        may_come = not self._can_spare(domain) and Route() in self._running.values()
        return not self._router.load_of(domain) and not may_come

    def _is_restarting(self, node: str) -> bool:
        return not self._router.domains_with(node) <= self._router.domains_in(State.SERVING, State.SPENT)

    def _start(self, ticket: Ticket, route: Route) -> None:
        self.admission.starts[ticket] = self._running[ticket] = route
