"""Reading JSONL, and CSV as spreadsheets save it."""

import copy
import csv
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mstar.config import ConfigError

DELIMITERS = ",;\t"
USUAL_COLUMNS = re.compile(r"id|prompt|image|video|seed|size|control_\w+")
MOST_TITLE_ROWS = 20
DECIMAL_COMMAS = {"number": r"-?\d+,\d+", "integer": r"-?\d+,0"}  # by a field's type in JSON Schema
NOT_UTF8 = re.compile(r"[\0\udc80-\udcff]")  # a zero of UTF-16, or a byte that did not decode

csv.field_size_limit(2**30)


class Record(NamedTuple):
    line: int
    fields: dict[str, Any]
    fault: str = ""


def read_records(file: Path) -> Iterator[Record]:
    """Raises `ConfigError` where the file as a whole cannot be read."""
    (lines,) = itertools.tee(_lines_of(file), 1)  # a copy of this can look ahead, in a pipe too
    first = next(filter(str.strip, copy.copy(lines)), "")
    is_jsonl = file.suffix.lower() in (".jsonl", ".ndjson", ".json") or first.lstrip().startswith("{")
    return _read_jsonl(lines) if is_jsonl else _read_csv(lines, file)


def _lines_of(file: Path) -> Iterator[str]:
    try:
        with file.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as lines:
            for number, line in enumerate(lines, 1):
                if NOT_UTF8.search(line):
                    raise ConfigError(f'{file}:{number}: it is not UTF-8 text; save it as "CSV UTF-8"')
                yield line
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None


def _read_jsonl(lines: Iterator[str]) -> Iterator[Record]:
    for line, content in enumerate(lines, 1):
        if not content.strip():
            continue
        try:
            fields = json.loads(content)
        except (ValueError, RecursionError) as error:
            yield Record(line, {}, f"it is not JSON: {getattr(error, 'msg', error)}")
            continue
        if isinstance(fields, dict):
            yield Record(line, {name: value for name, value in fields.items() if value is not None})
        else:
            yield Record(line, {}, 'it must be an object, such as {"prompt": "a fox"}')


def _read_csv(lines: Iterator[str], file: Path) -> Iterator[Record]:
    """Empty cells are left out, and the others are text."""
    delimiter, header_line, columns = _find_header(lines, file)
    for name in (name for name in columns if name and columns.count(name) > 1):
        raise ConfigError(f"{file}:{header_line}: the column {name} is there twice")
    for line, cells, fault in _rows(lines, delimiter):
        if line <= header_line or not (fault or any(map(str.strip, cells))):
            continue
        pairs = [(name, cell.strip()) for name, cell in itertools.zip_longest(columns, cells, fillvalue="")]
        del pairs[: not columns[0] and pairs[0][1].isdecimal()]  # pandas' index
        if any(cell and not name for name, cell in pairs):
            fault = f"it has a cell under no column; put text that holds {delimiter!r} in double quotes"
        yield Record(line, {name: cell for name, cell in pairs if cell}, fault)


def with_decimal_points(fields: dict[str, Any], types: Mapping[str, str]) -> dict[str, Any]:
    """Much of the world's spreadsheets write 3,5. In a field for a list, that is two numbers."""
    return {
        name: value.replace(",", ".")
        if name in types and re.fullmatch(DECIMAL_COMMAS[types[name]], str(value))
        else value
        for name, value in fields.items()
    }


def _find_header(lines: Iterator[str], file: Path) -> tuple[str, int, list[str]]:
    """Take the delimiter and the early row that give the most of the usual columns."""
    found = []
    for delimiter in DELIMITERS:
        filled = (row for row in _rows(copy.copy(lines), delimiter) if any(row[1]))
        for line, cells, _ in itertools.islice(filled, MOST_TITLE_ROWS):
            columns = [_column_name(cell) for cell in cells]
            if known := sum(bool(USUAL_COLUMNS.fullmatch(name)) for name in columns):
                # A single column has no delimiter, so a prompt's commas are its own.
                found.append(
                    (
                        (known, "prompt" in columns, -line),
                        delimiter if len(cells) > 1 else "\0",
                        line,
                        columns,
                    )
                )
    if not found:
        raise ConfigError(
            f"{file}: it has no header; its first row must name the columns, such as id and prompt"
        )
    return max(found, key=lambda each: each[0])[1:]


def _column_name(cell: str) -> str:
    """What stands in the brackets of `metadata[NAME]` is the user's own."""
    name, bracket, rest = cell.strip().partition("[")
    return "_".join(name.lower().split()) + bracket + rest


def _rows(lines: Iterator[str], delimiter: str) -> Iterator[tuple[int, list[str], str]]:
    """Yield each row's first line, its cells and any fault."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = reader.line_num + 1
        try:
            yield line, next(reader), ""
        except StopIteration:
            return
        except csv.Error:
            yield line, [], 'its quotes do not pair up; within a quoted cell, write "" for a quote'
