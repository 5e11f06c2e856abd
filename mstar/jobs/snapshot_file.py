"""A snapshot with its tensors, as one file: a line of JSON, the tensors' bytes, and the SHA-256 of both."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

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


def write_snapshot(path: Path, snapshot: Snapshot, made_by: dict[str, str], objects: ObjectFolder) -> None:
    sizes = {each.name: objects.size_of(each.name) for each in snapshot.handles}
    header = json.encode(Header(made_by, snapshot.progress, snapshot.packed, sizes)) + b"\n"
    digest, buffer = hashlib.sha256(header), memoryview(bytearray(PIECE_BYTES))
    with writing_whole(path) as file:
        file.write(header)
        for name, size in sizes.items():
            for offset, length in _pieces(size):
                objects.read_into(name, piece := buffer[:length], offset)
                digest.update(piece)
                file.write(piece)
        file.write(digest.digest())


def read_snapshot(path: Path, made_by: dict[str, str], objects: ObjectFolder) -> tuple[bytes, float]:
    """Copy its tensors into `objects` under new names, and return the packed value and the progress."""
    names: dict[str, str] = {}
    try:
        with path.open("rb") as file:
            header = _parse(line := file.readline(), made_by)
            digest = hashlib.sha256(line)
            for name, size in header.objects.items():
                names[name] = new_name(NO_RANK)
                for offset, length in _pieces(size):
                    if len(piece := file.read(length)) < length:
                        raise Unusable("it is cut short")
                    digest.update(piece)
                    objects.write(names[name], memoryview(piece), offset)
            if file.read(digest.digest_size + 1) != digest.digest():
                raise Unusable("it is damaged")
    except BaseException:
        for name in names.values():
            objects.delete(name)
        raise
    value = values.unpack(
        header.packed, load_handle=lambda old: Handle(names[old.name], old.dtype, old.shape)
    )
    return values.pack(value), header.progress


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
