"""Limits for JSON that a client wrote. A decoder holds the GIL to the end, so its work is counted first."""

import itertools
import json
import math
import sys
from typing import Any

MOST_COMMAS = 200_000
MOST_BRACKETS = 100_000
MOST_DEPTH = 64
# The time to read a whole number is quadratic in its digits.
DIGIT_RUN = b"0" * 256
MOST_DIGIT_RUNS = 1000
PIECE_BYTES = 2**16  # other threads run between two pieces
EXCERPT_CHARS = 80

_CLASSES = bytes.maketrans(b"{123456789", b"[000000000")


def check_text(data: bytes | bytearray) -> None:
    """Raises `ValueError` if decoding it could take long. What is inside strings counts too."""
    commas = brackets = runs = 0
    for start in range(0, len(data), PIECE_BYTES):
        piece = data[start : start + PIECE_BYTES].translate(_CLASSES)
        if (commas := commas + piece.count(b",")) > MOST_COMMAS:
            raise ValueError(f"it has more than {MOST_COMMAS} commas, which no request needs")
        if (brackets := brackets + piece.count(b"[")) > MOST_BRACKETS:
            raise ValueError(f"it has more than {MOST_BRACKETS} opening brackets, which no request needs")
        if (runs := runs + piece.count(DIGIT_RUN)) > MOST_DIGIT_RUNS:
            raise ValueError("it has more long runs of digits than any request needs")


def weigh(value: object) -> int:
    """The memory that a decoded value takes. Raises `ValueError` if it is too deep to recurse into."""
    size, level = 0, [value]
    for _ in range(MOST_DEPTH + 1):
        size += sum(map(sys.getsizeof, level))
        items, level = level, []
        for item in items:
            if isinstance(item, dict):
                level += [*item, *item.values()]
            elif isinstance(item, list | tuple):
                level += item
        if not level:
            return size
    raise ValueError(f"it is nested more than {MOST_DEPTH} deep")


def read_float(text: str) -> float:
    """A decoder's hook. Some numbers take 100 times as long as others, and here other threads get a turn."""
    if math.isinf(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number


def excerpt(value: object) -> str:
    """The start of its `ascii`, which for the whole of a large value would hold the GIL."""

    def shrunk(item: object, depth: int) -> object:
        most = EXCERPT_CHARS // 4 if depth < 3 else 0
        if isinstance(item, dict):
            pairs = itertools.islice(item.items(), most)
            return {shrunk(key, depth): shrunk(each, depth + 1) for key, each in pairs}
        if isinstance(item, list):
            return [shrunk(each, depth + 1) for each in item[:most]]
        return item[:EXCERPT_CHARS] if isinstance(item, str) else item

    return ascii(shrunk(value, 0))[:EXCERPT_CHARS]


def loads(text: str) -> Any:
    """For JSON inside a field. Raises only `ValueError`."""
    check_text(text.encode(errors="replace"))
    try:
        value = json.loads(text, parse_float=lambda number: float(number))  # see `read_float`
    except RecursionError:
        raise ValueError(f"it is nested more than {MOST_DEPTH} deep") from None
    weigh(value)
    return value
