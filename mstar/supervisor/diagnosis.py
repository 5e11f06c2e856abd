"""Diagnosis: from what the ranks have reported to the one at fault, and not those that wait for it."""

import dataclasses
import signal
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from mstar.checkpoint.manifest import CheckpointChanged
from mstar.cluster.children import describe_exit, signal_name
from mstar.mesh import Step, name_ranks
from mstar.protocol.ranks import PHASES
from mstar.supervisor.fault import Fault, FaultKind
from mstar.supervisor.rank_state import RankState
from mstar.supervisor.steps import RunningStep

# What another process sends. The rest, such as SIGSEGV and SIGABRT, come of the rank's own work.
OUTSIDE_SIGNALS = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}


def _ranks_do(ranks: Collection[int], singular: str, plural: str) -> str:
    return f"{name_ranks(ranks)} {singular if len(ranks) == 1 else plural}"


def _waiters(waiting: Collection[int], culprits: Collection[int]) -> str:
    whom = "it" if len(culprits) == 1 else "them"
    return f"; {_ranks_do(waiting, 'waits', 'wait')} for {whom}" if waiting else ""


@dataclass(frozen=True)
class RankSnapshot:
    """The ranks of one generation at one moment."""

    ranks: Mapping[int, RankState]
    running: Collection[RunningStep]
    creation_steps: Sequence[Step]  # as the members of each group make them
    now: float

    def first_cause(self, failed: Sequence[RankState]) -> Fault:
        """`failed` has the ranks that raised or exited, the earliest first."""
        raised = [state for state in failed if state.failure and not state.failure.is_secondary]
        for state in failed:
            if state.exit and state not in raised:  # a rank's own error says more than the abort after it
                return self.exit_of(state)
        if raised:
            return self.error_of(raised[0])
        waiter = max(failed, key=lambda state: bool(state.failure and state.failure.missing_ranks))
        awaited = [rank for step in self.running for rank in step.awaited]
        return self.pause() or self.hung_devices(awaited) or self.secondary_error_of(waiter)

    def exit_of(self, state: RankState) -> Fault:
        assert state.exit
        if (code := state.exit.template_code) is not None:
            ranks = [rank for rank, each in self.ranks.items() if each.host == state.host]
            reason = f"the template process of host {state.host} {describe_exit(code)}"
            fault = self.loss_of(ranks, f"{reason}, which ended {name_ranks(ranks)}")
        else:
            code = state.exit.code
            kind = FaultKind.KILLED if -code in OUTSIDE_SIGNALS else FaultKind.CRASHED
            reason = f"rank {state.rank} {describe_exit(code)} {self.where(state)}"
            fault = Fault(kind, reason, [state.rank], self._steps_on([state.rank]))
        exit_code, name = (code, None) if code >= 0 else (None, signal_name(-code))
        return dataclasses.replace(fault, stack=state.exit.stack, exit_code=exit_code, signal=name)

    def error_of(self, state: RankState) -> Fault:
        failure = state.failure
        assert failure
        kind = FaultKind.CRASHED if failure.is_secondary else FaultKind.RAISED
        where = "while trying its device" if state.is_trying_device else self.where(state)
        return Fault(
            FaultKind.CHECKPOINT_CHANGED if failure.kind == CheckpointChanged.__name__ else kind,
            f"rank {state.rank} raised {failure.kind} {where}",
            [state.rank],
            () if failure.step is None else (failure.step,),
            failure.message,
            failure.traceback,
            is_out_of_memory=failure.is_out_of_memory,
        )

    def loss_of(self, ranks: list[int], reason: str) -> Fault:
        return Fault(FaultKind.KILLED, reason, ranks, self._steps_on(ranks))

    def pause(self) -> Fault | None:
        """Return a fault for the ranks that a signal has stopped, if there are any."""
        paused = {rank: state.paused_at for rank, state in self.ranks.items() if state.paused_at is not None}
        if not paused:
            return None
        seconds = self.now - min(paused.values())
        reason = f"{_ranks_do(paused, 'has', 'have')} been stopped by a signal for {seconds:.0f} s"
        if any(state.groups is None for state in self.ranks.values()):
            reason += f": {self.group_delay(list(paused))}"
        else:
            reason += f" {self.where(self.ranks[min(paused)])}"
        return Fault(FaultKind.PAUSED, reason, sorted(paused))

    def silence_of(self, silent: list[int], seconds: float) -> Fault:
        reason = f"{_ranks_do(silent, 'has', 'have')} not answered for {seconds:g} s while idle"
        return Fault(FaultKind.STALLED, reason, silent)

    def hung_devices(self, late: Iterable[int]) -> Fault | None:
        """Blame the `late` ranks that are still trying their device, and not a step that waits for them."""
        if not (hung := sorted({rank for rank in late if self.ranks[rank].is_trying_device})):
            return None
        seconds = self.now - min(self.ranks[rank].responsive_at for rank in hung)
        device = "its device" if len(hung) == 1 else "their devices"
        return Fault(
            FaultKind.STALLED,
            f"{_ranks_do(hung, 'has', 'have')} been trying {device} for {seconds:.0f} s",
            hung,
        )

    def stall_in(self, step: RunningStep) -> Fault:
        """The culprit has entered the fewest collectives. On a GPU, all ranks' stacks would look alike."""
        if step.is_disputed:
            reason = f"{name_ranks(step.ranks)} disagree on whether to refuse {step.name}"
            return Fault(FaultKind.STALLED, reason, sorted(step.ranks), (step.id,))
        behind, ahead = self._behind_and_ahead(step.working)
        culprits = sorted(behind - ahead or set(step.awaited) - ahead or step.awaited)
        waiting = _waiters(set(step.awaited) - set(culprits), culprits)
        seconds = self.now - step.waited_since
        reason = f"{_ranks_do(culprits, 'has', 'have')} not finished {step.name} after {seconds:.0f} s"
        if set(culprits) <= step.replies.keys() and waiting:
            reason = f"{name_ranks(culprits)} left {step.name} without a collective"
        return Fault(FaultKind.STALLED, reason + waiting, culprits, (step.id,))

    def secondary_error_of(self, state: RankState) -> Fault:
        """A rank gave up waiting, and nobody has died or raised."""
        assert state.failure
        if missing := sorted(state.failure.missing_ranks):
            return Fault(FaultKind.STALLED, self.group_delay(missing), missing, error=state.failure.message)
        for step in self.running:
            if step.id == state.failure.step and self._behind_and_ahead(step.ranks)[0]:
                return self.stall_in(step)
        return self.error_of(state)

    def startup_delay(self) -> Fault:
        """Who is furthest behind in a start-up that is going on."""
        if any(state.groups is None for state in self.ranks.values()):
            progress = {
                state.rank: self._progress(state) for state in self.ranks.values() if state.groups is None
            }
            late = [rank for rank, made in progress.items() if made == min(progress.values())]
            return Fault(FaultKind.STALLED, self.group_delay(late), late)
        for step in self.running:
            return self.stall_in(step)
        behind = [state for state in self.ranks.values() if not state.is_loaded] or list(self.ranks.values())
        phase = min((state.phase for state in behind), key=PHASES.index)
        behind = [state for state in behind if state.phase == phase]
        seconds = self.now - min(state.arrived_at for state in behind)
        late = [state.rank for state in behind]
        doing = "waiting for the model's tokenizer and configs" if phase == "verifying" else phase
        return Fault(
            FaultKind.STALLED, f"{_ranks_do(late, 'has', 'have')} been {doing} for {seconds:.0f} s", late
        )

    def group_delay(self, late: Collection[int]) -> str:
        waiting = [
            state
            for state in self.ranks.values()
            if state.rank not in late
            and state.hello
            and state.groups is None
            and self._waits_for(state, late)
        ]
        if not waiting:
            first = self.ranks[min(late)]
            doing = f"at {self._barrier_of(first)}" if first.hello else "launching"
            return f"{_ranks_do(late, 'has', 'have')} been {doing} for {self.now - first.arrived_at:.0f} s"
        first = min(waiting, key=self._progress)
        there = [state.rank for state in waiting if self._progress(state) == self._progress(first)]
        verb = "reached" if self._progress(self.ranks[min(late)]) < self._progress(first) else "finished"
        return (
            f"{_ranks_do(late, 'has', 'have')} not {verb} {self._barrier_of(first)} after "
            f"{self.now - first.arrived_at:.0f} s{_waiters(there, late)}"
        )

    def where(self, state: RankState) -> str:
        for step in self.running:
            if state.rank in step.awaited:
                return f"in {step.name}"
        if state.hello and state.groups is None:
            return f"at {self._barrier_of(state)}"
        if state.phase == "ready":
            return "between steps" if any(state.rank in step.ranks for step in self.running) else "while idle"
        return f"while {state.phase}"

    def _steps_on(self, ranks: Collection[int]) -> tuple[int, ...]:
        return tuple(step.id for step in self.running if not set(ranks).isdisjoint(step.working))

    def _behind_and_ahead(self, ranks: Iterable[int]) -> tuple[set[int], set[int]]:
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

    def _creation_step_of(self, state: RankState) -> Step | None:
        is_creating = state.phase in ("cpu_groups", "device_groups") and state.creation_steps_done < len(
            self.creation_steps
        )
        return self.creation_steps[state.creation_steps_done] if is_creating else None

    def _barrier_of(self, state: RankState) -> str:
        if step := self._creation_step_of(state):
            return str(step) if state.rank in step.ranks or step.kind != "twin" else "a stand-in"
        return "the verification of the groups" if state.phase == "verifying" else "the rendezvous"

    def _waits_for(self, state: RankState, late: Collection[int]) -> bool:
        step = self._creation_step_of(state)
        return (
            step is None
            or step.kind != "twin"
            or (state.rank in step.ranks and bool(set(late) & set(step.ranks)))
        )

    @staticmethod
    def _progress(state: RankState) -> tuple[int, int]:
        return PHASES.index(state.phase), state.creation_steps_done
