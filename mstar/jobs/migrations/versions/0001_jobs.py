"""Format 1: the store's own row, and the jobs."""

import uuid

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    store = op.create_table(
        "mstar_store",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("has_folder", sa.Boolean, nullable=False),
        sa.Column("result_bytes", sa.BigInteger, nullable=False),
    )
    op.bulk_insert(store, [{"id": uuid.uuid4().hex[:16], "has_folder": False, "result_bytes": 0}])
    op.create_table(
        "mstar_jobs",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("optional_nodes", sa.Text, nullable=False),
        sa.Column("details", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("fruitless_attempts", sa.Integer, nullable=False),
        sa.Column("owner", sa.Text),
        sa.Column("leased_until", sa.Double),
        sa.Column("has_started", sa.Boolean, nullable=False),
        sa.Column("progress", sa.Integer, nullable=False),
        sa.Column("restarts", sa.Integer, nullable=False),
        sa.Column("finished_at", sa.Double),
        sa.Column("result_bytes", sa.BigInteger, nullable=False),
        sa.Column("failure", sa.Text),
    )
    for name, columns, condition in (
        ("mstar_queue", ["model", "number"], sa.text("finished_at IS NULL")),
        ("mstar_finished", ["finished_at"], sa.text("finished_at IS NOT NULL")),
    ):
        op.create_index(name, "mstar_jobs", columns, sqlite_where=condition, postgresql_where=condition)
