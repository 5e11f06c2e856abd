"""One run of one request on one generation."""

import errno
import uuid
from pathlib import Path
from typing import Any

from mstar.conductor.generation import Generation
from mstar.conductor.ticket import Ticket
from mstar.models import Output, Refused, ResultFile
from mstar.protocol import values
from mstar.protocol.ranks import Release


class MeshSession:
    """What a flow gets as its `mstar.models.Session`."""

    def __init__(self, ticket: Ticket, generation: Generation) -> None:
        self._ticket = ticket
        self._roster = generation.roster
        self._dispatcher = generation.dispatcher
        self._replicas: dict[str, int] = {}
        self._has_results = False

    @property
    def has_used_ranks(self) -> bool:
        """False while it has only waited its turn, so that a fault cost it nothing."""
        calls = (call for step in self._dispatcher.running.values() for call in step.calls)
        return self._has_results or any(call.request == self._ticket.number for call in calls)

    def replica(self, node: str) -> int:
        if node not in self._dispatcher.replicas:
            raise Refused(f"this request needs the node {node}, which the deployment places on no rank")
        if node not in self._replicas:
            self._replicas[node] = self._dispatcher.take_replica(node)
        return self._replicas[node]

    async def call(self, node: str, method: str, /, **args: object) -> Any:
        ticket, replica = self._ticket, self.replica(node)
        instance = self._dispatcher.replicas[node][replica]
        packed = await self._dispatcher.call(
            ticket.number, lambda: ticket.place, instance, node, method, values.pack(args)
        )
        self._has_results = True
        return values.unpack(packed)

    async def fetch(self, file: ResultFile) -> Path:
        target = self._roster.local.paths.outputs / uuid.uuid4().hex
        self._ticket.files.append(target)
        try:
            await self._roster.fetch(file, target)
        except OSError as error:
            status = 507 if error.errno in (errno.ENOSPC, errno.EDQUOT) else 500
            raise Refused(
                f"the result could not be stored: {error.strerror or error}", status=status
            ) from error
        return target

    def emit(self, output: Output) -> None:
        self._ticket.emit(output)

    def report_progress(self, fraction: float) -> None:
        self._ticket.progress = fraction

    def close(self) -> None:
        """Free the request's state. A rank reads this after any step that it is still running."""
        ranks: set[int] = set()
        for node, replica in self._replicas.items():
            self._dispatcher.return_replica(node, replica)
            ranks.update(self._dispatcher.replicas[node][replica].ranks)
        self._replicas.clear()
        self._dispatcher.deliver(ranks, Release(self._ticket.number))
