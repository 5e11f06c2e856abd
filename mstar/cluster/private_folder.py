"""Temporary folders that do not pile up, however their owner ends."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

PREFIX = "mstar-run-"
OWNED = ".owned"


class PrivateFolder:
    """The owner holds a lock on it. Making one removes the siblings whose owner has gone."""

    def __init__(self, parent: str | Path) -> None:
        for sibling in Path(parent).glob(f"{PREFIX}*"):
            _remove_if_abandoned(sibling)
        self.path = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent)).absolute()
        self._lock = os.open(self.path, os.O_RDONLY)
        with contextlib.suppress(OSError):  # on a file system without locks, it is never swept
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            (self.path / OWNED).touch()  # only now may another server judge it by the lock

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def _remove_if_abandoned(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if folder.lstat().st_uid == os.getuid() and (folder / OWNED).exists():
            lock = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(lock)
