"""The job store: rows and files, changed in an order that a crash at any point leaves whole."""

import contextlib
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec import json

from mstar.config import ConfigError, Results
from mstar.jobs.database import Database
from mstar.jobs.folder import ROOT, JobFolder, is_orphan, writing_whole
from mstar.jobs.records import Claim, Failure, JobInput, JobRecord, NewJob, NoRoom, Report, Room
from mstar.jobs.table import BATCH, JobTable
from mstar.refusal import is_out_of_room


class JobStore:
    """A file is whole before a row points to it, and a row goes before its files. Its methods block."""

    def __init__(self, database: Database, table: JobTable, folder: JobFolder) -> None:
        self.database = database
        self.table = table
        self.folder = folder

    @classmethod
    def open(cls, root: Path, url: str | None) -> "JobStore":
        """Each database has a folder of its own under `root`, so none takes another's files for orphans."""
        database = Database(url or root / "jobs.sqlite3")
        table, folder = JobTable(database), root

        def prepare(store_id: str, has_folder: bool) -> None:
            nonlocal folder
            folder = root / store_id
            if has_folder and not folder.is_dir():
                raise ConfigError(
                    f"results.folder: the jobs in {database.name} have their files in {ROOT}/{store_id}, "
                    f"which is not in {root.parent}. Every server needs the same volume there. If the files "
                    f"are lost for good, make the folder {folder} to go on without them."
                )
            JobFolder(folder).create()

        with contextlib.ExitStack() as on_failure:
            on_failure.callback(database.close)
            database.open()
            table.pair_with_folder(prepare)
            on_failure.pop_all()
        return cls(database, table, JobFolder(folder))

    def create(self, new: NewJob, job_input: JobInput, owner: str, room: Room) -> JobRecord | NoRoom:
        """Store the input, and then the row. After `DatabaseAway` the row may exist, so the input stays."""
        job_id = f"video_{uuid.uuid4().hex}"
        with writing_whole(self.folder.input_of(job_id)) as file:
            file.write(json.encode(job_input))
        job = self.table.insert(job_id, new, owner, room)
        if isinstance(job, NoRoom) or job.id != job_id:
            self.folder.input_of(job_id).unlink()
        return job

    def read_input(self, job_id: str) -> JobInput:
        return json.decode(self.folder.input_of(job_id).read_bytes(), type=JobInput)

    def write_result(self, claim: Claim, data: bytes | Path) -> int:
        """Returns its size. On a full disk the job's snapshots give way, if that is enough for it."""
        size = len(data) if isinstance(data, bytes) else data.stat().st_size
        try:
            _write_whole(self.folder.result_of(claim), data)
        except OSError as error:
            snapshots = self.folder.snapshots_until(claim) if is_out_of_room(error) else []
            if not snapshots or sum(each.stat().st_size for each in snapshots) < size:
                raise
            for each in snapshots:
                each.unlink()
            _write_whole(self.folder.result_of(claim), data)
        return size

    def finish(
        self,
        claim: Claim,
        report: Report,
        outcome: int | Failure,
        limits: Results,
        details: dict[str, Any],
    ) -> bool:
        """Publish a result of that size, or a failure. Returns False if the claim was void."""
        gone = self.table.finish(claim, report, outcome, limits.max_bytes, details)
        self._delete_results(gone)
        if claim not in gone:
            with contextlib.suppress(OSError):
                self.folder.delete_work(claim)
        return claim not in gone

    def delete(self, job_id: str) -> bool:
        self._delete_results(gone := self.table.delete(job_id))
        if gone:
            with contextlib.suppress(OSError):
                self.folder.delete_work(gone[0])
        return bool(gone)

    def expire(self, limits: Results) -> None:
        self.database.keep_reserve()
        while gone := self.table.expire(limits):
            self._delete_results(gone)

    def collect_orphans(self) -> int:
        """Delete what crashes and void claims have left. Returns the number of files."""
        files, count = self.folder.files(), 0
        for start in range(0, len(files), BATCH):
            batch = files[start : start + BATCH]
            jobs = self.table.get_many({file.claim.id for file in batch})
            for file in batch:
                with contextlib.suppress(FileNotFoundError):
                    if is_orphan(file, jobs.get(file.claim.id)):
                        file.path.unlink()
                        count += 1
        return count

    def _delete_results(self, claims: Iterable[Claim]) -> None:
        for claim in claims:
            with contextlib.suppress(OSError):  # `collect_orphans` tries again
                self.folder.result_of(claim).unlink()


def _write_whole(path: Path, data: bytes | Path) -> None:
    with writing_whole(path) as file:
        if isinstance(data, bytes):
            file.write(data)
        else:
            with data.open("rb") as source:
                shutil.copyfileobj(source, file, 2**20)
