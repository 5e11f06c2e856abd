"""All failure domains together: which of them run, and when the server has failed for good."""

import asyncio
import bisect
import dataclasses
import itertools
import logging
import time
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass

from mstar.cluster.cluster import Cluster
from mstar.cluster.errors import Fatal
from mstar.cluster.leader_link import HostLost
from mstar.config import DeploymentConfig
from mstar.mesh import Domain, Instance, Ranks, name_ranks
from mstar.protocol.hosts import Health
from mstar.protocol.ranks import FromRank, Release, RunStep
from mstar.supervisor.domain import DomainContext, DomainSupervisor, Spent
from mstar.supervisor.events import DomainFailed, MeshSettled, StateChanged, SupervisorEvent
from mstar.supervisor.fault import Fault, FaultKind
from mstar.supervisor.generation import Generation
from mstar.supervisor.health import health_of
from mstar.supervisor.inventory import Inventory
from mstar.supervisor.rank_state import RankState
from mstar.supervisor.restart_policy import Evidence, RestartPolicy
from mstar.supervisor.states import State
from mstar.supervisor.transition import next_moves

log = logging.getLogger("mstar.conductor")

FROM_OUTSIDE = (FaultKind.KILLED, FaultKind.PAUSED, FaultKind.LEADER_PAUSED)


@dataclass(frozen=True)
class PastFault:
    fault: Fault
    generation: int  # the server's, when it struck
    unix_time: float


