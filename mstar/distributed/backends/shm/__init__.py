"""Collectives through shared memory, for CPU ranks on one host."""

from mstar.distributed.backends.shm.backend import SharedMemory
from mstar.distributed.backends.shm.segment import Segment
from mstar.distributed.backends.shm.semaphore_barrier import Rounds

__all__ = ["Rounds", "Segment", "SharedMemory"]
