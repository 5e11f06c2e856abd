"""Routing: which replica of a node a request gets."""

import itertools
from collections import Counter
from collections.abc import Collection, Set
from dataclasses import dataclass

from mstar.mesh import Placement, Ranks
from mstar.supervisor.states import State


@dataclass(frozen=True)
class Replica:
    node: str
    index: int  # among the node's replicas
    ranks: Ranks
    domain: int


@dataclass(eq=False)
class Binding:
    """One session's tie to one replica."""

    replica: Replica
    is_pinned: bool = False  # the flow has asked which replica it has, so that may not change
    has_run: bool = False  # a step has finished there
    holds_state: bool = False
    calls_pending: int = 0
    lost_to: str = ""  # the reason of the fault that ended its ranks


@dataclass(frozen=True)
class Route:
    """Where a session should run. An ordinary one has no wishes."""

    isolated_on: int | None = None  # a domain that it has to itself
    probed_ranks: frozenset[int] = frozenset()  # those that it is to try, as a canary


class Router:
    """Pure. It knows each domain's state from the supervisor's events, and each replica's load."""

    def __init__(self, placement: Placement, needed_nodes: Set[str]) -> None:
        self.replicas = {
            node: [
                Replica(node, index, each.ranks, placement.domain_of(each.ranks[0]).index)
                for index, each in enumerate(placement.layout.replicas(node))
            ]
            for node in placement.layout.nodes
        }
        self.states = {domain.index: State.WAITING_FOR_HOSTS for domain in placement.domains}
        self.set_aside: Set[int] = frozenset()  # domains that suspects have, or are waiting for
        self._domains = {node: {each.domain for each in replicas} for node, replicas in self.replicas.items()}
        self._needed_nodes = needed_nodes
        self._load: Counter[Replica] = Counter()
        self._bound_last: Counter[Replica] = Counter()
        self._turns = itertools.count(1)

    def domains_in(self, *states: State) -> set[int]:
        return {domain for domain, state in self.states.items() if state in states}

    def domains_with(self, node: str) -> Set[int]:
        return self._domains[node]

    def can_serve_on(self, domains: Set[int]) -> bool:
        """Whether `domains` have a replica of every needed node."""
        return all(not self._domains[node].isdisjoint(domains) for node in self._needed_nodes)

    def load_of(self, domain: int) -> int:
        return sum(count for replica, count in self._load.items() if replica.domain == domain)

    def is_usable(self, replica: Replica, route: Route) -> bool:
        state = self.states[replica.domain]
        return state is State.SERVING or (state is State.PROBING and bool(route.probed_ranks))

    def choose(self, node: str, route: Route, others: Collection[Replica]) -> Replica | None:
        """The best usable replica for a session that has `others` of other nodes."""
        # Staying in one domain leaves a request exposed to one domain's faults. But a node that not all
        # of them have, such as a single VAE, must not draw every request to its own.
        near = {each.domain for each in others if self._domains[each.node] >= self._domains[node]}

        def drawbacks(replica: Replica) -> tuple[int, ...]:
            return (
                route.probed_ranks.isdisjoint(replica.ranks),
                replica.domain != route.isolated_on,
                replica.domain in self.set_aside,
                replica.domain not in near,
                self._load[replica],
                self._bound_last[replica],
            )

        usable = (replica for replica in self.replicas[node] if self.is_usable(replica, route))
        return min(usable, key=drawbacks, default=None)

    def bind(self, replica: Replica) -> Binding:
        self._load[replica] += 1
        self._bound_last[replica] = next(self._turns)
        return Binding(replica)

    def unbind(self, binding: Binding) -> None:
        self._load[binding.replica] -= 1
