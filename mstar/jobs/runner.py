"""The runner: it claims jobs while this server has room, and keeps their leases and their progress fresh."""

import asyncio
import logging
import math
import os
import socket
import time
import uuid
from typing import TYPE_CHECKING

from mstar.cluster.clock import wait_at_most
from mstar.conductor.conductor import Conductor
from mstar.jobs.access import StoreAccess
from mstar.jobs.attempt import FRUITLESS_ATTEMPTS_TO_ISOLATE, Attempt
from mstar.jobs.records import Claim, DatabaseAway, JobRecord, Report
from mstar.protocol.hosts import SERVING_STATUSES

if TYPE_CHECKING:
    from mstar.jobs.store import JobStore
    from mstar.jobs.table import QueueView

log = logging.getLogger("mstar.jobs")

POLL_S = 0.25  # how soon it learns what other servers have done
RENEWALS_PER_LEASE = 4
HEAD_START_S = 4 * POLL_S  # that idle servers get over one that is busy with other requests
LAST_WRITES_S = 10
COLLECTION_S = 10  # how long a drain waits for the client of a fresh result that would end with the server


class JobRunner:
    def __init__(self, conductor: Conductor, store: StoreAccess) -> None:
        self.name = f"{socket.gethostname()}:{os.getpid()}:{uuid.uuid4().hex[:8]}"
        self.attempts: dict[Attempt, asyncio.Task[None]] = {}
        # When each job of a temporary store ended, until its client has fetched it.
        self.uncollected: dict[str, float] = {}
        self._conductor = conductor
        self._store = store
        self._input_bytes: dict[Attempt, int] = {}  # which each holds in memory
        self._reported: dict[Claim, Report] = {}
        self._renewed_at = 0.0
        self._has_reported = asyncio.Event()
        self._nothing_waited_at = 0.0  # when there last was no job for it to claim
        self._too_large: dict[str, object] = {}  # jobs, each with the mesh that could not hold it
        self._woken = asyncio.Event()

    @property
    def _lease_s(self) -> float:
        return self._conductor.config.heartbeat_timeout_s

    @property
    def _mesh(self) -> object:
        """It differs once ranks have come or gone."""
        health = self._conductor.health()
        return health.generation, health.status, health.ranks_ready, health.world_size

    async def run(self) -> None:
        """Raises `ConfigError` for a store that this server must not use."""
        await self._conductor.clock.until(lambda: self._conductor.local.prepared)
        while True:
            self._woken.clear()
            try:
                await self._work_once()
            except DatabaseAway:
                self._conductor.scheduler.queue.backlog = 0  # a stale count could turn other requests away
            await wait_at_most(self._woken, POLL_S)

    def wake(self) -> None:
        self._woken.set()

    def cancel(self, job_id: str) -> None:
        for attempt, task in self.attempts.items():
            if attempt.job.id == job_id:
                task.cancel()

    def delays_exit(self) -> bool:
        return any(time.monotonic() - at < COLLECTION_S for at in self.uncollected.values())

    async def report_soon(self) -> None:
        """For a poll, which should show the latest progress but never wait long for a write."""
        if self._has_news() and not self._store.is_away:
            self.wake()
            await wait_at_most(self._has_reported, POLL_S)

    def _has_news(self) -> bool:
        return any(self._reported.get(each.claim) != each.report for each in self.attempts)

    async def _report(self) -> None:
        """Write what has changed. Clients read only the database, so progress never falls between servers."""
        waiting, self._has_reported = self._has_reported, asyncio.Event()
        reports = {each.claim: each.report for each in self.attempts}
        is_due = (began := time.monotonic()) - self._renewed_at > self._lease_s / RENEWALS_PER_LEASE
        if news := {
            claim: each for claim, each in reports.items() if is_due or self._reported.get(claim) != each
        }:
            await self._store.query(lambda store: store.table.renew(news, self._lease_s))
        self._reported, self._renewed_at = reports, began if is_due else self._renewed_at
        waiting.set()

    async def close(self) -> None:
        """Once the conductor has stopped. What is not handed back by then waits for its lease to run out."""
        if tasks := list(self.attempts.values()):
            await asyncio.wait(tasks, timeout=LAST_WRITES_S)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _work_once(self) -> None:
        await self._report()
        model, known = self._conductor.config.model, list(self.attempts)
        view = await self._store.query(lambda store: store.table.look(model, self.name))
        for attempt in known:
            if attempt.claim not in view.held and attempt.is_running and attempt in self.attempts:
                log.info("stopping %s, which has been deleted or taken over", attempt.job.id)
                self.attempts[attempt].cancel()
        if self._store.is_folder_away:
            await self._store.is_folder_usable()
        await self._claim_from(view)

    async def _claim_from(self, view: "QueueView") -> None:
        # After an outage every lease has run out, and after a pause our own have. Owners renew first.
        is_renewal_late = bool(self.attempts) and time.monotonic() - self._renewed_at > self._lease_s / 2
        abandoned_too = time.monotonic() - self._store.back_at > self._lease_s and not is_renewal_late
        queue, model = self._conductor.scheduler.queue, self._conductor.config.model
        queue.backlog = view.unclaimed + view.abandoned + sum(not each.ticket for each in self.attempts)
        if not (view.unclaimed or (view.abandoned and abandoned_too)):
            self._nothing_waited_at = time.monotonic()
            return
        if self._store.is_durable and not (self._has_room() and await self._store.is_folder_usable()):
            return
        if sum(self._input_bytes.values()) >= self._conductor.config.limits.max_total_body_bytes:
            return  # the others wait on disk
        conductor, is_alone = self._conductor, not any(each.is_running for each in self.attempts)
        nodes = {
            node
            for node in conductor.model.optional_nodes
            if conductor.scheduler.count_replicas(node) or not self._store.is_durable
        }
        mesh = self._mesh
        self._too_large = {job: its for job, its in self._too_large.items() if its == mesh}
        too_large = {*self._too_large, *(each.job.id for each in self.attempts if each.is_too_large)}

        def claim(store: "JobStore") -> tuple[JobRecord, float, int] | None:
            claimed = store.table.claim(
                model,
                self.name,
                self._lease_s,
                nodes=nodes,
                most_fruitless=math.inf if is_alone else FRUITLESS_ATTEMPTS_TO_ISOLATE - 1,
                abandoned_too=abandoned_too,
                except_for=too_large,
            )
            # Few jobs of a durable store are claimed at once, and its volume may hang.
            return claimed and (*claimed, 0 if self._store.is_durable else store.input_bytes(claimed[0].id))

        if claimed := await self._store.query(claim):
            self._start(*claimed)
            self.wake()

    def _has_room(self) -> bool:
        """A job that would only wait here is left for a server that can begin it."""
        conductor, scheduler = self._conductor, self._conductor.scheduler
        running = [each for each in self.attempts if each.is_running]
        if (
            conductor.health().status not in SERVING_STATUSES
            or len(running) >= conductor.config.max_concurrent_requests
            or any(each.must_run_alone for each in running)
        ):
            return False
        node = next(node for node in conductor.model.nodes if node in conductor.model.needed_nodes())
        if len(running) < (replicas := scheduler.count_replicas(node)):
            return (
                len(scheduler.queue) < replicas or time.monotonic() - self._nothing_waited_at > HEAD_START_S
            )
        have_all_started = all(each.ticket and each.ticket.has_started for each in running)
        return have_all_started and scheduler.has_room_on(node)

    def _start(self, job: JobRecord, age_s: float, input_bytes: int) -> None:
        def forget(task: asyncio.Task[None]) -> None:
            del self.attempts[attempt], self._input_bytes[attempt]
            if attempt.is_too_large:
                self._too_large[job.id] = self._mesh
            now = time.monotonic()
            self.uncollected = {
                each: now if each == job.id else at
                for each, at in self.uncollected.items()
                if now - at < COLLECTION_S
            }
            self.wake()
            self._conductor.clock.notify()
            if not task.cancelled() and (error := task.exception()):
                log.error("%s raised, and waits for its lease to run out", job.id, exc_info=error)

        if not self._store.is_durable:
            self.uncollected[job.id] = math.inf
        attempt = Attempt(job, age_s, self._conductor, self._store)
        self._input_bytes[attempt] = input_bytes
        self.attempts[attempt] = asyncio.create_task(attempt.run())
        self.attempts[attempt].add_done_callback(forget)
