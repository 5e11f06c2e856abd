"""Format 2: the weights that a job needs, when its result was fetched, and its idempotency key.

It only adds columns, each with a default, so servers of format 1 go on until a rolling update replaces them.
"""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    for column in (
        sa.Column("identity", sa.Text, nullable=False, server_default=""),
        sa.Column("fetched_at", sa.Double),
        sa.Column("idempotency_key", sa.Text),
        sa.Column("request_digest", sa.Text),
    ):
        op.add_column("mstar_jobs", column)
    op.drop_index("mstar_queue", "mstar_jobs")
    for name, columns, condition in (
        (
            "mstar_unclaimed",
            ["model", "identity", "optional_nodes", "number"],
            "finished_at IS NULL AND owner IS NULL",
        ),
        ("mstar_claimed", ["model"], "owner IS NOT NULL"),
        ("mstar_fetched", ["fetched_at"], "fetched_at IS NOT NULL"),
    ):
        where = sa.text(condition)
        op.create_index(name, "mstar_jobs", columns, sqlite_where=where, postgresql_where=where)
    op.create_index("mstar_keys", "mstar_jobs", ["idempotency_key"], unique=True)
