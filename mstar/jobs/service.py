"""Jobs as their routes use them, and the upkeep of the store."""

import asyncio
import contextlib
import logging
import math
import os
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from prometheus_client import Gauge

from mstar.conductor.conductor import Conductor
from mstar.config import ConfigError
from mstar.jobs.access import QUERY_TIMEOUT_S, StoreAccess
from mstar.jobs.location import locate_store
from mstar.jobs.matching import why_unfit
from mstar.jobs.records import (
    JOB_ID,
    DatabaseAway,
    IdempotencyKey,
    JobInput,
    JobRecord,
    JobStatus,
    NewJob,
    NoRoom,
)
from mstar.jobs.runner import JobRunner
from mstar.jobs.soundness import FOLDER_FULL, PROBLEMS, STORE_FULL, Soundness
from mstar.refusal import Refused, is_out_of_room
from mstar.scheduler.request_log import RequestLog
from mstar.scheduler.ticket import Accepted

if TYPE_CHECKING:
    from mstar.jobs.store import JobStore

log = logging.getLogger("mstar.jobs")

T = TypeVar("T")

EXPIRY_S = 60  # between two rounds, at most
ORPHANS_S = 600
UPKEEP_TIMEOUT_S = 600


class JobService:
    def __init__(self, conductor: Conductor, port: int) -> None:
        """Raises `ConfigError` if the store's folder cannot be written."""
        root, url = locate_store(conductor.config.results, port)
        log.info("video jobs are kept in %s", root.parent)
        self._conductor = conductor
        self._store = StoreAccess(root, url)
        self._soundness = Soundness(conductor, self._store)
        self._runner = JobRunner(conductor, self._store, self._soundness)
        self._last_refusal: NoRoom | None = None
        conductor.find_problem = self._soundness.problem
        self._add_gauges()

    @classmethod
    def for_server(cls, conductor: Conductor, port: int) -> "JobService | None":
        """None for one that makes no jobs and has been given no store."""
        has_jobs = conductor.model.job_modality or conductor.config.results.folder
        return cls(conductor, port) if has_jobs else None

    @property
    def store_state(self) -> str:
        return problem.code if (problem := self._soundness.store_problem) else "ok"

    async def run(self) -> None:
        await self._conductor.clock.until(lambda: self._conductor.local.prepared)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._runner.run())
            tasks.create_task(self._soundness.watch())
            tasks.create_task(self._keep_up())

    async def close(self) -> None:
        await self._runner.close()
        await self._store.close()

    def check_room(self) -> None:
        """This server's view lags, so only the store may say "full" first. Later refusals cost no write."""
        queue = self._conductor.scheduler.queue
        is_still_full = {
            NoRoom.IN_QUEUE: queue.backlog + len(self._runner.attempts) >= queue.capacity,
            NoRoom.IN_STORE: self._soundness.is_store_full,
        }
        if self._last_refusal and is_still_full[self._last_refusal]:
            raise self._error_for(self._last_refusal)

    async def create(
        self,
        accepted: Accepted,
        request_log: RequestLog,
        metadata: dict[str, str],
        key: IdempotencyKey | None,
    ) -> JobRecord:
        """If another request with that key was quicker, this is its job."""
        conductor, queue, config = self._conductor, self._conductor.scheduler.queue, self._conductor.config
        details = {
            "model": config.model,
            "checkpoint": conductor.checkpoint,
            "prompt": accepted.request.prompt[:1000],
            "seed": accepted.request.seed,
            "metadata": metadata,
            "settings": accepted.settings(),
            **accepted.model.describe(accepted.job),
        }
        settings = dict(accepted.model.settings_of(accepted.job))
        job_input = JobInput(
            accepted.request,
            settings,
            accepted.fingerprint,
            request_log.request_id,
            request_log.span.context(),
        )
        nodes = frozenset(accepted.model.optional_nodes_of(accepted.job))
        deadline = time.monotonic() + QUERY_TIMEOUT_S - 1
        new = NewJob(
            config.model, conductor.identity, nodes, details, deadline, key, accepted.request.priority
        )
        room = self._runner.room
        created = await self._ask(lambda store: store.create(new, job_input, self._runner.name, room))
        self._last_refusal = created if isinstance(created, NoRoom) else None
        if isinstance(created, NoRoom):
            raise self._error_for(created)
        queue.backlog += 1
        queue.backlog_nodes |= nodes
        self._runner.wake()
        return created

    async def get(self, job_id: str) -> JobRecord:
        _check_id(job_id)
        job = await self._ask_afresh(lambda store: store.table.get(job_id))
        if not job:
            raise no_such_job()
        return await self.mark_fetched(job) if job.failure else job  # its error is all that there is to fetch

    async def get_by_key(self, key_digest: str) -> JobRecord | None:
        return await self._ask(lambda store: store.table.get_by_key(key_digest))

    async def page(
        self, after: str | None, count: int, *, newest_first: bool, status: JobStatus | None
    ) -> list[JobRecord]:
        if after:
            _check_id(after)
        jobs = await self._ask_afresh(
            lambda store: store.table.page(after, count, newest_first=newest_first, status=status)
        )
        if jobs is None:
            raise no_such_job()
        return jobs

    def why_waiting(self, job: JobRecord) -> str | None:
        """None for a job that runs, has ended, or only waits for its turn."""
        if not job.is_waiting:
            return None
        unfit = why_unfit(job, self._conductor)
        if not unfit and (problem := self._soundness.problem()):
            return f"the job waits, since this server claims none for now: {problem.reason}"
        why = unfit or self._runner.why_set_aside(job)
        return why and f"the job waits for a server that can run it: {why}"

    async def mark_fetched(self, job: JobRecord) -> JobRecord:
        """From then on it may be deleted. If the store cannot note that, the job is only kept for longer."""
        marked = None
        if job.fetched_at is None:
            with contextlib.suppress(Refused):
                marked = await self._ask(lambda store: store.table.mark_fetched(job.id))
            self._make_room_known()
        return marked or job

    async def result_of(self, job: JobRecord) -> tuple[Path, os.stat_result]:
        def find(store: "JobStore") -> tuple[Path, os.stat_result] | None:
            with contextlib.suppress(FileNotFoundError):
                return (path := store.folder.result_of(job.claim)), path.stat()
            store.folder.check()  # a volume that is away has lost nothing
            return None

        if not (found := await self._ask(find)) or found[1].st_size != job.result_bytes:
            raise Refused(
                "the video's file in results.folder is gone or cut short",
                "video_id",
                status=404,
                code="video_not_found",
            )
        return found

    async def delete(self, job_id: str) -> None:
        _check_id(job_id)
        if not await self._ask(lambda store: store.delete(job_id)):
            raise no_such_job()
        self._runner.cancel(job_id)
        self._make_room_known()

    def _make_room_known(self) -> None:
        self._last_refusal = None
        self._runner.wake()

    def _error_for(self, refusal: NoRoom) -> Refused:
        if refusal is NoRoom.IN_QUEUE:
            return self._conductor.scheduler.queue.full_error()
        return Refused(STORE_FULL.reason, status=507, code=STORE_FULL.code, retry=False)

    def _add_gauges(self) -> None:
        store, registry = self._store, self._conductor.registry
        up = Gauge("mstar_job_store_up", "0 while the job database or folder is away.", registry=registry)
        up.set_function(lambda: not (store.is_away or store.is_folder_away))
        unservable = Gauge("mstar_jobs_unservable", "Jobs that wait for another server.", registry=registry)
        unservable.set_function(lambda: self._runner.unservable)
        paused = Gauge("mstar_claims_paused", "1 for why no job is claimed.", ["reason"], registry=registry)
        for code in {problem.code for problem in PROBLEMS}:
            paused.labels(code).set_function(partial(self._has_problem, code))

    def _has_problem(self, code: str) -> bool:
        problem = self._soundness.problem()
        return problem is not None and problem.code == code

    async def _ask_afresh(self, work: Callable[["JobStore"], T]) -> T:
        """With the progress that this server's own jobs have made since its last report."""
        await self._runner.report_soon()
        return await self._ask(work)

    async def _ask(self, work: Callable[["JobStore"], T]) -> T:
        """The causes are for the log, since they name hosts and paths."""
        try:
            return await self._store.query(work, for_client=True)
        except (DatabaseAway, ConfigError) as error:
            if not getattr(error, "is_full", False):
                raise Refused(
                    "the job database is away for now", status=503, code="store_unavailable", retry=True
                ) from None
        except OSError as error:
            log.error("results.folder failed: %s", error)
            if not is_out_of_room(error):
                raise Refused(
                    "results.folder is away for now", status=503, code="store_unavailable", retry=True
                ) from None
        message = "the job store's disk is full: delete finished videos, or make room in results.folder"
        raise Refused(message, status=507, code="storage_failed")

    async def _keep_up(self) -> None:
        swept_at = -float("inf")
        while True:
            with contextlib.suppress(DatabaseAway):  # the runner logs that
                try:
                    await self._store.transfer(self._expire, UPKEEP_TIMEOUT_S)
                    if time.monotonic() - swept_at > ORPHANS_S:
                        if count := await self._store.transfer(
                            lambda s: s.collect_orphans(), UPKEEP_TIMEOUT_S
                        ):
                            log.info("deleted %d files that belong to no job", count)
                        swept_at = time.monotonic()
                except OSError as error:
                    log.warning("the upkeep of results.folder failed: %s", error)
            await self._until_next_round()

    def _expire(self, store: "JobStore") -> None:
        """On a full disk, fetched results give way whatever the limit."""
        limits, is_full = self._conductor.config.results, self._soundness.store_problem is FOLDER_FULL
        store.expire(limits.model_copy(update={"max_bytes": 0}) if is_full else limits)

    async def _until_next_round(self) -> None:
        conductor, limits = self._conductor, self._conductor.config.results
        await conductor.clock.until(
            lambda: conductor.config.results != limits, min(EXPIRY_S, (limits.max_age_s or math.inf) / 4)
        )


def _check_id(job_id: str) -> None:
    if not re.fullmatch(JOB_ID, job_id):
        raise no_such_job()


def no_such_job() -> Refused:
    message = "there is no such video: it has expired, was deleted, or is in another server's store"
    return Refused(message, "video_id", status=404, code="video_not_found")
