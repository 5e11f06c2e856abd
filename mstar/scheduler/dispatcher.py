"""The dispatcher: which waiting calls become the next steps. Pure."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mstar.mesh import Ranks
from mstar.protocol.values import Handle
from mstar.scheduler.routing import Binding, Replica
from mstar.scheduler.ticket import Ticket


class Stage(NamedTuple):
    """How far a request had got at a call. It is the same for that call in every session."""

    progress: float
    call_number: int  # 0 once the flow has a snapshot, since a resumed session counts from elsewhere
    method: str = ""


@dataclass(frozen=True, eq=False)
class PendingCall:
    """A flow's call of a node's method."""

    ticket: Ticket
    session: int  # under which the ranks keep its state
    stage: Stage
    binding: Binding
    method: str
    args: bytes
    handles: Sequence[Handle] = ()  # those in `args`, kept alive until the ranks have read them
    is_canary: bool = False

    @property
    def replica(self) -> Replica:
        return self.binding.replica


@dataclass(frozen=True)
class Step:
    """One run of a method on all ranks of a replica. Only a batched step has several calls."""

    id: int
    calls: list[PendingCall]

    @property
    def replica(self) -> Replica:
        return self.calls[0].replica

    @property
    def name(self) -> str:
        return f"{self.replica.node}.{self.calls[0].method}"


class Dispatcher:
    """A rank has one step at a time, so overlapping meshes cannot deadlock."""

    def __init__(self) -> None:
        self.batched: set[tuple[str, str]] = set()  # node and method
        self._waiting: list[PendingCall] = []
        self._busy: dict[int, Replica] = {}  # by step
        self._holds: dict[int, Ranks] = {}  # by session
        self._ids = itertools.count()

    def submit(self, call: PendingCall) -> None:
        self._waiting.append(call)
        self.release(call.session)

    def withdraw(self, call: PendingCall) -> None:
        if call in self._waiting:
            self._waiting.remove(call)

    def hold(self, session: int, ranks: Ranks) -> None:
        """Keep `ranks` free until the session's next call can compete for them, or until `release`."""
        self._holds[session] = ranks

    def release(self, session: int) -> None:
        self._holds.pop(session, None)

    def finish(self, step: int) -> None:
        """Free the ranks of a step."""
        del self._busy[step]

    def drop_domain(self, domain: int) -> None:
        self._waiting = [call for call in self._waiting if call.replica.domain != domain]
        self._busy = {step: replica for step, replica in self._busy.items() if replica.domain != domain}

    def take_steps(self) -> list[Step]:
        """Return the steps that can be sent now. Their ranks are busy until `finish`."""
        # Batched calls come last, or a running batch would keep newcomers from ever getting to it.
        self._waiting.sort(key=lambda call: (self._is_batched(call), call.ticket.position))
        taken, steps = self._taken_ranks(), []
        for call in self._waiting:
            if taken.isdisjoint(call.replica.ranks):
                steps.append(Step(next(self._ids), self._batch_of(call)))
            taken.update(call.replica.ranks)  # a call that must wait keeps younger ones off its ranks
        for step in steps:
            self._busy[step.id] = step.replica
            self._waiting = [call for call in self._waiting if call not in step.calls]
        return steps

    def are_idle(self, ranks: Ranks) -> bool:
        return self._taken_ranks().isdisjoint(ranks)

    def _taken_ranks(self) -> set[int]:
        return set[int]().union(*self._holds.values(), *(each.ranks for each in self._busy.values()))

    def _is_batched(self, call: PendingCall) -> bool:
        return (call.replica.node, call.method) in self.batched

    def _batch_of(self, first: PendingCall) -> list[PendingCall]:
        if not self._is_batched(first):
            return [first]
        return [
            call for call in self._waiting if (call.replica, call.method) == (first.replica, first.method)
        ]
