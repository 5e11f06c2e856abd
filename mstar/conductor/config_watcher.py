"""`--watch-config`: noticing an edit of the deployment file, and reporting what became of it."""

import asyncio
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
        before = self._text
        while True:
            await asyncio.sleep(POLL_S)
            text = await asyncio.to_thread(self._read)
            if text == before != self._text:  # the same twice, so that it is not still being written
                self._text = text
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

    def _read(self) -> str:
        try:
            return read_file(self._path)
        except ConfigError as error:  # `load` reports it
            return str(error)
