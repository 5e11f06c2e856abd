"""The queue of unfinished requests: by priority and then oldest first, unless one overtakes."""

from collections.abc import Iterator

from mstar.refusal import Refused
from mstar.scheduler.ticket import Ticket

MUCH_CHEAPER = 10


class RequestQueue:
    """The waiting and the running requests, in the order in which they get the ranks."""

    def __init__(self, max_running: int, max_queued: int) -> None:
        self._tickets: list[Ticket] = []
        self.max_running = max_running
        self.max_queued = max_queued
        self.backlog = 0  # jobs that wait in the job store, whose limit is apart from this queue's
        self.backlog_nodes: set[str] = set()  # the optional nodes that they need of this server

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
        if sum(not ticket.is_stored for ticket in self._tickets) >= self.capacity:
            raise self.full_error()

    def full_error(self) -> Refused:
        message = f"the queue is full (max_queued_requests is {self.max_queued})"
        return Refused(message, status=429, code="queue_full", retry=True)

    def add(self, ticket: Ticket) -> None:
        if ticket.is_stored:
            self.backlog = max(0, self.backlog - 1)
        else:
            self.check_room()
        self._tickets.append(ticket)
        self._move_up(len(self._tickets) - 1)
        self._renumber()

    def reorder(self) -> None:
        """After a stored job has got further, which lets more requests by."""
        for position in range(1, len(self._tickets)):
            self._move_up(position)
        self._renumber()

    def remove(self, ticket: Ticket) -> None:
        self._tickets.remove(ticket)

    def _move_up(self, position: int) -> None:
        ticket = self._tickets.pop(position)
        while position and _may_overtake(ticket, self._tickets[position - 1]):
            position -= 1
            if (ahead := self._tickets[position]).priority != ticket.priority:
                continue
            if _is_much_cheaper(ticket, ahead):
                ahead.overtaken_by += ticket.accepted.cost
            else:
                ahead.yielded += ticket.accepted.cost
        self._tickets.insert(position, ticket)

    def _renumber(self) -> None:
        for position, each in enumerate(self._tickets):
            each.position = position


def _may_overtake(ticket: Ticket, ahead: Ticket) -> bool:
    """Among equals nobody starves: each lets others by up to its cost, a stored job also by its progress."""
    if ticket.priority != ahead.priority:
        return ticket.priority < ahead.priority
    is_cheap = _is_much_cheaper(ticket, ahead)
    if ticket.is_stored != ahead.is_stored:  # in two accounts, so that videos cannot use up the images' share
        let_by = ahead.overtaken_by if is_cheap else ahead.yielded
        return ahead.is_stored and let_by <= ahead.accepted.cost * (1 + ahead.progress)
    return is_cheap and ahead.overtaken_by + ticket.accepted.cost <= ahead.accepted.cost


def _is_much_cheaper(ticket: Ticket, than: Ticket) -> bool:
    return MUCH_CHEAPER * ticket.accepted.cost <= than.accepted.cost
