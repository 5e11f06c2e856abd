"""Writing a result so that it is whole, or not there."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def whole_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """An unwritable path shows before the work, and an old file stays until the new one is on disk."""
    if (target := Path(path)).is_dir():
        raise IsADirectoryError(f"{target} is a folder")
    partial = target.with_name(f".mstar-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    with (
        contextlib.ExitStack() as stack,
        contextlib.suppress(OSError),
    ):  # not every file system syncs a folder
        stack.callback(os.close, folder := os.open(target.parent, os.O_RDONLY))
        os.fsync(folder)
