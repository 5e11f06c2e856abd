"""One attempt at a job on this server: from its claim to its end, or until it is handed back."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec import DecodeError

from mstar.conductor.conductor import Conductor
from mstar.jobs.access import StoreAccess
from mstar.jobs.records import DatabaseAway, Failure, JobRecord, Report
from mstar.jobs.snapshot_file import Unusable, read_snapshot, write_snapshot
from mstar.models import Output, Refused
from mstar.models.model import is_out_of_room
from mstar.protocol.hosts import SERVING_STATUSES
from mstar.scheduler.errors import CLIENT_CLOSED
from mstar.scheduler.intake import restore_job
from mstar.scheduler.ticket import Job, Snapshot, Ticket
from mstar.scheduler.trail import Outcome, Trail

if TYPE_CHECKING:
    from mstar.jobs.store import JobStore

log = logging.getLogger("mstar.jobs")

T = TypeVar("T")

# After this many, a job runs with no other, so that none is blamed for what it does to the server.
FRUITLESS_ATTEMPTS_TO_ISOLATE = 2
MOST_FRUITLESS_ATTEMPTS = 5
RESULT_DETAILS = ("action", "notice")  # of the output's metadata, which the job then shows
ROUTE = "/v1/videos"
HANDED_BACK = Outcome(503, "handed_back")
TICK_S = 0.05
RETRY_S = 0.5
MOST_FILE_ERRORS = 5  # in a folder that otherwise works
SAVING_SHARE = 0.2  # of the time, at most, so that a slow volume gets fewer snapshots


class HandBack(Exception):
    """This server cannot go on with the job for now, and another may."""

    def __init__(self, *, is_blameless: bool) -> None:
        self.is_blameless = is_blameless  # the job cannot be the cause


class Attempt:
    def __init__(self, job: JobRecord, age_s: float, conductor: Conductor, store: StoreAccess) -> None:
        self.job = job
        self.claim = job.claim
        self.ticket: Ticket | None = None
        self.is_too_large = False  # for the ranks that serve here
        self._conductor = conductor
        self._store = store
        self._saved: Snapshot | None = None
        self._may_save_at = 0.0
        self._has_warned = False
        self._found: dict[str, object] = {}
        accepted_at = time.monotonic() - age_s
        self._trail = Trail(route=ROUTE, job_id=job.id, restarts=job.report.restarts, began=accepted_at)
        self._ending = Outcome(CLIENT_CLOSED, "cancelled")  # unless it gets to another

    @property
    def is_running(self) -> bool:
        """Whether it needs the ranks, now or soon."""
        return not self.ticket or not self.ticket.is_finished

    @property
    def must_run_alone(self) -> bool:
        has_got_further = self.report.progress > self.job.report.progress
        return self.job.fruitless_attempts - 1 >= FRUITLESS_ATTEMPTS_TO_ISOLATE and not has_got_further

    @property
    def report(self) -> Report:
        if not self.ticket:
            return self.job.report
        percent = min(99, int(100 * self.ticket.progress))
        return Report(self.ticket.has_started, percent, self.job.report.restarts + self.ticket.restarts)

    async def run(self) -> None:
        """Cancel it once the claim is void."""
        try:
            await self._finish(await self._outcome())
        except HandBack as hand_back:
            is_blameless, self._ending = hand_back.is_blameless, HANDED_BACK
            await self._insist(
                lambda store: store.table.hand_back(self.claim, self.report, is_blameless=is_blameless)
            )
            log.info("handed %s back at %d%%", self.job.id, self.report.progress)
        finally:
            self._saved = None
            self._trail.end(self._ending)
            if self._ending != HANDED_BACK:
                modality = self._trail.modality or "video"
                self._conductor.metrics.record_outcome(modality, self._ending, self._trail.seconds)
            if self.ticket:
                self.ticket.close()

    async def _outcome(self) -> int | Failure:
        try:
            output = await self._generate()
            self._found = {key: output.metadata[key] for key in RESULT_DETAILS if key in output.metadata}
            size = await self._write_result(output)
        except Refused as error:
            if self._store.is_durable and error.code in ("draining", "stopped"):
                raise HandBack(is_blameless=not self._conductor.failure) from None
            if self._store.is_durable and error.code == "insufficient_memory":
                log.warning("%s is left for a server that can hold it: %s", self.job.id, error.message)
                self.is_too_large = True
                raise HandBack(is_blameless=True) from None
            self._ending = Outcome(error.status, error.code)
            return Failure(error.code or str(error.status), error.message)
        self._ending = Outcome(200)
        return size

    async def _generate(self) -> Output:
        if (lost := self.job.fruitless_attempts - 1) >= MOST_FRUITLESS_ATTEMPTS:
            message = f"{lost} servers in a row were lost while they ran this job, and it got no further"
            raise Refused(message, status=500, code="servers_lost")
        job = await self._restore_job()
        self._saved = await self._load_snapshot()
        self.ticket = ticket = self._conductor.resume(job, self._saved, self._trail.seconds, self._trail)
        log.info("%s is request %d, in attempt %d", self.job.id, ticket.number, self.claim.attempt)
        if self._store.is_durable:
            await self._keep_snapshots(ticket)
        if len(outputs := await ticket.result()) != 1:
            message = f"a job has one output, but the model gave {len(outputs)}"
            raise Refused(message, status=500, code="flow_failed")
        return outputs[0]

    async def _keep_snapshots(self, ticket: Ticket) -> None:
        """Until it has finished. Raises `HandBack` in a drain, or when a recovery outlasts a lease."""
        conductor, served_at = self._conductor, time.monotonic()
        while not await ticket.wait_until_finished(TICK_S):
            if conductor.health().status in SERVING_STATUSES:
                served_at = time.monotonic()
            if conductor.draining or time.monotonic() - served_at > conductor.config.heartbeat_timeout_s:
                # The step under way is given up, since waiting for it would delay the next server as long.
                snapshot, is_drain = ticket.snapshot, conductor.draining and not conductor.failure
                ticket.cancel()
                await self._save(snapshot)
                raise HandBack(is_blameless=is_drain)
            if time.monotonic() >= self._may_save_at:
                await self._save(ticket.snapshot)

    async def _restore_job(self) -> Job:
        model = self._conductor.model
        try:
            given = await self._transfer_patiently(lambda store: store.read_input(self.job.id))
        except (OSError, DecodeError, UnicodeError) as error:
            if not await self._insist(lambda store: store.table.get(self.job.id)):
                raise Refused("the job was deleted", status=CLIENT_CLOSED, code="cancelled") from None
            log.error("the input of %s cannot be read: %s", self.job.id, error)
            message = "the job's input in results.folder is missing or damaged"
            raise Refused(message, status=500, code="input_lost") from None
        self._trail.request_id = given.request_id or self._trail.request_id
        self._trail.span = self._conductor.tracer.start(
            "job", given.trace, is_http=False, age_s=self._trail.seconds
        )
        try:
            return await asyncio.to_thread(
                restore_job, model, given.request, given.settings, given.fingerprint
            )
        except Refused:
            raise
        except Exception as error:
            log.exception("the model could not restore %s", self.job.id)
            message = f"the model could not restore the job: {type(error).__name__}: {error}"
            raise Refused(message, status=500, code="flow_failed") from None

    async def _load_snapshot(self) -> Snapshot | None:
        scheduler, made_by = self._conductor.scheduler, self._conductor.model_identity()

        def read(store: "JobStore") -> tuple[bytes, float] | None:
            for path in store.folder.snapshots_before(self.claim):
                try:
                    return read_snapshot(path, made_by, scheduler.objects)
                except Unusable as why:
                    log.warning("dropped the snapshot of %s: %s", self.job.id, why)
                    path.unlink(missing_ok=True)
            return None

        try:
            found = await self._transfer(read) if self.claim.attempt > 1 else None
        except OSError as error:
            self._warn("its snapshot cannot be read, so it starts afresh", error)
            return None
        return scheduler.adopt_snapshot(*found) if found else None

    async def _save(self, snapshot: Snapshot | None) -> None:
        """A snapshot that counts on emitted outputs is skipped, since no other server has those."""
        if not snapshot or snapshot is self._saved or snapshot.outputs:
            return
        self._saved, began = snapshot, time.monotonic()
        objects, made_by = self._conductor.scheduler.objects, self._conductor.model_identity()

        def write(store: "JobStore") -> None:
            write_snapshot(store.folder.snapshot_of(self.claim), snapshot, made_by, objects)
            for earlier in store.folder.snapshots_before(self.claim):
                earlier.unlink(missing_ok=True)

        try:
            await self._transfer(write)
        except OSError as error:
            self._warn("it goes on without a snapshot in results.folder", error)
        self._may_save_at = began + (time.monotonic() - began) / SAVING_SHARE

    async def _write_result(self, output: Output) -> int:
        max_bytes = self._conductor.config.results.max_bytes

        def write(store: "JobStore") -> int:
            data: bytes | Path = output.data
            size = len(data) if isinstance(data, bytes) else data.stat().st_size
            if size > max_bytes:
                message = f"the result has {size} bytes, and results.max_bytes is {max_bytes}"
                raise Refused(message, status=507, code="result_too_large")
            try:
                store.write_result(self.claim, data)
            except OSError as error:
                if not is_out_of_room(error):
                    raise
                store.folder.delete_work(self.job.id, ("snapshot",))  # which is larger than most results
                store.write_result(self.claim, data)
            return size

        try:
            return await self._transfer_patiently(write)
        except OSError as error:
            log.error("the result of %s could not be stored: %s", self.job.id, error)
            message = f"the result could not be stored: {error.strerror or error}"
            raise Refused(message, status=507, code="storage_failed") from None

    async def _finish(self, outcome: int | Failure) -> None:
        limits = self._conductor.config.results
        details = self.job.details | self._found if self._found else None
        if not await self._insist(
            lambda store: store.finish(self.claim, self.report, outcome, limits, details)
        ):
            log.warning(
                "%s has been deleted or taken over, so this attempt's outcome is dropped", self.job.id
            )

    async def _insist(self, work: Callable[["JobStore"], T]) -> T:
        """Until the database is back, or the server stops and cancels this."""
        while True:
            with contextlib.suppress(DatabaseAway):
                return await self._store.query(work)
            await asyncio.sleep(RETRY_S)

    async def _transfer(self, work: Callable[["JobStore"], T]) -> T:
        return await self._store.transfer(work, self._conductor.config.step_deadline_s)

    async def _transfer_patiently(self, work: Callable[["JobStore"], T]) -> T:
        """A volume that is away is no reason to fail a job. After a lease, another server gets its turn."""
        deadline, errors = time.monotonic() + self._conductor.config.heartbeat_timeout_s, 0
        while True:
            try:
                return await self._transfer(work)
            except OSError as error:
                if is_out_of_room(error) or not self._store.is_durable:
                    raise
                if await self._store.is_folder_usable():
                    if (errors := errors + 1) == MOST_FILE_ERRORS:
                        raise
                elif self._conductor.draining or time.monotonic() > deadline:
                    raise HandBack(is_blameless=True) from None
            await asyncio.sleep(RETRY_S)

    def _warn(self, what: str, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s: %s: %s", self.job.id, what, error)
