"""The store of kept weights: bytes by key, in memory that a host's server process holds and its ranks share.

One memfd has the bytes, and another the index:

    the number of entries | a record for each: digest, offset, size | a ready flag for each | ranks' marks

Records are only appended, and a key keeps its record and its offset for ever, so what was freed or half
written is written again in the same place. Both files are sparse.
"""

import contextlib
import hashlib
import mmap
import os
import struct
import threading
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, Self

from mstar.checkpoint.kept.memory_file import MemoryFile
from mstar.config.spellings import MAX_RANKS

UNLIMITED = 2**62
MAX_ENTRIES = 2**20

COUNT = struct.Struct("<Q")
RECORD = struct.Struct("<16sQQ")
READY_FLAGS = COUNT.size + MAX_ENTRIES * RECORD.size
MARKS = READY_FLAGS + MAX_ENTRIES

# The bytes of the index that serve as locks. Byte n, below these, is the lock of entry n's writer.
INDEX_LOCK = MAX_ENTRIES  # shared to mark an entry; exclusive to append one, or to choose those to free
ALIVE_LOCKS = INDEX_LOCK + 1  # each rank holds its own for as long as it lives

Producer = Callable[[], Iterable[bytes | memoryview]]
"""Gives an entry's bytes in pieces, each of which need last only until the next is asked for."""


