"""Settings of the whole HTTP process, on which its bounds on descriptors, memory and delay depend."""

import contextlib
import ctypes
import resource
import sys

WANTED_DESCRIPTORS = 2**16
SWITCH_INTERVAL_S = 0.0005
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # of glibc's malloc.h


def raise_descriptor_limit() -> int:
    """Returns the soft limit, which is often 1,024 under a far higher hard one."""
    soft, hard = (
        sys.maxsize if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if soft < (wanted := min(hard, WANTED_DESCRIPTORS)):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
            )
            return wanted
    return soft


def favour_the_event_loop() -> None:
    """After each system call, the loop waits this long for a busy thread to give up the GIL."""
    sys.setswitchinterval(SWITCH_INTERVAL_S)


def return_freed_memory() -> None:
    """By default glibc learns to keep blocks of up to 32 MB, in a heap for each thread."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 2**20)
        mallopt(M_TRIM_THRESHOLD, 2**23)
