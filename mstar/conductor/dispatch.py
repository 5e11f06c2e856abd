"""Sending each step to all ranks of an instance, when all of them are free."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from mstar.conductor.clock import Clock
from mstar.conductor.metrics import Metrics
from mstar.conductor.ticket import Ticket
from mstar.mesh import Instance, Layout
from mstar.models import Refused
from mstar.protocol.ranks import Deferred, Done, Order, Outcome, Refusal, RunStep, Settled


@dataclass(eq=False)
class PendingCall:
    ticket: Ticket | None  # None for a warm-up
    instance: Instance
    node: str
    method: str
    args: bytes
    result: asyncio.Future[bytes]


@dataclass(eq=False)
class RunningStep:
    id: int
    calls: list[PendingCall]
    waited_since: float  # for the replies, and after those for its background work
    replies: dict[int, list[Outcome]] = field(default_factory=dict)
    settled: dict[int, Outcome] = field(default_factory=dict)
    is_disputed: bool = False  # some ranks refused a call that others ran

    @property
    def name(self) -> str:
        return f"{self.calls[0].node}.{self.calls[0].method}"

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.calls[0].instance.ranks

    @property
    def tickets(self) -> list[Ticket]:
        return [call.ticket for call in self.calls if call.ticket]

    @property
    def awaited(self) -> list[int]:
        """The ranks that owe a reply. Once none does, the first one's background work is left."""
        return [rank for rank in self.ranks if rank not in self.replies] or [self.ranks[0]]


class Dispatcher:
    """A rank has one step at a time, so overlapping meshes cannot deadlock. It lasts one generation."""

    def __init__(
        self,
        layout: Layout,
        clock: Clock,
        deliver: Callable[[Iterable[int], Order], None],
        metrics: Metrics,
    ) -> None:
        self.deliver = deliver
        self.replicas = {node: layout.replicas(node) for node in layout.nodes}
        self.batched: set[tuple[str, str]] = set()
        self.running: dict[int, RunningStep] = {}
        self.is_halted = False
        self._clock = clock
        self._metrics = metrics
        self._waiting: list[PendingCall] = []
        self._busy: set[int] = set()
        self._ids = itertools.count()
        self._is_due = False
        self._load: Counter[tuple[str, int]] = Counter()
        self._taken: Counter[tuple[str, int]] = Counter()

    def take_replica(self, node: str) -> int:
        """The one with the fewest requests, and of those the least used."""
        replicas = [(node, replica) for replica in range(len(self.replicas[node]))]
        chosen = min(replicas, key=lambda replica: (self._load[replica], self._taken[replica]))
        self._load[chosen] += 1
        self._taken[chosen] += 1
        return chosen[1]

    def return_replica(self, node: str, replica: int) -> None:
        self._load[node, replica] -= 1

    def call(
        self, ticket: Ticket | None, instance: Instance, node: str, method: str, args: bytes
    ) -> asyncio.Future[bytes]:
        result: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._waiting.append(PendingCall(ticket, instance, node, method, args, result))
        self._dispatch_soon()
        return result

    def receive(self, rank: int, report: Done | Settled) -> None:
        step = self.running.get(report.step)
        if step is None or self.is_halted:
            return
        if isinstance(report, Settled):
            step.settled[report.place] = report.outcome
            for other in self.running.values():  # a rank's background tasks may wait for one another
                if len(other.replies) == len(other.ranks) and other.ranks[0] == rank:
                    other.waited_since = self._clock.now()
        else:
            step.replies[rank] = report.outcomes
        if len(step.replies) < len(step.ranks):
            return
        if isinstance(report, Done):
            refusals = {tuple(isinstance(each, Refusal) for each in reply) for reply in step.replies.values()}
            if len(refusals) > 1:
                step.is_disputed = True
                return
            self._busy.difference_update(step.ranks)
            self._metrics.steps.labels(step.name).observe(self._clock.now() - step.waited_since)
            step.waited_since = self._clock.now()
        self._hand_out_results(step)
        self._dispatch_soon()

    def _hand_out_results(self, step: RunningStep) -> None:
        outcomes = [step.settled.get(place, each) for place, each in enumerate(step.replies[step.ranks[0]])]
        for call, outcome in zip(step.calls, outcomes, strict=True):
            if call.result.done() or isinstance(outcome, Deferred):
                continue
            if isinstance(outcome, Refusal):
                refusal = Refused(outcome.message, outcome.param, status=outcome.status, code=outcome.code)
                call.result.set_exception(refusal)
            else:
                call.result.set_result(outcome.packed)
        if not any(isinstance(outcome, Deferred) for outcome in outcomes):
            del self.running[step.id]

    def _dispatch_soon(self) -> None:
        # Two turns of the loop: by then the flows just woken have called again, and keep their ranks.
        if not self._is_due:
            self._is_due = True
            loop = asyncio.get_running_loop()
            loop.call_soon(loop.call_soon, self._dispatch)

    def _dispatch(self) -> None:
        self._is_due = False
        if self.is_halted:
            return
        # Batched calls come last, or a running batch would keep newcomers from ever getting to it.
        self._waiting = sorted(
            (call for call in self._waiting if not call.result.done()),
            key=lambda call: (
                (call.node, call.method) in self.batched,
                call.ticket.place if call.ticket else 0,
            ),
        )
        claimed = set(self._busy)
        for call in list(self._waiting):
            if claimed.isdisjoint(call.instance.ranks):
                self._send(self._merged_with(call))
            claimed.update(call.instance.ranks)  # a call that must wait keeps younger ones off its ranks

    def _merged_with(self, first: PendingCall) -> list[PendingCall]:
        if (first.node, first.method) not in self.batched:
            return [first]
        same = first.instance, first.node, first.method
        return [call for call in self._waiting if (call.instance, call.node, call.method) == same]

    def _send(self, calls: list[PendingCall]) -> None:
        step = RunningStep(next(self._ids), calls, self._clock.now())
        self._waiting = [call for call in self._waiting if call not in calls]
        self._busy.update(step.ranks)
        self.running[step.id] = step
        for ticket in step.tickets:
            if not ticket.has_started:
                self._metrics.queue_wait.observe(time.monotonic() - ticket.accepted_at)
            ticket.has_started = ticket.has_work_to_lose = True
        packed = [(call.ticket.number if call.ticket else 0, call.args) for call in calls]
        self.deliver(step.ranks, RunStep(step.id, calls[0].node, calls[0].method, packed))
