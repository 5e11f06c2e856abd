"""Collectives through shared memory, for CPU ranks on one host."""

from mstar.distributed.backends.shm.backend import SharedMemoryBackend
from mstar.distributed.backends.shm.segment import Segment
from mstar.distributed.backends.shm.semaphore_barrier import SemaphoreBarrier

__all__ = ["Segment", "SemaphoreBarrier", "SharedMemoryBackend"]
