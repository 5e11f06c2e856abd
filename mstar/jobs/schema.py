"""The tables. docs/job-format.md describes them, and any change takes a migration."""

import sqlalchemy as sa

FORMAT = 1  # the newest revision in migrations/versions
VERSION_TABLE = "mstar_version"

metadata = sa.MetaData()

store = sa.Table(
    "mstar_store",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("has_folder", sa.Boolean, nullable=False),
    sa.Column("result_bytes", sa.BigInteger, nullable=False),
)

jobs = sa.Table(
    "mstar_jobs",
    metadata,
    sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("optional_nodes", sa.Text, nullable=False),
    sa.Column("details", sa.Text, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("attempt", sa.Integer, nullable=False, default=0),
    sa.Column("fruitless_attempts", sa.Integer, nullable=False, default=0),
    sa.Column("owner", sa.Text),
    sa.Column("leased_until", sa.Double),
    sa.Column("has_started", sa.Boolean, nullable=False, default=False),
    sa.Column("progress", sa.Integer, nullable=False, default=0),
    sa.Column("restarts", sa.Integer, nullable=False, default=0),
    sa.Column("finished_at", sa.Double),
    sa.Column("result_bytes", sa.BigInteger, nullable=False, default=0),
    sa.Column("failure", sa.Text),
)

is_unfinished = jobs.c.finished_at.is_(None)
is_finished = jobs.c.finished_at.is_not(None)

# Partial, so that no query about the queue ever passes over the jobs that are only kept.
sa.Index(
    "mstar_queue", jobs.c.model, jobs.c.number, sqlite_where=is_unfinished, postgresql_where=is_unfinished
)
sa.Index("mstar_finished", jobs.c.finished_at, sqlite_where=is_finished, postgresql_where=is_finished)
