"""A semaphore barrier in shared memory, and the double-buffered slots that it guards."""

import ctypes
import os
import time
from ctypes import c_void_p

import torch
from torch import Tensor

from mstar.distributed.backends.shm.segment import Segment
from mstar.distributed.errors import CollectiveError
from mstar.mesh import Ranks, name_ranks

SLOT_BYTES = 2**20
LINE_BYTES = 64  # a cache line, which also holds a sem_t
# Waking a sleeping process costs more than a small collective, so a waiter spins first. It yields the CPU
# in each iteration, since the peer may be waiting for that very core.
SPIN_S = 0.0005
TIME_SLICE_S = 0.001  # a yield that takes longer means that another process is using the core
MAX_SKIPPED_SPINS = 255
POLL_S = 0.1  # how often a sleeping waiter checks that its peers are alive

# PyDLL keeps the GIL, which is cheaper for calls that never block. CDLL releases it.
_LIBC, _BLOCKING_LIBC = ctypes.PyDLL(None), ctypes.CDLL(None)


class SemaphoreBarrier:
    """Synchronizes *rounds*: each member fills its slot, writes a header that describes it, and waits.

    Slots and headers are double-buffered, and rounds alternate between the two buffers. A member that has
    passed round k + 1 knows that all have finished reading round k, so one barrier a round is enough. The
    barrier is a POSIX semaphore for each ordered pair, which orders memory on Arm as on x86.

    Members are indexed by group rank, and the segment is laid out as:

        token | semaphores [to][from] | headers [buffer][member] | slots [buffer][member]
    """

    def __init__(self, segment: Segment, ranks: Ranks, group_rank: int, timeout_s: float) -> None:
        self.ranks, self.group_rank = ranks, group_rank
        self.buffer = 0  # the one that the next round uses
        self.header_bytes, headers_offset, self._slots_offset = _layout(len(ranks))
        self._segment, self._memory = segment, segment.memory
        self._timeout_s = timeout_s
        self._deadline: float | None = None  # set by a round's first sleep
        self._spins_to_skip = self._back_off = 0
        self._failure = ""
        self._post, self._try_wait = _LIBC.sem_post, _LIBC.sem_trywait

        base, members = ctypes.addressof(ctypes.c_char.from_buffer(self._memory)), len(ranks)
        peers = [peer for peer in range(members) if peer != group_rank]
        self._outgoing = [c_void_p(base + LINE_BYTES * (1 + peer * members + group_rank)) for peer in peers]
        self._incoming = {
            peer: c_void_p(base + LINE_BYTES * (1 + group_rank * members + peer)) for peer in peers
        }
        for semaphore in self._incoming.values():  # nobody posts before all have voted for the segment
            if _LIBC.sem_init(semaphore, 1, 0):
                raise OSError("semaphores cannot be shared between processes here")
        all_bytes = members * self.header_bytes
        self._all_headers = [
            slice(offset, offset + all_bytes) for offset in (headers_offset, headers_offset + all_bytes)
        ]
        own = [each.start + group_rank * self.header_bytes for each in self._all_headers]
        self._own_headers = [slice(offset, offset + self.header_bytes) for offset in own]

    @staticmethod
    def segment_bytes(members: int) -> int:
        return _layout(members)[-1] + 2 * members * SLOT_BYTES

    def slot(self, buffer: int, group_rank: int, dtype: torch.dtype) -> Tensor:
        offset = self._slots_offset + (buffer * len(self.ranks) + group_rank) * SLOT_BYTES
        with torch.inference_mode(False):  # an inference tensor could not be written outside that mode
            return torch.frombuffer(
                self._memory, dtype=dtype, count=SLOT_BYTES // dtype.itemsize, offset=offset
            )

    def wait(self, header: bytes) -> bytes:
        """Publish this member's slot and wait for all. Returns all members' headers, concatenated.

        The slots of this round's buffer can then be read until the next `wait`.
        """
        if self._failure:
            raise CollectiveError(f"the group {self.ranks} is out of step since {self._failure}")
        buffer, memory = self.buffer, self._memory
        self.buffer = 1 - buffer
        memory[self._own_headers[buffer]] = header
        for semaphore in self._outgoing:
            self._post(semaphore)
        self._failure = "a wait was interrupted"  # stays if an exception, such as Ctrl-C, ends the loop
        for peer, semaphore in self._incoming.items():
            if self._try_wait(semaphore) and not self._spin_for(semaphore):
                self._sleep_for(peer)
        self._failure, self._deadline = "", None
        return memory[self._all_headers[buffer]]

    def fail(self, reason: str) -> CollectiveError:
        """Refuse all later rounds, in which the members would read each other's stale slots."""
        self._failure = reason
        return CollectiveError(f"a collective of the group {self.ranks} failed: {reason}")

    def close(self) -> None:
        self._failure = "it was destroyed"
        self._segment.close()

    def _spin_for(self, semaphore: c_void_p) -> bool:
        if self._spins_to_skip:
            self._spins_to_skip -= 1
            return False
        began = now = time.monotonic()
        while now - began < SPIN_S:
            os.sched_yield()
            before, now = now, time.monotonic()
            if now - before > TIME_SLICE_S:
                # On a busy core a yield loses a time slice, while a woken sleeper runs at once: back off.
                self._spins_to_skip = self._back_off = min(2 * self._back_off + 1, MAX_SKIPPED_SPINS)
            elif not self._try_wait(semaphore):
                self._back_off -= self._back_off > 0
                return True
        return False

    def _sleep_for(self, peer: int) -> None:
        if self._deadline is None:
            self._deadline = time.monotonic() + self._timeout_s
        while not self._timed_wait(self._incoming[peer], min(POLL_S, self._deadline - time.monotonic())):
            self._raise_if_dead_or_late(peer, out_of_time=time.monotonic() >= self._deadline)

    def _timed_wait(self, semaphore: c_void_p, seconds: float) -> bool:
        until = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
        return not _BLOCKING_LIBC.sem_timedwait(semaphore, until)

    def _raise_if_dead_or_late(self, first: int, *, out_of_time: bool) -> None:
        pending = [peer for peer in self._incoming if peer >= first]
        # `has_left` comes first, since a peer may post and then leave between the two checks.
        gone = [peer for peer in pending if self._segment.has_left(peer) and not self._has_posted(peer)]
        if gone:
            raise self.fail(f"{self._name(gone)} died or left the group")
        if out_of_time and (late := [peer for peer in pending if not self._has_posted(peer)]):
            raise self.fail(f"{self._name(late)} did not join it within {self._timeout_s:g} s")

    def _has_posted(self, peer: int) -> bool:
        posts = ctypes.c_int()
        _LIBC.sem_getvalue(self._incoming[peer], ctypes.byref(posts))
        return posts.value > 0

    def _name(self, peers: list[int]) -> str:
        return name_ranks(self.ranks[peer] for peer in peers)


def _layout(members: int) -> tuple[int, int, int]:
    """The size of a header, and the offsets of the headers and of the slots."""
    header_bytes = LINE_BYTES * (2 + (members + 7) // 8)  # 16 int64s, and one for each member
    headers_offset = LINE_BYTES * (1 + members * members)
    return header_bytes, headers_offset, headers_offset + 2 * members * header_bytes
