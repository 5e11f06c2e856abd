"""`--watch-config`: noticing an edit of the deployment file, and reporting what became of it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mstar.config import ConfigError
from mstar.config.files import read_file
from mstar.models import Model

log = logging.getLogger("mstar.config")

POLL_S = 0.25


@dataclass(frozen=True)
class EditStatus:
    """What became of the file as it now is."""

    state: Literal["applied", "applying", "rejected"]
    error: str | None
    time: float


class ConfigWatcher:
    def __init__(self, path: Path, text: str, load: Callable[[], Model[Any]]) -> None:
        """`text` is what the server started with. `load` reads the file as `serve` did, flags included."""
        self.status = EditStatus("applied", None, time.time())
        self.load = load
        self._path = path
        self._text = text

    async def edits(self) -> AsyncIterator[None]:
        """Yields after each edit. It polls, since a swapped link or a network volume sends no event."""
        before, tried_at = self._text, None
        while True:
            await asyncio.sleep(POLL_S)
            text, modified_at = await asyncio.to_thread(self._read)
            is_retry = self.status.state == "rejected" and modified_at != tried_at  # as after `touch`
            if text == before and (text != self._text or is_retry):  # twice, so it is not still being written
                self._text, tried_at = text, modified_at
                yield
            before = text

    def record_applying(self) -> None:
        log.info("applying the edit of %s", self._path)
        self.status = EditStatus("applying", None, time.time())

    def record_outcome(self, error: str | None) -> None:
        if error:
            log.error("the edit of %s is rejected, and the last good config stays: %s", self._path, error)
        else:
            log.info("the edit of %s is applied", self._path)
        self.status = EditStatus("rejected" if error else "applied", error, time.time())

    def _read(self) -> tuple[str, int | None]:
        modified_at = None
        with contextlib.suppress(OSError):
            modified_at = self._path.stat().st_mtime_ns
        try:
            return read_file(self._path), modified_at
        except ConfigError as error:  # `load` reports it
            return str(error), modified_at
