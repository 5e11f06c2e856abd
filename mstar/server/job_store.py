"""Video jobs and their results, within the `results` limits. They last as long as the server."""

import asyncio
import logging
import math
import shutil
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mstar.cluster.private_folder import PrivateFolder
from mstar.config import ConfigError, Results
from mstar.models import Output, Refused
from mstar.scheduler.ticket import Ticket

log = logging.getLogger("mstar.jobs")

MOST_FINISHED_JOBS = 10_000
# While the server drains, how long a fresh result waits for the client that polls for it.
COLLECTION_S = 10


@dataclass(eq=False)
class Job:
    ticket: Ticket | None  # until it has finished
    details: Mapping[str, Any]
    id: str = field(default_factory=lambda: f"video_{uuid.uuid4().hex}")
    created_at: float = field(default_factory=time.time)
    finished_at: float | None = None
    file: Path | None = None
    size: int = 0
    error: Refused | None = None
    is_collected: bool = False
    progress: float = 0.0  # these two as its ticket left them
    restarts: int = 0

    @property
    def status(self) -> str:
        if self.ticket:
            return "in_progress" if self.ticket.has_started else "queued"
        return "failed" if self.error else "completed"


class JobStore:
    def __init__(self, limits: Callable[[], Results], default_parent: Path) -> None:
        self._limits = limits
        self.jobs: dict[str, Job] = {}  # oldest first
        self._tasks: set[asyncio.Task[None]] = set()
        parent = Path(self.limits.folder).expanduser() if self.limits.folder else default_parent
        try:
            parent.mkdir(parents=True, exist_ok=True)
            self._folder = PrivateFolder(parent)
        except OSError as error:
            raise ConfigError(f"results.folder: cannot write in {parent}: {error.strerror}") from None

    @property
    def limits(self) -> Results:
        return self._limits()

    def add(self, ticket: Ticket, details: Mapping[str, Any]) -> Job:
        job = Job(ticket, details)
        self.jobs[job.id] = job
        task = asyncio.create_task(self._collect(job, ticket))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return job

    def get(self, job_id: str) -> Job:
        if job_id not in self.jobs:
            message = "there is no such video: it has expired, was deleted, or belongs to another server"
            raise Refused(message, "video_id", status=404, code="video_not_found")
        return self.jobs[job_id]

    def delete(self, job: Job) -> None:
        del self.jobs[job.id]
        if job.ticket:
            job.ticket.cancel()
        if job.file:
            job.file.unlink(missing_ok=True)

    def has_uncollected_results(self) -> bool:
        fresh_since = time.time() - COLLECTION_S
        return any(
            not job.is_collected and (job.finished_at or math.inf) > fresh_since for job in self.jobs.values()
        )

    async def expire(self) -> None:
        while True:
            self._make_room()
            await asyncio.sleep(min(60, self.limits.max_age_s / 4))

    def close(self) -> None:
        self._folder.remove()

    async def _collect(self, job: Job, ticket: Ticket) -> None:
        try:
            (output,) = await ticket.result()
            job.file, job.size = await asyncio.to_thread(self._store, job.id, output)
        except Refused as error:
            job.error = error.with_traceback(None)
        except Exception as error:
            log.exception("the result of %s could not be stored", job.id)
            cause = getattr(error, "strerror", None) or error
            job.error = Refused(f"the result could not be stored: {cause}", status=507, code="storage_failed")
        finally:
            ticket.close()
        job.progress, job.restarts = ticket.progress, ticket.restarts
        job.ticket, job.finished_at = None, time.time()
        if job.file and job.id not in self.jobs:  # deleted while it was being written
            job.file.unlink()
        self._make_room()

    def _store(self, name: str, output: Output) -> tuple[Path, int]:
        size = len(output.data) if isinstance(output.data, bytes) else output.data.stat().st_size
        if size > self.limits.max_bytes:
            message = f"the result has {size} bytes, and results.max_bytes is {self.limits.max_bytes}"
            raise Refused(message, status=507, code="result_too_large")
        partial = self._folder.path / f"{name}.partial"
        try:
            if isinstance(output.data, bytes):
                partial.write_bytes(output.data)
            else:
                shutil.move(output.data, partial)
            return partial.replace(partial.with_suffix("")), size
        finally:
            partial.unlink(missing_ok=True)

    def _make_room(self) -> None:
        """Keep the newest results that fit."""
        finished = sorted(
            ((job.finished_at, job) for job in self.jobs.values() if job.finished_at), key=lambda x: -x[0]
        )
        kept_bytes = 0
        for count, (finished_at, job) in enumerate(finished):
            kept_bytes += job.size
            is_old = time.time() - finished_at > self.limits.max_age_s or count >= MOST_FINISHED_JOBS
            if is_old or (job.size and kept_bytes > self.limits.max_bytes):
                self.delete(job)
