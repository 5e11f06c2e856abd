"""inotify: which of some files get opened, whether by Python or by a native library.

Counting every changed file as read is simpler, but would deny a recovery to nodes whose weights are kept.
"""

import contextlib
import ctypes
import os
import struct
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

IN_OPEN = 0x20
IN_ONESHOT = 0x8000_0000  # one event for each file, so the queue cannot overflow
EVENT = struct.Struct("iIII")  # the watch's number comes first. A watch on a file reports no name
UNWATCHED = -1


@contextlib.contextmanager
def watch_opens(files: Mapping[str, Path]) -> Iterator[Callable[[], set[str]]]:
    """Gives a function that names the files that any process has opened, or that could not be watched."""
    libc = ctypes.CDLL(None)
    can_watch = files and sys.platform == "linux"
    if not can_watch or (descriptor := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
        yield lambda: set(files)
        return
    names: dict[int, set[str]] = defaultdict(set)  # links to one file share a watch
    seen = {UNWATCHED}

    def opened() -> set[str]:
        with contextlib.suppress(BlockingIOError):
            while events := os.read(descriptor, 2**16):
                seen.update(event[0] for event in EVENT.iter_unpack(events))
        return {name for number in seen for name in names[number]}

    try:
        mask = ctypes.c_uint32(IN_OPEN | IN_ONESHOT)
        for name, file in files.items():
            names[libc.inotify_add_watch(descriptor, os.fsencode(file), mask)].add(name)
        yield opened
    finally:
        os.close(descriptor)
