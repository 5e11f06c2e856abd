"""The object store: the bytes of large tensors, as files in a folder on host 0."""

import contextlib
import errno
import os
import re
import uuid
from pathlib import Path
from typing import Protocol

from mstar.storage.folders import remake

NAME = re.compile(r"(\d+)-[0-9a-f]{32}")
NO_RANK = 2**31  # as the writer of what the leader itself puts in


class Objects(Protocol):
    """How a rank reaches the store. Both calls block, and raise `OSError`."""

    def write(self, name: str, data: memoryview) -> None: ...

    def read_into(self, name: str, out: memoryview) -> None: ...


def new_name(rank: int) -> str:
    return f"{rank}-{uuid.uuid4().hex}"


def writer_of(name: str) -> int:
    """The rank that made the name."""
    if not (match := NAME.fullmatch(name)):
        raise FileNotFoundError(errno.ENOENT, f"{name[:80]!r} is not the name of an object")
    return int(match[1])


class ObjectFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, name: str, data: memoryview, offset: int = 0) -> None:
        remake(self._folder, self._folder.parent)
        with self._path(name).open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(data)

    def read_into(self, name: str, out: memoryview, offset: int = 0) -> None:
        with self._path(name).open("rb") as file:
            file.seek(offset)
            if file.readinto(out) < len(out):
                raise OSError(errno.EIO, f"the object {name} is cut short")

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def size_of(self, name: str) -> int:
        return self._path(name).stat().st_size

    def names(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError), os.scandir(self._folder) as entries:
            return [entry.name for entry in entries if NAME.fullmatch(entry.name)]
        return []

    def delete(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        writer_of(name)
        return self._folder / name
