"""The store's files. Only the attempt that a name carries ever writes it, so no two servers collide."""

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mstar.jobs.records import JOB_ID, Claim, JobRecord
from mstar.models.model import is_out_of_room

ROOT = "mstar-jobs"  # all that we write in `results.folder` is under this
NAME = re.compile(rf"({JOB_ID})\.([0-9]{{1,9}})\.(input|snapshot|result)(\.partial)?")
# An input is written before its row. After this long with none, its server has died in between.
UNLISTED_INPUT_S = 300


class JobFile(NamedTuple):
    claim: Claim  # an input's attempt is 0
    kind: str
    path: Path


class JobFolder:
    """Its methods block, and raise `OSError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._work = path / "work"  # apart from the results, so that listing it stays quick
        self._results = path / "results"

    def create(self) -> None:
        for folder in (self._work, self._results):
            folder.mkdir(parents=True, exist_ok=True)
        for folder in (self.path, self.path.parent, self.path.parent.parent):
            _sync_folder(folder)

    def check(self) -> None:
        """Raises if the volume is away or cannot be written. One that is merely full passes."""
        try:
            for folder in (self._work, self._results):
                folder.mkdir(exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            if not is_out_of_room(error):
                raise

    def input_of(self, job_id: str) -> Path:
        return self._work / f"{job_id}.0.input"

    def snapshot_of(self, claim: Claim) -> Path:
        return self._work / f"{claim.id}.{claim.attempt}.snapshot"

    def result_of(self, claim: Claim) -> Path:
        return self._results / f"{claim.id}.{claim.attempt}.result"

    def snapshots_before(self, claim: Claim) -> list[Path]:
        """The newest first."""
        files = (each for each in _files_in(self._work) if each.path.suffix == ".snapshot")
        earlier = (each for each in files if each.claim.id == claim.id and each.claim.attempt < claim.attempt)
        return [each.path for each in sorted(earlier, reverse=True)]

    def delete_work(self, job_id: str, kinds: tuple[str, ...] = ("input", "snapshot")) -> None:
        for each in _files_in(self._work):
            if each.claim.id == job_id and each.kind in kinds:
                each.path.unlink(missing_ok=True)

    def files(self) -> list[JobFile]:
        return [*_files_in(self._work), *_files_in(self._results)]


def is_orphan(file: JobFile, job: JobRecord | None) -> bool:
    """`job` must have been read after the file was listed."""
    if not job:
        return file.kind != "input" or time.time() - file.path.stat().st_mtime > UNLISTED_INPUT_S
    if job.finished_at is not None:
        return file.path.suffix != ".result" or file.claim != job.claim or job.failure is not None
    return file.claim.attempt < job.attempt and file.path.suffix in (".result", ".partial")


@contextlib.contextmanager
def writing_whole(path: Path) -> Iterator[BinaryIO]:
    """`path` appears only once all of it is on disk, and then survives a loss of power."""
    partial = path.with_name(f"{path.name}.partial")
    path.parent.mkdir(exist_ok=True)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _files_in(folder: Path) -> Iterator[JobFile]:
    """Only those with a name of ours."""
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if (name := NAME.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                yield JobFile(Claim(name[1], int(name[2])), name[3], Path(entry.path))
