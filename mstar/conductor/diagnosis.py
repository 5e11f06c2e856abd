"""From what the ranks have reported to the one that is at fault, and not those who wait for it."""

import signal
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from mstar.conductor.dispatch import RunningStep
from mstar.conductor.rank_state import RankState
from mstar.conductor.ticket import Ticket
from mstar.mesh import Step, name_ranks
from mstar.protocol.ranks import PHASES


@dataclass
class Fault:
    reason: str  # for the open routes, so without exception text
    ranks: list[int]
    error: str = ""
    stack: str = ""
    exit_code: int | None = None
    signal: str | None = None
    raised_in: int | None = None  # the step
    suspects: set[Ticket] = field(default_factory=set)  # what the culprits were working on
    is_excused: bool = False  # nothing is broken, so it does not count against max_restarts

    def __str__(self) -> str:
        return f"{self.reason}: {' '.join(self.error.split())}" if self.error else self.reason


def _ranks_do(ranks: Collection[int], singular: str, plural: str) -> str:
    return f"{name_ranks(ranks)} {singular if len(ranks) == 1 else plural}"


def _waiters(waiting: Collection[int], culprits: Collection[int]) -> str:
    whom = "it" if len(culprits) == 1 else "them"
    return f"; {_ranks_do(waiting, 'waits', 'wait')} for {whom}" if waiting else ""


