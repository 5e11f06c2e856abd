"""A memfd: a file in memory that has no name and no size limit, and goes with its last descriptor."""

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import time
import weakref
from collections.abc import Iterator
from typing import Self

MAP_FAILED = ctypes.c_void_p(-1).value
MADV_POPULATE_READ = 22
FALLOC_FL_KEEP_SIZE = 1
FALLOC_FL_PUNCH_HOLE = 2
LONGEST_POLL_S = 0.01


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, address, size = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t
    number, offset = ctypes.c_int, ctypes.c_int64
    libc.mmap.argtypes, libc.mmap.restype = [address, size, number, number, number, offset], address
    libc.munmap.argtypes = [address, size]
    libc.madvise.argtypes = [address, size, number]
    libc.fallocate.argtypes = [number, number, offset, offset]
    return libc


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class MemoryFile:
    """A file in memory, with POSIX record locks: they belong to a process, and end with it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def create(cls, name: str) -> Self:
        return cls(os.memfd_create(name))

    @property
    def bytes_held(self) -> int:
        return os.fstat(self.descriptor).st_blocks * 512

    def read(self, offset: int, size: int) -> bytes:
        """What was never written reads as zeros."""
        return os.pread(self.descriptor, size, offset).ljust(size, b"\0")

    def write(self, offset: int, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:  # one call writes at most 2 GiB
            written = os.pwrite(self.descriptor, rest, offset)
            rest, offset = rest[written:], offset + written

    def map_private(self, offset: int, size: int) -> memoryview:
        """A copy-on-write mapping, which lasts as long as something refers to it."""
        # Not Python's mmap, which holds a descriptor for each mapping.
        libc, access = _libc(), mmap.PROT_READ | mmap.PROT_WRITE
        address = libc.mmap(None, size, access, mmap.MAP_PRIVATE, self.descriptor, offset)
        if address == MAP_FAILED:
            raise _last_error()
        libc.madvise(address, size, MADV_POPULATE_READ)  # saves page faults, from Linux 5.14 on
        pages = (ctypes.c_ubyte * size).from_address(address)
        weakref.finalize(pages, libc.munmap, address, size).atexit = False
        return memoryview(pages)

    def punch_hole(self, offset: int, size: int) -> None:
        if _libc().fallocate(self.descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size):
            raise _last_error()

    def try_lock(self, byte: int, *, shared: bool = False) -> bool:
        try:
            fcntl.lockf(
                self.descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB, 1, byte
            )
        except (BlockingIOError, PermissionError):
            return False
        return True

    def lock(self, byte: int, timeout_s: float, what: str, *, shared: bool = False) -> None:
        deadline, pause_s = time.monotonic() + timeout_s, LONGEST_POLL_S / 100
        while not self.try_lock(byte, shared=shared):
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited {timeout_s:g} s for {what}")
            time.sleep(pause_s)
            pause_s = min(1.5 * pause_s, LONGEST_POLL_S)

    def unlock(self, byte: int) -> None:
        fcntl.lockf(self.descriptor, fcntl.LOCK_UN, 1, byte)

    @contextlib.contextmanager
    def locked(self, byte: int, timeout_s: float, what: str, *, shared: bool = False) -> Iterator[None]:
        self.lock(byte, timeout_s, what, shared=shared)
        try:
            yield
        finally:
            self.unlock(byte)

    def close(self) -> None:
        os.close(self.descriptor)
