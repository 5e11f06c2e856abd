"""Admission: which waiting requests start now. Pure.

A suspect, which is a request that has been in a crash, gets a domain to itself. If the fault comes again
it is the cause, and no other request is hit. The other domains go on as usual.

It moves at once to a domain that is idle. A busy one is emptied for it, unless that is the last one serving
and another is restarting. It then shares that one at once, and waits only after a second crash.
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
    reserved: set[int] = field(default_factory=set)  # domains that are kept for suspects


def admit(
    queue: Iterable[Ticket],
    running: Mapping[Ticket, Route],
    limit: int,
    router: Router,
    tracker: CrashTracker,
) -> Admission:
    planner = _Planner(running, limit, router)
    waiting = {
        ticket: tracker.crashes_of(ticket.accepted.fingerprint)
        for ticket in queue
        if ticket not in running and not tracker.awaits_canary(ticket.accepted.fingerprint)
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
        self._is_emptying_a_domain = False
        isolated = {route.isolated_on for route in running.values() if route.isolated_on is not None}
        self.admission = Admission(reserved=isolated)

    def place_suspect(self, ticket: Ticket, crashes: list[Crash]) -> None:
        if any(each.accepted.fingerprint == ticket.accepted.fingerprint for each in self._running):
            return  # one copy at a time, or a bad request would crash every replica
        if self._must_isolate(ticket, crashes):
            self._isolate(ticket, crashes)
        else:
            self.share(ticket)

    def share(self, ticket: Ticket) -> None:
        if len(self._running) < self._limit and self._router.can_serve_on(self._shared):
            self._start(ticket, Route())

    def _must_isolate(self, ticket: Ticket, crashes: list[Crash]) -> bool:
        """One crash is too little to wait for a restart, and one kill to stall anything in mid-flow."""
        if len(crashes) > 1:
            return True
        node, was_killed = crashes[0].node, crashes[0].fault.kind is FaultKind.KILLED
        if was_killed and ticket.snapshot:
            return False
        candidates = self._shared & self._router.domains_with(node)
        return (
            any(map(self._can_spare, candidates))
            or not self._router.is_restarting(node)
            or (not was_killed and any(map(self._is_idle, candidates)))
        )

    def _isolate(self, ticket: Ticket, crashes: list[Crash]) -> None:
        node, crashed = crashes[-1].node, {crash.domain for crash in crashes}
        candidates = self._shared & self._router.domains_with(node)
        if not candidates or not self._router.can_serve_on(self._shared):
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
            self.admission.reserved.add(domain)
            self._start(ticket, Route(isolated_on=domain))
        elif not self._is_emptying_a_domain and (
            self._can_spare(domain) or not self._router.is_restarting(node)
        ):
            self.admission.reserved.add(domain)
            self._is_emptying_a_domain = True

    @property
    def _shared(self) -> set[int]:
        """The domains that take any request."""
        return self._router.domains_in(State.SERVING) - self.admission.reserved

    def _can_spare(self, domain: int) -> bool:
        return self._router.can_serve_on(self._shared - {domain})

    def _is_idle(self, domain: int) -> bool:
        """Nothing runs there, and nothing that has started will have to."""
        is_needed_later = not self._can_spare(domain) and Route() in self._running.values()
        return not self._router.load_of(domain) and not is_needed_later

    def _start(self, ticket: Ticket, route: Route) -> None:
        self.admission.starts[ticket] = self._running[ticket] = route
