"""`Bindings`: the replica that a session has of each node, and the memory that it has reserved there."""

from collections.abc import Callable, Collection

from mstar.refusal import Refused
from mstar.scheduler.memory_ledger import MemoryLedger
from mstar.scheduler.routing import Binding, Replica, Route, Router
from mstar.scheduler.ticket import Ticket


class Bindings:
    def __init__(
        self, ticket: Ticket, route: Callable[[], Route], router: Router, memory: MemoryLedger
    ) -> None:
        self.by_node: dict[str, Binding] = {}
        self._ticket, self._route, self._router, self._memory = ticket, route, router, memory

    @property
    def intact(self) -> list[Binding]:
        """The bindings whose ranks have not failed."""
        return [each for each in self.by_node.values() if not each.lost_to]

    def domains_with_state(self) -> set[int]:
        """Return the domains that hold the session's state, or may once a step has finished."""
        return {each.replica.domain for each in self.intact if each.holds_state or each.calls_pending}

    def choose(self, node: str) -> Replica | None:
        """Return the best replica that has room. A canary needs none."""
        is_canary, has_room = self._route().probed_ranks, self._memory.has_room
        return next((r for r in self._candidates(node) if is_canary or has_room(self._ticket, r)), None)

    def bind(self, replica: Replica) -> None:
        binding = self.by_node[replica.node] = self._router.bind(replica)
        self._memory.reserve(self._ticket, binding)

    def bind_all(self, nodes: Collection[str]) -> bool:
        """Bind all or none. A node that has no replica at all is left to its first call."""
        for node in nodes:
            self.check_fits(node)
        if any(map(self.lacks_only_room, nodes)):
            return False
        for replica in filter(None, map(self.choose, nodes)):
            self.bind(replica)
        return True

    def release(self, binding: Binding) -> None:
        self._router.unbind(binding)
        self._memory.release(binding)

    def lacks_only_room(self, node: str) -> bool:
        return self._fits_alone(node) and not self.choose(node)

    def check_fits(self, node: str) -> None:
        """Raise `Refused` if the replicas that serve are too small, and no other is about to."""
        replicas = self._candidates(node)
        if replicas and not self._fits_alone(node) and not self._router.is_restarting(node):
            shortage = self._memory.describe_shortage(self._ticket, replicas[0])
            message = f"the ranks that serve now cannot hold this request: {shortage}"
            raise Refused(message, status=503, code="insufficient_memory", retry=True)

    def _fits_alone(self, node: str) -> bool:
        return any(self._memory.fits_alone(self._ticket, each) for each in self._candidates(node))

    def _candidates(self, node: str) -> list[Replica]:
        return self._router.candidates(node, self._route(), [each.replica for each in self.intact])
