"""One start of a failure domain's ranks, from their launch to the first fault."""

import asyncio
import dataclasses
import itertools
import logging
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from mstar.cluster.channel import BEAT_S
from mstar.cluster.clock import REMINDER_S
from mstar.cluster.cluster import Cluster
from mstar.cluster.leader_link import HostLost
from mstar.memory.plan import Settled
from mstar.mesh import Domain, Ranks, name_ranks, resolve_strategy
from mstar.mesh.steps import member_steps
from mstar.protocol import ranks as messages
from mstar.supervisor.diagnosis import RankSnapshot
from mstar.supervisor.events import NodesLoaded, StepEvent, SupervisorEvent
from mstar.supervisor.fault import Fault, FaultKind
from mstar.supervisor.rank_state import RankState
from mstar.supervisor.steps import RunningStep, StepTracker

log = logging.getLogger("mstar.conductor")
phase_log = logging.getLogger("mstar.phases")

# A dying rank's connections close before its exit is known, and the exit outranks its peers' errors.
EXIT_WAIT_S = 0.05
FIRST_CAUSE_WAIT_S = 1.5
STACK_TIMEOUT_S = 1.5
LONG_PAUSE_S = 2.0  # longer than a profiler stops a process for
DEVICE_TRIAL_S = 10.0  # how often an idle rank tries its device, unless `heartbeat_timeout_s` is shorter


