"""Collectives through shared memory, for CPU ranks on one host."""

from mstar.distributed.shm.collectives import SharedMemory
from mstar.distributed.shm.rounds import Rounds
from mstar.distributed.shm.segment import Segment

__all__ = ["Rounds", "Segment", "SharedMemory"]
