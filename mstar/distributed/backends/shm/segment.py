"""A shared-memory segment: an unnamed file in /dev/shm that the members of a group map."""

import errno
import fcntl
import json
import mmap
import os
import secrets
import sys
from pathlib import Path

FOLDER = "/dev/shm"
# Left for programs that do not reserve their pages, and would get a SIGBUS from a full /dev/shm.
SPARE_BYTES = 64 * 2**20
TOKEN_BYTES = 16  # at the start of the segment


class Segment:
    """An unnamed file in /dev/shm, which the kernel frees with its last user, however that one ends.

    Peers open it through its creator's /proc entry. Each member locks the byte at its group rank. The kernel
    drops that lock when the process exits, which is how the others detect a death.
    """

    def __init__(self, fd: int, group_rank: int) -> None:
        self._file = os.fdopen(fd, "r+b", buffering=0)
        self.memory = mmap.mmap(fd, 0)
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, group_rank)

    @classmethod
    def create(cls, size: int) -> "Segment":
        """Called by group rank 0. Raises OSError if there is no room."""
        if sys.platform != "linux":
            raise OSError(errno.ENOTSUP, "unnamed files need Linux")
        folder = os.statvfs(FOLDER)
        free = folder.f_bavail * folder.f_frsize
        if folder.f_blocks and free < size + SPARE_BYTES:  # a tmpfs with no limit has 0 blocks
            needed = f"{size >> 20} MB needed and {SPARE_BYTES >> 20} MB to spare"
            raise OSError(errno.ENOSPC, f"{free >> 20} MB free, {needed}")
        fd = os.open(FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600)
        try:
            os.posix_fallocate(fd, 0, size)  # reserve the pages, or a write to a full /dev/shm is a SIGBUS
            os.pwrite(fd, secrets.token_bytes(TOKEN_BYTES), 0)
        except OSError:
            os.close(fd)
            raise
        return cls(fd, 0)

    @classmethod
    def attach(cls, address: str, group_rank: int) -> "Segment":
        """Raises OSError if the creator is on another host, in another container or runs as another user."""
        space, path, identity, token = json.loads(address)
        # Anywhere else the path is some other file, which must not be opened, let alone written.
        if space != _process_space() or _identity(path) != identity:
            raise OSError(errno.EXDEV, "its maker is on another host or in another container")
        fd = os.open(path, os.O_RDWR)
        if os.pread(fd, TOKEN_BYTES, 0).hex() != token:  # clones of one virtual machine get this far
            os.close(fd)
            raise OSError(errno.EXDEV, "its maker is on another host")
        return cls(fd, group_rank)

    @property
    def address(self) -> str:
        """What `attach` needs. It is valid for as long as this process keeps the segment open."""
        path = f"{Path('/proc/self').resolve()}/fd/{self._file.fileno()}"
        return json.dumps([_process_space(), path, _identity(path), self.memory[:TOKEN_BYTES].hex()])

    def has_left(self, group_rank: int) -> bool:
        """Whether another member has closed the segment or died."""
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, group_rank)
        except (BlockingIOError, PermissionError):
            return False
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, group_rank)
        return True

    def close(self) -> None:
        # Unmapping would leave tensors that point into the memory dangling. It goes with the last of them.
        self._file.close()


def _process_space() -> str:
    """Identifies the host's boot and the pid namespace, within which a /proc path is valid."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text()} {Path('/proc/self/ns/pid').readlink()}"


def _identity(path: str) -> list[int]:
    found = Path(path).stat()
    return [found.st_dev, found.st_ino]
