"""A session's snapshots. Each counts from the moment that all of its tensors are in the object store."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from mstar.protocol import values
from mstar.protocol.ranks import Refusal
from mstar.protocol.values import Handle
from mstar.scheduler.handles import Handles
from mstar.scheduler.ticket import Snapshot, Ticket

log = logging.getLogger("mstar.requests")


@dataclass(eq=False)
class SnapshotWriter:
    ticket: Ticket
    handles: Handles
    on_commit: Callable[[], None] | None  # until it is closed
    _pending: Snapshot | None = None
    _latest: Snapshot | None = None  # it may still be waiting to become the pending one
    _has_warned: bool = False

    @property
    def can_resume(self) -> bool:
        """Whether the client would notice no more than a pause if the request went on from a snapshot."""
        latest = self._pending or self.ticket.snapshot
        return latest is not None and not (
            self.ticket.is_streamed and len(self.ticket.outputs) > latest.outputs
        )

    async def save(self, value: object, progress: float, timeout_s: float) -> None:
        """One may be under way. Waiting for the one before bounds what a fault can cost."""
        handles: list[Handle] = []
        packed = values.pack(value, handles=handles)
        ticket = self.ticket
        snapshot = Snapshot(packed, handles, progress, len(ticket.outputs), len(ticket.files), ticket.work)
        self._latest = snapshot
        if unfinished := [write for write in map(self.handles.write_of, handles) if not write.done()]:
            self.ticket.withhold_unsaved_outputs(True)
            await self.flush(timeout_s)
            for write in unfinished:
                write.add_done_callback(lambda _: self.commit())
        self._pending = snapshot
        self.commit()

    async def flush(self, timeout_s: float) -> None:
        if self._pending:
            await asyncio.wait(set(map(self.handles.write_of, self._pending.handles)), timeout=timeout_s)
            self.commit()

    def commit(self) -> None:
        """Make the pending snapshot the request's own, if it is whole."""
        writes = [self.handles.write_of(each) for each in self._pending.handles] if self._pending else []
        if not self._pending or not all(write.done() for write in writes):
            return
        snapshot, self._pending = self._pending, None
        failure = next(filter(None, (write.result() for write in writes)), None)
        if not failure:
            self.ticket.keep(snapshot)
            if self.on_commit:
                self.on_commit()
        elif isinstance(failure, Refusal) and not self._has_warned:
            self._has_warned = True
            log.warning("request %d goes on without a snapshot: %s", self.ticket.number, failure.message)
        if not isinstance(failure, str):  # after a fault they stay withheld, to be made again
            self.ticket.withhold_unsaved_outputs(snapshot is not self._latest)

    def close(self) -> None:
        self.commit()
        self._pending = self._latest = self.on_commit = None
