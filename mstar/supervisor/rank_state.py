"""What the supervisor knows of one rank."""

import copy
from dataclasses import dataclass, field

from mstar.protocol import ranks as messages


@dataclass(eq=False)
class RankState:
    """Times are those of the `Clock`."""

    rank: int
    host: int
    launched_at: float
    pid: int | None = None
    hello: messages.Hello | None = None
    phase: str = "launching"
    creation_steps_done: int = 0
    groups: list[messages.GroupFacts] | None = None  # once they are verified
    is_loaded: bool = False
    free_bytes: int | None = None  # of its accelerator, after the warm-up
    measurements: list[messages.Measurement] | None = None
    heartbeat: messages.Heartbeat = field(default_factory=messages.Heartbeat)
    paused_at: float | None = None
    is_trying_device: bool = False
    is_lost: bool = False  # with its host
    failure: messages.Failed | None = None
    exit: messages.Exited | None = None
    stack: str | None = None

    def __post_init__(self) -> None:
        self.phase_began = {self.phase: self.launched_at}
        self.arrived_at = self.launched_at  # at its present phase or creation step
        self.progressed_at = self.launched_at
        self.responsive_at = self.launched_at  # its main thread, not only its heartbeat
        self.tried_at = self.launched_at  # when it was last told to try its device

    @property
    def can_show_stack(self) -> bool:
        """Whether it is running, and its stack would say more than is known."""
        return bool(self.hello) and not self.exit and not self.failure and self.paused_at is None

    def enter(self, phase: str, now: float) -> None:
        self.phase = phase
        self.phase_began.setdefault(phase, now)
        self.arrived_at = self.progressed_at = self.responsive_at = now

    def mark_down(self, now: float) -> None:
        self.enter("down", now)
        self.pid, self.paused_at, self.heartbeat = None, None, messages.Heartbeat()

    def as_shown(self, *, is_ending: bool) -> "RankState":
        """For `/status`. The diagnosis still needs the rank as the fault found it."""
        shown = copy.copy(self)
        if self.exit or self.is_lost:
            shown.phase, shown.pid, shown.paused_at = "down", None, None
        elif is_ending and self.phase == "ready":
            shown.phase = "down"
        return shown

    def apply(self, report: messages.Report, now: float) -> None:
        match report:
            case messages.Heartbeat():
                before, self.heartbeat = self.heartbeat, report
                if report.ticks != before.ticks:
                    self.responsive_at = now
                if report.advances != before.advances or report.collectives != before.collectives:
                    self.progressed_at = now
            case messages.Done() | messages.BackgroundDone() | messages.OutOfMemory():
                self.progressed_at = self.responsive_at = now
            case messages.TryingDevice():
                self.is_trying_device, self.responsive_at = report.is_trying, now
            case messages.Spawned():
                self.pid, self.progressed_at = report.pid, now
            case messages.Hello():
                self.hello = report
                self.enter("rendezvous", now)
            case messages.Progress():
                self.creation_steps_done = report.creation_steps_done
                self.enter(report.phase, now)
            case messages.GroupsReady():
                self.groups, self.progressed_at = report.groups, now
            case messages.Loaded():
                self.is_loaded, self.progressed_at = True, now
            case messages.FoundRoom():
                self.free_bytes = report.free_bytes
            case messages.Measured():
                self.measurements = report.groups
            case messages.Paused():
                self.paused_at, self.responsive_at = now if report.paused else None, now
            case messages.Failed():
                self.failure = report
            case messages.Exited():
                self.exit = report
            case messages.Stack():
                self.stack = report.text

    def phase_spans(self, now: float) -> list[tuple[str, float, float]]:
        """Each start-up phase with its start, counted from the launch, and its length."""
        ends = [*list(self.phase_began.values())[1:], now]
        spans = zip(self.phase_began.items(), ends, strict=True)
        return [
            (phase, began - self.launched_at, end - began)
            for (phase, began), end in spans
            if phase not in ("ready", "down")
        ]