class Supervisor:
    def __init__(self, cluster: Cluster, nodes: Sequence[str], needed_nodes: Set[str]) -> None:
        self.domains: list[DomainSupervisor] = []  # by their lowest rank. No rank is in two
        self.last_fault: PastFault | None = None
        self.has_served = False  # every rank has been warm at once
        self.is_draining = False  # then no domain that serves makes way for another
        self.has_stopped = False  # and every rank is being ended
        self.generation = 0
        self._cluster = cluster
        self._needed_nodes = needed_nodes
        self._events: asyncio.Queue[SupervisorEvent] = asyncio.Queue()
        self._context = DomainContext(
            cluster, nodes, self._events, asyncio.Event(), self._count_generations()
        )
        self._inventory = Inventory(cluster)
        self._by_rank: dict[int, DomainSupervisor] = {}
        self._policies: dict[Domain, RestartPolicy] = {}  # a domain that grows back finds its record again
        self._fallback: DeploymentConfig | None = None  # while an edited config's mesh is on trial
        self._proven: set[Domain] = set()  # those that did not come with that edit, or have served since
        self._has_stale_weights = False  # kept for the mesh before an edit, or for one that failed
        for domain in cluster.placement.domains:
            self._add(domain)

    @property
    def is_changing_mesh(self) -> bool:
        """Whether domains are being replaced by others, and none of those has failed so far."""
        is_replacing = any(
            each.is_unwanted or each.is_coming_up for each in self.domains if each.domain.instances
        )
        return self.has_served and (is_replacing or not set(self._wanted()) <= self._states().keys())

    def health(self) -> Health:
        return health_of(
            self.domains, self._cluster, self._needed_nodes, self.generation, has_served=self.has_served
        )

    def supervisor_of(self, rank: int) -> DomainSupervisor | None:
        return self._by_rank.get(rank)

    def rank_states(self) -> list[RankState]:
        placement, states = self._cluster.placement, []
        for rank in range(max(placement.layout.world_size, 1 + max(self._by_rank, default=0))):
            if generation := self._generation_of(rank):
                is_ending = generation.has_failed or generation.is_retired or self.has_stopped
                states.append(generation.ranks[rank].as_shown(is_ending=is_ending))
            else:
                phase = "down" if self.has_served else "launching"
                states.append(RankState(rank, placement.host_of(rank), 0.0, phase=phase))
        return states

    def describe_awaited_hosts(self) -> str:
        """The hosts without which no request can finish, or "" if there are none."""
        absent = self._cluster.absent_ranks()
        stuck = [domain for domain in self._wanted() if not absent.isdisjoint(domain.ranks)]
        return (
            self._cluster.describe_absent(absent) if self._needed_nodes - self._nodes_without(stuck) else ""
        )

    def has_given_up(self, node: str) -> bool:
        """Whether a call to `node` would have to wait for a slow retry."""
        return node not in self._nodes_without(
            each.domain for each in self.domains if each.state is State.SPENT
        )

    async def run(self) -> None:
        """Start the domains that are wanted, and retire those that no longer are."""
        await self._cluster.wait_for_all_hosts()
        async with asyncio.TaskGroup() as tasks:
            starting = self.domains
            while True:
                for each in starting:
                    tasks.create_task(each.run())
                await self._cluster.clock.tick()
                starting = self._move() if self.has_served else []

    def allow_loading(self) -> None:
        """The model has accepted the checkpoint and the mesh, so the weights are worth reading."""
        self._context.may_load.set()

    def reconfigure(self, config: DeploymentConfig) -> None:
        """`MeshSettled` follows, unless another edit comes first."""
        if not self._fallback:
            self._fallback, self._proven = (
                self._cluster.config,
                {*self._wanted(), *self._cluster.placement.domains},
            )
        self._apply(config)

    def handle(self, event: FromRank | HostLost) -> None:
        if isinstance(event, HostLost):
            self._inventory.record_absence()
            for each in self.domains:
                if each.generation:
                    each.generation.lose_host(event)
        elif generation := self._generation_of(event.rank):
            generation.handle(event)

    async def next_event(self) -> SupervisorEvent:
        """Raises `Fatal` when a needed node has no domain left."""
        match event := await self._events.get():
            case StateChanged(state=State.SERVING):
                self.has_served |= all(each.state is State.SERVING for each in self.domains)
                self._proven.add(event.domain)
                self._inventory.record_serving(event.domain.ranks)
                self._cluster.clock.notify()
            case StateChanged(state=State.SPENT) if spent := self.supervisor_of(event.domain.ranks[0]):
                self._go_on_without(spent)
            case DomainFailed():
                self.last_fault = PastFault(event.fault, self.generation, time.time())
        return event

    def start_step(self, ranks: Ranks, order: RunStep) -> None:
        """`StepFinished` follows, or else the domain's end."""
        if generation := self._generation_of(ranks[0]):
            generation.start_step(ranks, order)

    def release(self, ranks: Ranks, session: int) -> None:
        """Free a session's state. A rank reads this after any step that it is still running."""
        if generation := self._generation_of(ranks[0]):
            generation.deliver(ranks, Release(session))

    def recover(self, failed: DomainFailed, evidence: Evidence) -> None:
        """Raises `Fatal` where there is to be no recovery."""
        fault, domain = failed.fault, self._by_rank[failed.domain.ranks[0]]
        # One kill may be chance. A second is more likely the OOM killer's verdict on the new mesh.
        may_be_chance = fault.kind in FROM_OUTSIDE and not domain.policy.charged(self._cluster.clock.now())
        if self._is_on_trial(failed.domain) and not (may_be_chance and self._cluster.config.max_restarts):
            self._roll_back(str(fault))
        elif not self.has_served or not self._cluster.config.max_restarts:
            raise Fatal(fault.reason, str(fault))
        domain.recover(evidence)

    def record_success(self, request: int, ranks: Set[int]) -> None:
        for each in self.domains:
            each.policy.record_success(request, ranks)

    def end_probe(self, domain: Domain) -> None:
        if each := self.supervisor_of(domain.ranks[0]):
            each.end_probe()

    def confirm_vacated(self, domain: Domain) -> None:
        if (each := self.supervisor_of(domain.ranks[0])) and each.domain is domain:
            each.confirm_vacated()

    def _count_generations(self) -> Iterator[int]:
        while True:
            self.generation += 1
            yield self.generation

    def _generation_of(self, rank: int) -> Generation | None:
        return self._by_rank[rank].generation if rank in self._by_rank else None

    def _wanted(self) -> Sequence[Domain]:
        return self._inventory.wanted() if self.has_served else self._cluster.placement.domains

    def _states(self) -> dict[Domain, State]:
        return {each.domain: each.state for each in self.domains}

    def _nodes_without(self, domains: Iterable[Domain]) -> set[str]:
        return {node for each in set(self._wanted()).difference(domains) for node in each.layout.nodes}

    def _move(self) -> list[DomainSupervisor]:
        """Take the next step towards the wanted domains. Returns those that are to start."""
        self.domains = [each for each in self.domains if each.state is not State.RETIRED]
        self._by_rank = {
            rank: each for rank, each in self._by_rank.items() if each.state is not State.RETIRED
        }
        wanted, states = self._wanted(), self._states()
        if self._fallback and states.keys() == set(wanted) and not any(map(self._is_on_trial, wanted)):
            self._fallback = None
            self._events.put_nowait(MeshSettled(None))
        if self._has_stale_weights and not self._fallback and not self.is_changing_mesh:
            self._has_stale_weights = False
            self._cluster.trim_kept_weights()
        moves = next_moves(states, wanted, self._cluster.absent_ranks())
        for domain in moves.retire:
            if not (self.is_draining and states[domain] is State.SERVING):
                self._by_rank[domain.ranks[0]].retire()
        return list(map(self._add, moves.start))

    def _add(self, domain: Domain) -> DomainSupervisor:
        numbers = {each.domain.index for each in self.domains}
        domain = dataclasses.replace(domain, index=next(n for n in itertools.count() if n not in numbers))
        policy = self._policies.setdefault(domain, RestartPolicy(0))
        policy.max_restarts = self._budget_of(domain)
        added = DomainSupervisor(domain, policy, self._context, is_first=not self.has_served)
        if not domain.instances:
            added.spent = self._failure_in(domain)
        elif self.has_served:
            log.info("the mesh changes: %s", "; ".join(map(describe_instance, domain.instances)))
        bisect.insort(self.domains, added, key=lambda each: each.domain.ranks)
        self._by_rank |= dict.fromkeys(domain.ranks, added)
        return added

    def _failure_in(self, domain: Domain) -> Spent | None:
        return next(filter(None, map(self._inventory.failed_devices.get, domain.ranks)), None)

    def _budget_of(self, domain: Domain) -> int:
        """A device that has been given up gets only the slow retries."""
        return 0 if not domain.instances and self._failure_in(domain) else self._cluster.config.max_restarts

    def _apply(self, config: DeploymentConfig) -> None:
        self._has_stale_weights |= config.node_groups != self._cluster.config.node_groups
        self._cluster.reconfigure(config)
        for domain, policy in self._policies.items():
            policy.max_restarts = self._budget_of(domain)
        for each in self.domains:
            if each.generation:
                each.generation.reconfigure()
        self._cluster.clock.notify()

    def _is_on_trial(self, domain: Domain) -> bool:
        return bool(self._fallback and domain.instances) and domain not in self._proven

    def _roll_back(self, failure: str) -> None:
        assert self._fallback
        for domain in list(filter(self._is_on_trial, self._policies)):  # the next try starts with no record
            del self._policies[domain]
        fallback, self._fallback = self._fallback, None
        self._apply(fallback)
        self._events.put_nowait(MeshSettled(failure))

    def _go_on_without(self, domain: DomainSupervisor) -> None:
        spent = domain.spent
        if not spent or domain.domain not in self._wanted():
            return
        if self._is_on_trial(domain.domain):
            self._roll_back(spent.reason)
            return
        self._inventory.failed_devices |= dict.fromkeys(spent.devices, spent)
        self._cluster.clock.notify()
        if not domain.domain.instances:
            return
        hopeless = (each for each, policy in self._policies.items() if policy.is_spent)
        if self._needed_nodes - self._nodes_without(hopeless):
            error = domain.fault and " ".join(domain.fault.error.split())
            raise Fatal(
                spent.reason, f"{spent.reason}. The last error was: {error}" if error else spent.reason
            )
        log.error("%s; going on without those ranks, and trying again slowly", spent.reason)


def describe_instance(instance: Instance) -> str:
    shape = " x ".join(f"{axis.upper()} {instance.shape[axis]}" for axis in instance.axes)
    return f"{', '.join(instance.nodes)} as {shape} on {name_ranks(instance.ranks)}"
