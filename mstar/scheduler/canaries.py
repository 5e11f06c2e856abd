"""Canaries: requests that are known to be good, with which to try a domain that keeps failing."""

import logging
from collections import Counter
from collections.abc import Iterable, Set
from typing import Any

from mstar.mesh import name_ranks
from mstar.models import Model, Refused
from mstar.scheduler.intake import accept_request
from mstar.scheduler.routing import Replica
from mstar.scheduler.ticket import Accepted, Ticket
from mstar.supervisor.events import CanaryWanted
from mstar.supervisor.states import State
from mstar.supervisor.supervisor import Supervisor

log = logging.getLogger("mstar.requests")

# After this many requests in a row have run out of memory on a replica, the device may be at fault.
OUT_OF_MEMORY_TO_DOUBT = 3


def make_canary(model: Model[Any]) -> Accepted | None:
    """The model's own. Call it on a thread, once the model is open."""
    try:
        if request := model.canary():
            return accept_request(model, request)
        log.info(
            "the model has no canary(), so a bad device passes for a bad request until one has succeeded"
        )
    except Refused as refusal:
        log.info("the model's canary request cannot be used in this deployment: %s", refusal.message)
    return None


class Canaries:
    """Chooses canaries, and keeps those under way. They are tickets that stand in no queue."""

    def __init__(self, needed_nodes: Set[str], supervisor: Supervisor) -> None:
        self.models_own: Accepted | None = None
        self.under_way: dict[Ticket, CanaryWanted] = {}
        self._needed_nodes, self._supervisor = needed_nodes, supervisor
        self._cheapest: dict[str, tuple[tuple[float, float], Accepted]] = {}  # by node, with its price
        self._out_of_memory: Counter[Replica] = Counter()  # requests in a row

    def record_success(self, accepted: Accepted, replicas: Iterable[Replica], seconds: float) -> None:
        price = accepted.cost, seconds
        for replica in replicas:
            self._out_of_memory.pop(replica, None)
            if replica.node not in self._cheapest or price < self._cheapest[replica.node][0]:
                self._cheapest[replica.node] = price, accepted

    def record_out_of_memory(self, replica: Replica, *, is_serving: bool) -> CanaryWanted | None:
        """Running out of memory restarts nothing, unless even the canary does, as after a leak."""
        self._out_of_memory[replica] += 1
        domain = self._supervisor.supervisor_of(replica.ranks[0])
        if not (domain and is_serving and self._out_of_memory[replica] >= OUT_OF_MEMORY_TO_DOUBT):
            return None
        del self._out_of_memory[replica]
        return CanaryWanted(domain.domain, frozenset(replica.ranks))

    def on_demand(self) -> CanaryWanted:
        """Say where to run one that no fault has asked for, or raise `Refused`."""
        for each in self._supervisor.domains:
            if each.state is State.SERVING and self._needed_nodes & {*each.domain.layout.nodes}:
                return CanaryWanted(each.domain, frozenset(each.domain.ranks))
        raise Refused("no ranks serve", status=503, code="not_ready", retry=True)

    def choose_for(self, wanted: CanaryWanted) -> Accepted | None:
        instances = (each for each in wanted.domain.instances if not wanted.ranks.isdisjoint(each.ranks))
        return self.choose(node for each in instances for node in each.nodes)

    def end(self, canary: Ticket) -> None:
        domain, error = self.under_way.pop(canary).domain, canary.error
        canary.discard_outputs()
        outcome = f"failed: {error.message}" if error else "succeeded"
        log.info("the canary request on %s %s", name_ranks(domain.ranks), outcome)
        if error and error.status < 500 and error.retry is None:
            self.forget(canary.accepted)
        self._supervisor.end_probe(domain)

    def forget(self, accepted: Accepted) -> None:
        """Drop a canary that has been refused, since it can show nothing."""
        if accepted is self.models_own:
            self.models_own = None
        self._cheapest = {node: kept for node, kept in self._cheapest.items() if kept[1] is not accepted}

    def choose(self, nodes: Iterable[str]) -> Accepted | None:
        """One that will use some of `nodes`."""
        nodes = set(nodes)
        if self.models_own and nodes & self._needed_nodes:
            return self.models_own
        known = [kept for node, kept in self._cheapest.items() if node in nodes]
        return min(known, key=lambda kept: kept[0])[1] if known else None
