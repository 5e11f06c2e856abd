"""A job's snapshots in one file, as records: a line of JSON, the bytes of tensors, and the SHA-256 of both.

A record has only the tensors that no earlier one has, so a snapshot that grows is not written anew each step.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from msgspec import DecodeError, Struct, json

from mstar.jobs.folder import writing_whole
from mstar.protocol import values
from mstar.protocol.values import Handle
from mstar.scheduler.ticket import Snapshot
from mstar.storage.objects import NO_RANK, ObjectFolder, new_name

PIECE_BYTES = 4 * 2**20


class Header(Struct):
    made_by: dict[str, str]  # what must be equal for a server to go on from it
    progress: float
    packed: bytes
    objects: dict[str, int]  # each one's size, in the order of their bytes


class Unusable(Exception):
    """A snapshot file cannot be resumed from. The message says why."""


class SnapshotFile:
    """The file of one attempt."""

    def __init__(self, made_by: dict[str, str], objects: ObjectFolder) -> None:
        self._made_by, self._objects = made_by, objects
        self._written: set[str] = set()
        self._length = 0  # after the last write that is known to be whole

    def write(self, path: Path, snapshot: Snapshot) -> None:
        sizes = {each.name: self._objects.size_of(each.name) for each in snapshot.handles}
        length, self._length = self._length, 0
        is_mostly_used = self._written <= sizes.keys() and length < 2 * sum(sizes.values())
        if self._written and is_mostly_used and path.exists() and path.stat().st_size == length:
            with path.open("ab") as file:
                new = {name: size for name, size in sizes.items() if name not in self._written}
                length += self._write_record(file, snapshot, new)
                file.flush()
                os.fsync(file.fileno())
        else:
            with writing_whole(path) as file:
                length = self._write_record(file, snapshot, sizes)
        self._written, self._length = set(sizes), length

    def _write_record(self, file: BinaryIO, snapshot: Snapshot, sizes: dict[str, int]) -> int:
        header = json.encode(Header(self._made_by, snapshot.progress, snapshot.packed, sizes)) + b"\n"
        digest, buffer = hashlib.sha256(header), memoryview(bytearray(PIECE_BYTES))
        file.write(header)
        for name, size in sizes.items():
            for offset, length in _pieces(size):
                self._objects.read_into(name, piece := buffer[:length], offset)
                digest.update(piece)
                file.write(piece)
        file.write(digest.digest())
        return len(header) + sum(sizes.values()) + digest.digest_size


def read_snapshot(path: Path, made_by: dict[str, str], objects: ObjectFolder) -> tuple[bytes, float]:
    """Return the last whole record's value and progress. Its tensors go into `objects` under new names."""
    names: dict[str, str] = {}
    used: list[Handle] = []
    try:
        with path.open("rb") as file:
            header = _read_record(file, made_by, objects, names)
            with contextlib.suppress(Unusable):  # at the file's end, or where its writer was killed
                while True:
                    header = _read_record(file, made_by, objects, names)
        value = values.unpack(
            header.packed, load_handle=lambda old: Handle(names[old.name], old.dtype, old.shape)
        )
        return values.pack(value, handles=used), header.progress
    finally:
        for name in set(names.values()) - {each.name for each in used}:
            objects.delete(name)


def _read_record(
    file: BinaryIO, made_by: dict[str, str], objects: ObjectFolder, names: dict[str, str]
) -> Header:
    header = _parse(line := file.readline(), made_by)
    digest = hashlib.sha256(line)
    for name, size in header.objects.items():
        if name in names:
            raise Unusable("it is damaged")
        names[name] = new_name(NO_RANK)
        for offset, length in _pieces(size):
            if len(piece := file.read(length)) < length:
                raise Unusable("it is cut short")
            digest.update(piece)
            objects.write(names[name], memoryview(piece), offset)
    if file.read(digest.digest_size) != digest.digest():
        raise Unusable("it is damaged")
    return header


def _parse(line: bytes, made_by: dict[str, str]) -> Header:
    try:
        header = json.decode(line, type=Header)
    except (DecodeError, UnicodeError, RecursionError):
        raise Unusable("it is damaged") from None
    if differences := [name for name, value in made_by.items() if header.made_by.get(name) != value]:
        raise Unusable(f"it was made with another {' and another '.join(differences)}")
    return header


def _pieces(size: int) -> Iterator[tuple[int, int]]:
    return ((offset, min(PIECE_BYTES, size - offset)) for offset in range(0, size, PIECE_BYTES))
