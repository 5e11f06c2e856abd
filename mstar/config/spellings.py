"""The types of the fields. Each takes every spelling that has one meaning, and refuses the rest."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, WithJsonSchema

from mstar.config.errors import FieldPath, closest, name_field, name_value

MAX_RANKS = 4096
MAX_NAMES = 64
MAX_SECONDS = 30 * 86400

NUMBER = r"[-+]?(?:[0-9][0-9_]{0,40}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
BYTES = rf"({NUMBER}) ?(?:([kKmMgGtT])([iI])?[bB]?|[bB])"
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
DASH = "[-\N{EN DASH}]"
SPAN = rf"[0-9]{{1,9}}(?:(?:{DASH}| {DASH} )[0-9]{{1,9}})?"
SPANS = rf"{SPAN}(?:[,\s]+{SPAN})*,?"


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def read_number(value: object) -> int | float | None:
    """The number that a value spells, in quotes or not. True is not 1."""
    if isinstance(value, str) and re.fullmatch(NUMBER, value.strip()):
        digits = value.strip().replace("_", "")
        return int(digits) if digits.lstrip("+-").isdigit() else float(digits)
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    return value if isinstance(value, float) else None


def read_count(value: object, least: int) -> int:
    number = read_number(value)
    if number is None or number % 1 or number < least:
        raise ValueError(f"{name_value(value)} is not a whole number of {least} or more; write one in digits")
    if number >= 2**63:
        raise ValueError(f"{name_value(value)} is too large; keep it below 2**63")
    return int(number)


def read_seconds(value: object) -> float:
    number = read_number(value)
    if number is None:
        raise ValueError(f"{name_value(value)} is not a number of seconds; write it as in 90 or 0.5")
    if not 0 < number <= MAX_SECONDS:
        raise ValueError(f"{name_value(value)} is out of range; use seconds above 0 and up to {MAX_SECONDS}")
    return float(number)


def read_bytes(value: object) -> int:
    """From 80GB, 24 GiB, 512Mi or a number of bytes. pydantic's `ByteSize` refuses Kubernetes' 512Mi."""
    found = re.fullmatch(BYTES, value.strip()) if isinstance(value, str) else None
    number = read_number(found[1] if found else value)
    if number is None:
        raise ValueError(f"{name_value(value)} is not a size; write it as in 80GB, 24GiB or 512MB")
    if found and found[2]:
        number *= (1024 if found[3] else 1000) ** (1 + "kmgt".index(found[2].lower()))
    elif number % 1:
        raise ValueError(f"{name_value(value)} is not a whole number of bytes; give its unit, as in 1.5GB")
    if not 1 <= number < 2**63:
        raise ValueError(f"{name_value(value)} is out of range; use a size from 1 byte to below 2**63")
    return round(number)


def read_device_memory(value: object) -> int | None:
    """auto is None."""
    if value is None or str(value).strip().lower() == "auto":
        return None
    if (size := read_bytes(value)) < 10**6:
        raise ValueError(f"{name_value(value)} is too small for a device; give its unit, as in 80GB")
    return size


def read_switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in BOOLEANS and word not in ("0", "1"):
        raise ValueError(f"{name_value(value)} is neither true nor false")
    return BOOLEANS.get(word, word == "1")


def read_auto_switch(value: object) -> bool | Literal["auto"]:
    try:
        return "auto" if str(value).strip().lower() == "auto" else read_switch(value)
    except ValueError:
        raise ValueError(f"{name_value(value)} is not one of auto, true, false") from None


def read_text(value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip():
        mend = "put it in quotes if it is meant as text" if isinstance(value, int | float) else "give a name"
        raise ValueError(f"{name_value(value)} stands where text belongs; {mend}")
    if re.search(r"[\x00-\x1f]", text.strip()):
        raise ValueError(f"{name_value(text)} holds a control character; put backslashes in single quotes")
    if re.search(r"\$\{\w+", text):
        raise ValueError(
            f"{name_value(text)} names a variable, and none is expanded here; pass it with --set"
        )
    return text.strip()


def read_names(value: object) -> list[str]:
    """From [a, b], a or "a, b"."""
    items = value if isinstance(value, list | tuple) else [value]
    names = [name.strip() for item in items for name in read_text(item).split(",") if name.strip()]
    if not 0 < len(names) <= MAX_NAMES:
        raise ValueError(f"there are {len(names)} names; give from 1 to {MAX_NAMES}")
    for name, times in Counter(names).items():
        if re.search(r"[\s\[\];]", name) or not name.isprintable():
            raise ValueError(f"{name_value(name)} is not one name; write several as [first, second]")
        if times > 1:
            raise ValueError(f"{name} is listed {times} times; list it once")
    return names


def read_ranks(value: object) -> list[int]:
    """From [0, 1, 2, 3], 0-3, "0,1,2,3", [0-1, 2, 3] or one rank. The order is kept."""
    ranks: list[int] = []
    for item in value if isinstance(value, list | tuple | range) else [value]:
        for first, last in _spans(item):
            if first < 0:
                raise ValueError(f"rank {first} is negative; ranks count from 0")
            if last < first:
                raise ValueError(f"{first}-{last} runs backwards; write {last}-{first}, or list the ranks")
            if last >= MAX_RANKS or len(ranks) + last - first >= MAX_RANKS:
                raise ValueError(f"the limit is {MAX_RANKS} ranks, numbered 0 to {MAX_RANKS - 1}")
            ranks.extend(range(first, last + 1))
    if not ranks:
        raise ValueError("the list is empty; give at least one rank, as in [0]")
    return ranks


def _spans(item: object) -> Iterator[tuple[int, int]]:
    number = read_number(item)
    if number is not None and not number % 1:
        yield int(number), int(number)
    elif isinstance(item, str) and re.fullmatch(SPANS, item.strip()):
        for span in re.findall(SPAN, item):
            ends = re.split(DASH, span)
            yield int(ends[0]), int(ends[-1])
    else:
        raise ValueError(
            f"{name_value(item)} is not a rank or a range of ranks, which count from 0; "
            "write [0, 1, 2, 3] or 0-3"
        )


def read_options(value: object) -> dict[str, Any]:
    """A mapping that the model reads. Workers get it as JSON, which must not change it."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{name_value(value)} stands where a mapping belongs; write it as {{key: value}}")
    return {read_text(key): read_json(each, (str(key),)) for key, each in value.items()}


