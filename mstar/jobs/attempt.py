"""One attempt at a job on this server: from its claim to its end, or until it is handed back."""

import asyncio
import contextlib
import errno
import logging
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from msgspec import DecodeError

from mstar import __version__
from mstar.conductor.conductor import Conductor
from mstar.jobs.access import StoreAccess
from mstar.jobs.blame import Blame, blame_for
from mstar.jobs.records import Claim, DatabaseAway, Failure, JobRecord, Report
from mstar.jobs.snapshot_file import SnapshotFile, Unusable, read_snapshot
from mstar.jobs.soundness import OUT_OF_MEMORY, WRITE_FAILED, Soundness
from mstar.models import Output, Refused
from mstar.protocol.hosts import SERVING_STATUSES
from mstar.refusal import CLIENT_CLOSED, is_out_of_room
from mstar.scheduler.intake import restore_request
from mstar.scheduler.request_log import Outcome, RequestLog
from mstar.scheduler.ticket import Accepted, Snapshot, Ticket

if TYPE_CHECKING:
    from mstar.jobs.store import JobStore

log = logging.getLogger("mstar.jobs")

T = TypeVar("T")

# After this many, a job runs with no other, so that none is blamed for what it does to the server.
FRUITLESS_ATTEMPTS_TO_ISOLATE = 2
MOST_FRUITLESS_ATTEMPTS = 5
ROUTE = "/v1/videos"
HANDED_BACK = Outcome(503, "handed_back")
TICK_S = 0.05
RETRY_S = 0.5
LONGEST_ASIDE_S = 3600
MOST_FILE_ERRORS = 5  # in a folder that otherwise works
SAVING_SHARE = 0.2  # of the time, at most, so that a slow volume gets fewer snapshots


class HandBack(Exception):
    """This server cannot go on with the job for now, and another may."""

    def __init__(self, why: str, *, is_blameless: bool = True) -> None:
        super().__init__(why)
        self.is_blameless = is_blameless  # the job cannot be the cause


class SetAside(NamedTuple):
    """This server is not to claim the job again before `until`, unless its mesh or its config changes."""

    why: str
    until: float = math.inf  # by `time.monotonic`


