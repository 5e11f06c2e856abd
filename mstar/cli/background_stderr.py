"""A stderr that never blocks: a paused terminal or a stalled log pipe must not stop the probes."""

import contextlib
import io
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TextIO, cast

MOST_WAITING = 10_000
LAST_WRITES_S = 2.0


class BackgroundWriter(io.TextIOBase):
    def __init__(self, fd: int, encoding: str, notice: Callable[[str], str] = "({})\n".format) -> None:
        self._fd, self._encoding, self._notice = fd, encoding, notice
        self._waiting: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._dropped = 0
        self._thread = threading.Thread(target=self._write_out, name="stderr", daemon=True)
        self._thread.start()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._encoding

    def fileno(self) -> int:
        return self._fd

    def isatty(self) -> bool:
        return os.isatty(self._fd)

    def write(self, text: str) -> int:
        if self._waiting.qsize() >= MOST_WAITING:
            self._dropped += 1
            return len(text)
        if self._dropped:
            self._waiting.put(
                self._notice(f"{self._dropped} messages were dropped while nothing read this log")
            )
            self._dropped = 0
        self._waiting.put(text)
        return len(text)

    def finish(self) -> None:
        self._waiting.put(None)
        self._thread.join(LAST_WRITES_S)

    def _write_out(self) -> None:
        while (text := self._waiting.get()) is not None:
            data = text.encode(self._encoding, "backslashreplace")
            with contextlib.suppress(OSError):  # a closed terminal
                while data:
                    data = data[os.write(self._fd, data) :]


@contextlib.contextmanager
def background_stderr() -> Iterator[None]:
    writer = BackgroundWriter(sys.stderr.fileno(), sys.stderr.encoding)
    try:
        with contextlib.redirect_stderr(cast(TextIO, writer)):
            yield
    finally:
        writer.finish()
