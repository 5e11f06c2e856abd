"""Where a server's rank gets its weights: from the host's store, or from files that have not changed."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ClassVar

from mstar.checkpoint.kept.file_record import FileRecord
from mstar.checkpoint.kept.weight_store import UNLIMITED, Producer, WeightStore
from mstar.checkpoint.manifest import WHOLE_BYTES, CheckpointChanged, ManifestChecker, sign
from mstar.protocol.manifest import Manifest

log = logging.getLogger("mstar.weights")


class WeightSource:
    """One rank's access to the files that the server started with.

    A file's name is its path within `folder`, the checkpoint, or else its absolute path. A hub revision
    cannot change and has no `manifest`. `capacity` bounds the store for entries that a rank copies.
    """

    current: ClassVar["WeightSource | None"] = None
    """This process's, while it builds its nodes. A global, since models make their `Weights` from a path."""

    def __init__(
        self,
        folder: Path | None,
        manifest: Manifest | None,
        record: FileRecord,
        started_ns: int,
        store: WeightStore | None = None,
        capacity: int = UNLIMITED,
    ) -> None:
        self.checker = ManifestChecker(manifest or Manifest(str(folder or "/"), {}, {}))
        self.store = store
        self.refusal: CheckpointChanged | None = None  # remembered, since a node may catch it
        self._folder = _plain(folder) if folder else None
        self._is_from_hub = not manifest
        self._record = record
        self._started_ns = started_ns
        self._capacity = capacity
        self._has_warned = False
        self._names: dict[Path, str] = {}  # since each tensor asks, and paths are slow
        self._recorded = self.recorded_files()

    def recorded_files(self) -> set[str]:
        """The files that any rank of this host has claimed."""
        files = self._record.read()
        self.checker.signatures |= {name: signature for name, signature in files.items() if signature}
        return set(files)

    def first_names_in(self, folder: Path) -> list[str]:
        """The files of `folder` that are known to have been there at the start, or at an earlier load."""
        plain = _plain(folder)
        paths = map(self.checker.path_of, self.checker.signatures.keys() | self._recorded)
        return [path.name for path in paths if path.parent == plain]

    def claim(self, file: Path) -> str | None:
        """Record that `file` is read through this object. Returns its name, or None if it is a later file."""
        if file in self._names:
            return self._names[file]
        path = _plain(file)
        is_inside = self._folder and path.is_relative_to(self._folder)
        name = (path.relative_to(self._folder) if self._folder and is_inside else path).as_posix()
        if name not in self._recorded:
            if name in self.checker.signatures or (is_inside and self._is_from_hub and path.is_file()):
                self._record.add(name)
            elif self._predates_server(path):
                self._record.add(name, sign(path, WHOLE_BYTES))
            self._recorded = self.recorded_files()
        return self._names.setdefault(file, name) if name in self._recorded else None

    @contextlib.contextmanager
    def reading(self, file: Path) -> Iterator[None]:
        """Raises `CheckpointChanged` unless `file` is as at the start, both before and after the block."""
        name = self.claim(file)
        self._check(name)
        try:
            yield
        finally:
            self._check(name)

    def read_small(self, file: Path, read: Callable[[], bytes], what: str = "content") -> bytes:
        """What `read` made of `file` the first time."""
        if not (name := self.claim(file)):
            return read()
        key = f"the {what} of {name}"
        if self.store and (kept := self.store.find(key)):
            return bytes(kept)
        with self.reading(file):
            content = read()
        if content:
            self.keep(key, len(content), lambda: [content], is_copied=False)
        return content

    def keep(self, key: str, size: int, produce: Producer, *, is_copied: bool) -> memoryview | None:
        """Keep a tensor in the store. Where that fails, the rank can still serve from the files.

        An entry that a rank uses in place takes the place of its own copy, so there is always room for it.
        """
        if not self.store:
            return None
        try:
            if kept := self.store.get(key, size, produce, self._capacity if is_copied else UNLIMITED):
                return kept
            reason = "they have filled the room that keep_weights: auto found"
        except TimeoutError:
            raise
        except OSError as error:
            reason = str(error)
        if not self._has_warned:
            self._has_warned = True
            log.warning("some weights are not kept, so a recovery will read them from disk: %s", reason)
        return None

    def _predates_server(self, path: Path) -> bool:
        """A later file may be one that the node writes anew at each load."""
        try:
            return str(path).isprintable() and path.is_file() and path.stat().st_ctime_ns < self._started_ns
        except OSError:
            return False

    def _check(self, name: str | None) -> None:
        try:
            self.checker.check([name] if name else [])
        except CheckpointChanged as error:
            self.refusal = error
            raise


def _plain(path: Path) -> Path:
    """Links are not resolved: one that is pointed elsewhere must look like a changed file."""
    return Path(os.path.normpath(path.absolute()))
