"""`RawPictures`: pixels that came as arrays, and so need no decoder and no trial in a process."""

import struct
from collections.abc import Sequence
from typing import Any, cast

MAGIC = b"mstar-rgb"  # which no client's file passes the check with
SIZE = struct.Struct("<II")


class RawPictures(bytearray):
    """Takes an upload's place. Only the server makes one."""

    @classmethod
    def of(cls, pictures: Sequence[Any]) -> bytes:
        """Each is a contiguous array of [height, width, 3] bytes. They are copied once, as a robot waits."""
        made = cls(MAGIC)
        for each in pictures:
            made += SIZE.pack(*each.shape[1::-1])
            made += each.data.cast("B")
        return cast(bytes, made)

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the first."""
        return SIZE.unpack_from(self, len(MAGIC))


def split_raw(data: bytes) -> list[tuple[tuple[int, int], bytes]]:
    """Return each picture's size and pixels, or nothing for an ordinary file."""
    pictures, at = [], len(MAGIC) if data[: len(MAGIC)] == MAGIC else len(data)
    while at < len(data):
        (width, height), start = SIZE.unpack_from(data, at), at + SIZE.size
        pictures.append(((width, height), data[start : (at := start + 3 * width * height)]))
    return pictures