def read_json(value: object, path: FieldPath = ()) -> Any:
    if isinstance(value, Mapping):
        return {str(key): read_json(each, (*path, str(key))) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [read_json(each, (*path, at)) for at, each in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise ValueError(
        f"{name_field(path) or 'it'} is {name_value(value)}; use text, finite numbers, lists and mappings"
    )


class Choice:
    """One of a few words, in any case, or another name for it."""

    def __init__(self, *words: str, also: Mapping[str, str] | None = None, hint: str = "") -> None:
        self.words = words
        self.meanings = {word: word for word in words} | dict(also or {})
        self.hint = hint

    def read(self, value: object) -> str:
        if isinstance(value, str) and (word := self.meanings.get(value.strip().lower())):
            return word
        near = closest(str(value), self.words)
        mend = f"; did you mean {near}?" if near else ""
        raise ValueError(f"{name_value(value)} is not one of {', '.join(self.words)}{self.hint}{mend}")

    def json_schema(self) -> WithJsonSchema:
        return WithJsonSchema({"anyOf": [{"enum": list(self.words)}, _any_case(*self.meanings)]})


def _matching(pattern: str) -> dict[str, Any]:
    return {"type": "string", "pattern": rf"^\s*(?:{pattern})\s*$"}


def _any_case(*words: str) -> dict[str, Any]:
    """JSON Schema's patterns have no flag for it."""
    return _matching("|".join("".join(f"[{c}{c.upper()}]" for c in word) for word in words))


def _one_or_list(*forms: dict[str, Any]) -> WithJsonSchema:
    several = {"type": "array", "minItems": 1, "uniqueItems": True, "items": {"anyOf": list(forms)}}
    return WithJsonSchema({"anyOf": [several, *forms]})


def _number(kind: str, **bounds: int) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [{"type": kind, **bounds}, _matching(NUMBER)]})


Count = Annotated[int, BeforeValidator(lambda value: read_count(value, 0)), _number("integer", minimum=0)]
Size = Annotated[int, BeforeValidator(lambda value: read_count(value, 1)), _number("integer", minimum=1)]
Seconds = Annotated[
    float, BeforeValidator(read_seconds), _number("number", exclusiveMinimum=0, maximum=MAX_SECONDS)
]
Bytes = Annotated[
    int,
    BeforeValidator(read_bytes),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, _matching(f"{BYTES}|{NUMBER}")]}),
]
DeviceMemory = Annotated[
    int | None,
    BeforeValidator(read_device_memory),
    WithJsonSchema(
        {
            "anyOf": [
                {"type": ["number", "null"], "minimum": 10**6},
                _matching(f"{BYTES}|{NUMBER}"),
                _any_case("auto"),
            ]
        }
    ),
]
Switch = Annotated[
    bool,
    BeforeValidator(read_switch),
    WithJsonSchema({"anyOf": [{"type": "boolean"}, {"enum": [0, 1]}, _any_case(*BOOLEANS, "0", "1")]}),
]
AutoSwitch = Annotated[
    bool | Literal["auto"],
    BeforeValidator(read_auto_switch),
    WithJsonSchema(
        {"anyOf": [{"type": "boolean"}, {"enum": ["auto", 0, 1]}, _any_case("auto", *BOOLEANS, "0", "1")]}
    ),
]
Text = Annotated[str, BeforeValidator(read_text), WithJsonSchema({"type": "string", "minLength": 1})]
Names = Annotated[list[str], BeforeValidator(read_names), _one_or_list({"type": "string", "minLength": 1})]
RankList = Annotated[
    list[int],
    BeforeValidator(read_ranks),
    _one_or_list({"type": "integer", "minimum": 0, "maximum": MAX_RANKS - 1}, _matching(SPANS)),
]
Options = Annotated[dict[str, Any], BeforeValidator(read_options)]
Anything = Annotated[Any, BeforeValidator(lambda value: read_json(value))]
