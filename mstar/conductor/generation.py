"""One start of the whole set of ranks, from launch to its first fault."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from mstar.conductor.clock import REMINDER_S
from mstar.conductor.diagnosis import Fault, Scene
from mstar.conductor.dispatch import Dispatcher
from mstar.conductor.hosts.channel import BEAT_S
from mstar.conductor.hosts.roster import Roster
from mstar.conductor.metrics import Metrics
from mstar.conductor.rank_state import RankState
from mstar.config import DeploymentConfig
from mstar.mesh import Layout, name_ranks, resolve_strategy
from mstar.mesh.steps import member_steps
from mstar.protocol import ranks as messages

log = logging.getLogger("mstar.conductor")
phase_log = logging.getLogger("mstar.phases")

# A dying rank's connections close before its exit is known, and the exit outranks its peers' errors.
SETTLE_S = 0.05
SECONDARY_SETTLE_S = 1.5
STACK_TIMEOUT_S = 1.5
STOPPED_S = 2.0  # longer than a profiler stops a process for


class Generation:
    def __init__(
        self,
        number: int,
        config: DeploymentConfig,
        roster: Roster,
        metrics: Metrics,
    ) -> None:
        self.number = number
        self.config = config
        self.roster = roster
        self.clock = roster.local.clock
        self.layout = Layout.of(config)
        self.hosts = roster.present
        now = self.clock.now()
        began = now if number else 0.0  # the first launch includes the template's imports
        self.ranks = [RankState(rank, roster.host_of(rank), began) for rank in range(config.world_size)]
        for state in self.ranks:
            state.progressed_at = now
        self.dispatcher = Dispatcher(self.layout, self.clock, partial(roster.deliver, number), metrics)
        self.is_ready = False
        self.fault: Fault | None = None
        self._casualties: list[RankState] = []  # in the order in which they raised or exited
        self._lost_host: Fault | None = None
        self._overdue: Fault | None = None
        self._reminded_at = now
        strategy = resolve_strategy(config.group_strategy, self.hosts[0].device_type)
        self._group_steps = member_steps(self.layout.groups, strategy)

    @property
    def is_troubled(self) -> bool:
        return self.dispatcher.is_halted

    @property
    def groups_ready(self) -> bool:
        return not self.is_troubled and all(state.groups is not None for state in self.ranks)

    def stoppage(self) -> Fault | None:
        """Ranks that have been stopped for too long to serve, though not yet for long enough to restart."""
        now = self.clock.now()
        is_long = any(
            state.paused_at is not None and now - state.paused_at > STOPPED_S for state in self.ranks
        )
        return self._scene().stopped() if is_long and not self.is_troubled else None

    def reason(self) -> str:
        """One sentence on why it is not serving."""
        if self.fault:
            return self.fault.reason
        if not self.is_troubled:
            return self._scene().startup_delay().reason
        return self._diagnose().reason if self._has_first_cause() else "a collective failed; finding out why"

    async def start_groups(self) -> None:
        self.roster.on_report, self.roster.on_lost = self._receive, self._lose_host
        self.roster.launch(self.number)
        await self.all_ranks(lambda state: state.hello)
        assert self.ranks[0].hello
        self.broadcast(messages.Rendezvous(self.ranks[0].hello.store))
        await self.all_ranks(lambda state: state.groups is not None)

    async def load_nodes(self, nodes: list[str]) -> None:
        checkpoint = self.hosts[0].checkpoint
        # Noted here, since a rank's exit can overtake its last report.
        self._enter_all("downloading" if checkpoint and checkpoint[1] else "loading")
        self.broadcast(messages.Load())
        await self.all_ranks(lambda state: state.is_loaded)
        self._enter_all("warming")
        await asyncio.gather(
            *(
                self.dispatcher.call(None, instance, node, messages.WARM_UP, b"")
                for node in nodes
                for instance in self.dispatcher.replicas.get(node, [])
            )
        )
        self._enter_all("ready")
        self.is_ready = True

    def broadcast(self, order: messages.Order) -> None:
        self.dispatcher.deliver(range(len(self.ranks)), order)

    async def all_ranks(self, condition: Callable[[RankState], object]) -> None:
        """`watch` holds the deadline."""
        await self.clock.until(lambda: all(map(condition, self.ranks)) and not self.is_troubled)

    async def watch(self) -> Fault:
        """Wait for trouble, and find its cause."""
        await self.clock.until(self._check_deadlines)
        if self.roster.failure:
            raise self.roster.failure
        await self.clock.until(self._has_first_cause, SECONDARY_SETTLE_S)
        await self.clock.until(lambda: any(state.exit for state in self._casualties), SETTLE_S)
        self.fault = fault = self._diagnose()
        for step in () if fault.is_excused else self.dispatcher.running.values():
            if step.id == fault.raised_in or (fault.raised_in is None and set(step.ranks) & set(fault.ranks)):
                fault.suspects.update(step.tickets)
        culprits = [self.ranks[rank] for rank in fault.ranks]
        asked = [state for state in culprits if state.can_show_stack]
        if asked and not fault.stack and fault is not self._lost_host:
            self.roster.dump_stacks(self.number, [state.rank for state in asked])
            await self.clock.until(lambda: all(state.stack is not None for state in asked), STACK_TIMEOUT_S)
            fault.stack = "\n".join(f"rank {state.rank}:\n{state.stack}" for state in asked if state.stack)
        return fault

    def _receive(self, message: messages.FromRank) -> None:
        if message.generation != self.number:
            return
        state, report = self.ranks[message.rank], message.report
        if self.fault and not isinstance(report, messages.Stack):
            return  # the ranks stay on show as the fault found them
        before = state.phase
        state.apply(report, self.clock.now())
        if state.phase != before:
            phase_log.info("rank %d: %s", state.rank, state.phase)
        match report:
            case messages.Done() | messages.Settled():
                self.dispatcher.receive(state.rank, report)
                return
            case messages.Heartbeat():
                return
            case messages.Loaded():
                self.dispatcher.batched.update(report.batched)
            case messages.Failed() | messages.Exited():
                self._casualties.append(state)
                self.dispatcher.is_halted = True
        self.clock.notify()

    def _lose_host(self, host: int, how: str) -> None:
        ranks = list(self.roster.ranks_by_host[host])
        fault = Fault(f"host {host}, which runs {name_ranks(ranks)}, {how}", ranks)
        if (pause_s := self.clock.recent_pause_s()) > self.config.heartbeat_timeout_s - BEAT_S:
            reason = f"host 0 was paused for {pause_s:.0f} s, so host {host} gave it up and ended its ranks"
            fault = Fault(reason, [], is_excused=True)
        self._lost_host = self._lost_host or fault
        self.dispatcher.is_halted = True

    def _enter_all(self, phase: str) -> None:
        for state in self.ranks:
            state.enter(phase, self.clock.now())
            phase_log.info("rank %d: %s", state.rank, phase)

    def _scene(self) -> Scene:
        return Scene(self.ranks, self.dispatcher.running.values(), self._group_steps, self.clock.now())

    def _check_deadlines(self) -> bool:
        if not self.is_troubled:
            self._overdue = self._find_overdue(self._scene())
            self.dispatcher.is_halted = bool(self._overdue or self.roster.failure)
        return self.is_troubled

    def _find_overdue(self, scene: Scene) -> Fault | None:
        now, silence_s = scene.now, self.config.heartbeat_timeout_s
        if any(state.paused_at is not None and now - state.paused_at > silence_s for state in self.ranks):
            return scene.stopped()
        if not self.is_ready:
            if now - self._reminded_at > REMINDER_S:
                self._reminded_at = now
                log.warning("still starting: %s", scene.startup_delay().reason)
            is_stalled = (
                now - max(state.progressed_at for state in self.ranks) > self.config.startup_timeout_s
            )
            return scene.stopped() or scene.startup_delay() if is_stalled else None
        for step in scene.running:
            if step.is_disputed or now - step.waited_since > self.config.step_deadline_s:
                return scene.stopped() or scene.stall_in(step)
        # A busy rank may hold the GIL for long, and a quiet host's ranks are not to blame for it.
        busy = {rank for step in scene.running for rank in step.awaited}
        silent = [
            state.rank
            for state in self.ranks
            if now - state.responsive_at > silence_s
            and state.rank not in busy
            and state.paused_at is None
            and self.roster.silent_for(state.host) < silence_s / 3
        ]
        return scene.silence_of(silent, silence_s) if silent else None

    def _has_first_cause(self) -> bool:
        """Whether something is known beyond the errors of ranks that waited."""
        failures = (state.failure for state in self._casualties)
        is_known = any(not each or not each.is_secondary or each.missing_ranks for each in failures)
        return bool(
            is_known or self._overdue or self._lost_host or any(state.exit for state in self._casualties)
        )

    def _diagnose(self) -> Fault:
        scene = self._scene()
        if found := self._lost_host or self._overdue:
            return found
        raised = [state for state in self._casualties if state.failure and not state.failure.is_secondary]
        for state in self._casualties:
            if state.exit and state not in raised:  # a rank's own error says more than the abort after it
                return scene.exit_of(state)
        if raised:
            return scene.error_of(raised[0])
        if not self._casualties:
            return Fault("a host could not start its ranks", [])
        witness = max(self._casualties, key=lambda state: bool(state.failure and state.failure.missing_ranks))
        return scene.stopped() or scene.secondary_error_of(witness)
