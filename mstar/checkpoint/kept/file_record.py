"""The record of the files that a host's ranks have loaded through `Weights` and `read_json`."""

import contextlib
import os

from msgspec import DecodeError, json

from mstar.protocol.manifest import Signature


class FileRecord:
    """A line of JSON for each. Ranks only append, so they need no lock, and a name's first line counts."""

    def __init__(self, descriptor: int) -> None:
        """Take a file that is open for appending. It needs no name, so no cleaner can take it."""
        self._descriptor = descriptor

    def read(self) -> dict[str, Signature | None]:
        """Only a file outside the checkpoint has its signature here."""
        files: dict[str, Signature | None] = {}
        for line in os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0).splitlines():
            with contextlib.suppress(DecodeError):  # empty, or cut short by a full disk
                files.setdefault(*json.decode(line, type=tuple[str, Signature | None]))
        return files

    def add(self, name: str, signature: Signature | None = None) -> None:
        with open(self._descriptor, "ab", closefd=False) as file:
            file.write(b"\n" + json.encode((name, signature)))
