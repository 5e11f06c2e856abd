"""What the scheduler counts and times, for `/metrics` and each request's log."""

import itertools
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Histogram

from mstar.cluster.clock import Clock
from mstar.models import Output
from mstar.scheduler.dispatcher import PendingCall, Step
from mstar.scheduler.forecast import Forecast
from mstar.scheduler.pace import Paces, kind_of
from mstar.scheduler.request_log import Outcome, StepPlace
from mstar.scheduler.ticket import Ticket, Work

SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 180, 600, 1800)
FIRST_TOKEN_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)
# These exist from the start, since Prometheus sees no increase in the first sample of a series.
WATCHED_STATUSES = (200, 500, 503, 504, 507)


class RequestMetrics:
    def __init__(self, registry: CollectorRegistry, clock: Clock) -> None:
        def timer(name: str, span: str, *labels: str, buckets: tuple[float, ...] = SECONDS) -> Histogram:
            return Histogram(f"mstar_{name}_seconds", span, labels, buckets=buckets, registry=registry)

        def counter(name: str, description: str) -> Counter:
            return Counter(f"mstar_{name}", description, registry=registry)

        self.paces, self.forecast = Paces(), Forecast()
        self._clock = clock
        self._queue_wait = timer("queue_wait", "From acceptance to the first step.")
        self._requests = timer("request", "From acceptance to the answer.", "modality", "status")
        self._steps = timer("step", "From sending a step to its last reply.", "step")
        self._first_token = timer(
            "time_to_first_token", "From acceptance to the first text.", buckets=FIRST_TOKEN_SECONDS
        )
        self._prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that were answered.")
        self._generated_tokens = counter("generated_tokens", "Tokens of the answers.")
        self._resumed = counter("resumed_requests", "Times that a request lost its state and went on.")
        self._redone_steps = counter("redone_steps", "Steps that were cut short or came after the snapshot.")
        self._redone_seconds = counter("redone_seconds", "The time that those steps had taken.")

    def record_start(self, ticket: Ticket) -> None:
        self._queue_wait.observe(waited_s := self._clock.now() - ticket.accepted_at)
        ticket.request_log.leave_queue(waited_s)

    def record_step(self, step: Step, seconds: float) -> None:
        self._steps.labels(step.name).observe(seconds)
        self.paces.record(step.replica, kind_of(step), seconds, self._clock.now())
        for call in step.calls:
            call.ticket.work += Work(1, seconds / len(step.calls))
            call.ticket.request_log.add_step(_place(call), seconds)

    def record_background(self, call: PendingCall, seconds: float) -> None:
        call.ticket.request_log.add_step(_place(call)._replace(method=f"{call.method}.background"), seconds)

    def record_lost_step(self, calls: list[PendingCall], seconds: float, reason: str) -> None:
        for call in calls:
            if not call.is_canary and not call.ticket.is_finished:
                self._count_redone(Work(1, seconds / len(calls)))
                call.ticket.request_log.add_step(_place(call), seconds, reason)

    def record_restart(self, lost: Work) -> None:
        self._resumed.inc()
        self._count_redone(lost)

    def record_output(self, ticket: Ticket, output: Output) -> None:
        """Token counts are those so far, as the usage of a chat has them."""
        if output.modality != "text":
            return
        if not ticket.has_had_text:
            ticket.has_had_text = True
            self._first_token.observe(self._clock.now() - ticket.accepted_at)
        for name, total in (
            ("prompt_tokens", self._prompt_tokens),
            ("completion_tokens", self._generated_tokens),
        ):
            count, counted = output.metadata.get(name), getattr(ticket.request_log, name)
            if isinstance(count, int) and count > counted:
                total.inc(count - counted)
                setattr(ticket.request_log, name, count)

    def record_end(self, ticket: Ticket) -> None:
        error, seconds = ticket.error, self._clock.now() - ticket.accepted_at
        ticket.request_log.leave_queue(seconds)
        ticket.request_log.outcome = outcome = Outcome(error.status, error.code) if error else Outcome(200)
        if not ticket.request_log.is_attempt:  # a job can still fail at storing its result
            self.record_outcome(ticket.request.modality, outcome, seconds)
        if not error:
            self.forecast.learn_from(ticket)

    def record_outcome(self, modality: str, outcome: Outcome, seconds: float) -> None:
        self._requests.labels(modality, outcome.status).observe(seconds)

    def expect(self, modalities: Iterable[str]) -> None:
        for labels in itertools.product(modalities, WATCHED_STATUSES):
            self._requests.labels(*labels)

    def _count_redone(self, work: Work) -> None:
        self._redone_steps.inc(work.steps)
        self._redone_seconds.inc(max(0, work.seconds))


def _place(call: PendingCall) -> StepPlace:
    return StepPlace(call.replica.node, call.method, call.replica.index, call.replica.ranks)