class Entry(NamedTuple):
    number: int
    offset: int
    size: int

    @property
    def room(self) -> int:
        """Whole pages, so that it can be mapped and freed alone."""
        return -(-self.size // mmap.PAGESIZE) * mmap.PAGESIZE


def _marks_of(rank: int, *, finished: bool) -> int:
    """Where a rank has a flag for each entry that its newest process, or its last finished load, uses."""
    # The newest come last, so that `attach` is the first to meet a limit on the size of files.
    return MARKS + (2 * rank + (not finished)) * MAX_ENTRIES


class WeightStore:
    """One process's view of the store. A rank calls `attach` before it asks for entries."""

    def __init__(self, descriptors: tuple[int, int], timeout_s: float) -> None:
        self.descriptors = descriptors
        self._data, self._index = map(MemoryFile, descriptors)
        self._timeout_s = timeout_s
        self._entries: dict[bytes, Entry] = {}
        self._rank: int | None = None
        self._thread_lock = threading.Lock()  # record locks do not keep a process's own threads apart

    @classmethod
    def create(cls, timeout_s: float) -> Self | None:
        """An empty store, or None on a system without memfd."""
        if not hasattr(os, "memfd_create"):
            return None
        try:
            with contextlib.ExitStack() as on_failure:
                data = MemoryFile.create("mstar-weights")
                on_failure.callback(data.close)
                index = MemoryFile.create("mstar-weights-index")
                on_failure.pop_all()
        except OSError:  # an old kernel, or a sandbox
            return None
        return cls((data.descriptor, index.descriptor), timeout_s)

    @property
    def bytes_held(self) -> int:
        return self._data.bytes_held

    def attach(self, rank: int) -> None:
        """Begin a load. No entry that this process gets is freed while it lives."""
        with self._thread_lock, self._index_lock(shared=True):
            self._index.lock(ALIVE_LOCKS + rank, self._timeout_s, f"rank {rank}'s last process to end")
            self._refresh()
            self._index.write(_marks_of(rank, finished=False), bytes(len(self._entries) + 1))
            self._rank = rank

    def finish_load(self) -> None:
        """From now on, what this rank's earlier loads used may be freed."""
        assert self._rank is not None
        with self._thread_lock, self._index_lock(shared=True):
            self._refresh()
            marks = self._index.read(_marks_of(self._rank, finished=False), len(self._entries))
            self._index.write(_marks_of(self._rank, finished=True), marks)

    def find(self, key: str) -> memoryview | None:
        """A copy-on-write mapping of the entry, if it is kept."""
        with self._thread_lock:
            entry = self._mark(_digest(key))
            return self._map(entry) if entry and self._is_ready(entry) else None

    def get(self, key: str, size: int, produce: Producer, capacity: int = UNLIMITED) -> memoryview | None:
        """Find an entry. If it is not kept, one process of all that ask writes what `produce` gives.

        None if the store would then hold more than `capacity` bytes.
        """
        with self._thread_lock:
            digest = _digest(key)
            entry = self._mark(digest) or self._append(digest, size)
            if not self._is_ready(entry):
                with self._index.locked(entry.number, self._timeout_s, f"another rank to load {key}"):
                    if not self._is_ready(entry) and not self._write(entry, produce, capacity):
                        return None
            return self._map(entry)

    def trim(self, ranks: Collection[int]) -> int:
        """Free what neither the latest load of one of `ranks` nor a living rank uses. Returns the bytes."""
        with self._thread_lock:
            with self._index_lock():
                self._refresh()
                used = self._used_by(ranks)
                unused = [entry for entry in self._entries.values() if entry.number not in used]
                freed = sum(entry.size for entry in unused if self._is_ready(entry))
                for entry in unused:
                    self._index.write(READY_FLAGS + entry.number, b"\0")
            # Punching is slow, so ranks may load meanwhile, and one may have begun to write the entry again.
            for entry in unused:
                if self._index.try_lock(entry.number):
                    try:
                        if not self._is_ready(entry):
                            self._data.punch_hole(entry.offset, entry.room)
                    finally:
                        self._index.unlock(entry.number)
            return freed

    def close(self) -> None:
        with self._thread_lock:
            self._data.close()
            self._index.close()

    def _index_lock(self, *, shared: bool = False) -> contextlib.AbstractContextManager[None]:
        return self._index.locked(INDEX_LOCK, self._timeout_s, "the index of kept weights", shared=shared)

    def _refresh(self) -> None:
        known, (count,) = len(self._entries), COUNT.unpack(self._index.read(0, COUNT.size))
        records = self._index.read(COUNT.size + known * RECORD.size, (count - known) * RECORD.size)
        for number, (digest, offset, size) in enumerate(RECORD.iter_unpack(records), known):
            self._entries[digest] = Entry(number, offset, size)

    def _mark(self, digest: bytes) -> Entry | None:
        with self._index_lock(shared=True):
            if digest not in self._entries:
                self._refresh()
            if entry := self._entries.get(digest):
                self._write_mark(entry)
            return entry

    def _append(self, digest: bytes, size: int) -> Entry:
        with self._index_lock():
            self._refresh()
            if digest not in self._entries:
                number, last = len(self._entries), next(reversed(self._entries.values()), Entry(0, 0, 0))
                if number == MAX_ENTRIES:
                    raise OSError(f"the index is full, at {MAX_ENTRIES} entries")
                record = RECORD.pack(digest, last.offset + last.room, size)
                self._index.write(COUNT.size + number * RECORD.size, record)
                self._index.write(0, COUNT.pack(number + 1))  # last, in case this process is killed
                self._refresh()
            self._write_mark(self._entries[digest])
            return self._entries[digest]

    def _write_mark(self, entry: Entry) -> None:
        assert self._rank is not None
        self._index.write(_marks_of(self._rank, finished=False) + entry.number, b"\1")

    def _write(self, entry: Entry, produce: Producer, capacity: int) -> bool:
        # What a killed writer left must not count twice. Not every sandbox can punch holes.
        with contextlib.suppress(OSError):
            self._data.punch_hole(entry.offset, entry.room)
        if self.bytes_held + entry.room > capacity:
            return False
        size = 0
        for piece in produce():
            self._data.write(entry.offset + size, piece[: max(0, entry.size - size)])
            size += len(piece)
        if size != entry.size:
            raise ValueError(f"{size} bytes were given for an entry of {entry.size}")
        self._index.write(READY_FLAGS + entry.number, b"\1")
        return True

    def _is_ready(self, entry: Entry) -> bool:
        return self._index.read(READY_FLAGS + entry.number, 1) == b"\1"

    def _map(self, entry: Entry) -> memoryview:
        return self._data.map_private(entry.offset, entry.size)

    def _used_by(self, ranks: Collection[int]) -> set[int]:
        living = [rank for rank in range(MAX_RANKS) if self._is_alive(rank)]
        # A load that has not finished may still need all that the one before it used.
        starts = [_marks_of(rank, finished=True) for rank in ranks]
        starts += [_marks_of(rank, finished=False) for rank in {*ranks, *living}]
        marks = (self._index.read(start, len(self._entries)) for start in starts)
        return {number for flags in marks for number, flag in enumerate(flags) if flag}

    def _is_alive(self, rank: int) -> bool:
        if rank == self._rank or not self._index.try_lock(ALIVE_LOCKS + rank):
            return True
        self._index.unlock(ALIVE_LOCKS + rank)
        return False


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()[:16]
