"""`ConfigError`, and helpers that name fields, values and likely typos in error messages."""

import difflib
import re
import reprlib
from collections.abc import Iterable
from typing import NamedTuple

FieldPath = tuple[str | int, ...]

MOST_FAULTS = 500  # of one kind. Aliases can make many more, and each takes time to explain


class ConfigError(ValueError):
    """A deployment that cannot run as written. The message names the field and the fix."""


class Fault(NamedTuple):
    """One thing that is wrong with one field."""

    path: FieldPath
    message: str
    involves: tuple[FieldPath, ...] = ()  # other fields that may be the ones to fix


def name_field(path: FieldPath) -> str:
    """Spell a path as in "node_groups[0].ranks"."""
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
    return short.repr(without_password(value) if isinstance(value, str) else value)


def without_password(text: str) -> str:
    """Hide the password of a URL in `text`, whether it stands before the host or in the query."""
    if "://" not in text:
        return text
    before, _, host = text.rpartition("@")
    if user := re.search(r"://[^:/]*:", before):
        text = f"{before[: user.end()]}***@{host}"
    return re.sub(r"(?<=password=)[^&]*", "***", text)


def closest(word: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    """The known word that is spelt most like `word`, ignoring case. None if none reaches `cutoff`."""
    by_lower = {each.lower(): each for each in known}
    matches = difflib.get_close_matches(word[:100].lower(), by_lower, 1, cutoff)
    return by_lower[matches[0]] if matches else None


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A hint to append to a message, such as " (did you mean seed?)", or "". It is never `word` itself."""
    match = closest(word, (each for each in known if each != word), cutoff)
    return f" (did you mean {match}?)" if match else ""


def _printable(key: str) -> str:
    return without_password(key) if key.isprintable() and 0 < len(key) <= 60 else name_value(key or " ")
