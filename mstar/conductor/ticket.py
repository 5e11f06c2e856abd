"""One accepted request, as its client waits on it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from pathlib import Path

from mstar.models import Output, Refused, Request


@dataclass(eq=False)
class Ticket:
    """Whoever holds it must `close` it: that cancels unfinished work and deletes its files."""

    number: int
    request: Request
    job: object
    cost: float
    fingerprint: str
    is_streamed: bool
    cancel: Callable[["Ticket"], None]
    accepted_at: float = field(default_factory=time.monotonic)
    place: int = 0
    overtaken_by: float = 0.0  # the cost of those that went ahead of it
    has_started: bool = False  # its first step has been sent
    has_work_to_lose: bool = False  # the same, in this run
    progress: float = 0.0
    was_hit: bool = False  # by a fault, and so runs a second time
    outputs: list[Output] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    is_finished: bool = False
    error: Refused | None = None
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    def emit(self, output: Output) -> None:
        self.outputs.append(output)
        if self.is_streamed:
            self._changed.set()

    def finish(self, error: Refused | None) -> None:
        self.is_finished, self.error = True, error
        self._changed.set()

    async def stream(self) -> AsyncIterator[Output]:
        """The outputs, as they come if it was submitted as streamed. Raises `Refused` where it failed."""
        sent = 0
        while True:
            await self._changed.wait()
            self._changed.clear()
            while sent < len(self.outputs) and (self.is_streamed or not self.error):
                sent += 1
                yield self.outputs[sent - 1]
            if self.error:
                raise self.error
            if self.is_finished:
                return

    async def result(self) -> list[Output]:
        return [output async for output in self.stream()]

    def discard_outputs(self) -> None:
        for file in self.files:
            file.unlink(missing_ok=True)
        self.outputs, self.files, self.progress = [], [], 0.0

    def close(self) -> None:
        if not self.is_finished:
            self.cancel(self)
        self.discard_outputs()