class Attempt:
    def __init__(
        self, job: JobRecord, age_s: float, conductor: Conductor, store: StoreAccess, soundness: Soundness
    ) -> None:
        self.job = job
        self.claim = job.claim
        self.ticket: Ticket | None = None
        self.set_aside: SetAside | None = None
        self.is_ending = False  # all that is left is to write its outcome
        self._conductor = conductor
        self._store = store
        self._soundness = soundness
        self._made_by = {**conductor.identity, "version": __version__}  # for snapshots
        self._snapshot_file = SnapshotFile(self._made_by, conductor.scheduler.objects)
        self._saved: Snapshot | None = None
        self._may_save_at = 0.0
        self._warned_of: set[str] = set()
        self._details = job.details
        accepted_at = time.monotonic() - age_s
        self._request_log = RequestLog(
            route=ROUTE, job_id=job.id, restarts=job.report.restarts, began=accepted_at
        )
        self._ending = Outcome(CLIENT_CLOSED, "cancelled")  # unless it gets to another

    @property
    def is_running(self) -> bool:
        """Whether it needs the ranks, now or soon. One that has met an error counts until it has ended."""
        return not self.ticket or not self.ticket.is_finished or self.ticket.error is not None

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
            is_blameless, self._ending, self.is_ending = hand_back.is_blameless, HANDED_BACK, True
            await self._query_patiently(
                lambda store: store.table.hand_back(self.claim, self.report, is_blameless=is_blameless)
            )
            log.info("handed %s back at %d%%: %s", self.job.id, self.report.progress, str(hand_back))
        finally:
            self._saved = None
            self._request_log.end(self._ending)
            if self._ending != HANDED_BACK:
                modality = self._request_log.modality or "video"
                self._conductor.metrics.record_outcome(modality, self._ending, self._request_log.seconds)
            if self.ticket:
                self.ticket.close()

    async def _outcome(self) -> int | Failure:
        try:
            size = await self._write_result(await self._generate())
        except Refused as error:
            if hand_back := await self._hand_back_for(error):
                raise hand_back from None
            self._ending = Outcome(error.status, error.code)
            return Failure(error.code or str(error.status), error.message)
        self._ending = Outcome(200)
        self._soundness.record_success()
        return size

    async def _hand_back_for(self, error: Refused) -> HandBack | None:
        """None if the error is the job's own."""
        if (blame := blame_for(error)) is Blame.JOB:
            return None
        is_blameless = blame is not Blame.SHUTDOWN or not self._conductor.failure
        await self._save(self.ticket.snapshot if self.ticket else None)
        if blame is Blame.MISMATCH:
            log.warning("%s is left for a server that can run it: %s", self.job.id, error.message)
            self.set_aside = SetAside(error.message)
        elif blame in (Blame.DISK, Blame.MEMORY):  # for a while, in which a smaller job may fit
            self._soundness.record_shortage(
                self.job.id, WRITE_FAILED if blame is Blame.DISK else OUT_OF_MEMORY
            )
            seconds = min(2**self.claim.attempt, LONGEST_ASIDE_S)
            self.set_aside = SetAside(error.message, time.monotonic() + seconds)
        elif blame is Blame.UNKNOWN and await self._soundness.passes_canary():
            if self.must_run_alone:
                return None
            is_blameless = False
        return HandBack(error.message, is_blameless=is_blameless)

    async def _generate(self) -> Output:
        if (lost := self.job.fruitless_attempts - 1) >= MOST_FRUITLESS_ATTEMPTS:
            message = f"{lost} servers in a row were lost while they ran this job, and it got no further"
            raise Refused(message, status=500, code="servers_lost")
        accepted = await self._restore()
        self._saved = await self._load_snapshot()
        self.ticket = ticket = self._conductor.resume(
            accepted, self._saved, self._request_log.seconds, self._request_log
        )
        log.info("%s is request %d, in attempt %d", self.job.id, ticket.number, self.claim.attempt)
        await self._keep_snapshots(ticket)
        if len(outputs := await ticket.result()) != 1:
            message = f"a job has one output, but the model gave {len(outputs)}"
            raise Refused(message, status=500, code="flow_failed")
        shown = ("notice", *accepted.model.results_beside_file(accepted.job))
        found = {key: outputs[0].metadata[key] for key in shown if key in outputs[0].metadata}
        self._details = self._details | found | {"checkpoint": self._conductor.checkpoint}
        return outputs[0]

    async def _keep_snapshots(self, ticket: Ticket) -> None:
        """Until it has finished. Raises `HandBack` in a drain, or when a recovery outlasts a lease."""
        conductor, served_at = self._conductor, time.monotonic()
        while not await ticket.wait_until_finished(TICK_S):
            if conductor.supervisor.health().status in SERVING_STATUSES:
                served_at = time.monotonic()
            if conductor.draining or time.monotonic() - served_at > conductor.config.heartbeat_timeout_s:
                # The step under way is given up, since waiting for it would delay the next server as long.
                snapshot, is_drain = ticket.snapshot, conductor.draining and not conductor.failure
                ticket.cancel()
                await self._save(snapshot)
                raise HandBack(f"the server is {conductor.health().status}", is_blameless=is_drain)
            if time.monotonic() >= self._may_save_at:
                await self._save(ticket.snapshot)

    async def _restore(self) -> Accepted:
        model = self._conductor.model
        try:
            given = await self._transfer_patiently(lambda store: store.read_input(self.job.id))
        except (FileNotFoundError, DecodeError, UnicodeError) as error:
            if not await self._query_patiently(lambda store: store.table.get(self.job.id)):
                raise Refused("the job was deleted", status=CLIENT_CLOSED, code="cancelled") from None
            log.error("the input of %s cannot be read: %s", self.job.id, error)
            message = "the job's input in results.folder is missing or damaged"
            raise Refused(message, status=500, code="input_lost") from None
        except OSError as error:  # as for another user's file
            raise Refused(f"its input cannot be read: {error.strerror}", code="not_restorable") from None
        self._request_log.request_id = given.request_id or self._request_log.request_id
        self._request_log.span = self._conductor.tracer.start(
            "job", given.trace, is_http=False, age_s=self._request_log.seconds
        )
        try:
            return await asyncio.to_thread(
                restore_request, model, given.request, given.settings, given.fingerprint
            )
        except Refused as refusal:  # it has been accepted once, so this server is the one that differs
            code = refusal.code if refusal.status >= 500 else "not_restorable"
            raise Refused(refusal.message, status=refusal.status, code=code) from None
        except Exception as error:
            log.exception("the model could not restore %s", self.job.id)
            message = f"the model could not restore the job: {type(error).__name__}: {error}"
            raise Refused(message, status=500, code="flow_failed") from None

    async def _load_snapshot(self) -> Snapshot | None:
        scheduler = self._conductor.scheduler

        def read(store: "JobStore") -> tuple[bytes, float] | None:
            for path in store.folder.snapshots_until(self.claim):
                try:
                    return read_snapshot(path, self._made_by, scheduler.objects)
                except Unusable as why:
                    log.warning("dropped the snapshot of %s: %s", self.job.id, why)
                    path.unlink(missing_ok=True)
            return None

        try:
            found = await self._transfer_patiently(read) if self.claim.attempt > 1 else None
        except OSError as error:
            if is_out_of_room(error):  # in the temporary folder. Starting afresh would throw its work away
                raise Refused(f"its snapshot could not be loaded: {error.strerror}", status=507) from None
            self._warn("its snapshot cannot be read, so it starts afresh", error)
            return None
        return scheduler.adopt_snapshot(*found) if found else None

    async def _save(self, snapshot: Snapshot | None) -> None:
        """A snapshot that counts on emitted outputs is skipped, since no other server has those."""
        if not snapshot or snapshot is self._saved or snapshot.outputs:
            return
        began = time.monotonic()

        def write(store: "JobStore") -> None:
            self._snapshot_file.write(store.folder.snapshot_of(self.claim), snapshot)
            for earlier in store.folder.snapshots_until(Claim(self.claim.id, self.claim.attempt - 1)):
                earlier.unlink(missing_ok=True)

        try:
            await self._transfer(write)
            self._saved, least_s = snapshot, 0.0
        except OSError as error:
            self._warn("it goes on without a snapshot in results.folder", error)
            least_s = RETRY_S
        self._may_save_at = began + max(least_s, (time.monotonic() - began) / SAVING_SHARE)

    async def _write_result(self, output: Output) -> int:
        """On a full disk it holds the result until there is room, since no other server has any either."""
        while True:
            self.is_ending = True  # or a takeover would cancel it, and leave its file behind
            try:
                return await self._transfer_patiently(lambda s: s.write_result(self.claim, output.data))
            except OSError as error:
                self._warn("its result cannot be stored yet", error)
                message = f"the result could not be stored: {error.strerror or error}"
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # such as this process's limit on files
                    raise Refused(message, status=507, code="storage_failed") from None
                if self._conductor.draining:
                    raise HandBack(message) from None
            self.is_ending = False
            self._store.note_full()
            await asyncio.sleep(RETRY_S)

    async def _finish(self, outcome: int | Failure) -> None:
        limits, self.is_ending = self._conductor.config.results, True
        if not await self._query_patiently(
            lambda store: store.finish(self.claim, self.report, outcome, limits, self._details)
        ):
            log.warning(
                "%s has been deleted or taken over, so this attempt's outcome is dropped", self.job.id
            )

    async def _query_patiently(self, work: Callable[["JobStore"], T]) -> T:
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
                if is_out_of_room(error):
                    raise
                await self._store.check_folder()
                if not self._store.is_folder_away:
                    if (errors := errors + 1) == MOST_FILE_ERRORS:
                        raise
                elif self._conductor.draining or time.monotonic() > deadline:
                    raise HandBack("results.folder is away") from None
            await asyncio.sleep(RETRY_S)

    def _warn(self, what: str, error: OSError) -> None:
        if what not in self._warned_of:
            self._warned_of.add(what)
            log.warning("%s: %s: %s", self.job.id, what, error)
