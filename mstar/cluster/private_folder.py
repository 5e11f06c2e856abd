"""Temporary folders that do not pile up, however their owner ends."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path
from typing import Self

from mstar.config import ConfigError
from mstar.storage.folders import claim

PREFIX = "mstar-run-"
OWNED = ".owned"
LONGEST_TEMP_PATH = 70  # a socket's whole path must fit in about 100 bytes
SHORT_TEMP_PATH = "/tmp"


class PrivateFolder:
    """The owner holds a lock on it. Making one removes the siblings whose owner has gone.

    systemd-tmpfiles heeds the same lock, and leaves all that is in the folder alone.
    """

    def __init__(self, parent: str | Path) -> None:
        for sibling in Path(parent).glob(f"{PREFIX}*"):
            _remove_if_abandoned(sibling)
        self.path = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent)).absolute()
        self._lock = _lock(self.path)

    @classmethod
    def in_temporary_folder(cls) -> Self:
        """Raises `ConfigError` where there is none."""
        cure = f"set TMPDIR to a writable folder whose path has at most {LONGEST_TEMP_PATH} bytes"
        try:
            parent = tempfile.gettempdir()
            return cls(parent if len(os.fsencode(parent)) <= LONGEST_TEMP_PATH else SHORT_TEMP_PATH)
        except OSError as error:
            raise ConfigError(f"there is no temporary folder to write in: {cure} ({error})") from None

    def is_in_place(self) -> bool:
        """Whether the path still leads to the folder that is locked."""
        try:
            return os.path.samestat(self.path.lstat(), os.fstat(self._lock))
        except OSError:
            return False

    def restore(self) -> None:
        """Make it again if it has been removed, or take over the one that a rank has made."""
        if not self.is_in_place():
            claim(self.path)
            stale, self._lock = self._lock, _lock(self.path)
            os.close(stale)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def _lock(folder: Path) -> int:
    lock = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # without the lock, as on some file systems, it is never swept
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        (folder / OWNED).touch()  # only now may another server judge it by the lock
    return lock


def _remove_if_abandoned(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if folder.lstat().st_uid == os.getuid() and (folder / OWNED).exists():
            lock = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(lock)
