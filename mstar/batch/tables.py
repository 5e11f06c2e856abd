"""Reading JSONL, and CSV as spreadsheets save it."""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mstar.config import ConfigError

DELIMITERS = ",;\t"
USUAL_COLUMNS = re.compile(r"id|prompt|image|video|seed|size|control_\w+")
MOST_TITLE_ROWS = 20

csv.field_size_limit(2**30)


class Record(NamedTuple):
    line: int
    fields: dict[str, Any]
    fault: str = ""


def read_text(file: Path) -> str:
    try:
        data = file.read_bytes()
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ConfigError(f'{file}:{line}: it is not UTF-8 text; save it as "CSV UTF-8"') from None
    if "\0" in text:
        raise ConfigError(f'{file}: it is not UTF-8 text; save it as "CSV UTF-8"')
    return text


def read_jsonl(text: str) -> Iterator[Record]:
    for line, content in enumerate(io.StringIO(text, newline=None), 1):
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


def read_csv(text: str, file: Path) -> Iterator[Record]:
    """Empty cells are left out, and the others are text."""
    delimiter, header_line, columns = _find_header(text, file)
    for name in (name for name in columns if name and columns.count(name) > 1):
        raise ConfigError(f"{file}:{header_line}: the column {name} is there twice")
    for line, cells, fault in _rows(text, delimiter):
        if line <= header_line or not (fault or any(map(str.strip, cells))):
            continue
        pairs = [(name, cell.strip()) for name, cell in itertools.zip_longest(columns, cells, fillvalue="")]
        if any(cell and not name for name, cell in pairs):
            fault = f"it has a cell under no column; put text that holds {delimiter!r} in double quotes"
        yield Record(line, {name: cell for name, cell in pairs if cell}, fault)


def with_decimal_points(fields: dict[str, Any], fractions: Collection[str]) -> dict[str, Any]:
    """Much of the world's spreadsheets write 3,5. In a field for a list, that is two numbers."""
    return {
        name: value.replace(",", ".")
        if name in fractions and re.fullmatch(r"-?\d+,\d+", str(value))
        else value
        for name, value in fields.items()
    }


def _find_header(text: str, file: Path) -> tuple[str, int, list[str]]:
    """Take the delimiter and the early row that give the most of the usual columns."""
    found = []
    for delimiter in DELIMITERS:
        filled = (row for row in _rows(text, delimiter) if any(row[1]))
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


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str], str]]:
    """Yield each row's first line, its cells and any fault."""
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    while True:
        line = reader.line_num + 1
        try:
            yield line, next(reader), ""
        except StopIteration:
            return
        except csv.Error:
            yield line, [], 'its quotes do not pair up; within a quoted cell, write "" for a quote'