class Generation:
    def __init__(
        self,
        number: int,
        domain: Domain,
        cluster: Cluster,
        events: asyncio.Queue[SupervisorEvent],
    ) -> None:
        self.number = number
        self.domain = domain
        self.hosts = dict(cluster.present)
        self.is_ready = False
        self.has_failed = False
        self.is_retired = False  # its ranks are being ended with no fault
        self.fault: Fault | None = None  # once `diagnose` has found it
        self._cluster = cluster
        self._clock = cluster.clock
        self._events = events
        self._steps = StepTracker()
        self._failed_ranks: list[RankState] = []  # in the order in which they raised or exited
        self._lost_host: Fault | None = None
        self._overdue: Fault | None = None
        self._reminded_at = now = self._clock.now()
        began = now if number else 0.0  # the first launch includes the template's imports
        self.ranks = {rank: RankState(rank, cluster.placement.host_of(rank), began) for rank in domain.ranks}
        for state in self.ranks.values():
            state.progressed_at = now
        strategy = resolve_strategy(cluster.config.group_strategy, self.hosts[0].device_type)
        self._creation_steps = member_steps(domain.layout.groups, strategy)

    @property
    def groups_ready(self) -> bool:
        is_sound = not self.has_failed and not self.is_retired and not self.has_paused_ranks()
        return is_sound and all(state.groups is not None for state in self.ranks.values())

    def has_paused_ranks(self, for_s: float = LONG_PAUSE_S) -> bool:
        now = self._clock.now()
        return any(
            each.paused_at is not None and now - each.paused_at > for_s for each in self.ranks.values()
        )

    def why_not_serving(self) -> str:
        if self.has_failed:
            is_known = self.fault or self._has_first_cause()
            return (
                (self.fault or self._find_cause()).reason
                if is_known
                else "a collective failed; finding out why"
            )
        snapshot = self._snapshot()
        return ((self.has_paused_ranks() and snapshot.pause()) or snapshot.startup_delay()).reason

    async def run_until_failure(self, work: Coroutine[Any, Any, None]) -> None:
        """Do `work` under the deadlines. Returns when it has ended, or sooner with `has_failed`."""
        async with asyncio.TaskGroup() as tasks:
            working = tasks.create_task(work)
            working.add_done_callback(lambda _: self._clock.notify())
            while not working.done() and not self.has_failed:
                self._enforce_deadlines()
                if self.is_ready:
                    self._try_idle_devices()
                if not self.has_failed:
                    await self._clock.tick()
            working.cancel()

    async def start_groups(self) -> None:
        launched_with = self._cluster.config
        self._cluster.launch(self.number, self.domain)
        await self.all_ranks(lambda state: state.hello)
        if self._cluster.config is not launched_with:
            self.reconfigure()
        hello = self.ranks[self.domain.ranks[0]].hello
        assert hello
        self.deliver(self.domain.ranks, messages.Rendezvous(hello.store))
        await self.all_ranks(lambda state: state.groups is not None)

    async def load_nodes(self, nodes: Iterable[str]) -> None:
        checkpoint = self.hosts[0].checkpoint
        # Noted here, since a rank's exit can overtake its last report.
        self._enter_all("downloading" if checkpoint and checkpoint[1] else "loading")
        offloading = tuple(self._cluster.offloading_ranks(self.domain.layout))
        self.deliver(self.domain.ranks, messages.Load(offloading))
        await self.all_ranks(lambda state: state.is_loaded)
        self._enter_all("warming")
        await self._warm_up(nodes)
        if any(self._cluster.owns_device(rank) for rank in self.ranks):
            self.deliver(self.domain.ranks, messages.FindRoom())
            await self.all_ranks(lambda state: state.free_bytes is not None)
        for rank, state in self.ranks.items():
            room = state.free_bytes if self._cluster.owns_device(rank) else None
            self._cluster.settled[rank] = Settled(
                self.domain.layout.instances_on(rank), rank in offloading, room
            )
        self._enter_all("ready")
        self.is_ready = True

    async def all_ranks(self, condition: Callable[[RankState], object]) -> None:
        """`run_until_failure` holds the deadline."""
        await self._clock.until(lambda: all(map(condition, self.ranks.values())) and not self.has_failed)

    def deliver(self, ranks: Iterable[int], order: messages.Order) -> None:
        if not self.has_failed and not self.is_retired:
            self._cluster.deliver(self.number, ranks, order)

    def reconfigure(self) -> None:
        """Pass an edit of the config on. Ranks that are still launching get it before the rendezvous."""
        self.deliver(self.domain.ranks, messages.Reconfigure(self._cluster.config.model_dump_json()))

    def start_step(self, ranks: Ranks, order: messages.RunStep) -> None:
        if not self.has_failed:
            self._steps.add(RunningStep(order.id, f"{order.node}.{order.method}", ranks, self._clock.now()))
            self.deliver(ranks, order)

    def handle(self, message: messages.FromRank) -> None:
        state, report = self.ranks[message.rank], message.report
        is_over = self.is_retired or (self.fault and not isinstance(report, messages.Stack))
        if message.generation != self.number or is_over:
            return  # after a fault, the ranks stay on show as it found them
        before, now = state.phase, self._clock.now()
        state.apply(report, now)
        if state.phase != before:
            phase_log.info("rank %d: %s", state.rank, state.phase)
        match report:
            case messages.Heartbeat() | messages.TryingDevice():
                return
            case messages.Done() | messages.BackgroundDone() | messages.OutOfMemory() if not self.has_failed:
                step_events = self._steps.handle(state.rank, report, now)
                if self.is_ready:  # until then, the steps are warm-ups of our own
                    self._publish(step_events)
                    return
            case messages.Stored() if self.is_ready:
                self._events.put_nowait(report)
                return
            case messages.Loaded():
                self._events.put_nowait(NodesLoaded(frozenset(report.batched)))
            case messages.Failed() | messages.Exited():
                self._failed_ranks.append(state)
                self.has_failed = True
        self._clock.notify()

    def lose_host(self, lost: HostLost) -> None:
        ranks = [rank for rank, state in self.ranks.items() if state.host == lost.host]
        for rank in ranks:
            self.ranks[rank].is_lost = True
        if not ranks or self.is_retired:
            return
        fault = self._snapshot().loss_of(
            ranks, f"host {lost.host}, which runs {name_ranks(ranks)}, {lost.how}"
        )
        if (pause_s := self._clock.recent_pause_s()) > self._cluster.config.heartbeat_timeout_s - BEAT_S:
            reason = (
                f"host 0 was paused for {pause_s:.0f} s, so host {lost.host} gave it up and ended its ranks"
            )
            fault = Fault(FaultKind.LEADER_PAUSED, reason, [])
        self._lost_host = self._lost_host or fault
        self.has_failed = True
        self._clock.notify()

    async def diagnose(self) -> Fault:
        """Find the first cause of the failure, and get the culprits' stacks."""
        await self._clock.until(self._has_first_cause, FIRST_CAUSE_WAIT_S)
        await self._clock.until(lambda: any(state.exit for state in self._failed_ranks), EXIT_WAIT_S)
        self.fault = fault = self._find_cause()
        asked = [self.ranks[rank] for rank in fault.ranks if self.ranks[rank].can_show_stack]
        if asked and not fault.stack and fault is not self._lost_host:
            self._cluster.dump_stacks(self.number, [state.rank for state in asked])
            await self._clock.until(lambda: all(state.stack is not None for state in asked), STACK_TIMEOUT_S)
            stack = "\n".join(f"rank {state.rank}:\n{state.stack}" for state in asked if state.stack)
            self.fault = dataclasses.replace(fault, stack=stack)
        return self.fault

    async def _warm_up(self, nodes: Iterable[str]) -> None:
        def are_free(ranks: Ranks) -> Callable[[], bool]:
            return lambda: all(set(ranks).isdisjoint(step.ranks) for step in self._steps.running.values())

        ids = itertools.count(-1, -1)  # the scheduler's count up from 0
        for node in nodes:
            for instance in self.domain.layout.replicas(node):
                await self._clock.until(are_free(instance.ranks))
                self.start_step(
                    instance.ranks, messages.RunStep(next(ids), node, messages.WARM_UP, [(0, b"")])
                )
        await self.all_ranks(lambda _: not self._steps.running)

    def _publish(self, events: list[StepEvent]) -> None:
        for event in events:
            self._events.put_nowait(event)

    def _enter_all(self, phase: str) -> None:
        for state in self.ranks.values():
            state.enter(phase, self._clock.now())
            phase_log.info("rank %d: %s", state.rank, phase)

    def _snapshot(self) -> RankSnapshot:
        return RankSnapshot(self.ranks, self._steps.running.values(), self._creation_steps, self._clock.now())

    def _try_idle_devices(self) -> None:
        """Not beside a step or its background work, behind whose kernels a trial might wait."""
        now, every_s = self._clock.now(), min(DEVICE_TRIAL_S, self._cluster.config.heartbeat_timeout_s)
        busy = {rank for step in self._steps.running.values() for rank in step.working}
        for rank, state in self.ranks.items():
            if rank not in busy and now - max(state.progressed_at, state.tried_at) > every_s:
                state.tried_at = now
                self.deliver([rank], messages.TryDevice())

    def _enforce_deadlines(self) -> None:
        now = self._clock.now()
        if not self.is_ready and now - self._reminded_at > REMINDER_S:
            self._reminded_at = now
            log.warning("still starting: %s", self.why_not_serving())
        self._publish(self._steps.expire_background(now, self._cluster.config.step_deadline_s))
        self._fail_ranks_that_left_a_collective(now)
        if not self.has_failed:
            self._overdue = self._find_overdue(dataclasses.replace(self._snapshot(), now=now))
            self.has_failed = self._overdue is not None

    def _fail_ranks_that_left_a_collective(self, now: float) -> None:
        """A rank that ran out of memory has left its step. That is a fault once a peer needs it there."""
        for step in self._steps.running.values():
            for rank, report in step.out_of_memory.items():
                is_awaited = any(
                    self.ranks[peer].heartbeat.collectives.get(group, 0) > entered
                    for group, entered in report.collectives.items()
                    for peer in group
                )
                is_overdue = now - step.waited_since > self._cluster.config.step_deadline_s
                if is_awaited or step.is_disputed or is_overdue:
                    self.handle(messages.FromRank(self.number, rank, report.failed))

    def _find_overdue(self, snapshot: RankSnapshot) -> Fault | None:
        now, silence_s = snapshot.now, self._cluster.config.heartbeat_timeout_s
        if self.has_paused_ranks(for_s=silence_s):
            return snapshot.pause()
        if not self.is_ready:
            progressed_at = max(state.progressed_at for state in self.ranks.values())
            is_stalled = now - progressed_at > self._cluster.config.startup_timeout_s
            return snapshot.pause() or snapshot.startup_delay() if is_stalled else None
        for step in snapshot.running:
            if step.is_disputed or now - step.waited_since > self._cluster.config.step_deadline_s:
                return snapshot.pause() or snapshot.hung_devices(step.awaited) or snapshot.stall_in(step)
        # A busy rank may hold the GIL for long, and a quiet host's ranks are not to blame for it.
        busy = {rank for step in snapshot.running for rank in step.awaited}
        silent = [
            state.rank
            for state in self.ranks.values()
            if now - state.responsive_at > silence_s
            and (state.rank not in busy or state.is_trying_device)
            and state.paused_at is None
            and self._cluster.silent_for(state.host) < silence_s / 3
        ]
        return (snapshot.hung_devices(silent) or snapshot.silence_of(silent, silence_s)) if silent else None

    def _has_first_cause(self) -> bool:
        """Whether something is known beyond the errors of ranks that waited for another."""
        return bool(self._overdue or self._lost_host) or any(
            state.exit or not state.failure or not state.failure.is_secondary or state.failure.missing_ranks
            for state in self._failed_ranks
        )

    def _find_cause(self) -> Fault:
        return self._lost_host or self._overdue or self._snapshot().first_cause(self._failed_ranks)
