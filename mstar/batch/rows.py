"""`Row`: one request of a data set, with what tells whether it has been edited."""

import contextlib
import functools
import hashlib
import json
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

from mstar.batch.tables import Record, read_records
from mstar.client.bodies import is_media_field
from mstar.config import ConfigError

MOST_ID_BYTES = 200
SWITCHES = ("true", "false")


class Spool:
    """Keeps the rows' contents on disk, so that long prompts take no memory, and the table may be edited."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._lock = file, threading.Lock()

    def put(self, content: dict[str, Any]) -> int:
        at = self._file.seek(0, os.SEEK_END)
        self._file.write(json.dumps(content, default=str).encode() + b"\n")
        return at

    def get(self, at: int) -> dict[str, Any]:
        with self._lock:
            self._file.seek(at)
            return dict(json.loads(self._file.readline()))


@dataclass(slots=True)
class Row:
    line: int
    spool: Spool
    at: int = 0  # where that has its content, if it has a `digest`
    id: str = ""  # empty until the data set numbers it
    digest: str = ""  # of the fields and the inputs' bytes
    fault: str = ""
    suffix: str = ""  # of its file, once the server has checked it
    is_numbered: bool = False  # the file gave it no id
    after: str | None = None  # then the number of the row before it

    @property
    def fields(self) -> dict[str, Any]:
        """With each input as a Path."""
        return self._read("fields") | self.inputs

    @property
    def inputs(self) -> dict[str, Path]:
        return {name: Path(path) for name, path in self._read("inputs").items()}

    @property
    def metadata(self) -> dict[str, Any]:
        """The user's labels, for the manifest alone."""
        return self._read("metadata")

    @property
    def file(self) -> str:
        return f"{self.id}.{self.suffix}"

    def check_inputs(self) -> None:
        """Days may pass between reading a row and sending it."""
        for name, path in self.inputs.items():
            if _digest_of(path) != self._read("digests")[name]:
                raise ValueError(f"{path} has changed since this run began")

    def _read(self, part: str) -> dict[str, Any]:
        return dict(self.spool.get(self.at)[part]) if self.digest else {}


@contextlib.contextmanager
def open_rows(file: Path) -> Iterator[list[Row]]:
    """A bad row has its `fault`. Raises `ConfigError` where the file as a whole cannot be read."""
    with tempfile.TemporaryFile() as scratch:
        spool, digest_of = Spool(scratch), functools.lru_cache(_digest_of)
        rows = [_row_of(each, file.parent, spool, digest_of) for each in read_records(file)]
        if not rows:
            raise ConfigError(f"{file}: it has no rows")
        _mark_repeated_ids(rows)
        yield rows


def _mark_repeated_ids(rows: list[Row]) -> None:
    lines = dict[str, int]()
    for row in rows:
        # Some file systems take A.mp4 and a.mp4 for one file.
        if row.id and (first := lines.setdefault(row.id.casefold(), row.line)) != row.line:
            row.fault = f"id: line {first} has {row.id!r} too"


def _row_of(record: Record, folder: Path, spool: Spool, digest_of: Callable[[Path], str]) -> Row:
    row, fields = Row(record.line, spool, fault=record.fault), record.fields
    if row.fault:
        return row
    try:
        row.id = _checked_id(_whole(fields.pop("id", "")))
        row.is_numbered = not row.id
        metadata = _take_metadata(fields)
        fields |= {f"control_{hint}": path for hint, path in _take_object(fields, "control_videos").items()}
        fields |= {"seed": _whole(fields["seed"])} if "seed" in fields else {}
        inputs = {
            name: folder / os.path.expanduser(value)  # noqa: PTH111 (Path's may raise)
            for name, value in fields.items()
            if is_media_field(name) and isinstance(value, str) and not value.startswith("data:")
        }
        digests = {name: digest_of(path) for name, path in inputs.items()}
        content = {name: _unspelt(name, value) for name, value in fields.items() if name != "priority"}
        row.digest = hashlib.sha256(json.dumps(content | digests, sort_keys=True).encode()).hexdigest()[:32]
        row.at = spool.put({"fields": fields, "inputs": inputs, "digests": digests, "metadata": metadata})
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


def _take_metadata(fields: dict[str, Any]) -> dict[str, Any]:
    columns = [name for name in fields if name.startswith("metadata[") and name.endswith("]")]
    return _take_object(fields, "metadata") | {name[9:-1]: fields.pop(name) for name in columns}


def _whole(value: object) -> object:
    """pandas writes whole numbers so where a column has a blank. Longer ones it has rounded."""
    found = re.fullmatch(r"(-1|0|[1-9]\d{0,14})[.,]0", str(value))
    return int(found[1]) if found else value


def _unspelt(name: str, value: object) -> object:
    """Let 6, 6.0 and "6" be one value, so that saving a table with another program is no edit."""
    if name in ("prompt", "negative_prompt"):
        return value
    if re.fullmatch(r"-?\d+(\.\d+)?", text := str(value).lower()):
        return str(Decimal(text).normalize())
    return text if text in SWITCHES else value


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
