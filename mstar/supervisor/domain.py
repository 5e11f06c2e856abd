"""Keeping one failure domain running: one generation after another, through the states of `states.py`."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mstar.cluster.cluster import Cluster
from mstar.mesh import Domain, name_ranks
from mstar.supervisor.events import CanaryWanted, DomainFailed, StateChanged, SupervisorEvent
from mstar.supervisor.fault import Fault, FaultKind
from mstar.supervisor.generation import Generation
from mstar.supervisor.restart_policy import Decision, Evidence, RestartPolicy
from mstar.supervisor.states import TRANSITIONS, State

log = logging.getLogger("mstar.conductor")

QUICK_START_S = 5  # for this long after a launch, it is no news which ranks are still starting


@dataclass(frozen=True)
class Spent:
    """Why a domain has been given up for now."""

    reason: str
    devices: Sequence[int]  # the ranks whose device seems to be the cause
    delay_s: float  # until the next try


@dataclass(frozen=True)
class DomainContext:
    """What all domains share."""

    cluster: Cluster
    nodes: Sequence[str]  # in the order in which they warm up
    events: asyncio.Queue[SupervisorEvent]
    may_load: asyncio.Event
    generation_numbers: Iterator[int]  # shared, so that the highest counts the restarts of all domains


class DomainSupervisor:
    def __init__(
        self, domain: Domain, policy: RestartPolicy, context: DomainContext, *, is_first: bool
    ) -> None:
        """`is_first` says that the domain belongs to the server's first start."""
        self.domain = domain
        self.state = State.WAITING_FOR_HOSTS
        self.generation: Generation | None = None
        self.policy = policy
        self.fault: Fault | None = None  # the last one, until the domain serves again
        self.spent: Spent | None = None  # likewise
        self.has_served = False
        self.is_unwanted = False
        self._context = context
        self._cluster = context.cluster
        self._clock = context.cluster.clock
        self._is_first = is_first
        self._was_serving = False
        self._decision: Decision | None = None
        self._retry_at = 0.0  # while it is spent
        self._is_probe_over = False
        self._is_vacated = False

    @property
    def is_coming_up(self) -> bool:
        """Whether it takes another's place, and nothing has gone wrong so far."""
        is_sound = not (self.fault or self.spent or self._cluster.describe_absent(self.domain.ranks))
        return not self._is_first and not self.has_served and is_sound

    def why_not_serving(self) -> str:
        absence = self._cluster.describe_absent(self.domain.ranks)
        if self.spent and (self.state is State.SPENT or not self.domain.instances):
            wait_s = self._retry_at - self._clock.now()
            return (
                f"{self.spent.reason}; the next try is in {wait_s:.0f} s" if wait_s > 0 else self.spent.reason
            )
        if not self.generation:
            return absence or "the ranks are launching"
        if self.generation.has_failed:
            return "; ".join(filter(None, [self.generation.why_not_serving(), absence]))
        if self.is_unwanted and self.state is not State.PAUSED:
            return f"the mesh on {name_ranks(self.domain.ranks)} is making way for another"
        launched_at = self.generation.ranks[self.domain.ranks[0]].launched_at
        if not self.fault or self.generation.has_paused_ranks():
            return self.generation.why_not_serving()
        if self.state is State.PROBING:
            return f"{self.fault.reason}; the ranks are being tried with a request that is known to be good"
        if self._clock.now() - launched_at < QUICK_START_S:
            return f"{self.fault.reason}; the ranks are starting again"
        return f"{self.fault.reason}; {self.generation.why_not_serving()}"

    async def run(self) -> None:
        """Until `retire` has been called, and the ranks have gone."""
        self._context.events.put_nowait(StateChanged(self.domain, self.state))
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(self._keep_running())
            await self._clock.until(self._may_end)
            running.cancel()
            if self.generation:
                self.generation.is_retired = True
        if self.state in (State.STARTING, State.PROBING, State.RETIRING):
            self._enter(State.STOPPING)
        if self.state is State.STOPPING:
            await self._cluster.end_ranks(self.domain.ranks)
        self._enter(State.RETIRED)

    def retire(self) -> None:
        if not self.is_unwanted:
            self.is_unwanted = True
            self._clock.notify()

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

    def confirm_vacated(self) -> None:
        """Answers the state `RETIRING`: no request needs these ranks any more."""
        self._is_vacated = True
        self._clock.notify()

    def _may_end(self) -> bool:
        if not self.is_unwanted or self.state in (State.SERVING, State.PAUSED, State.DIAGNOSING):
            return False
        if self.state in (State.STARTING, State.PROBING, State.RETIRING):
            assert self.generation
            return not self.generation.has_failed and (self.state is not State.RETIRING or self._is_vacated)
        return True

    async def _keep_running(self) -> None:
        if self.spent:  # it is the rehearsal of a device that has been given up
            await self._give_up(self.spent)
            self._enter(State.WAITING_FOR_HOSTS)
        if self._cluster.stuck_ranks.intersection(self.domain.ranks):
            await self._end_ranks()
            self._enter(State.BACKING_OFF)
            self._enter(State.WAITING_FOR_HOSTS)
        while True:
            await self._wait_for_hosts()
            number = 0 if self._is_first and not self.generation else next(self._context.generation_numbers)
            if number:
                log.info("starting generation %d: %s", number, name_ranks(self.domain.ranks))
            self.generation = generation = Generation(
                number, self.domain.as_launched(), self._cluster, self._context.events
            )
            self._enter(State.STARTING)
            await generation.run_until_failure(self._serve(generation))
            fault, decision = await self._report_failure(generation)
            await self._end_ranks()
            await self._back_off(fault, decision)
            self._enter(State.WAITING_FOR_HOSTS)

    async def _serve(self, generation: Generation) -> None:
        await generation.start_groups()
        await self._context.may_load.wait()
        await generation.load_nodes(self._context.nodes)
        if ranks := self.policy.ranks_to_probe:
            self._is_probe_over = False
            self._enter(State.PROBING)
            self._context.events.put_nowait(CanaryWanted(self.domain, ranks))
            await self._clock.until(lambda: self._is_probe_over and not generation.has_failed)
        self.policy.record_serving()
        self.fault, self.spent, self.has_served = None, None, True
        while True:
            self._enter(State.SERVING)
            await self._clock.until(lambda: generation.has_paused_ranks() or self.is_unwanted)
            if self.is_unwanted:
                break
            self._enter(State.PAUSED)
            await self._clock.until(lambda: not generation.has_paused_ranks())
        self._enter(State.RETIRING)
        await self._clock.sleep(self._cluster.config.drain_timeout_s)
        log.warning("requests still use %s after drain_timeout_s", name_ranks(self.domain.ranks))
        self.confirm_vacated()
        await self._clock.until(lambda: False)  # `run` ends it

    async def _report_failure(self, generation: Generation) -> tuple[Fault, Decision]:
        self._was_serving = self.state in (State.SERVING, State.PAUSED, State.RETIRING)
        self._decision = None
        self._enter(State.DIAGNOSING)
        self.fault = fault = await generation.diagnose()
        log.error("%s", f"{fault}\n{fault.stack}")
        self._context.events.put_nowait(DomainFailed(self.domain, fault))
        await self._clock.until(lambda: self._decision)
        assert self._decision
        return fault, self._decision

    async def _end_ranks(self) -> None:
        """A new rank must not share its device with an old one, so this returns only once all have gone."""
        self._enter(State.STOPPING)
        while survivors := await self._cluster.end_ranks(self.domain.ranks):
            described = " and ".join(map(self._describe_process, survivors))
            reason = f"{described} survived SIGKILL, and may be stuck in a driver"
            await self._give_up(Spent(reason, survivors, self.policy.give_up().delay_s))
            self._enter(State.STOPPING)
        for state in self.generation.ranks.values() if self.generation else ():
            state.mark_down(self._clock.now())

    def _describe_process(self, rank: int) -> str:
        if not self.generation:
            return f"the last process of rank {rank}"
        state = self.generation.ranks[rank]
        device = state.hello.device if state.hello else "not yet chosen"
        return (
            f"rank {rank} (host {self.generation.hosts[state.host].name}, pid {state.pid}, device {device})"
        )

    async def _back_off(self, fault: Fault, decision: Decision) -> None:
        if not decision.is_spent:
            self._enter(State.BACKING_OFF)
            await self._clock.sleep(decision.delay_s)
            return
        if fault.kind is FaultKind.CHECKPOINT_CHANGED:
            reason = f"{fault.reason}: the checkpoint's files are not those that the server started with"
            await self._give_up(Spent(reason, [], decision.delay_s))
            return
        limit = self.policy.max_restarts
        is_over_budget = self.policy.charged(self._clock.now()) > limit > 0
        why = (
            f"and the {limit} restarts per hour of max_restarts are spent"
            if is_over_budget
            else "when it was tried again after being given up"
        )
        await self._give_up(Spent(f"{fault.reason}, {why}", fault.ranks, decision.delay_s))

    async def _give_up(self, spent: Spent) -> None:
        """A host that joins again may have been rebooted or replaced, which is worth a try at once."""
        self.spent, self._retry_at = spent, self._clock.now() + spent.delay_s
        self._enter(State.SPENT)
        joins = self._cluster.count_joins(self.domain.ranks)
        await self._clock.until(lambda: self._cluster.count_joins(self.domain.ranks) > joins, spent.delay_s)

    async def _wait_for_hosts(self) -> None:
        try:
            await self._cluster.wait_for_hosts(self.domain.ranks)
        except TimeoutError as error:
            self.policy.give_up()
            await self._give_up(Spent(str(error), [], 0))
            # No deadline: if the server cannot do without this domain, it has exited by now.
            await self._clock.until(lambda: not self._cluster.describe_absent(self.domain.ranks))
            self._enter(State.WAITING_FOR_HOSTS)

    def _enter(self, state: State) -> None:
        assert state in TRANSITIONS[self.state], f"a domain cannot go from {self.state} to {state}"
        self.state = state
        self._context.events.put_nowait(StateChanged(self.domain, state))
        self._clock.notify()
