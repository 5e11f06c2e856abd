"""Negotiating shared memory: all members of a group attach to one segment, or all stay on gloo."""

import logging
from collections.abc import Sequence
from typing import Self

from mstar.distributed.backends.shm import Segment, SemaphoreBarrier, SharedMemoryBackend
from mstar.distributed.backends.shm.segment import FOLDER
from mstar.distributed.backends.transport import Transport
from mstar.distributed.startup.store_barrier import StoreBarrier
from mstar.mesh import Ranks

logger = logging.getLogger(__name__)


class ShmNegotiation:
    """A group's lowest rank offers a segment, the others try to attach, and then all vote.

    The caller runs a store barrier between `offer` and `attach`, and calls `accept` where the vote was
    unanimous. The other segments are closed at the end of the `with` block.
    """

    def __init__(self, store: StoreBarrier, key: str, timeout_s: float) -> None:
        self._store = store
        self._key = f"{key}/segments"
        self._timeout_s = timeout_s
        self._attached: dict[Ranks, SemaphoreBarrier] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        while self._attached:
            self._attached.popitem()[1].close()

    def offer(self, transports: Sequence[Transport]) -> None:
        for transport in transports:
            if transport.group_rank == 0:
                self._store.set(f"{self._key}/{transport.ranks}", self._create(transport))

    def attach(self, transports: Sequence[Transport]) -> None:
        for transport in transports:
            if transport.group_rank and (address := self._store.get(f"{self._key}/{transport.ranks}")):
                try:
                    self._add(transport, Segment.attach(address, transport.group_rank))
                except OSError as error:
                    logger.info("the group %s uses gloo, not shared memory: %s", transport.ranks, error)

    def is_attached(self, transport: Transport) -> bool:
        return transport.ranks in self._attached

    def accept(self, transport: Transport) -> None:
        transport.switch_to(SharedMemoryBackend(self._attached.pop(transport.ranks)))

    def _create(self, transport: Transport) -> str:
        """Returns the new segment's address, or "" if there is no room for it."""
        try:
            segment = Segment.create(SemaphoreBarrier.segment_bytes(len(transport.ranks)))
            address = segment.address
            self._add(transport, segment)
        except OSError as error:
            if self._store.claim(f"{self._key}/notice"):  # one warning for all ranks
                logger.warning(
                    "CPU collectives fall back to gloo, which is slower: %s cannot hold the buffers of %s "
                    "(%s). Enlarge it (docker run --shm-size=1g), or set shared_memory: false.",
                    FOLDER,
                    transport.ranks,
                    error.strerror or error,
                )
            return ""
        return address

    def _add(self, transport: Transport, segment: Segment) -> None:
        self._attached[transport.ranks] = SemaphoreBarrier(
            segment, transport.ranks, transport.group_rank, self._timeout_s
        )
