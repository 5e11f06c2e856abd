"""Jobs as their routes use them, and the upkeep of the store."""

import asyncio
import contextlib
import logging
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from prometheus_client import Gauge

from mstar.conductor.conductor import Conductor
from mstar.config import ConfigError
from mstar.jobs.access import QUERY_TIMEOUT_S, StoreAccess
from mstar.jobs.records import JOB_ID, DatabaseAway, JobInput, JobRecord, NewJob
from mstar.jobs.runner import JobRunner
from mstar.models import Refused
from mstar.models.model import is_out_of_room
from mstar.scheduler.errors import Unserved
from mstar.scheduler.ticket import Job
from mstar.scheduler.trail import Trail

if TYPE_CHECKING:
    from mstar.jobs.store import JobStore

log = logging.getLogger("mstar.jobs")

T = TypeVar("T")

EXPIRY_S = 60  # between two rounds, at most
ORPHANS_S = 600
UPKEEP_TIMEOUT_S = 600


class JobService:
    def __init__(self, conductor: Conductor) -> None:
        self._conductor = conductor
        self._store = StoreAccess.of(conductor.config.results, conductor.local.paths.folder)
        self._runner = JobRunner(conductor, self._store)
        self._was_full = False
        gauge = Gauge(
            "mstar_job_store_up", "0 while the job database or folder is away.", registry=conductor.registry
        )
        gauge.set_function(lambda: self.store_state == "ok")

    @property
    def store_state(self) -> str:
        return (
            "database_away" if self._store.is_away else "folder_away" if self._store.is_folder_away else "ok"
        )

    async def run(self) -> None:
        if self._store.is_durable or "video" in self._conductor.model.modalities:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._runner.run())
                tasks.create_task(self._keep_up())

    async def close(self) -> None:
        await self._runner.close()
        await self._store.close()

    def delays_exit(self) -> bool:
        return self._runner.delays_exit()

    def check_room(self) -> None:
        """The queue's count lags, so only the store may say "full" first. Later refusals cost no write."""
        if self._was_full:
            self._conductor.scheduler.queue.check_room()

    async def create(self, job: Job, trail: Trail) -> JobRecord:
        conductor, queue = self._conductor, self._conductor.scheduler.queue
        model, prompt, seed = conductor.config.model, job.request.prompt[:1000], job.request.seed
        details = {"model": model, "prompt": prompt, "seed": seed, **job.model.describe(job.model_job)}
        settings = dict(job.model.settings_of(job.model_job))
        job_input = JobInput(job.request, settings, job.fingerprint, trail.request_id, trail.span.context())
        jobs_here = sum(bool(each.ticket) and each.is_running for each in self._runner.attempts)
        room = queue.capacity - (len(queue) - jobs_here)
        nodes = frozenset(job.model.optional_nodes_of(job.model_job))
        new = NewJob(model, nodes, details, deadline=time.monotonic() + QUERY_TIMEOUT_S - 1)
        created = await self._ask(lambda store: store.create(new, job_input, self._runner.name, room))
        self._was_full = not created
        if not created:
            raise queue.full_error()
        queue.backlog += 1
        trail.job_id = created.id
        self._runner.wake()
        return created

    async def get(self, job_id: str) -> JobRecord:
        _check_id(job_id)
        job = await self._ask_afresh(lambda store: store.table.get(job_id))
        if not job:
            raise _not_found()
        if job.failure:
            self._runner.uncollected.pop(job_id, None)
        return job

    async def page(self, after: str | None, count: int, *, newest_first: bool) -> list[JobRecord]:
        if after:
            _check_id(after)
        jobs = await self._ask_afresh(lambda store: store.table.page(after, count, newest_first=newest_first))
        if jobs is None:
            raise _not_found()
        return jobs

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
        self._runner.uncollected.pop(job.id, None)
        return found

    async def delete(self, job_id: str) -> None:
        _check_id(job_id)
        if not await self._ask(lambda store: store.delete(job_id)):
            raise _not_found()
        self._runner.uncollected.pop(job_id, None)
        self._was_full = False
        self._runner.cancel(job_id)
        self._runner.wake()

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
                raise Unserved(
                    "the job database is away for now", 503, "store_unavailable", retry=True
                ) from None
        except OSError as error:
            log.error("results.folder failed: %s", error)
            if not is_out_of_room(error):
                raise Unserved(
                    "results.folder is away for now", 503, "store_unavailable", retry=True
                ) from None
        raise Refused("the job store's disk is full", status=507, code="storage_failed")

    async def _keep_up(self) -> None:
        await self._conductor.clock.until(lambda: self._conductor.local.prepared)
        swept_at = -float("inf")
        while True:
            with contextlib.suppress(DatabaseAway):  # the runner logs that
                try:
                    await self._store.transfer(
                        lambda s: s.expire(self._conductor.config.results), UPKEEP_TIMEOUT_S
                    )
                    if time.monotonic() - swept_at > ORPHANS_S:
                        if count := await self._store.transfer(
                            lambda s: s.collect_orphans(), UPKEEP_TIMEOUT_S
                        ):
                            log.info("deleted %d files that belong to no job", count)
                        swept_at = time.monotonic()
                except OSError as error:
                    log.warning("the upkeep of results.folder failed: %s", error)
            await self._until_next_round()

    async def _until_next_round(self) -> None:
        conductor, limits = self._conductor, self._conductor.config.results
        await conductor.clock.until(
            lambda: conductor.config.results != limits, min(EXPIRY_S, limits.max_age_s / 4)
        )


def _check_id(job_id: str) -> None:
    if not re.fullmatch(JOB_ID, job_id):
        raise _not_found()


def _not_found() -> Refused:
    message = "there is no such video: it has expired, was deleted, or is in another server's store"
    return Refused(message, "video_id", status=404, code="video_not_found")
