"""Keeping folders usable: seeing that one has room, and making again what a cleaner has taken."""

import errno
import os
import shutil
import stat
import tempfile
from pathlib import Path

LEAST_FREE_BYTES = 2**21  # more than a full job store gets by giving up SQLite's reserve


def check_room(folder: Path) -> None:
    """Raises `OSError` if it is full or cannot be written. Only a write shows a quota."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(4096))
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < LEAST_FREE_BYTES:  # some FUSE mounts give no size
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def remake(folder: Path, private: Path) -> None:
    """See that `folder` exists. It is the private folder, or lies within it."""
    if not folder.is_dir():
        claim(private)
        folder.mkdir(parents=True, exist_ok=True)


def claim(private: Path) -> None:
    """Make the private folder if it is gone. Any user may have taken its name meanwhile."""
    private.mkdir(0o700, parents=True, exist_ok=True)
    found = private.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise PermissionError(errno.EPERM, "what has taken its place is not this user's folder", str(private))
    if found.st_mode & 0o077:
        private.chmod(0o700)
