"""The queue of unfinished requests: oldest first, unless a much cheaper one overtakes."""

from collections.abc import Iterator

from mstar.scheduler.errors import Unserved
from mstar.scheduler.ticket import Ticket

MUCH_CHEAPER = 10


class RequestQueue:
    """It holds the running ones too, since its order is also the one in which they get the ranks."""

    def __init__(self, max_running: int, max_queued: int) -> None:
        self._tickets: list[Ticket] = []
        self.max_running = max_running
        self.max_queued = max_queued
        self.backlog = 0  # jobs that wait in the job store. They take up room here too

    def __iter__(self) -> Iterator[Ticket]:
        """Over a copy, so that a loop may remove them."""
        return iter(self._tickets.copy())

    def __len__(self) -> int:
        return len(self._tickets)

    def counts(self) -> tuple[int, int]:
        """How many have had a step, and how many still wait for their first."""
        started = sum(ticket.has_started for ticket in self._tickets)
        return started, len(self._tickets) - started + self.backlog

    @property
    def capacity(self) -> int:
        return self.max_running + self.max_queued

    def check_room(self) -> None:
        if len(self._tickets) + self.backlog >= self.capacity:
            raise self.full_error()

    def full_error(self) -> Unserved:
        message = f"the queue is full (max_queued_requests is {self.max_queued})"
        return Unserved(message, 429, "queue_full", retry=True)

    def add(self, ticket: Ticket, *, from_backlog: bool = False) -> None:
        if from_backlog:
            self.backlog = max(0, self.backlog - 1)
        else:
            self.check_room()
        position = len(self._tickets)
        while position and _may_overtake(ticket, self._tickets[position - 1]):
            position -= 1
            self._tickets[position].overtaken_by += ticket.job.cost
        self._tickets.insert(position, ticket)
        for position, each in enumerate(self._tickets):
            each.position = position

    def remove(self, ticket: Ticket) -> None:
        self._tickets.remove(ticket)


def _may_overtake(ticket: Ticket, older: Ticket) -> bool:
    """A request lets others by only up to its own cost, so that it cannot starve."""
    cost = ticket.job.cost
    return MUCH_CHEAPER * cost <= older.job.cost and older.overtaken_by + cost <= older.job.cost
