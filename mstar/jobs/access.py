"""The job store as the event loop sees it: every call runs on a thread, under a deadline."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from mstar.cluster.clock import REMINDER_S
from mstar.jobs.records import DatabaseAway
from mstar.refusal import is_out_of_room
from mstar.threads import on_daemon_thread

if TYPE_CHECKING:
    from mstar.jobs.store import JobStore

log = logging.getLogger("mstar.jobs")

T = TypeVar("T")

QUERY_TIMEOUT_S = 6  # above the database's own timeouts, whose errors say more
OPEN_TIMEOUT_S = 60
MOST_THREADS = 8


class StoreAccess:
    """The store itself is opened by the first call."""

    def __init__(self, root: Path, url: str | None) -> None:
        self.is_away = False  # the database
        self.is_folder_away = False
        self.back_at = -float("inf")  # when the database last returned, by `time.monotonic`
        self.full_at = -float("inf")  # when it or the folder last had no room
        self._warned_at = -float("inf")
        self._root, self._url = root, url
        self._store: JobStore | None = None
        self._opening = threading.Lock()
        # Apart, so that a flood of polls cannot keep a lease from being renewed.
        self._lanes = {for_client: asyncio.Semaphore(MOST_THREADS) for for_client in (True, False)}
        self._checks = asyncio.Semaphore(MOST_THREADS)

    async def query(self, work: Callable[["JobStore"], T], *, for_client: bool = False) -> T:
        """For work on the database. Raises `DatabaseAway`, and then it may still take effect."""
        timeout_s = QUERY_TIMEOUT_S if self._store or self.is_away else OPEN_TIMEOUT_S
        try:
            try:
                result = await self._run(work, timeout_s, self._lanes[for_client])
            except TimeoutError:
                raise DatabaseAway(f"it did not answer within {timeout_s} s") from None
        except DatabaseAway as error:
            self._note(error)
            raise
        if self.is_away and not for_client:  # a poll may pass while no write does
            log.info("the job database is back")
            self.is_away, self.back_at = False, time.monotonic()
        return result

    async def transfer(self, work: Callable[["JobStore"], T], timeout_s: float) -> T:
        """For long work, such as on a large file. Raises `OSError`, of which `TimeoutError` is one."""
        try:
            return await self._run(work, timeout_s, asyncio.Semaphore())
        except TimeoutError:
            raise TimeoutError(f"results.folder did not answer within {timeout_s:g} s") from None

    async def check_folder(self) -> None:
        if not self._store:
            return
        try:
            await self._run(lambda store: store.folder.check(), QUERY_TIMEOUT_S, self._checks)
            self.is_folder_away = False
        except OSError as error:
            if is_out_of_room(error):
                self.note_full()
            elif not self.is_folder_away:
                log.error("results.folder is away: %s", str(error) or f"no answer in {QUERY_TIMEOUT_S} s")
            self.is_folder_away = not is_out_of_room(error)

    def note_full(self) -> None:
        self.full_at = time.monotonic()

    async def close(self) -> None:
        """SQLite then folds its log into the one file."""
        if self._store:
            await asyncio.wait([asyncio.create_task(on_daemon_thread(self._store.database.close))], timeout=1)

    def _note(self, error: DatabaseAway) -> None:
        if not error.is_full:
            if not self.is_away:
                log.error("the job database is away, and job routes answer 503 until it is back: %s", error)
            self.is_away = True
            return
        self.note_full()  # it can still be read
        if time.monotonic() - self._warned_at > REMINDER_S:
            self._warned_at = time.monotonic()
            log.error("the job database has no room: %s", error)

    async def _run(self, work: Callable[["JobStore"], T], timeout_s: float, lane: asyncio.Semaphore) -> T:
        def release(thread: asyncio.Task[T]) -> None:  # not at the deadline, or stuck threads would pile up
            lane.release()
            _ = thread.cancelled() or thread.exception()  # nobody may be waiting for it any more

        async with asyncio.timeout(timeout_s):
            await lane.acquire()
            thread = asyncio.create_task(on_daemon_thread(lambda: self._do(work)))
            thread.add_done_callback(release)
            return await asyncio.shield(thread)

    def _do(self, work: Callable[["JobStore"], T]) -> T:
        try:
            return work(self._store or self._open())
        except DatabaseAway as error:
            if not error.is_full:
                raise
        return work(self._store or self._open())  # with the reserve given up

    def _open(self) -> "JobStore":
        with self._opening:
            from mstar.jobs.store import JobStore  # SQLAlchemy's import would delay the first health probe

            self._store = self._store or JobStore.open(self._root, self._url)
            return self._store
