"""`Row`: one request of a data set, with what tells whether it has been edited."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mstar.batch.tables import Record, read_csv, read_jsonl, read_text
from mstar.client.bodies import is_media_field
from mstar.config import ConfigError

MOST_ID_BYTES = 200


@dataclass(slots=True)
class Row:
    line: int
    id: str  # empty until the data set numbers it
    fields: dict[str, Any]  # with each input as a Path
    digest: str = ""  # of the fields and the inputs' bytes
    fault: str = ""
    suffix: str = ""  # of its file, once the server has checked it
    metadata: dict[str, Any] | None = None  # the user's labels, for the manifest alone
    is_numbered: bool = False  # the file gave it no id
    after: str | None = None  # then the number of the row before it

    @property
    def inputs(self) -> dict[str, Path]:
        return {name: value for name, value in self.fields.items() if isinstance(value, Path)}

    @property
    def file(self) -> str:
        return f"{self.id}.{self.suffix}"


def read_rows(file: Path) -> list[Row]:
    """A bad row has its `fault`. Raises `ConfigError` where the file as a whole cannot be read."""
    text = read_text(file)
    is_jsonl = file.suffix.lower() in (".jsonl", ".ndjson", ".json") or text.lstrip().startswith("{")
    digest_of, lines = functools.cache(_digest_of), dict[str, int]()
    rows = [
        _row_of(each, file.parent, digest_of)
        for each in (read_jsonl(text) if is_jsonl else read_csv(text, file))
    ]
    for row in rows:
        # Some file systems take A.mp4 and a.mp4 for one file.
        if row.id and (first := lines.setdefault(row.id.casefold(), row.line)) != row.line:
            row.fault = f"id: line {first} has {row.id!r} too"
    if not rows:
        raise ConfigError(f"{file}: it has no rows")
    return rows


def _row_of(record: Record, folder: Path, digest_of: Callable[[Path], str]) -> Row:
    fields = dict(record.fields)
    row = Row(record.line, "", fields, fault=record.fault)
    if row.fault:
        return row
    try:
        row.id = _checked_id(fields.pop("id", ""))
        row.is_numbered = not row.id
        row.metadata = _take_metadata(fields)
        _tidy(fields)
        for name in (name for name in fields if is_media_field(name) and isinstance(fields[name], str)):
            if not fields[name].startswith("data:"):
                fields[name] = folder / os.path.expanduser(fields[name])  # noqa: PTH111 (Path's may raise)
        content = {name: value for name, value in fields.items() if name != "priority"}
        row.digest = hashlib.sha256(
            json.dumps(content, sort_keys=True, default=digest_of).encode()
        ).hexdigest()[:32]
    except ValueError as error:
        row.fault = str(error)
    return row


def _checked_id(given: object) -> str:
    if type(given) not in (str, int):
        raise ValueError("id: it must be a string or a whole number")
    name = str(given)
    if name.startswith(".") or "/" in name or "\\" in name or not name.isprintable():
        raise ValueError(
            f"id: {name!r} names a file, so it cannot have a slash, a control character or a dot first"
        )
    if len(name.encode()) > MOST_ID_BYTES:
        raise ValueError(f"id: it is longer than {MOST_ID_BYTES} bytes")
    return name


def _take_metadata(fields: dict[str, Any]) -> dict[str, Any] | None:
    columns = [name for name in fields if name.startswith("metadata[") and name.endswith("]")]
    return _take_object(fields, "metadata") | {name[9:-1]: fields.pop(name) for name in columns} or None


def _tidy(fields: dict[str, Any]) -> None:
    fields |= {f"control_{hint}": path for hint, path in _take_object(fields, "control_videos").items()}
    # pandas writes whole numbers so where a column has a blank. Longer ones it has rounded.
    if whole := re.fullmatch(r"(-1|\d{1,15})\.0", str(fields.get("seed"))):
        fields["seed"] = int(whole[1])


def _take_object(fields: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(value := fields.pop(name, {}), dict):
        raise ValueError(
            f"{name}: it must be an object; a table has columns such as control_depth and metadata[scene]"
        )
    return value


def _digest_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
