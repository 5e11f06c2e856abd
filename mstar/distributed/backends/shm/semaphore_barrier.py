"""The lockstep of a group's members on one segment."""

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
LINE = 64  # a cache line, which also holds a sem_t
# Waking a sleeper costs more than a small collective, so a waiter first spins. It offers its core at
# each turn, since the peer may be waiting for that very core.
SPIN_S = 0.0005
TIME_SLICE_S = 0.001
MOST_SKIPPED = 255
NAP_S = 0.1  # how soon a sleeper notices that a peer has died

# The first keeps the GIL, which makes it the cheaper one for calls that never block.
_LIBC, _BLOCKING_LIBC = ctypes.PyDLL(None), ctypes.CDLL(None)


class Rounds:
    """In a round each member fills its slot, leaves a note on what it holds, and meets the others.

    Slots and notes have two sides, which rounds use in turn. A member that has passed round k + 1 knows
    that all have finished reading round k, so one meeting a round is enough. Meetings are a POSIX
    semaphore for each pair, and those order memory on Arm as on x86.

        token | semaphores [to][from] | notes [side][member] | slots [side][member]
    """

    def __init__(self, segment: Segment, ranks: Ranks, place: int, timeout_s: float) -> None:
        self.ranks, self.place = ranks, place
        self.side = 0  # of the next round
        self.note_bytes, notes_at, self._slots_at = _layout(len(ranks))
        self._segment, self._memory = segment, segment.memory
        self._timeout_s = timeout_s
        self._deadline: float | None = None  # of this round, once it has had to sleep
        self._spins_to_skip = self._back_off = 0
        self._failure = ""
        self._post, self._try_wait = _LIBC.sem_post, _LIBC.sem_trywait

        base, members = ctypes.addressof(ctypes.c_char.from_buffer(self._memory)), len(ranks)
        peers = [peer for peer in range(members) if peer != place]
        self._outgoing = [c_void_p(base + LINE * (1 + peer * members + place)) for peer in peers]
        self._incoming = {peer: c_void_p(base + LINE * (1 + place * members + peer)) for peer in peers}
        for semaphore in self._incoming.values():  # nobody posts before all have voted for the segment
            if _LIBC.sem_init(semaphore, 1, 0):
                raise OSError("semaphores cannot be shared between processes here")
        table = members * self.note_bytes
        self._tables = [slice(at, at + table) for at in (notes_at, notes_at + table)]
        own = [side.start + place * self.note_bytes for side in self._tables]
        self._own_notes = [slice(at, at + self.note_bytes) for at in own]

    @staticmethod
    def segment_bytes(members: int) -> int:
        return _layout(members)[-1] + 2 * members * SLOT_BYTES

    def slot(self, side: int, member: int, dtype: torch.dtype) -> Tensor:
        at = self._slots_at + (side * len(self.ranks) + member) * SLOT_BYTES
        with torch.inference_mode(False):  # so that it can be written in either mode
            return torch.frombuffer(self._memory, dtype=dtype, count=SLOT_BYTES // dtype.itemsize, offset=at)

    def meet(self, note: bytes) -> bytes:
        """End the writing of a round. Returns all notes; that side's slots hold until the next meeting."""
        if self._failure:
            raise CollectiveError(f"the group {self.ranks} is out of step since {self._failure}")
        side, memory = self.side, self._memory
        self.side = 1 - side
        memory[self._own_notes[side]] = note
        for semaphore in self._outgoing:
            self._post(semaphore)
        self._failure = "a wait was interrupted"
        for peer, semaphore in self._incoming.items():
            if self._try_wait(semaphore) and not self._spin_for(semaphore):
                self._sleep_for(peer)
        self._failure, self._deadline = "", None
        return memory[self._tables[side]]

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
                # Busy neighbours keep a core that they are offered, but give way to a sleeper that wakes.
                self._spins_to_skip = self._back_off = min(2 * self._back_off + 1, MOST_SKIPPED)
            elif not self._try_wait(semaphore):
                self._back_off -= self._back_off > 0
                return True
        return False

    def _sleep_for(self, peer: int) -> None:
        if self._deadline is None:
            self._deadline = time.monotonic() + self._timeout_s
        while not self._nap(self._incoming[peer], min(NAP_S, self._deadline - time.monotonic())):
            self._check_on(peer, out_of_time=time.monotonic() >= self._deadline)

    def _nap(self, semaphore: c_void_p, seconds: float) -> bool:
        until = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
        return not _BLOCKING_LIBC.sem_timedwait(semaphore, until)

    def _check_on(self, first: int, *, out_of_time: bool) -> None:
        pending = [peer for peer in self._incoming if peer >= first]
        # In this order: a peer may well post and then leave.
        gone = [peer for peer in pending if self._segment.has_left(peer) and not self._has_posted(peer)]
        if gone:
            raise self.fail(f"{self._name(gone)} died or left the group")
        if out_of_time and (late := [peer for peer in pending if not self._has_posted(peer)]):
            raise self.fail(f"{self._name(late)} did not join it within {self._timeout_s:g} s")

    def _has_posted(self, peer: int) -> bool:
        posts = ctypes.c_int()
        _LIBC.sem_getvalue(self._incoming[peer], ctypes.byref(posts))
        return posts.value > 0

    def _name(self, places: list[int]) -> str:
        return name_ranks(self.ranks[place] for place in places)


def _layout(members: int) -> tuple[int, int, int]:
    """The size of a note, and where the notes and the slots begin."""
    note_bytes = LINE * (2 + (members + 7) // 8)  # 16 numbers, and one for each member
    notes_at = LINE * (1 + members * members)
    return note_bytes, notes_at, notes_at + 2 * members * note_bytes
