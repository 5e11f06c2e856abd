"""Whether this server and the store are fit to take a job, so that no job pays for their faults."""

import asyncio
import logging
import time

from mstar.conductor.conductor import Conductor, Problem
from mstar.jobs.access import QUERY_TIMEOUT_S, StoreAccess
from mstar.models import Refused
from mstar.refusal import is_out_of_room
from mstar.storage.folders import check_room
from mstar.threads import on_daemon_thread

log = logging.getLogger("mstar.jobs")

CHECK_S = 1.0
CANARY_S = 5.0  # between the canaries of a server that has failed one
FIRST_PAUSE_S, LONGEST_PAUSE_S = 2.0, 300.0

DATABASE_AWAY = Problem("database_away", "the job database is away")
FOLDER_AWAY = Problem("folder_away", "results.folder is away or cannot be written")
FOLDER_FULL = Problem("folder_full", "the disk of results.folder or of the job database is full")
STORE_FULL = Problem(
    "store_full",
    "the job store is full of videos that nobody has fetched; "
    "download some, delete some with DELETE /v1/videos/ID, or raise results.max_bytes",
)
TMP_FULL = Problem("tmp_full", "the disk of the temporary folder (TMPDIR) is full", fails_requests=True)
WRITE_FAILED = Problem("write_failed", "the last jobs found no room in TMPDIR or in results.folder")
OUT_OF_MEMORY = Problem("out_of_memory", "the last jobs ran out of memory; another program may hold some")
CANARY_FAILED = Problem("canary_failed", "even a canary request fails; the log says why", fails_requests=True)
PROBLEMS = (
    DATABASE_AWAY,
    FOLDER_AWAY,
    FOLDER_FULL,
    STORE_FULL,
    TMP_FULL,
    WRITE_FAILED,
    OUT_OF_MEMORY,
    CANARY_FAILED,
)


class Soundness:
    def __init__(self, conductor: Conductor, store: StoreAccess) -> None:
        self.is_store_full = False
        self._conductor = conductor
        self._store = store
        self._is_tmp_full = False
        self._has_failed_canary = False
        self._canaries_running = 0
        self._short_jobs: set[str] = set()  # that have lacked room or memory since the last success
        self._shortage = WRITE_FAILED
        self._pause_s = FIRST_PAUSE_S
        self._paused_until = 0.0

    @property
    def store_problem(self) -> Problem | None:
        if self._store.is_away or self._store.is_folder_away:
            return DATABASE_AWAY if self._store.is_away else FOLDER_AWAY
        if time.monotonic() - self._store.full_at < 3 * CHECK_S:  # until every check and write has passed
            return FOLDER_FULL
        return STORE_FULL if self.is_store_full else None

    def problem(self) -> Problem | None:
        if self._is_tmp_full or self._has_failed_canary:
            return TMP_FULL if self._is_tmp_full else CANARY_FAILED
        return self.store_problem or (self._shortage if time.monotonic() < self._paused_until else None)

    async def may_claim(self) -> bool:
        if not self.problem():
            await self._check_disks()
        return not self.problem() and not self._canaries_running

    async def watch(self) -> None:
        """Also while no job waits, since health must not be green on a server that would fail one."""
        known, next_canary_at = None, 0.0
        while True:
            await self._check_disks()
            if self._has_failed_canary and time.monotonic() > next_canary_at:
                await self.passes_canary()
                next_canary_at = time.monotonic() + CANARY_S
            if (problem := self.problem()) != known:
                known = problem
                if problem:
                    log.error("this server claims no job for now: %s", problem.reason)
                else:
                    log.info("this server claims jobs again")
            await asyncio.sleep(CHECK_S)

    async def passes_canary(self) -> bool:
        """After an error that may be the job's or the server's. A model without a canary passes."""
        self._canaries_running += 1
        try:
            await self._conductor.scheduler.run_canary()
            self._has_failed_canary = False
        except Refused as error:
            self._has_failed_canary = error.status >= 500  # one that is merely refused shows nothing
        finally:
            self._canaries_running -= 1
        return not self._has_failed_canary

    def record_shortage(self, job_id: str, problem: Problem) -> None:
        """One job may just be too large. After a second, claims pause, until another job may try."""
        self._short_jobs.add(job_id)
        if len(self._short_jobs) > 1:
            self._shortage, self._paused_until = problem, time.monotonic() + self._pause_s
            self._pause_s = min(2 * self._pause_s, LONGEST_PAUSE_S)

    def record_success(self) -> None:
        self._pause_s = FIRST_PAUSE_S
        self._short_jobs.clear()

    async def _check_disks(self) -> None:
        was_full, outputs = self._is_tmp_full, self._conductor.local.paths.outputs
        try:
            async with asyncio.timeout(QUERY_TIMEOUT_S):
                await on_daemon_thread(lambda: check_room(outputs))
            self._is_tmp_full = False
        except OSError as error:  # `RunFolder` deals with a folder that is gone
            self._is_tmp_full = is_out_of_room(error)
        if was_full and not self._is_tmp_full:
            self._pause_s, self._paused_until = FIRST_PAUSE_S, 0.0
        await self._store.check_folder()
