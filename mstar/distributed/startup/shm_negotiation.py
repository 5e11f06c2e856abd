"""How the members of a group come to one segment of shared memory, or all stay with gloo."""

import logging
from collections.abc import Sequence
from typing import Self

from mstar.distributed.backends.shm import Segment, SemaphoreBarrier, SharedMemoryBackend
from mstar.distributed.backends.shm.segment import FOLDER
from mstar.distributed.backends.transport import Transport
from mstar.distributed.startup.store_barrier import RollCall
from mstar.mesh import Ranks

logger = logging.getLogger(__name__)


class Sharing:
    """A group's lowest rank offers a segment, the others try to attach, and then all vote.

    The caller holds a meeting between the offers and the attaching. Segments that have not been handed
    over by the end of the `with` block are closed.
    """

    def __init__(self, roll_call: RollCall, key: str, timeout_s: float) -> None:
        self._roll_call = roll_call
        self._key = f"{key}/segments"
        self._timeout_s = timeout_s
        self._candidates: dict[Ranks, SemaphoreBarrier] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        while self._candidates:
            self._candidates.popitem()[1].close()

    def offer(self, transports: Sequence[Transport]) -> None:
        for transport in transports:
            if transport.group_rank == 0:
                self._roll_call.post(f"{self._key}/{transport.ranks}", self._create(transport))

    def attach(self, transports: Sequence[Transport]) -> None:
        for transport in transports:
            if transport.group_rank and (address := self._roll_call.read(f"{self._key}/{transport.ranks}")):
                try:
                    self._join(transport, Segment.attach(address, transport.group_rank))
                except OSError as error:
                    logger.info("the group %s uses gloo, not shared memory: %s", transport.ranks, error)

    def can_share(self, transport: Transport) -> bool:
        return transport.ranks in self._candidates

    def hand_over(self, transport: Transport) -> None:
        transport.switch_to(SharedMemoryBackend(self._candidates.pop(transport.ranks)))

    def _create(self, transport: Transport) -> str:
        try:
            segment = Segment.create(SemaphoreBarrier.segment_bytes(len(transport.ranks)))
            address = segment.address
            self._join(transport, segment)
        except OSError as error:
            if self._roll_call.is_first(f"{self._key}/notice"):
                logger.warning(
                    "CPU collectives fall back to gloo, which is slower: %s cannot hold the buffers of %s "
                    "(%s). Enlarge it (docker run --shm-size=1g), or set shared_memory: false.",
                    FOLDER,
                    transport.ranks,
                    error.strerror or error,
                )
            return ""
        return address

    def _join(self, transport: Transport, segment: Segment) -> None:
        self._candidates[transport.ranks] = SemaphoreBarrier(
            segment, transport.ranks, transport.group_rank, self._timeout_s
        )
