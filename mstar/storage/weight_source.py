"""Where a server's rank gets its weights: from the host's store, or from files that have not changed."""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import ClassVar

from mstar.protocol.manifest import Manifest
from mstar.storage.manifest import ManifestChecker
from mstar.storage.weight_store import WeightStore

log = logging.getLogger("mstar.weights")


class WeightSource:
    """One rank's access to the checkpoint in `folder`. A hub revision cannot change and has no manifest."""

    current: ClassVar["WeightSource | None"] = None
    """This process's, if it is a rank. A global, since models make their own `Weights` from a path."""

    def __init__(self, folder: Path, manifest: Manifest | None, store: WeightStore | None) -> None:
        self.checker = ManifestChecker(manifest) if manifest else None
        self.store = store
        self.read_from_disk: set[str] = set()
        self.claimed: set[str] = set()  # files that are read through this object, if at all
        self._folder = Path(os.path.normpath(folder.absolute()))
        self._has_warned = False

    def name_of(self, file: Path) -> str | None:
        """The file's path within the checkpoint, or None if the server did not start with it."""
        for path in (Path(os.path.normpath(file.absolute())), file.parent.resolve() / file.name):
            if path.is_relative_to(self._folder):
                name = path.relative_to(self._folder).as_posix()
                if name in self.checker.signatures if self.checker else path.is_file():
                    return name
        return None

    @contextlib.contextmanager
    def reading(self, file: Path) -> Iterator[None]:
        """Raises `CheckpointChanged` unless `file` is as at the start, both before and after the block."""
        names = {name} if (name := self.name_of(file)) else set()
        self.read_from_disk |= names
        self.check(names)
        try:
            yield
        finally:
            self.check(names)

    def check(self, names: Iterable[str]) -> None:
        if self.checker:
            self.checker.check(names)

    def listing(self, file: Path, read: Callable[[], dict[str, str]]) -> dict[str, str]:
        """Which file has each tensor, as `read` finds in `file`. It is kept too, since `file` may go."""
        key = f"the listing of {self.name_of(file)}"
        if self.store and (kept := self.store.find(key)):
            return dict(json.loads(bytes(kept)))
        with self.reading(file):
            listing = read()
        text = json.dumps(listing, sort_keys=True).encode()
        self.keep(key, len(text), lambda: text)
        return listing

    def keep(self, key: str, size: int, produce: Callable[[], bytes | memoryview]) -> memoryview | None:
        """As `WeightStore.get`. Where that fails, the rank can still serve from the files."""
        if not self.store:
            return None
        try:
            if kept := self.store.get(key, size, produce):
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
