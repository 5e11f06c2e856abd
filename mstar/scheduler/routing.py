"""Routing: which replica of a node a request gets."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Set
from dataclasses import dataclass

from mstar.mesh import Domain, Layout, Ranks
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
    """Where a session should run. By default, anywhere."""

    isolated_on: int | None = None  # a domain that it has to itself
    probed_ranks: frozenset[int] = frozenset()  # those that it is to try, as a canary
    finishes_on: frozenset[int] = frozenset()  # retiring domains that it cannot leave


class Router:
    """Pure. It knows each domain's state from the supervisor's events, and each replica's load."""

    def __init__(self, needed_nodes: Set[str]) -> None:
        self.states: dict[int, State] = {}
        self.reserved: Set[int] = frozenset()  # domains that suspects have, or are waiting for
        self.absent_ranks: Set[int] = frozenset()  # those whose host is away
        self._replicas: dict[str, list[Replica]] = defaultdict(list)  # by node
        self._needed_nodes = needed_nodes
        self._load: Counter[Replica] = Counter()
        self._bound_last: Counter[Replica] = Counter()
        self._turns = itertools.count(1)

    def set_state(self, domain: Domain, state: State, configured: Layout) -> None:
        """A replica keeps its index for as long as it lives. That is its place in the config, if free."""
        is_new = domain.index not in self.states
        self.states[domain.index] = state
        for node in domain.layout.nodes:
            replicas = self._replicas[node]
            for instance in domain.layout.replicas(node) if is_new else ():
                taken = {each.index for each in replicas}
                own = (
                    at for at, each in enumerate(configured.replicas(node)) if each.ranks == instance.ranks
                )
                index = next(at for at in itertools.chain(own, itertools.count()) if at not in taken)
                replicas.append(Replica(node, index, instance.ranks, domain.index))
            if state is State.RETIRED:
                replicas[:] = [each for each in replicas if each.domain != domain.index]
        if state is State.RETIRED:
            del self.states[domain.index]

    def domains_in(self, *states: State) -> set[int]:
        return {domain for domain, state in self.states.items() if state in states}

    def domains_with(self, node: str) -> Set[int]:
        return {each.domain for each in self._replicas[node]}

    def can_serve_on(self, domains: Set[int]) -> bool:
        """Whether `domains` have a replica of every needed node."""
        return all(not self.domains_with(node).isdisjoint(domains) for node in self._needed_nodes)

    def serving_replicas(self, node: str) -> list[Replica]:
        return [each for each in self._replicas[node] if self.states[each.domain] is State.SERVING]

    def is_restarting(self, node: str) -> bool:
        """Whether a replica that does not serve will do so again soon."""
        return any(
            self.states[each.domain] not in (State.SERVING, State.SPENT)
            and self.absent_ranks.isdisjoint(each.ranks)
            for each in self._replicas[node]
        )

    def load_of(self, domain: int) -> int:
        return sum(count for replica, count in self._load.items() if replica.domain == domain)

    def is_usable(self, replica: Replica, route: Route) -> bool:
        state = self.states[replica.domain]
        if state is State.RETIRING:
            return replica.domain in route.finishes_on
        return state is State.SERVING or (state is State.PROBING and bool(route.probed_ranks))

    def replicas_of(self, node: str) -> list[Replica]:
        return self._replicas[node]

    def candidates(self, node: str, route: Route, others: Collection[Replica]) -> list[Replica]:
        """The replicas that a session may have, the best first. It has `others` of other nodes."""
        # Staying in one domain leaves a request exposed to one domain's faults. But a node that not all
        # of them have, such as a single VAE, must not draw every request to its own.
        near = {each.domain for each in others if self.domains_with(each.node) >= self.domains_with(node)}

        def strays(replica: Replica) -> tuple[bool, ...]:
            return (
                route.probed_ranks.isdisjoint(replica.ranks),
                replica.domain != route.isolated_on,
                replica.domain in self.reserved,
            )

        def drawbacks(replica: Replica) -> tuple[int, ...]:
            return (
                replica.domain in route.finishes_on,
                replica.domain not in near,
                self._load[replica],
                self._bound_last[replica],
                replica.index,
            )

        usable = [replica for replica in self._replicas[node] if self.is_usable(replica, route)]
        least = min(map(strays, usable), default=None)
        return sorted((replica for replica in usable if strays(replica) == least), key=drawbacks)

    def bind(self, replica: Replica) -> Binding:
        self._load[replica] += 1
        self._bound_last[replica] = next(self._turns)
        return Binding(replica)

    def unbind(self, binding: Binding) -> None:
        self._load[binding.replica] -= 1
