"""The requests that have been accepted: who runs when, and what a fault means for each."""

import asyncio
import dataclasses
import hashlib
import itertools
import logging
import secrets
import time
from typing import Any

from msgspec import json

from mstar.conductor.diagnosis import Fault
from mstar.conductor.errors import Unserved
from mstar.conductor.generation import Generation
from mstar.conductor.metrics import Metrics
from mstar.conductor.session import MeshSession
from mstar.conductor.strikes import REMEMBERED_S, Strikes
from mstar.conductor.ticket import Ticket
from mstar.config import DeploymentConfig
from mstar.models import Model, Refused, Request

log = logging.getLogger("mstar.requests")

MUCH_CHEAPER = 10
LARGEST_SEED = 2**63 - 1
CLIENT_CLOSED = 499


class RequestQueue:
    def __init__(
        self, config: DeploymentConfig, model: Model[Any], metrics: Metrics, timeout_s: float | None
    ) -> None:
        self.tickets: list[Ticket] = []  # unfinished, in the order in which they get the ranks
        self._flows: dict[Ticket, tuple[asyncio.Task[None], MeshSession]] = {}
        self._config = config
        self._model = model
        self._metrics = metrics
        self._timeout_s = timeout_s
        self._timers: dict[Ticket, asyncio.TimerHandle] = {}
        self._numbers = itertools.count(1)
        self._generation: Generation | None = None
        self._strikes = Strikes()

    def counts(self) -> tuple[int, int]:
        """How many have had a step, and how many still wait for their first."""
        started = sum(ticket.has_started for ticket in self.tickets)
        return started, len(self.tickets) - started

    def check_room(self) -> None:
        if len(self.tickets) >= self._config.max_concurrent_requests + self._config.max_queued_requests:
            limit = self._config.max_queued_requests
            raise Unserved(
                f"the queue is full (max_queued_requests is {limit})", 429, "queue_full", retry=True
            )

    async def prepare(self, request: Request, *, stream: bool) -> Ticket:
        """Have the model check a request, off the event loop."""

        def accept() -> Ticket:
            seeded = _with_seed(request, self._config.request_defaults.get("seed"))
            job = self._model.accept(seeded)
            cost, fingerprint = self._model.cost(job), _fingerprint(request)
            return Ticket(0, seeded, job, cost, fingerprint, stream, self._cancel)

        self.check_room()
        return await asyncio.to_thread(accept)

    def add(self, ticket: Ticket) -> None:
        self.check_room()
        if self._strikes.is_convicted(ticket.fingerprint):
            message = f"this request has crashed a rank twice, and is refused for up to {REMEMBERED_S} s"
            raise Unserved(message, 422, "request_quarantined", retry=False)
        ticket.number = next(self._numbers)
        place = len(self.tickets)
        # A request lets others by only up to its own cost, so that it cannot starve.
        while place and _may_overtake(ticket, self.tickets[place - 1]):
            place -= 1
            self.tickets[place].overtaken_by += ticket.cost
        self.tickets.insert(place, ticket)
        for place, each in enumerate(self.tickets):
            each.place = place
        if self._timeout_s:
            late = Unserved(
                f"no answer within {self._timeout_s:g} s (--timeout)", 504, "timeout", retry=False
            )
            self._timers[ticket] = asyncio.get_running_loop().call_later(
                self._timeout_s, self._finish, ticket, late
            )
        self._start_next()

    def resume(self, generation: Generation) -> None:
        self._generation = generation
        self._start_next()

    def interrupt(self, fault: Fault, generation: int) -> set[int]:
        """Stop all running requests. Returns the generations whose faults are now pinned on a request."""
        self._generation = None
        pinned = self._strikes.record(fault, generation)
        for ticket in list(self._flows):
            self._stop(ticket)
            if error := self._fate(ticket, fault):
                self._finish(ticket, error)
            else:
                ticket.was_hit |= ticket.has_work_to_lose
                ticket.has_work_to_lose = False
                ticket.discard_outputs()
        fault.suspects.clear()  # the fault is kept on show, and their uploads need not be
        return pinned

    def _fate(self, ticket: Ticket, fault: Fault) -> Unserved | None:
        """None where the request runs again."""
        if fault.suspects == {ticket} and fault.raised_in is not None:
            return Unserved(str(fault), 500, "step_failed", retry=False)
        if fault.suspects == {ticket} and self._strikes.is_convicted(ticket.fingerprint):
            message = f"this request was hit twice, the second time running alone: {fault}"
            return Unserved(message, 500, "hit_twice", retry=False)
        if ticket.is_streamed and ticket.outputs:
            return Unserved(f"the answer broke off: {fault.reason}", 500, "interrupted", retry=True)
        if ticket.was_hit and ticket.has_work_to_lose:
            message = f"this request was hit twice by faults, the second time when {fault.reason}"
            return Unserved(message, 503, "hit_twice", retry=True)
        return None

    def turn_away(self, error: Unserved, *, started_too: bool) -> None:
        if started_too:
            self._generation = None
        for ticket in list(self.tickets):
            if started_too or not ticket.has_started:
                self._finish(ticket, error)

    def _start_next(self) -> None:
        if not self._generation or self._generation.is_troubled:
            return
        # A suspect runs alone: if the fault comes again it is the cause, and nobody else is hit twice.
        due = [ticket for ticket in self.tickets if self._strikes.is_suspect(ticket.fingerprint)][:1]
        room = 1 if due else self._config.max_concurrent_requests
        for ticket in due or self.tickets:
            if ticket not in self._flows and len(self._flows) < room:
                session = MeshSession(ticket, self._generation)
                self._flows[ticket] = asyncio.create_task(self._run(ticket, session)), session

    async def _run(self, ticket: Ticket, session: MeshSession) -> None:
        error = None
        try:
            await self._model.run(session, ticket.job)
        except Refused as refusal:
            error = refusal
        except Exception as bug:
            log.exception("the flow of request %d raised", ticket.number)
            error = Unserved(
                f"the model's flow raised {type(bug).__name__}: {bug}", 500, "flow_failed", retry=False
            )
        if ticket in self._flows and self._flows[ticket][1] is session:
            self._finish(ticket, error)

    def _stop(self, ticket: Ticket) -> None:
        if ticket in self._flows:
            task, session = self._flows.pop(ticket)
            if task is not asyncio.current_task():
                task.cancel()
            session.close()

    def _cancel(self, ticket: Ticket) -> None:
        self._finish(ticket, Unserved("the request was cancelled", CLIENT_CLOSED, "cancelled", retry=False))

    def _finish(self, ticket: Ticket, error: Refused | None) -> None:
        if ticket not in self.tickets:
            return
        self._stop(ticket)
        self.tickets.remove(ticket)
        if timer := self._timers.pop(ticket, None):
            timer.cancel()
        if not error:
            self._strikes.acquit(ticket.fingerprint)
        ticket.finish(error)
        seconds, status = time.monotonic() - ticket.accepted_at, error.status if error else 200
        self._metrics.requests.labels(ticket.request.modality, status).observe(seconds)
        log.info("request %d (%s): %d after %.2f s", ticket.number, ticket.request.modality, status, seconds)
        asyncio.get_running_loop().call_soon(self._start_next)


def _may_overtake(ticket: Ticket, older: Ticket) -> bool:
    return MUCH_CHEAPER * ticket.cost <= older.cost and older.overtaken_by + ticket.cost <= older.cost


def _with_seed(request: Request, default: object) -> Request:
    """Every rank, and a second run after a fault, must use the same seed."""
    params = dict(request.params)
    seed = params.pop("seed", default)
    if seed is None:
        seed = secrets.randbelow(2**31)
    if isinstance(seed, str) and seed.isascii() and seed.isdigit() and len(seed) < 20:  # as a form sends it
        seed = int(seed)
    if type(seed) is not int or not 0 <= seed <= LARGEST_SEED:
        raise Refused(f"seed must be a whole number from 0 to {LARGEST_SEED}", "seed")
    return dataclasses.replace(request, params=params, seed=seed)


def _fingerprint(request: Request) -> str:
    digest = hashlib.sha256(json.encode([request.modality, request.prompt, request.params], order="sorted"))
    for file in request.files:
        digest.update(file)
    return digest.hexdigest()
