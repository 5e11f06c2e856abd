"""Keeping one failure domain running: one generation after another, through the states of `states.py`."""

import asyncio
import logging
from collections.abc import Iterator, Sequence

from mstar.cluster.cluster import Cluster
from mstar.config import DeploymentConfig
from mstar.mesh import Domain, name_ranks
from mstar.supervisor.events import CanaryWanted, DomainFailed, StateChanged, SupervisorEvent
from mstar.supervisor.fault import Fault
from mstar.supervisor.generation import Generation
from mstar.supervisor.restart_policy import Decision, Evidence, RestartPolicy
from mstar.supervisor.states import TRANSITIONS, State

log = logging.getLogger("mstar.conductor")

QUICK_START_S = 5  # for this long after a launch, it is no news which ranks are still starting


class DomainSupervisor:
    def __init__(
        self,
        domain: Domain,
        config: DeploymentConfig,
        cluster: Cluster,
        events: asyncio.Queue[SupervisorEvent],
        generation_numbers: Iterator[int],
    ) -> None:
        self.domain = domain
        self.state = State.WAITING_FOR_HOSTS
        self.generation: Generation | None = None
        self.policy = RestartPolicy(config.max_restarts)
        self.fault: Fault | None = None  # the last one, until the domain serves again
        self.why_spent = ""
        self._config = config
        self._cluster = cluster
        self._clock = cluster.clock
        self._events = events
        self._generation_numbers = generation_numbers
        self._was_serving = False
        self._decision: Decision | None = None
        self._is_probe_over = False

    def why_not_serving(self) -> str:
        absence = self._cluster.describe_absent(self.domain.ranks)
        if not self.generation:
            return absence or "the ranks are launching"
        if self.state is State.SPENT:
            return self.why_spent
        if self.generation.has_failed:
            return "; ".join(filter(None, [self.generation.why_not_serving(), absence]))
        launched_at = self.generation.ranks[self.domain.ranks[0]].launched_at
        if not self.fault or self.generation.has_paused_ranks():
            return self.generation.why_not_serving()
        if self.state is State.PROBING:
            return f"{self.fault.reason}; the ranks are being tried with a request that is known to be good"
        if self._clock.now() - launched_at < QUICK_START_S:
            return f"{self.fault.reason}; the ranks are starting again"
        return f"{self.fault.reason}; {self.generation.why_not_serving()}"

    async def run(self, nodes: Sequence[str], may_load: asyncio.Event) -> None:
        """Until it is cancelled. The first generation's hosts must be there."""
        number = 0
        while True:
            self.generation = generation = Generation(
                number, self.domain, self._config, self._cluster, self._events
            )
            self._enter(State.STARTING)
            await generation.run_until_failure(self._serve(generation, nodes, may_load))
            fault, decision = await self._report_failure(generation)
            await self._end_ranks(generation)
            await self._back_off(fault, decision)
            await self._wait_for_hosts()
            number = next(self._generation_numbers)
            log.info("starting generation %d: %s", number, name_ranks(self.domain.ranks))

    def recover(self, evidence: Evidence) -> None:
        """Answers `DomainFailed`."""
        assert self.fault
        self._decision = self.policy.record_fault(
            self._clock.now(), self.fault, evidence, was_serving=self._was_serving
        )
        self._clock.notify()

    def end_probe(self) -> None:
        """Answers `CanaryWanted`."""
        self._is_probe_over = True
        self._clock.notify()

    async def _serve(self, generation: Generation, nodes: Sequence[str], may_load: asyncio.Event) -> None:
        await generation.start_groups()
        await may_load.wait()
        await generation.load_nodes(nodes)
        if ranks := self.policy.ranks_to_probe:
            self._is_probe_over = False
            self._enter(State.PROBING)
            self._events.put_nowait(CanaryWanted(self.domain, ranks))
            await self._clock.until(lambda: self._is_probe_over and not generation.has_failed)
        self.policy.record_serving()
        self.fault = None
        while True:
            self._enter(State.SERVING)
            await self._clock.until(generation.has_paused_ranks)
            self._enter(State.PAUSED)
            await self._clock.until(lambda: not generation.has_paused_ranks())

    async def _report_failure(self, generation: Generation) -> tuple[Fault, Decision]:
        self._was_serving, self._decision = self.state in (State.SERVING, State.PAUSED), None
        self._enter(State.DIAGNOSING)
        self.fault = fault = await generation.diagnose()
        log.error("%s", f"{fault}\n{fault.stack}")
        self._events.put_nowait(DomainFailed(self.domain, fault))
        await self._clock.until(lambda: self._decision)
        assert self._decision
        return fault, self._decision

    async def _end_ranks(self, generation: Generation) -> None:
        """A new rank must not share its device with an old one, so this returns only once all have gone."""
        self._enter(State.STOPPING)
        while survivors := await self._cluster.end_ranks(self.domain.ranks):
            described = (
                f"rank {state.rank} (host {generation.hosts[state.host].name}, pid {state.pid}, "
                f"device {state.hello.device if state.hello else 'not yet chosen'})"
                for state in map(generation.ranks.__getitem__, survivors)
            )
            self.why_spent = f"{' and '.join(described)} survived SIGKILL, and may be stuck in a driver"
            delay_s = self.policy.give_up().delay_s
            self._enter(State.SPENT)
            await self._clock.sleep(delay_s)
            self._enter(State.STOPPING)
        for state in generation.ranks.values():
            state.mark_down(self._clock.now())

    async def _back_off(self, fault: Fault, decision: Decision) -> None:
        if decision.is_spent:
            limit = self._config.max_restarts
            is_over_budget = self.policy.charged(self._clock.now()) > limit
            why = (
                f"the {limit} restarts per hour of max_restarts are spent"
                if is_over_budget
                else "so a slow retry has failed"
            )
            self.why_spent = f"{fault.reason}, and {why}"
        self._enter(State.SPENT if decision.is_spent else State.BACKING_OFF)
        await self._clock.sleep(decision.delay_s)

    async def _wait_for_hosts(self) -> None:
        self._enter(State.WAITING_FOR_HOSTS)
        try:
            await self._cluster.wait_for_hosts(self.domain.ranks)
        except TimeoutError as error:
            self.why_spent = str(error)
            self.policy.give_up()
            self._enter(State.SPENT)
            # No deadline: if the server cannot do without this domain, it has exited by now.
            await self._clock.until(lambda: not self._cluster.describe_absent(self.domain.ranks))
            self._enter(State.WAITING_FOR_HOSTS)

    def _enter(self, state: State) -> None:
        assert state in TRANSITIONS[self.state], f"a domain cannot go from {self.state} to {state}"
        self.state = state
        self._events.put_nowait(StateChanged(self.domain, state))
        self._clock.notify()
