"""Keeps a SQLite database to one host, since its locks and its shared memory hold only within one kernel.

The volumes that hosts share are the very ones whose file locks cannot be trusted. So the host that uses the
database keeps rewriting a file beside it, and another takes over only once that file has stopped changing.
"""

import contextlib
import functools
import os
import socket
import time
import uuid
from pathlib import Path
from typing import NamedTuple

from mstar.config import ConfigError
from mstar.jobs.permissions import make_file

RENEW_S = 1.0
SILENCE_S = 5.0  # after which its holder counts as gone
RECORD_BYTES = 400  # always, so that a full disk can still take it


class Record(NamedTuple):
    kernel: str
    nonce: str
    host_name: str


@functools.cache
def kernel_id() -> str:
    """The containers of one host share it, though each has a host name of its own."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    return boot_id.read_text().strip() if boot_id.exists() else socket.gethostname()


class HostLock:
    """Any number of servers on one host hold it together. Its methods block, and raise `ConfigError`."""

    def __init__(self, database: Path) -> None:
        self._database = database
        self._path = database.with_name(f"{database.name}-host")
        self._renewed_at = -float("inf")

    def acquire(self) -> None:
        if first := self._foreign_record():
            deadline = time.monotonic() + SILENCE_S
            while time.monotonic() < deadline:
                time.sleep(RENEW_S / 4)
                if (latest := self._foreign_record()) and latest != first:
                    raise self._refusal(latest)
        self._write()

    def renew(self) -> None:
        """Before each use of the database, so that a host that has been frozen finds out first."""
        if time.monotonic() - self._renewed_at > RENEW_S:
            if other := self._foreign_record():
                raise self._refusal(other)
            self._write()

    def _foreign_record(self) -> Record | None:
        # Opened anew each time, since that is when NFS asks its server.
        with contextlib.suppress(OSError, TypeError):  # no file, or an empty one
            record = Record(*self._path.read_text(errors="replace").split(maxsplit=2))
            return record if record.kernel != kernel_id() else None
        return None

    def _write(self) -> None:
        record = " ".join(Record(kernel_id(), uuid.uuid4().hex, socket.gethostname()))
        with contextlib.suppress(OSError):  # SQLite meets the same error, and reports it
            make_file(self._path)
            with self._path.open("r+b") as file:
                file.write(os.fsencode(record).ljust(RECORD_BYTES))
        self._renewed_at = time.monotonic()

    def _refusal(self, other: Record) -> ConfigError:
        return ConfigError(
            f"results.folder: a server on the host {other.host_name.strip()} is using {self._database}, and "
            "a second host would corrupt SQLite. Give each host a results.folder of its own, or share jobs "
            "through PostgreSQL with results.database."
        )