@dataclass(frozen=True)
class Scene:
    """One generation at one moment."""

    ranks: Sequence[RankState]
    running: Collection[RunningStep]
    group_steps: Sequence[Step]  # by their number, as members make them
    now: float

    def exit_of(self, state: RankState) -> Fault:
        assert state.exit
        fault = Fault("", [state.rank], stack=state.exit.stack)
        if state.exit.code < 0:
            known = {member.value: member.name for member in signal.Signals}
            fault.signal = known.get(-state.exit.code, f"signal {-state.exit.code}")
            fault.reason = f"rank {state.rank} was killed by {fault.signal} {self.where(state)}"
        else:
            fault.exit_code = state.exit.code
            fault.reason = f"rank {state.rank} exited with code {fault.exit_code} {self.where(state)}"
        return fault

    def error_of(self, state: RankState) -> Fault:
        assert state.failure
        reason = f"rank {state.rank} raised {state.failure.kind} {self.where(state)}"
        raised_in = None if state.failure.is_secondary else state.failure.step
        return Fault(
            reason, [state.rank], state.failure.message, state.failure.traceback, raised_in=raised_in
        )

    def stopped(self) -> Fault | None:
        paused = {state.rank: state.paused_at for state in self.ranks if state.paused_at is not None}
        if not paused:
            return None
        seconds = self.now - min(paused.values())
        reason = f"{_ranks_do(paused, 'has', 'have')} been stopped by a signal for {seconds:.0f} s"
        if any(state.groups is None for state in self.ranks):
            reason += f": {self.group_delay(list(paused))}"
        else:
            reason += f" {self.where(self.ranks[min(paused)])}"
        return Fault(reason, sorted(paused))

    def silence_of(self, silent: list[int], seconds: float) -> Fault:
        return Fault(f"{_ranks_do(silent, 'has', 'have')} not answered for {seconds:g} s while idle", silent)

    def stall_in(self, step: RunningStep) -> Fault:
        """Stacks cannot tell on a GPU, where all ranks wait in the same place. Counts of collectives can."""
        if step.is_disputed:
            return Fault(
                f"{name_ranks(step.ranks)} disagree on whether to refuse {step.name}", sorted(step.ranks)
            )
        behind, ahead = self._out_of_step(step.ranks)
        culprits = sorted(behind - ahead or set(step.awaited) - ahead or step.awaited)
        waiting = _waiters(set(step.awaited) - set(culprits), culprits)
        if set(culprits) <= step.replies.keys() and waiting:
            return Fault(f"{name_ranks(culprits)} left {step.name} without a collective{waiting}", culprits)
        seconds = self.now - step.waited_since
        return Fault(
            f"{_ranks_do(culprits, 'has', 'have')} not finished {step.name} after {seconds:.0f} s{waiting}",
            culprits,
        )

    def secondary_error_of(self, state: RankState) -> Fault:
        """A rank gave up waiting, and nobody has died or raised."""
        assert state.failure
        if missing := sorted(state.failure.missing_ranks):
            return Fault(self.group_delay(missing), missing, state.failure.message)
        for step in self.running:
            if step.id == state.failure.step and self._out_of_step(step.ranks)[0]:
                return self.stall_in(step)
        return self.error_of(state)

    def startup_delay(self) -> Fault:
        """Who is furthest behind in a start-up that is going on."""
        if any(state.groups is None for state in self.ranks):
            places = {state.rank: self._place(state) for state in self.ranks if state.groups is None}
            late = [rank for rank, place in places.items() if place == min(places.values())]
            return Fault(self.group_delay(late), late)
        for step in self.running:
            return self.stall_in(step)
        behind = [state for state in self.ranks if not state.is_loaded] or self.ranks
        phase = min((state.phase for state in behind), key=PHASES.index)
        behind = [state for state in behind if state.phase == phase]
        seconds = self.now - min(state.arrived_at for state in behind)
        late = [state.rank for state in behind]
        doing = "waiting for the model's tokenizer and configs" if phase == "verifying" else phase
        return Fault(f"{_ranks_do(late, 'has', 'have')} been {doing} for {seconds:.0f} s", late)

    def group_delay(self, late: Collection[int]) -> str:
        waiting = [
            state
            for state in self.ranks
            if state.rank not in late and state.hello and state.groups is None and self._needs(state, late)
        ]
        if not waiting:
            first = self.ranks[min(late)]
            doing = f"at {self._meeting_of(first)}" if first.hello else "launching"
            return f"{_ranks_do(late, 'has', 'have')} been {doing} for {self.now - first.arrived_at:.0f} s"
        first = min(waiting, key=self._place)
        there = [state.rank for state in waiting if self._place(state) == self._place(first)]
        verb = "reached" if self._place(self.ranks[min(late)]) < self._place(first) else "finished"
        return (
            f"{_ranks_do(late, 'has', 'have')} not {verb} {self._meeting_of(first)} after "
            f"{self.now - first.arrived_at:.0f} s{_waiters(there, late)}"
        )

    def where(self, state: RankState) -> str:
        for step in self.running:
            if state.rank in step.awaited:
                return f"in {step.name}"
        if state.hello and state.groups is None:
            return f"at {self._meeting_of(state)}"
        if state.phase == "ready":
            return "between steps" if any(state.rank in step.ranks for step in self.running) else "while idle"
        return f"while {state.phase}"

    def _out_of_step(self, ranks: Iterable[int]) -> tuple[set[int], set[int]]:
        """The ranks that have entered fewer collectives than a peer, and those that have entered more."""
        counts = {rank: self.ranks[rank].heartbeat.collectives for rank in ranks}
        behind, ahead = set(), set()
        for rank, groups in counts.items():
            for group, count in groups.items():
                if not counts.keys() >= set(group):
                    continue
                for peer in group:
                    if counts[peer].get(group, 0) < count:
                        behind.add(peer)
                        ahead.add(rank)
        return behind, ahead

    def _step_of(self, state: RankState) -> Step | None:
        is_creating = state.phase in ("cpu_groups", "device_groups") and state.steps_done < len(
            self.group_steps
        )
        return self.group_steps[state.steps_done] if is_creating else None

    def _meeting_of(self, state: RankState) -> str:
        if step := self._step_of(state):
            return str(step) if state.rank in step.ranks or step.kind != "twin" else "a stand-in"
        return "the verification of the groups" if state.phase == "verifying" else "the rendezvous"

    def _needs(self, state: RankState, late: Collection[int]) -> bool:
        step = self._step_of(state)
        return (
            step is None
            or step.kind != "twin"
            or (state.rank in step.ranks and bool(set(late) & set(step.ranks)))
        )

    @staticmethod
    def _place(state: RankState) -> tuple[int, int]:
        return PHASES.index(state.phase), state.steps_done
