"""Collecting the ranks' replies to the steps that a generation is running."""

from collections import Counter
from dataclasses import dataclass, field

from mstar.mesh import Ranks
from mstar.protocol.ranks import BackgroundDone, Deferred, Done, OutOfMemory, Refusal, Value
from mstar.supervisor.events import BackgroundFinished, StepEvent, StepFinished

# A request whose background work stalls fails alone. After this many in a row the rank's threads are
# taken to be stuck, which only a restart mends.
MOST_BACKGROUND_STALLS = 2


@dataclass(eq=False)
class RunningStep:
    id: int
    name: str  # "node.method"
    ranks: Ranks
    waited_since: float  # for the replies, and after those for its background work
    replies: dict[int, Done] = field(default_factory=dict)
    early: dict[int, Value | Refusal] = field(default_factory=dict)  # background work that beat a reply
    deferred: set[int] = field(default_factory=set)  # the calls whose background work is still to end
    is_disputed: bool = False  # some ranks refused a call that others ran
    out_of_memory: dict[int, OutOfMemory] = field(default_factory=dict)  # by rank

    @property
    def awaited(self) -> list[int]:
        """The ranks that owe a reply. Once none does, the first rank's background work is left."""
        return [rank for rank in self.ranks if rank not in self.replies] or [self.ranks[0]]

    @property
    def working(self) -> Ranks:
        return self.ranks[:1] if self.deferred else self.ranks


class StepTracker:
    """Pure: reports and times in, events out."""

    def __init__(self) -> None:
        self.running: dict[int, RunningStep] = {}  # oldest first
        self._stalls_in_a_row: Counter[int] = Counter()  # by rank

    def add(self, step: RunningStep) -> None:
        self.running[step.id] = step

    def handle(self, rank: int, report: Done | BackgroundDone | OutOfMemory, now: float) -> list[StepEvent]:
        if isinstance(report, OutOfMemory):
            if step := self.running.get(report.done.step):
                step.out_of_memory[rank] = report
            report = report.done
        if isinstance(report, BackgroundDone) and isinstance(report.outcome, Value):
            self._stalls_in_a_row[rank] = 0
        if not (step := self.running.get(report.step)):
            return []
        if isinstance(report, Done):
            step.replies[rank] = report
            return self._finish(step, now) if len(step.replies) == len(step.ranks) else []
        if report.call in step.deferred:
            return [self._end_background(step, report.call, report.outcome, now)]
        step.early[report.call] = report.outcome
        return []

    def expire_background(self, now: float, timeout_s: float) -> list[StepEvent]:
        """Fail the calls whose background work has stalled. It has no collective, so the ranks go on."""
        events: list[StepEvent] = []
        for step in list(self.running.values()):
            is_overdue = step.deferred and now - step.waited_since > timeout_s
            if is_overdue and self._stalls_in_a_row[step.ranks[0]] < MOST_BACKGROUND_STALLS:
                self._stalls_in_a_row[step.ranks[0]] += 1
                message = (
                    f"rank {step.ranks[0]} has not finished the background work of {step.name} "
                    f"after {timeout_s:g} s (step_timeout_s)"
                )
                refusal = Refusal(message, None, 500, "background_stalled")
                events += [self._end_background(step, call, refusal, now) for call in sorted(step.deferred)]
        return events

    def _finish(self, step: RunningStep, now: float) -> list[StepEvent]:
        replies = step.replies.values()
        if step.out_of_memory:
            step.is_disputed = any(reply.had_collective for reply in replies)
            step.early.clear()
        else:
            step.is_disputed = len({tuple(isinstance(e, Refusal) for e in r.outcomes) for r in replies}) > 1
        if step.is_disputed:
            return []
        first = step.replies[next(iter(step.out_of_memory), step.ranks[0])].outcomes
        outcomes = [step.early.get(call, outcome) for call, outcome in enumerate(first)]
        holds_state = [any(flags) for flags in zip(*(reply.holds_state for reply in replies), strict=True)]
        seconds, step.waited_since = now - step.waited_since, now
        step.deferred = {call for call, outcome in enumerate(outcomes) if isinstance(outcome, Deferred)}
        if not step.deferred:
            del self.running[step.id]
        return [StepFinished(step.id, outcomes, holds_state, seconds)]

    def _end_background(
        self, step: RunningStep, call: int, outcome: Value | Refusal, now: float
    ) -> StepEvent:
        for later in self.running.values():  # these may have been queued behind it, so their time starts now
            if later.deferred and later.id >= step.id and later.ranks[0] == step.ranks[0]:
                later.waited_since = now
        step.deferred.remove(call)
        if not step.deferred:
            del self.running[step.id]
        return BackgroundFinished(step.id, call, outcome)
