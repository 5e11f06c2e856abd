"""`DataSet`: the folder that a batch fills. Its manifest is the only record of what is finished."""

import contextlib
import itertools
import json
import os
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import filelock

from mstar.batch.rows import Row
from mstar.config import ConfigError
from mstar.files import whole_file

MANIFEST = "manifest.jsonl"
OWN_FOLDER = ".mstar-batch"
OF_THE_JOB = ("settings", "checkpoint", "action", "notice")


class Made(NamedTuple):
    """What a run needs of a line of the manifest."""

    file: str
    row: str  # its digest
    table: str
    after: str | None  # the number of the row before it, "" for the first, and None where it has an id


class DataSet:
    def __init__(self, folder: Path, table: Path) -> None:
        """`table` is the file of rows."""
        self.folder, self.own_folder, self._table = (
            folder,
            folder / OWN_FOLDER,
            os.path.relpath(table, folder),
        )
        self._manifest, self._name_file = folder / MANIFEST, self.own_folder / "name"
        self._replacing = self.own_folder / "replacing"  # the digest and the id of the last row to do so
        self._made = {each["id"]: _brief(each) for each in self._entries()}
        if self._replacing.exists():
            digest, name = json.loads(self._replacing.read_bytes())
            if name in self._made and self._made[name].row != digest:  # its file may be either row's
                self._made[name] = self._made[name]._replace(row="")
        self._under_way, self._own_tables = set[str](), {self._table}
        # It is in its jobs' keys.
        self.name = self._name_file.read_text() if self._name_file.exists() else uuid.uuid4().hex

    @classmethod
    @contextlib.contextmanager
    def open(cls, folder: Path, table: Path) -> Iterator[Self]:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / OWN_FOLDER).mkdir(0o700, exist_ok=True)
        try:
            held = filelock.FileLock(folder / OWN_FOLDER / "lock").acquire(timeout=0)
        except filelock.Timeout:
            raise ConfigError(f"another `mstar batch` is filling {folder}") from None
        with held:
            yield cls(folder, table)

    def pending(self, rows: Sequence[Row], under_way: Collection[tuple[str, str]] = ()) -> list[Row]:
        """Number the rows that have no id, and return those still to be made. A job is a digest and an id."""
        self._number(rows, under_way)
        self._mark_shortened_ids(rows)
        self._under_way = {name for _, name in under_way}
        # A table that has been renamed or moved is known by its finished rows.
        self._own_tables |= {self._made[row.id].table for row in rows if self._has(row)}
        return [row for row in rows if row.fault or not self._has(row)]

    def why_taken(self, row: Row) -> str:
        """Say why its file must not be written. Only an edit of its own row may replace a result."""
        made, target = self._made.get(row.id), self.folder / row.file
        if made and made.table not in self._own_tables and self.replaces(row):
            return f"id: {self.folder / made.file} is the result of a row of {made.table}"
        is_ours = (made and made.file == row.file) or row.id in self._under_way
        return f"its result would replace {target}" if not is_ours and target.exists() else ""

    def replaces(self, row: Row) -> bool:
        return row.id in self._made and (self.folder / self._made[row.id].file).exists()

    @contextlib.contextmanager
    def filling(self, rows: Sequence[Row]) -> Iterator[None]:
        """Around `add`. Afterwards the manifest has one line for each file."""
        with whole_file(self._name_file) as file:
            file.write(self.name.encode())
        for partial in self.folder.glob(".mstar-*.partial"):
            partial.unlink()
        self._rewrite({row.id: row for row in rows if self._has(row)})
        try:
            yield
        finally:
            if self._replacing.exists():
                self._rewrite({})

    def add(self, row: Row, job: dict[str, Any], download: Callable[[Path], object]) -> None:
        """An older result keeps its line until here, so an edit that is stopped and undone costs nothing."""
        if old := self._made.get(row.id):
            with whole_file(self._replacing) as file:
                file.write(json.dumps([row.digest, row.id]).encode())
            self._made[row.id] = old._replace(row="")
        download(self.folder / row.file)
        if old and old.file != row.file:  # it was in another format
            (self.folder / Path(old.file).name).unlink(missing_ok=True)
        entry = {"id": row.id, "file": row.file, **{name: job[name] for name in OF_THE_JOB if name in job}}
        with self._manifest.open("ab") as file:
            file.write(_line_of(entry := entry | self._describe(row)))
            file.flush()
            os.fsync(file.fileno())
        if old:
            self._made[row.id] = _brief(entry)

    def _rewrite(self, relabelled: dict[str, Row]) -> None:
        """Keep the last line of each id. One whose file was being replaced matches no row from then on."""
        last = {entry["id"]: at for at, entry in enumerate(self._entries())}
        with whole_file(self._manifest) as file:
            for at, entry in enumerate(self._entries()):
                if last[name := entry["id"]] == at:
                    entry |= {"row": self._made[name].row} if name in self._made else {}
                    file.write(
                        _line_of(entry | (self._describe(relabelled[name]) if name in relabelled else {}))
                    )
        self._replacing.unlink(missing_ok=True)

    def _mark_shortened_ids(self, rows: Sequence[Row]) -> None:
        """Spreadsheets and pandas turn 0001 into 1, which would be made a second time."""
        ids = {row.id for row in rows}
        gone = {name.lstrip("0"): name for name in self._made.keys() - ids if name.isdecimal()}
        for row in (row for row in rows if row.id in gone and row.id not in self._made):
            if self._made[gone[row.id]].row == row.digest:
                row.fault = "id: it has lost the leading zeros of a finished row's; keep that column as text"

    def _describe(self, row: Row) -> dict[str, Any]:
        return {
            "inputs": {name: os.path.relpath(path, self.folder) for name, path in row.inputs.items()},
            "metadata": row.metadata,
            "table": self._table,
            "row": row.digest,
            "after": row.after,
        }

    def _has(self, row: Row) -> bool:
        return self.replaces(row) and self._made[row.id].row == row.digest

    def _number(self, rows: Sequence[Row], under_way: Iterable[tuple[str, str]]) -> None:
        """A row that is finished or under way keeps its number, wherever it has moved to."""
        named, numbers_of = {row.id for row in rows if not row.is_numbered}, defaultdict(list)
        known = {name: digest for digest, name in under_way if name.isdecimal()}
        known |= {name: made.row for name, made in self._made.items() if made.after is not None}
        for name in sorted(known.keys() - named, reverse=True):
            numbers_of[known[name]].append(name)
        numbered = [row for row in rows if row.is_numbered]
        for row in numbered:
            row.id = numbers_of[row.digest].pop() if numbers_of[row.digest] else ""
        taken, before = {row.id for row in rows} | self._made.keys(), ""
        unused = (name for at in itertools.count(1) if (name := f"{at:05}") not in taken)
        # One that stands just where a finished row of this table has gone is an edit of that.
        ours = ((name, self._made.get(name)) for names in numbers_of.values() for name in names)
        gone = {made.after: name for name, made in ours if made and made.table == self._table}
        for row in numbered:
            row.id, row.after = row.id or gone.pop(before, "") or next(unused), before
            before = row.id

    def _entries(self) -> Iterator[dict[str, Any]]:
        """A last line that a kill has torn is left out."""
        with contextlib.suppress(FileNotFoundError), self._manifest.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    _brief(entry := json.loads(line))
                except (ValueError, LookupError, TypeError):
                    if line.strip() and line.endswith(b"\n"):
                        why = "`mstar batch` did not write this line; remove it, or use another folder"
                        raise ConfigError(f"{self._manifest}:{number}: {why}") from None
                else:
                    yield entry


def _brief(entry: dict[str, Any]) -> Made:
    return Made(*(entry[name] for name in Made._fields))


def _line_of(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry).encode() + b"\n"
