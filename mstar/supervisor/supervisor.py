"""All failure domains together: the server's health, and when it has failed for good."""

import asyncio
import itertools
import logging
import time
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

from mstar.cluster.cluster import Cluster
from mstar.cluster.errors import Fatal
from mstar.cluster.leader_link import HostLost
from mstar.config import DeploymentConfig
from mstar.mesh import Domain, Ranks, name_ranks
from mstar.protocol.hosts import Health, Status
from mstar.protocol.ranks import FromRank, Release, RunStep
from mstar.supervisor.domain import DomainSupervisor
from mstar.supervisor.events import DomainFailed, StateChanged, SupervisorEvent
from mstar.supervisor.fault import Fault
from mstar.supervisor.rank_state import RankState
from mstar.supervisor.restart_policy import Evidence
from mstar.supervisor.states import State

log = logging.getLogger("mstar.conductor")

MOST_REASONS = 3


@dataclass(frozen=True)
class PastFault:
    fault: Fault
    generation: int  # the server's, when it struck
    unix_time: float


class Supervisor:
    def __init__(self, config: DeploymentConfig, cluster: Cluster, needed_nodes: Set[str]) -> None:
        self.placement = cluster.placement
        self.last_fault: PastFault | None = None
        self.has_served = False  # every rank has been warm at once
        self._config = config
        self._cluster = cluster
        self._needed_nodes = needed_nodes
        self._events: asyncio.Queue[SupervisorEvent] = asyncio.Queue()
        self._may_load = asyncio.Event()
        numbers = itertools.count(1)  # shared, so that the highest counts the restarts of all domains
        self.domains = [
            DomainSupervisor(domain, config, cluster, self._events, numbers)
            for domain in self.placement.domains
        ]

    @property
    def generation(self) -> int:
        return max(each.generation.number if each.generation else 0 for each in self.domains)

    def health(self) -> Health:
        size = self.placement.layout.world_size
        down = [each for each in self.domains if each.state is not State.SERVING]
        if not down:
            return Health("healthy", True, size, size, self.generation, "every rank is ready")
        missing = [rank for each in down for rank in each.domain.ranks]
        reasons = list(dict.fromkeys(each.why_not_serving() for each in down))
        if more := len(reasons[MOST_REASONS:]):
            reasons[MOST_REASONS:] = [f"and {more} more in /status"]
        status: Status = "recovering" if self.has_served else "starting"
        if self.has_served and not self._needed_nodes_only_on(down):
            status = "degraded"
            reasons.append(f"serving without {name_ranks(missing)}")
        groups_ready = all(each.generation and each.generation.groups_ready for each in self.domains)
        ranks_ready = size - len(missing) if self.has_served else 0
        return Health(status, groups_ready, ranks_ready, size, self.generation, "; ".join(reasons))

    def supervisor_of(self, rank: int) -> DomainSupervisor:
        return self.domains[self.placement.domain_of(rank).index]

    def rank_states(self) -> list[RankState]:
        states: dict[int, RankState] = {}
        for each in self.domains:
            unlaunched = {
                rank: RankState(rank, self.placement.host_of(rank), 0.0) for rank in each.domain.ranks
            }
            states |= each.generation.ranks if each.generation else unlaunched
        return [states[rank] for rank in sorted(states)]

    def describe_awaited_hosts(self) -> str:
        """The hosts without which no request can finish, or "" if there are none."""
        stuck = [each for each in self.domains if each.state in (State.WAITING_FOR_HOSTS, State.SPENT)]
        ranks = (rank for each in stuck for rank in each.domain.ranks)
        return self._cluster.describe_absent(ranks) if self._needed_nodes_only_on(stuck) else ""

    async def run(self, nodes: Sequence[str]) -> None:
        """Start every domain, with its share of `nodes`, and keep it running."""
        await self._cluster.wait_for_all_hosts()
        async with asyncio.TaskGroup() as tasks:
            for each in self.domains:
                tasks.create_task(each.run(nodes, self._may_load))

    def allow_loading(self) -> None:
        """The model has accepted the checkpoint and the mesh, so the weights are worth reading."""
        self._may_load.set()

    def handle(self, event: FromRank | HostLost) -> None:
        if isinstance(event, HostLost):
            for each in self.domains:
                if each.generation:
                    each.generation.lose_host(event)
        elif generation := self.supervisor_of(event.rank).generation:
            generation.handle(event)

    async def next_event(self) -> SupervisorEvent:
        """Raises `Fatal` when a needed node has no domain left."""
        match event := await self._events.get():
            case StateChanged(state=State.SERVING):
                self.has_served |= all(each.state is State.SERVING for each in self.domains)
            case StateChanged(state=State.SPENT):
                self._go_on_without(self.domains[event.domain.index])
            case DomainFailed():
                self.last_fault = PastFault(event.fault, self.generation, time.time())
        return event

    def start_step(self, ranks: Ranks, order: RunStep) -> None:
        """`StepFinished` follows, or else `DomainFailed`."""
        if generation := self.supervisor_of(ranks[0]).generation:
            generation.start_step(ranks, order)

    def release(self, ranks: Ranks, request: int) -> None:
        """Free a request's state. A rank reads this after any step that it is still running."""
        if generation := self.supervisor_of(ranks[0]).generation:
            generation.deliver(ranks, Release(request))

    def recover(self, failed: DomainFailed, evidence: Evidence) -> None:
        """Raises `Fatal` where there is to be no recovery."""
        if not self.has_served or not self._config.max_restarts:
            raise Fatal(failed.fault.reason, str(failed.fault))
        self.domains[failed.domain.index].recover(evidence)

    def record_success(self, request: int, ranks: Set[int]) -> None:
        for each in self.domains:
            each.policy.record_success(request, ranks)

    def end_probe(self, domain: Domain) -> None:
        self.domains[domain.index].end_probe()

    def _needed_nodes_only_on(self, domains: Iterable[DomainSupervisor]) -> Set[str]:
        """The nodes that the server would be without, if it were without `domains`."""
        rest = set(self.domains) - set(domains)
        return self._needed_nodes - {node for each in rest for node in each.domain.layout.nodes}

    def _go_on_without(self, spent: DomainSupervisor) -> None:
        reason = spent.why_spent
        if self._needed_nodes_only_on(each for each in self.domains if each.policy.is_spent):
            error = spent.fault and " ".join(spent.fault.error.split())
            raise Fatal(reason, f"{reason}. The last error was: {error}" if error else reason)
        log.error("%s; going on without %s, and trying again slowly", reason, name_ranks(spent.domain.ranks))
