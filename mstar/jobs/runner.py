"""The runner: it claims jobs while this server has room, and keeps their leases and their progress fresh."""

import asyncio
import contextlib
import logging
import os
import socket
import time
import uuid
from typing import TYPE_CHECKING

from mstar.cluster.clock import wait_at_most
from mstar.conductor.conductor import Conductor
from mstar.jobs.access import StoreAccess
from mstar.jobs.attempt import FRUITLESS_ATTEMPTS_TO_ISOLATE, Attempt, SetAside
from mstar.jobs.matching import why_unfit
from mstar.jobs.records import Claim, DatabaseAway, JobRecord, Kind, Report, Room
from mstar.jobs.soundness import Soundness
from mstar.protocol.hosts import SERVING_STATUSES

if TYPE_CHECKING:
    from mstar.jobs.table import QueueView

log = logging.getLogger("mstar.jobs")

POLL_S = 0.25  # how soon it learns what other servers have done
RENEWALS_PER_LEASE = 4
HEAD_START_S = 4 * POLL_S  # that idle servers get over one that is busy with other requests
LAST_WRITES_S = 10
JOBS_COUNTED_PER_S = 1000  # for the metrics. So a long backlog is counted less often, at the same cost


class JobRunner:
    def __init__(self, conductor: Conductor, store: StoreAccess, soundness: Soundness) -> None:
        self.name = f"{socket.gethostname()}:{os.getpid()}:{uuid.uuid4().hex[:8]}"
        self.attempts: dict[Attempt, asyncio.Task[None]] = {}
        self.unservable = 0  # jobs that wait, and that this server leaves to others
        self._conductor = conductor
        self._store = store
        self._soundness = soundness
        self._reported: dict[Claim, Report] = {}
        self._renewed_at = 0.0
        self._has_reported = asyncio.Event()
        self._nothing_waited_at = 0.0  # when there last was no job for it to claim
        self._count_due_at = 0.0
        self._set_aside: dict[int, tuple[SetAside, object]] = {}  # by job number, with `_setup` as it was
        self._unfit: set[Kind] = set()
        self._logged: set[str] = set()  # why jobs wait
        self._woken = asyncio.Event()

    @property
    def _lease_s(self) -> float:
        return self._conductor.config.heartbeat_timeout_s

    @property
    def _setup(self) -> object:
        """Return a value that changes when ranks come or go, or the config is edited."""
        health = self._conductor.supervisor.health()
        return health.generation, health.status, health.ranks_ready, health.world_size, self._conductor.model

    async def run(self) -> None:
        """Raises `ConfigError` for a store that this server must not use."""
        while True:
            self._woken.clear()
            with contextlib.suppress(DatabaseAway):
                await self._work_once()
            await wait_at_most(self._woken, POLL_S)

    @property
    def room(self) -> Room:
        jobs = self._conductor.scheduler.queue.capacity + len(self._set_aside)
        return Room(jobs, self._conductor.config.results.max_bytes, self._unfit)

    def why_set_aside(self, job: JobRecord) -> str | None:
        return self._set_aside[job.number][0].why if job.number in self._set_aside else None

    def wake(self) -> None:
        self._woken.set()

    def cancel(self, job_id: str) -> None:
        for attempt, task in self.attempts.items():
            if attempt.job.id == job_id:
                task.cancel()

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
        config, known, setup = self._conductor.config, list(self.attempts), self._setup
        self._set_aside = {
            number: (aside, then)
            for number, (aside, then) in self._set_aside.items()
            if then == setup and time.monotonic() < aside.until
        }
        skipped = list(self._set_aside)
        view = await self._store.query(
            lambda s: s.table.look(config.model, config.results.max_bytes, skipped)
        )
        self._soundness.is_store_full = view.is_full
        held = {job.claim for job in view.claimed if job.owner == self.name}
        for attempt in known:
            if attempt.claim not in held and not attempt.is_ending and attempt in self.attempts:
                log.info("stopping %s, which has been deleted or taken over", attempt.job.id)
                self.attempts[attempt].cancel()
        if self._conductor.identity:
            await self._claim(self._claimable(view))
            await self._count_backlog()

    def _claimable(self, view: "QueueView") -> list[JobRecord]:
        """Return the jobs that this server could claim, by priority and then oldest first."""
        # After an outage every lease has run out, and after a pause our own have. Owners renew first.
        is_renewal_late = bool(self.attempts) and time.monotonic() - self._renewed_at > self._lease_s / 2
        writable_s = time.monotonic() - max(self._store.back_at, self._store.full_at)
        may_take_over = writable_s > self._lease_s and not is_renewal_late
        waiting = view.heads + [job for job in view.claimed if job.is_abandoned and may_take_over]
        reasons = {job.kind: why for job in waiting if (why := why_unfit(job, self._conductor))}
        for why in set(reasons.values()) - self._logged:
            log.warning("a stored job waits for another server: %s", why)
        self._unfit, self._logged = set(reasons), set(reasons.values())
        ours = (job for job in waiting if job.kind not in reasons and job.number not in self._set_aside)
        return sorted(ours, key=lambda job: (job.priority, job.number))

    async def _claim(self, jobs: list[JobRecord]) -> None:
        ours = [*jobs, *(each.job for each in self.attempts)]
        self._conductor.scheduler.queue.backlog_nodes = {node for job in ours for node in job.optional_nodes}
        if not jobs:
            self._nothing_waited_at = time.monotonic()
            return
        # No younger job overtakes one that must run alone, or it would never get its turn.
        must_be_alone = jobs[0].fruitless_attempts >= FRUITLESS_ATTEMPTS_TO_ISOLATE
        if must_be_alone and any(each.is_running for each in self.attempts):
            return
        if self._has_room(jobs[0]) and await self._soundness.may_claim():
            if claimed := await self._store.query(lambda s: s.table.claim(jobs[0], self.name, self._lease_s)):
                self._start(*claimed)
            self.wake()

    async def _count_backlog(self) -> None:
        if time.monotonic() >= self._count_due_at:
            counts = await self._store.query(lambda s: s.table.count_waiting(self._conductor.config.model))
            self.unservable = min(
                counts.total(), sum(counts[kind] for kind in self._unfit) + len(self._set_aside)
            )
            claimed = sum(not each.ticket for each in self.attempts)
            self._conductor.scheduler.queue.backlog = counts.total() - self.unservable + claimed
            self._count_due_at = time.monotonic() + counts.total() / JOBS_COUNTED_PER_S

    def _has_room(self, job: JobRecord) -> bool:
        """A job that would only wait here is left for a server that can begin it."""
        conductor, scheduler = self._conductor, self._conductor.scheduler
        running = [each for each in self.attempts if each.is_running]
        is_one_alone = any(each.must_run_alone for each in running)
        running = [each for each in running if each.job.priority <= job.priority]  # it overtakes the rest
        if (
            conductor.health().status not in SERVING_STATUSES
            or len(running) >= conductor.config.max_concurrent_requests
            or is_one_alone
        ):
            return False
        node = next(node for node in conductor.model.nodes if node in conductor.model.needed_nodes())
        if len(running) < (replicas := len(scheduler.serving_replicas(node))):
            return (
                len(scheduler.queue) < replicas or time.monotonic() - self._nothing_waited_at > HEAD_START_S
            )
        have_all_started = all(each.ticket and each.ticket.has_started for each in running)
        return have_all_started and scheduler.has_room_on(node)

    def _start(self, job: JobRecord, age_s: float) -> None:
        def forget(task: asyncio.Task[None]) -> None:
            del self.attempts[attempt]
            if attempt.set_aside:
                self._set_aside[job.number] = attempt.set_aside, self._setup
            self.wake()
            if not task.cancelled() and (error := task.exception()):
                log.error("%s raised, and waits for its lease to run out", job.id, exc_info=error)

        attempt = Attempt(job, age_s, self._conductor, self._store, self._soundness)
        self.attempts[attempt] = asyncio.create_task(attempt.run())
        self.attempts[attempt].add_done_callback(forget)
