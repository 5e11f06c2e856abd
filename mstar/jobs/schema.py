"""The tables. This package's README describes them, and any change takes a migration."""

import sqlalchemy as sa

FORMAT = 3  # the newest revision in migrations/versions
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
    sa.Column("identity", sa.Text, nullable=False, server_default=""),
    sa.Column("fetched_at", sa.Double),
    sa.Column("idempotency_key", sa.Text),
    sa.Column("request_digest", sa.Text),
    sa.Column("priority", sa.Integer, nullable=False, server_default="0"),
)

is_unfinished = jobs.c.finished_at.is_(None)
is_finished = jobs.c.finished_at.is_not(None)
is_claimed = jobs.c.owner.is_not(None)
is_unclaimed = is_unfinished & jobs.c.owner.is_(None)
is_fetched = jobs.c.fetched_at.is_not(None)
TURN = jobs.c.priority, jobs.c.number  # the order in which jobs are claimed

sa.Index("mstar_keys", jobs.c.idempotency_key, unique=True)
# Partial, so that no query about the queue ever passes over the jobs that are only kept.
for name, columns, condition in (
    ("mstar_unclaimed", (jobs.c.model, jobs.c.identity, jobs.c.optional_nodes, *TURN), is_unclaimed),
    ("mstar_claimed", (jobs.c.model,), is_claimed),
    ("mstar_finished", (jobs.c.finished_at,), is_finished),
    ("mstar_fetched", (jobs.c.fetched_at,), is_fetched),
):
    sa.Index(name, *columns, sqlite_where=condition, postgresql_where=condition)
