"""The record of the files that a host's ranks have loaded through `Weights` and `read_json`."""

import contextlib
from pathlib import Path

from msgspec import DecodeError, json

from mstar.protocol.manifest import Signature


class FileRecord:
    """A line of JSON for each. Ranks only append, so they need no lock, and a name's first line counts."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> dict[str, Signature | None]:
        """Only a file outside the checkpoint has its signature here."""
        files: dict[str, Signature | None] = {}
        with contextlib.suppress(FileNotFoundError):
            for line in self._path.read_bytes().splitlines():
                with contextlib.suppress(DecodeError):  # empty, or cut short by a full disk
                    files.setdefault(*json.decode(line, type=tuple[str, Signature | None]))
        return files

    def add(self, name: str, signature: Signature | None = None) -> None:
        with self._path.open("ab") as file:
            file.write(b"\n" + json.encode((name, signature)))
