"""Sending the dispatcher's steps to the ranks, and waking the flows with their results."""

import asyncio
from collections.abc import Iterable
from typing import Any

from mstar.cluster.clock import Clock
from mstar.models import Refused
from mstar.protocol.ranks import Deferred, Refusal, RunStep, Value
from mstar.scheduler.dispatcher import Dispatcher, PendingCall, Step
from mstar.scheduler.handles import Handles
from mstar.scheduler.metrics import RequestMetrics
from mstar.supervisor.events import BackgroundFinished, StepFinished
from mstar.supervisor.supervisor import Supervisor

# How long a flow that awaits something else may keep its ranks idle. Most call again at once.
HOLD_S = 0.01


class ReplicaLost(Exception):
    """The call's domain has failed."""


class Executor:
    def __init__(
        self, supervisor: Supervisor, clock: Clock, handles: Handles, metrics: RequestMetrics
    ) -> None:
        self.dispatcher = Dispatcher()
        self._supervisor = supervisor
        self._clock = clock
        self._handles = handles
        self._metrics = metrics
        self._results: dict[PendingCall, asyncio.Future[Any]] = {}
        self._running: dict[int, Step] = {}
        self._busy_since: dict[int, float] = {}  # by step: when it was sent, or its background work began
        self._deferred: dict[int, set[int]] = {}  # by step: the calls whose background work is still to end
        self._hold_timers: dict[int, asyncio.TimerHandle] = {}  # by session
        self._sessions_with_steps: set[int] = set()

    def has_sent_step(self, session: int) -> bool:
        return session in self._sessions_with_steps

    def is_idle(self, domain: int) -> bool:
        return all(step.replica.domain != domain for step in self._running.values())

    def calls_in(self, steps: Iterable[int]) -> list[PendingCall]:
        """Return the calls that ranks are still working on, whether or not anyone waits for them."""
        return [
            call
            for step in steps
            if step in self._running
            for index, call in enumerate(self._running[step].calls)
            if step not in self._deferred or index in self._deferred[step]
        ]

    async def run(self, call: PendingCall) -> Any:
        """The first rank's result. Raises `Refused` or `ReplicaLost`."""
        self._results[call] = asyncio.get_running_loop().create_future()
        self.dispatcher.submit(call)
        self.end_hold(call.session)
        try:
            return await self._results[call]
        finally:
            if self._results.pop(call).cancelled():
                self.dispatcher.withdraw(call)
                self._dispatch()  # it may have kept others waiting

    def end_hold(self, session: int) -> None:
        if timer := self._hold_timers.pop(session, None):
            timer.cancel()
        self.dispatcher.release(session)
        self._dispatch()

    def end_session(self, session: int) -> None:
        for call, result in self._results.items():
            if call.session == session:
                self.dispatcher.withdraw(call)
                result.cancel()
        self._sessions_with_steps.discard(session)
        self.end_hold(session)

    def drop_domain(self, domain: int, reason: str) -> None:
        self.dispatcher.drop_domain(domain)
        self._metrics.paces.forget(domain)
        for step in [each for each in self._running.values() if each.replica.domain == domain]:
            self._metrics.record_lost_step(self.calls_in([step.id]), self._busy_for(step), reason)
            self._forget(step)
        for call, result in self._results.items():
            if call.replica.domain == domain and not result.done():
                result.set_exception(ReplicaLost())

    def finish_step(self, event: StepFinished) -> None:
        step, deferred = self._running[event.step], set()
        self.dispatcher.finish(step.id)
        self._metrics.record_step(step, event.seconds)
        self._busy_since[step.id] = self._clock.now()
        for index, (call, outcome) in enumerate(zip(step.calls, event.outcomes, strict=True)):
            call.binding.has_run, call.binding.holds_state = True, event.holds_state[index]
            if isinstance(outcome, Deferred):
                deferred.add(index)
            elif self._resolve(call, outcome):
                self._hold(call)
        self._keep_running(step, deferred)
        self._dispatch()

    def finish_background(self, event: BackgroundFinished) -> None:
        step = self._running[event.step]
        self._metrics.record_background(step.calls[event.call], self._busy_for(step))
        self._resolve(step.calls[event.call], event.outcome)
        self._keep_running(step, self._deferred.pop(step.id) - {event.call})

    def _keep_running(self, step: Step, deferred: set[int]) -> None:
        if deferred:
            self._deferred[step.id] = deferred
        else:
            self._forget(step)

    def _forget(self, step: Step) -> None:
        del self._running[step.id], self._busy_since[step.id]
        self._deferred.pop(step.id, None)

    def _busy_for(self, step: Step) -> float:
        return self._clock.now() - self._busy_since[step.id]

    def _resolve(self, call: PendingCall, outcome: Value | Refusal) -> bool:
        """Returns whether the flow was still waiting."""
        # Unpacked even if nobody waits: dropping a handle is what deletes its object.
        value = self._handles.unpack(outcome.packed) if isinstance(outcome, Value) else None
        result = self._results.get(call)
        if not result or result.done():
            return False
        if isinstance(outcome, Refusal):
            result.set_exception(
                Refused(outcome.message, outcome.param, status=outcome.status, code=outcome.code)
            )
        else:
            result.set_result(value)
        return True

    def _hold(self, call: PendingCall) -> None:
        """Hold the ranks, or they would go to a younger request before this one's flow had woken up."""
        self.dispatcher.hold(call.session, call.replica.ranks)
        if call.session not in self._hold_timers:
            loop = asyncio.get_running_loop()
            self._hold_timers[call.session] = loop.call_later(HOLD_S, self.end_hold, call.session)

    def _dispatch(self) -> None:
        for step in self.dispatcher.take_steps():
            self._running[step.id], self._busy_since[step.id] = step, self._clock.now()
            for call in step.calls:
                self._sessions_with_steps.add(call.session)
                if not call.ticket.has_started:
                    call.ticket.has_started = True
                    self._metrics.record_start(call.ticket)
            calls = [(call.session, call.args) for call in step.calls]
            is_canary = all(call.is_canary for call in step.calls)
            order = RunStep(step.id, step.replica.node, step.calls[0].method, calls, is_canary)
            self._supervisor.start_step(step.replica.ranks, order)
