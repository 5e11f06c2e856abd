"""`RequestLog`: what happened to one request, for its log line and its trace, without its content."""

import logging
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mstar.tracing import Span

log = logging.getLogger("mstar.requests")

# A video's steps each get a span. A long answer's later tokens share one.
MOST_STEP_SPANS = 100


class Outcome(NamedTuple):
    status: int
    code: str | None = None


class StepPlace(NamedTuple):
    node: str
    method: str
    replica: int
    ranks: tuple[int, ...]


@dataclass(eq=False)
class RequestLog:
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    route: str = ""  # its template, so none of the client's text
    method: str | None = None  # of HTTP. The run of a job has none
    span: Span = field(default_factory=Span)
    job_id: str | None = None
    number: int | None = None  # under which the rest of the log knows it, once it is queued
    modality: str | None = None
    outcome: Outcome | None = None
    queue_seconds: float | None = None
    restarts: int = 0
    faults: list[str] = field(default_factory=list)
    prompt_tokens: int = 0
    completion_tokens: int = 0
    began: float = field(default_factory=time.monotonic)
    _node_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    _replicas: dict[str, int] = field(default_factory=dict)  # the latest of each node
    _step_spans: int = 0
    _merged: dict[StepPlace, tuple[float, float, int]] = field(default_factory=dict)  # begin, end and count
    has_ended: bool = False

    @property
    def is_attempt(self) -> bool:
        """At a job, as against the request that created it."""
        return bool(self.job_id) and not self.method

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def leave_queue(self, waited_s: float) -> None:
        if self.queue_seconds is None and not self.has_ended:
            self.queue_seconds, now = waited_s, time.time()
            self.span.add_child("queue", now - waited_s, now, {})

    def add_step(self, place: StepPlace, seconds: float, fault: str = "") -> None:
        """One that has just finished, or been ended by `fault`."""
        if self.has_ended:
            return
        self._node_seconds[place.node] += seconds
        self._replicas[place.node] = place.replica
        self._step_spans, now = self._step_spans + 1, time.time()
        if fault or self._step_spans <= MOST_STEP_SPANS:
            self._add_step_span(place, now - seconds, now, 1, fault)
        else:
            began, _, count = self._merged.get(place, (now - seconds, now, 0))
            self._merged[place] = began, now, count + 1

    def add_fault(self, reason: str) -> None:
        if not self.has_ended:
            self._end_merged_steps()
            self.faults.append(reason)
            self.span.add_event("fault", {"mstar.reason": reason})

    def end(self, outcome: Outcome, level: int = logging.INFO) -> None:
        self.outcome, self.has_ended = outcome, True
        self._end_merged_steps()
        if log.isEnabledFor(level):
            fields = self._fields(outcome)
            log.log(level, "%s", self._line(fields), extra={"fields": fields})
        error = (outcome.code or str(outcome.status)) if outcome.status >= 500 else ""
        self.span.end(self._attributes(outcome) | {"error.type": error or None}, error)

    @property
    def _replica(self) -> int | None:
        """The replica of the node that did the most work."""
        node = max(self._node_seconds, key=self._node_seconds.__getitem__, default=None)
        return None if node is None else self._replicas[node]

    def _fields(self, outcome: Outcome) -> dict[str, Any]:
        return {
            "request_id": self.request_id,
            "job_id": self.job_id,
            "trace_id": self.span.trace_id,
            "request": self.number,
            "method": self.method,
            "route": self.route,
            "modality": self.modality,
            "status": outcome.status,
            "code": outcome.code,
            "seconds": round(self.seconds, 3),
            "queue_seconds": self.queue_seconds and round(self.queue_seconds, 3),
            "node_seconds": {node: round(seconds, 3) for node, seconds in self._node_seconds.items()},
            "replica": self._replica,
            "restarts": self.restarts,
            "faults": self.faults,
            "prompt_tokens": self.prompt_tokens or None,
            "completion_tokens": self.completion_tokens or None,
        }

    def _line(self, fields: dict[str, Any]) -> str:
        names = ["code", "request_id", "job_id", "trace_id", "route"]
        subject = self.method or "job"
        if self.number is not None:
            subject = f"request {self.number} ({self.modality})"
            names += ["replica", "restarts", "queue_seconds"]
        pairs = {name: fields[name] for name in names if fields[name] is not None}
        pairs |= {f"{node}_seconds": seconds for node, seconds in fields["node_seconds"].items()}
        details = " ".join(f"{name}={value}" for name, value in pairs.items())
        return f"{subject}: {fields['status']} after {fields['seconds']:.2f} s, {details}"

    def _attributes(self, outcome: Outcome) -> dict[str, Any]:
        http = {
            "http.request.method": self.method,
            "http.route": self.route,
            "http.response.status_code": outcome.status,
        }
        return (http if self.method else {}) | {
            "mstar.request_id": self.request_id,
            "mstar.job_id": self.job_id,
            "mstar.code": outcome.code,
            "mstar.replica": self._replica,
            "mstar.restarts": self.restarts,
            "gen_ai.usage.input_tokens": self.prompt_tokens or None,
            "gen_ai.usage.output_tokens": self.completion_tokens or None,
        }

    def _end_merged_steps(self) -> None:
        for place, (began, ended, count) in self._merged.items():
            self._add_step_span(place, began, ended, count)
        self._merged.clear()

    def _add_step_span(
        self, place: StepPlace, began: float, ended: float, count: int, fault: str = ""
    ) -> None:
        attributes = {"mstar.replica": place.replica, "mstar.ranks": place.ranks, "mstar.steps": count}
        self.span.add_child(f"{place.node}.{place.method}", began, ended, attributes, fault)
