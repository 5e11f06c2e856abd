"""The connection to SQLite or PostgreSQL: transactions, the database's clock, and migrations."""

import contextlib
import importlib.util
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from mstar.config import ConfigError
from mstar.config.errors import without_password
from mstar.jobs.host_lock import HostLock
from mstar.jobs.permissions import make_file
from mstar.jobs.records import DatabaseAway
from mstar.jobs.schema import FORMAT, VERSION_TABLE

TIMEOUT_S = 4  # to connect, or to get the lock
WRITE_LOCK = int.from_bytes(b"mstarjob")  # the key of PostgreSQL's advisory lock
SETTING = "results.database (or MSTAR_DATABASE_URL)"
RESERVE_BYTES = 2**20  # more than SQLite's log grows to
FULL_CODES = ("53100", "SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")
LASTING_CODES = ("42501", "SQLITE_NOTADB", "SQLITE_CORRUPT", "SQLITE_READONLY")
# libpq gives a refused connection no code.
LASTING_WORDS = ("authentication failed", "no password supplied", "does not exist", "no pg_hba.conf entry")


class Database:
    """The connection. Methods block, and raise `DatabaseAway`, or `ConfigError` for an unfit store."""

    def __init__(self, url: str | Path) -> None:
        """A path is SQLite's file."""
        self._url = _parse(url) if isinstance(url, str) else sa.URL.create("sqlite", database=str(url))
        self._is_sqlite = self._url.get_backend_name() == "sqlite"
        self.name = self._url.database if self._is_sqlite else without_password(str(self._url.set(query={})))
        self._reserve = Path(f"{self._url.database}-reserve") if self._is_sqlite else None
        self._host_lock: HostLock | None = None
        options: dict[str, Any] = (
            {"timeout": TIMEOUT_S}
            if self._is_sqlite
            # No prepared statements, which a pooler such as PgBouncer may not pass on.
            else {"connect_timeout": TIMEOUT_S, "tcp_user_timeout": 10_000, "prepare_threshold": None}
        )
        self._engine = sa.create_engine(
            self._url, connect_args=options, pool_pre_ping=True, hide_parameters=True, max_overflow=-1
        )
        # Leases go by the database's clock, since the servers' own may differ.
        self.now: sa.ColumnElement[float] = sa.literal_column(
            "((julianday('now') - 2440587.5) * 86400)"
            if self._is_sqlite
            else "date_part('epoch', clock_timestamp())",
            sa.Double,
        )

    def open(self) -> None:
        """Make the tables, or bring them to this release's format."""
        try:
            self._open()
        except DatabaseAway as error:
            if error.is_lasting:  # a server that went on would pass for ready, and replace a sound one
                raise ConfigError(f"the job database cannot be used: {error}") from None
            raise

    def keep_reserve(self) -> None:
        """Room that SQLite gets when its disk is full, since even deleting a job is a write."""
        if self._reserve and not self._reserve.exists():
            with contextlib.suppress(OSError):
                if shutil.disk_usage(self._reserve.parent).free > 2 * RESERVE_BYTES:
                    make_file(self._reserve)
                    self._reserve.write_bytes(os.urandom(RESERVE_BYTES))  # which no file system compresses

    def _open(self) -> None:
        if self._is_sqlite:
            self._host_lock = HostLock(file := Path(str(self._url.database)))
            self._host_lock.acquire()
            with contextlib.suppress(OSError):  # SQLite reports it
                make_file(file)  # whose mode SQLite gives to its log too
        with self.reading() as connection:
            is_current = self._check_format(connection)
            if self._is_sqlite:
                _use_write_ahead_log(connection)
        if not is_current:
            with self.writing() as connection:
                if not self._check_format(connection):  # another server may have been quicker
                    _migrate(connection)

    @contextlib.contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        if self._host_lock:
            self._host_lock.renew()
        try:
            with self._engine.connect() as connection:
                yield connection
        except sa.exc.DBAPIError as error:
            raise self._explain(error.orig) from None

    @contextlib.contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """One writer at a time, as SQLite has it anyway. A job takes minutes, and a write milliseconds."""
        with self.reading() as connection, connection.begin():
            if self._is_sqlite:
                connection.exec_driver_sql("PRAGMA synchronous = FULL")
                connection.exec_driver_sql("PRAGMA wal_autocheckpoint = 64")
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:  # the second setting takes the lock from a server that freezes with it
                connection.exec_driver_sql(
                    f"SET LOCAL lock_timeout = '{TIMEOUT_S}s';"
                    f"SET LOCAL idle_in_transaction_session_timeout = '{TIMEOUT_S - 1}s';"
                    f"SELECT pg_advisory_xact_lock({WRITE_LOCK})"
                )
            yield connection

    def close(self) -> None:
        self._engine.dispose()

    def _check_format(self, connection: sa.Connection) -> bool:
        """Whether it is this release's. Raises `ConfigError` for a later one."""
        if not sa.inspect(connection).has_table(VERSION_TABLE):
            return False
        found = connection.scalar(
            sa.select(sa.column("version_num", sa.Text)).select_from(sa.table(VERSION_TABLE))
        )
        if found not in (None, *map(str, range(1, FORMAT + 1))):
            raise ConfigError(
                f"the job store in {self.name} has format {found!s:.40}, from a newer release of mstar. "
                f"This one reads up to format {FORMAT}, and has changed nothing. Upgrade mstar."
            )
        return found == str(FORMAT)

    def _explain(self, error: BaseException | None) -> DatabaseAway:
        message = " ".join(str(error).split())
        for secret in filter(None, (self._url.password, *self._url.normalized_query.get("password", ()))):
            message = message.replace(secret, "***")
        code = getattr(error, "sqlstate", None) or getattr(error, "sqlite_errorname", None)
        if code in FULL_CODES and self._reserve:
            self._reserve.unlink(missing_ok=True)
        is_lasting = code in LASTING_CODES or any(words in message for words in LASTING_WORDS)
        return DatabaseAway(f"{self.name}: {message}", is_full=code in FULL_CODES, is_lasting=is_lasting)


def _parse(text: str) -> sa.URL:
    """No error quotes the URL, since the password cannot be told from the rest of a bad one."""
    form = f"{SETTING}: write postgresql://USER:PASSWORD@HOST/NAME, with any @ in the password as %40"
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        raise ConfigError(form) from None
    if url.get_backend_name() == "sqlite" and url.database and url.database != ":memory:":
        return url.set(drivername="sqlite")
    if url.get_backend_name() not in ("postgresql", "postgres") or "@" in f"{url.host}{url.database}":
        raise ConfigError(form)
    if not importlib.util.find_spec("psycopg"):
        raise ConfigError(f"{SETTING}: PostgreSQL needs psycopg: pip install 'mstar[postgres]'")
    return url.set(drivername="postgresql+psycopg")


def _use_write_ahead_log(connection: sa.Connection) -> None:
    """Then no poll waits for a write. SQLite's own timeout does not cover this change."""
    deadline = time.monotonic() + TIMEOUT_S
    while True:
        try:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            return
        except sa.exc.OperationalError as error:
            if (
                getattr(error.orig, "sqlite_errorcode", 0) != sqlite3.SQLITE_BUSY
                or time.monotonic() > deadline
            ):
                raise
            time.sleep(0.01)


def _migrate(connection: sa.Connection) -> None:
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", "mstar.jobs:migrations")
    command.upgrade(settings, "head")
