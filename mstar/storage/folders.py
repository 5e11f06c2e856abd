"""Making again what a cleaner of temporary files has taken from a host's private folder."""

import errno
import os
import stat
from pathlib import Path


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
