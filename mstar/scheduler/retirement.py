"""Retiring domains: telling the supervisor when no request needs their ranks any more."""

from collections.abc import Collection

from mstar.mesh import Domain
from mstar.scheduler.session import MeshSession, SessionContext
from mstar.supervisor.states import State


class Retirement:
    def __init__(self, context: SessionContext) -> None:
        self.domains: dict[int, Domain] = {}  # by index
        self._context = context

    def set_state(self, domain: Domain, state: State) -> None:
        self.domains.pop(domain.index, None)
        if state is State.RETIRING:
            self.domains[domain.index] = domain

    async def run(self, sessions: Collection[MeshSession]) -> None:
        """`sessions` is a live view of those that are open."""
        context = self._context
        while True:
            await context.cluster.clock.tick()
            for index, domain in list(self.domains.items()):
                is_busy = not context.executor.is_idle(index) or context.handles.is_writing(domain.ranks)
                if not is_busy and not any(each.must_finish_on(index) for each in sessions):
                    context.supervisor.confirm_vacated(self.domains.pop(index))
