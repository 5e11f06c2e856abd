"""What ended a generation."""

from dataclasses import dataclass
from enum import Enum, auto


class FaultKind(Enum):
    RAISED = auto()  # an exception of the rank's own
    CRASHED = auto()  # an exit, a signal such as SIGSEGV, or a collective that failed for no other's sake
    STALLED = auto()  # a deadline passed
    KILLED = auto()  # from outside, by a signal or with its host. The OOM killer looks the same
    PAUSED = auto()  # by SIGSTOP, for too long
    CHECKPOINT_CHANGED = auto()  # so that no restart, and no other device, can load the same model
    LEADER_PAUSED = auto()  # so that the followers gave it up. Nothing is broken


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    reason: str  # for the open routes, so without exception text
    ranks: list[int]  # the culprits, and not those that wait for them
    steps: tuple[int, ...] = ()  # the ids of those that may have caused it
    error: str = ""
    stack: str = ""
    exit_code: int | None = None
    signal: str | None = None
    is_out_of_memory: bool = False

    def __str__(self) -> str:
        return f"{self.reason}: {' '.join(self.error.split())}" if self.error else self.reason
