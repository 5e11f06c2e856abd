"""One accepted request, as its client waits on it."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mstar.cluster.clock import wait_at_most
from mstar.models import Model, Output, Refused, Request
from mstar.protocol.values import Handle
from mstar.scheduler.request_log import RequestLog


@dataclass(frozen=True)
class Accepted:
    """A request that the model has accepted."""

    model: Model[Any]  # an edit of the config makes a new one, for later requests
    request: Request  # with its seed
    job: object  # what the model's `accept` made of it
    cost: float
    fingerprint: str  # of its content, so that a copy is known

    def settings(self, seed: int | None = None) -> dict[str, Any] | None:
        """Return the request that gives its output of that seed again, if the model can say."""
        if (fields := self.model.fields_to_repeat(self.job)) is None:
            return None
        return {"prompt": self.request.prompt, "seed": self.request.seed if seed is None else seed, **fields}


@dataclass(frozen=True)
class Work:
    """Steps, and the ranks' time for them. Requests in a batch share that."""

    steps: int = 0
    seconds: float = 0.0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.steps + other.steps, self.seconds + other.seconds)

    def __sub__(self, other: "Work") -> "Work":
        return Work(self.steps - other.steps, self.seconds - other.seconds)


@dataclass(frozen=True)
class Snapshot:
    """What a flow has saved, and how far its answer had got."""

    packed: bytes
    handles: list[Handle]  # which keep its large tensors in the store
    progress: float
    outputs: int
    files: int
    work: Work = field(default_factory=Work)  # on this server


@dataclass(eq=False)
class Ticket:
    """Whoever holds it must `close` it: that cancels unfinished work and deletes its files."""

    number: int
    accepted: Accepted
    is_streamed: bool
    accepted_at: float
    cancellations: "asyncio.Queue[Ticket]"  # which the scheduler reads
    is_stored: bool = False  # it is an attempt at a job of the job store, so no client waits on it
    position: int = 0  # in the queue: the lowest gets the ranks first
    overtaken_by: float = 0.0  # the cost of the much cheaper ones that went ahead of it
    yielded: float = 0.0  # and that of the others, which only a stored job lets by
    has_started: bool = False  # a step of it has been sent, in any session
    restarts: int = 0  # sessions that it has lost after they had sent a step
    restarts_in_place: int = 0  # of those, the ones since it last got further
    progress: float = 0.0  # never falls
    progress_elsewhere: float = 0.0  # of a job that another server began
    work: Work = field(default_factory=Work)  # that no fault has undone
    request_log: RequestLog = field(default_factory=RequestLog)
    has_had_text: bool = False
    snapshot: Snapshot | None = None
    outputs: list[Output] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    sent: int = 0  # of the outputs
    withheld_from: int | None = None  # the first output that waits for its snapshot to be stored
    is_cancelled: bool = False
    is_finished: bool = False
    error: Refused | None = None
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def request(self) -> Request:
        return self.accepted.request

    @property
    def priority(self) -> int:
        return self.accepted.request.priority

    @property
    def has_unsaved_outputs(self) -> bool:
        return len(self.outputs) > self._saved_outputs

    @property
    def has_streamed_unsaved_outputs(self) -> bool:
        return self.is_streamed and self._sendable_outputs > self._saved_outputs

    @property
    def _saved_outputs(self) -> int:
        return self.snapshot.outputs if self.snapshot else 0

    @property
    def _sendable_outputs(self) -> int:
        return len(self.outputs) if self.withheld_from is None or self.is_finished else self.withheld_from

    def withhold_unsaved_outputs(self, withhold: bool) -> None:
        """A stream cannot take an output back, so it may have to wait until a fault cannot undo it."""
        self.withheld_from = max(self.sent, self._saved_outputs) if withhold else None
        if self.is_streamed:
            self._changed.set()

    def keep(self, snapshot: Snapshot) -> None:
        if snapshot.progress > (self.snapshot.progress if self.snapshot else 0):
            self.restarts_in_place = 0
        self.snapshot = snapshot

    def rewind(self) -> None:
        """Discard the outputs that came after the snapshot, or all if there is none."""
        outputs, files = (self.snapshot.outputs, self.snapshot.files) if self.snapshot else (0, 0)
        for file in self.files[files:]:
            file.unlink(missing_ok=True)
        self.outputs, self.files, self.withheld_from = self.outputs[:outputs], self.files[:files], None

    def restart(self) -> Work:
        """Go back to the snapshot. Returns the work that was done after it."""
        self.rewind()
        saved = self.snapshot.work if self.snapshot else Work()
        lost, self.work = self.work - saved, saved
        return lost

    def emit(self, output: Output) -> None:
        self.outputs.append(output)
        if self.is_streamed:
            self._changed.set()

    def finish(self, error: Refused | None) -> None:
        assert not self.is_finished, f"request {self.number} has ended twice"
        self.is_finished, self.error = True, error
        if not (error and self.is_stored):  # or the next attempt goes on from it
            self.snapshot = None
        self._changed.set()

    async def stream(self) -> AsyncIterator[Output]:
        """The outputs, as they come if it was submitted as streamed. Raises `Refused` where it failed."""
        self.sent = 0
        while True:
            await self._changed.wait()
            self._changed.clear()
            while self.sent < self._sendable_outputs and (self.is_streamed or not self.error):
                self.sent += 1
                yield self.outputs[self.sent - 1]
            if self.error:
                raise self.error
            if self.is_finished:
                return

    async def result(self) -> list[Output]:
        return [output async for output in self.stream()]

    async def wait_until_finished(self, timeout_s: float) -> bool:
        """For a ticket that is not streamed."""
        await wait_at_most(self._changed, timeout_s)
        return self.is_finished

    def discard_outputs(self) -> None:
        self.snapshot = None
        self.rewind()

    def cancel(self) -> None:
        if not self.is_finished and not self.is_cancelled:
            self.is_cancelled = True
            self.cancellations.put_nowait(self)

    def close(self) -> None:
        self.cancel()
        self.discard_outputs()
