"""One accepted request, as its client waits on it."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

from mstar.models import Output, Refused, Request


@dataclass(frozen=True)
class Job:
    """A request that the model has accepted."""

    request: Request  # with its seed
    model_job: object  # what the model's `accept` made of it
    cost: float
    fingerprint: str  # of its content, so that a copy is known


@dataclass(eq=False)
class Ticket:
    """Whoever holds it must `close` it: that cancels unfinished work and deletes its files."""

    number: int
    job: Job
    is_streamed: bool
    accepted_at: float
    cancellations: "asyncio.Queue[Ticket]"  # which the scheduler reads
    position: int = 0  # in the queue: the lowest gets the ranks first
    overtaken_by: float = 0.0  # the cost of those that went ahead of it
    has_started: bool = False  # a step of it has been sent, in any session
    sessions_lost: int = 0  # to faults, after they had sent a step
    progress: float = 0.0
    outputs: list[Output] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    is_cancelled: bool = False
    is_finished: bool = False
    error: Refused | None = None
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def request(self) -> Request:
        return self.job.request

    def emit(self, output: Output) -> None:
        self.outputs.append(output)
        if self.is_streamed:
            self._changed.set()

    def finish(self, error: Refused | None) -> None:
        assert not self.is_finished, f"request {self.number} has ended twice"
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

    def cancel(self) -> None:
        if not self.is_finished and not self.is_cancelled:
            self.is_cancelled = True
            self.cancellations.put_nowait(self)

    def close(self) -> None:
        self.cancel()
        self.discard_outputs()
