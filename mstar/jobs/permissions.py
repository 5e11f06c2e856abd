"""Who may read the job store: its owner, and the group of a folder that is the group's. No umask counts."""

import contextlib
import logging
import os
import stat
from pathlib import Path

log = logging.getLogger("mstar.jobs")


def make_folder(path: Path) -> None:
    """Unless it exists. Its parent must."""
    with contextlib.suppress(FileExistsError):
        path.mkdir(0o700)
        _restrict(path, stat.S_IRWXU)


def make_file(path: Path) -> None:
    """Unless it exists. It is then not even opened, since closing a file drops SQLite's locks on it."""
    with contextlib.suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
        _restrict(path, stat.S_IRUSR | stat.S_IWUSR)


def shut_out_others(folder: Path) -> None:
    """For one that was made by hand, or under a umask."""
    if folder.stat().st_mode & stat.S_IRWXO:
        _restrict(folder, stat.S_IRWXU)
    if folder.stat().st_mode & stat.S_IRWXO:
        log.warning("%s is open to every user of this host, and its mode cannot be changed", folder)


def _restrict(path: Path, owners_bits: int) -> None:
    parent, mode = path.parent.stat(), owners_bits
    # Kubernetes' fsGroup sets the first. A folder that anyone may write in, such as /tmp, is no group's.
    if parent.st_mode & stat.S_ISGID or parent.st_mode & (stat.S_IWGRP | stat.S_IWOTH) == stat.S_IWGRP:
        with contextlib.suppress(PermissionError):  # this user is not in that group
            os.chown(path, -1, parent.st_gid)
            mode |= parent.st_mode & (owners_bits >> 3) | (stat.S_ISGID if path.is_dir() else 0)
    with contextlib.suppress(PermissionError):  # another user's, or on a mount that has one mode for all
        path.chmod(mode)
