"""The job store as the event loop sees it: every call runs on a thread, under a deadline."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from mstar.cluster.clock import REMINDER_S
from mstar.config import ConfigError, Results
from mstar.config.files import expand_home
from mstar.jobs.folder import ROOT
from mstar.jobs.records import DatabaseAway
from mstar.storage.folders import remake
from mstar.threads import on_daemon_thread

if TYPE_CHECKING:
    from mstar.jobs.store import JobStore

log = logging.getLogger("mstar.jobs")

T = TypeVar("T")

URL_VARIABLE = "MSTAR_DATABASE_URL"
QUERY_TIMEOUT_S = 6  # above the database's own timeouts, whose errors say more
OPEN_TIMEOUT_S = 60
MOST_THREADS = 8


class StoreAccess:
    def __init__(self, root: Path, url: str | None, *, is_durable: bool) -> None:
        self.is_durable = is_durable  # if not, it ends with this server and no other shares it
        self.is_away = False  # the database
        self.is_folder_away = False
        self.back_at = -float("inf")  # when it last returned, by `time.monotonic`
        self._full_at = -float("inf")
        self._root, self._url = root, url
        self._store: JobStore | None = None
        self._opening = threading.Lock()
        # Apart, so that a flood of polls cannot keep a lease from being renewed.
        self._lanes = {for_client: asyncio.Semaphore(MOST_THREADS) for for_client in (True, False)}

    @classmethod
    def of(cls, results: Results, temporary: Path) -> "StoreAccess":
        """Checks what can be checked at once. The store itself is opened by the first call."""
        url = results.database or os.environ.get(URL_VARIABLE, "").strip() or None
        if url and not results.folder:
            setting = "results.database" if results.database else URL_VARIABLE
            raise ConfigError(f"{setting}: a database needs results.folder too, for the jobs' files")
        parent = expand_home(results.folder, "results.folder").absolute() if results.folder else temporary
        try:
            (root := parent / ROOT).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"results.folder: cannot write in {parent}: {error.strerror}") from None
        if not os.access(root, os.W_OK | os.X_OK):
            raise ConfigError(f"results.folder: cannot write in {root}")
        return cls(root, url, is_durable=bool(results.folder))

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

    async def is_folder_usable(self) -> bool:
        try:
            await self.transfer(lambda store: store.folder.check(), QUERY_TIMEOUT_S)
        except OSError as error:
            if not self.is_folder_away:
                log.error("results.folder is away, and this server claims no job until it is back: %s", error)
            self.is_folder_away = True
        else:
            self.is_folder_away = False
        return not self.is_folder_away

    async def close(self) -> None:
        """SQLite then folds its log into the one file."""
        if self._store:
            await asyncio.wait([asyncio.create_task(on_daemon_thread(self._store.database.close))], timeout=1)

    def _note(self, error: DatabaseAway) -> None:
        if not error.is_full:
            if not self.is_away:
                log.error("the job database is away, and job routes answer 503 until it is back: %s", error)
            self.is_away = True
        elif time.monotonic() - self._full_at > REMINDER_S:  # it can still be read
            self._full_at = time.monotonic()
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
        except FileNotFoundError:
            if self.is_durable or not self._store:
                raise
            remake(self._store.folder.path, self._root.parent)  # a cleaner of temporary files has taken it
        except DatabaseAway as error:
            if not error.is_full:
                raise
        return work(self._store or self._open())  # with its folder back, or with the reserve given up

    def _open(self) -> "JobStore":
        with self._opening:
            from mstar.jobs.store import JobStore  # SQLAlchemy's import would delay the first health probe

            self._store = self._store or JobStore.open(
                self._root, self._url, is_temporary=not self.is_durable
            )
            return self._store
