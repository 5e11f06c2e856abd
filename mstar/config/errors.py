"""What is wrong with a deployment."""

import difflib
import reprlib
from collections.abc import Iterable
from typing import NamedTuple

FieldPath = tuple[str | int, ...]


class ConfigError(ValueError):
    """A deployment that cannot run as written. The message names the field and the mend."""


class Fault(NamedTuple):
    """One thing that is wrong with one field."""

    path: FieldPath
    message: str
    involves: tuple[FieldPath, ...] = ()  # other fields that may be the ones to mend


def name_field(path: FieldPath) -> str:
    """As in "node_groups[0].ranks"."""
    parts = (f"[{part}]" if isinstance(part, int) else f".{_printable(part)}" for part in path)
    return "".join(parts).removeprefix(".")


def name_value(value: object) -> str:
    """A value as a file would spell it, and short however large it is."""
    if value is None or value == "":
        return "an empty value"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    short = reprlib.Repr()
    short.maxstring = 60
    return short.repr(value)


def closest(word: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    return next(iter(difflib.get_close_matches(word[:100].lower(), list(known), 1, cutoff)), None)


def _printable(key: str) -> str:
    return key if key.isprintable() and 0 < len(key) <= 60 else name_value(key or " ")
