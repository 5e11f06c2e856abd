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

    def replica(self, node: str) -> int:
        if node not in self._dispatcher.replicas:
            raise Refused(f"this request needs the node {node}, which the deployment places on no rank")
        if node not in self._replicas:
            self._replicas[node] = self._dispatcher.take_replica(node)
        return self._replicas[node]

    async def call(self, node: str, method: str, /, **args: object) -> Any:
        replica = self.replica(node)
        instance = self._dispatcher.replicas[node][replica]
        return values.unpack(
            await self._dispatcher.call(self._ticket, instance, node, method, values.pack(args))
        )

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
