"""Which connections to cut off: those past a deadline, and past the cap the ones that matter least. Pure."""

import enum
from typing import Generic, TypeVar

T = TypeVar("T")

HEADERS_S = 20.0
UNREAD_S = 60.0
UNREAD_IN_DRAIN_S = 10.0
MOST_CONNECTIONS = 4096
LEAST_CONNECTIONS = 16
# For the database, the object store, decoders, a recovery, and connections that have only just come in.
HELD_BACK = 384
HELD_BACK_PER_RANK = 8


class Phase(enum.Enum):
    OPENING = "its headers have yet to come"
    IDLE = "it is between two requests"
    UPLOADING = "its body is coming"
    SERVED = "it waits for the server"
    UNREAD = "the server waits for it to read"


def capacity_for(descriptors: int, ranks: int) -> int:
    """A connection takes a second descriptor while it downloads a file."""
    spare = descriptors - HELD_BACK - HELD_BACK_PER_RANK * ranks
    return max(LEAST_CONNECTIONS, min(MOST_CONNECTIONS, spare // 2))


class ConnectionTable(Generic[T]):
    """A quarter of the capacity is kept for new connections, since any of them may be a probe."""

    def __init__(self, capacity: int, keep_alive_s: float) -> None:
        self.capacity = capacity
        self._keep_alive_s = keep_alive_s
        self._since: dict[Phase, dict[T, float]] = {phase: {} for phase in Phase}  # the longest first
        self._phases: dict[T, Phase] = {}

    def phase_of(self, connection: T) -> Phase | None:
        return self._phases.get(connection)

    def is_crowded(self) -> bool:
        return self._count(Phase.SERVED) > self.capacity * 3 // 4

    def is_answering(self) -> bool:
        return self._count(Phase.SERVED, Phase.UNREAD, Phase.UPLOADING) > 0

    def move(self, connection: T, phase: Phase, now: float) -> None:
        if self._phases.get(connection) is not phase:
            self.remove(connection)
            self._phases[connection], self._since[phase][connection] = phase, now

    def remove(self, connection: T) -> None:
        if phase := self._phases.pop(connection, None):
            del self._since[phase][connection]

    def surplus(self) -> T | None:
        """The one to cut off, if there are too many."""
        if len(self._phases) <= self.capacity:
            return None
        if self._count(Phase.OPENING) > self.capacity // 4:
            return self._longest_in(Phase.OPENING)
        if self._count(Phase.OPENING, Phase.IDLE) > self.capacity // 4:
            return self._longest_in(Phase.IDLE)
        if self._count(Phase.UPLOADING, Phase.UNREAD):
            return self._longest_in(Phase.UPLOADING, Phase.UNREAD)
        return next(reversed(self._since[Phase.SERVED]))

    def overdue(self, now: float, *, is_draining: bool) -> list[T]:
        """An upload has a deadline of its own, which can still be answered with a 408."""
        patience = {
            Phase.OPENING: HEADERS_S,
            Phase.IDLE: self._keep_alive_s + HEADERS_S,  # uvicorn closes it first, unless bytes trickle in
            Phase.UNREAD: UNREAD_IN_DRAIN_S if is_draining else UNREAD_S,
        }
        return [
            connection
            for phase, seconds in patience.items()
            for connection, since in self._since[phase].items()
            if now - since > seconds
        ]

    def _count(self, *phases: Phase) -> int:
        return sum(len(self._since[phase]) for phase in phases)

    def _longest_in(self, *phases: Phase) -> T:
        firsts = [next(iter(self._since[phase].items())) for phase in phases if self._since[phase]]
        return min(firsts, key=lambda first: first[1])[0]
