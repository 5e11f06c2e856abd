"""Writing a file so that it is whole, or not there, after a loss of power too."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# Not every file system syncs a folder, and one that may be written need not be readable.
CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EACCES)


@contextlib.contextmanager
def whole_file(path: str | os.PathLike[str], partial: Path | None = None) -> Iterator[BinaryIO]:
    """An unwritable path shows before the work, and an old file stays until the new one is on disk."""
    if (target := Path(path)).is_dir():
        raise IsADirectoryError(f"{target} is a folder")
    partial = partial or target.with_name(f".mstar-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(target.parent)


def sync_folder(folder: Path) -> None:
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            os.fsync(descriptor)
    except OSError as error:
        if error.errno not in CANNOT_SYNC:
            raise
