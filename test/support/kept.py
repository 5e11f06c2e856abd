"""Looking at kept weights from outside, through /proc."""

import contextlib
from pathlib import Path

STORE = "/memfd:mstar-weights"


def store_files(pid):
    """The descriptors that a process has of the store and its index, by name."""
    files = {}
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if (name := str(link.readlink()).removesuffix(" (deleted)")).startswith(STORE):
                    files[name] = link
    return files


def kept_bytes(pid):
    return sum(link.stat().st_blocks * 512 for link in store_files(pid).values())
