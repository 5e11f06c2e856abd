"""The store's files. Only the attempt that a name carries ever writes it, so no two servers collide."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mstar.files import sync_folder, whole_file
from mstar.jobs.permissions import make_file, make_folder
from mstar.jobs.records import JOB_ID, Claim, JobRecord
from mstar.storage.folders import check_room

ROOT = "mstar-jobs"  # all that we write in `results.folder` is under this
NAME = re.compile(rf"({JOB_ID})\.([0-9]{{1,9}})\.(input|snapshot|result)(\.partial)?")
# An input is written before its row. After this long with none, its server has died in between.
UNLISTED_INPUT_S = 300


class JobFile(NamedTuple):
    claim: Claim  # an input's attempt is 0
    kind: str
    path: Path


class JobFolder:
    """The files of the job store. Methods block, and raise `OSError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._work = path / "work"
        self._results = path / "results"

    def create(self) -> None:
        for folder in (self.path, self._work, self._results):
            make_folder(folder)
        for folder in (self.path, self.path.parent, self.path.parent.parent):
            sync_folder(folder)

    def check(self) -> None:
        """Raises if the volume is away, full or cannot be written."""
        for folder in (self._work, self._results):
            make_folder(folder)
            check_room(folder)

    def input_of(self, job_id: str) -> Path:
        return self._work / f"{job_id}.0.input"

    def snapshot_of(self, claim: Claim) -> Path:
        return self._work / f"{claim.id}.{claim.attempt}.snapshot"

    def result_of(self, claim: Claim) -> Path:
        return self._results / f"{claim.id}.{claim.attempt}.result"

    def snapshots_until(self, claim: Claim) -> list[Path]:
        """That attempt's and earlier ones', the newest first. By name, as listing takes long in a backlog."""
        names = (self.snapshot_of(Claim(claim.id, attempt)) for attempt in range(claim.attempt, 0, -1))
        return [each for each in names if each.exists()]

    def delete_work(self, last: Claim) -> None:
        for path in (self.input_of(last.id), *self.snapshots_until(last)):
            path.unlink(missing_ok=True)

    def files(self) -> list[JobFile]:
        return [*_files_in(self._work), *_files_in(self._results)]


def is_orphan(file: JobFile, job: JobRecord | None) -> bool:
    """`job` must have been read after the file was listed."""
    if not job:
        return file.kind != "input" or time.time() - file.path.stat().st_mtime > UNLISTED_INPUT_S
    if job.finished_at is not None:
        return file.path.suffix != ".result" or file.claim != job.claim or job.failure is not None
    return file.claim.attempt < job.attempt and file.path.suffix in (".result", ".partial")


def writing_whole(path: Path) -> contextlib.AbstractContextManager[BinaryIO]:
    """As `whole_file`, with the store's permissions, and a name by which an orphan is known."""
    make_folder(path.parent)
    make_file(partial := path.with_name(f"{path.name}.partial"))
    return whole_file(path, partial)


def _files_in(folder: Path) -> Iterator[JobFile]:
    """Only those with a name of ours."""
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if (name := NAME.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                yield JobFile(Claim(name[1], int(name[2])), name[3], Path(entry.path))
