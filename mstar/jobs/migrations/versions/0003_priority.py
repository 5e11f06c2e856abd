"""Format 3: a job's priority. It only adds a column with a default, as format 2 did."""

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.add_column("mstar_jobs", sa.Column("priority", sa.Integer, nullable=False, server_default="0"))
    op.drop_index("mstar_unclaimed", "mstar_jobs")
    columns = ["model", "identity", "optional_nodes", "priority", "number"]
    where = sa.text("finished_at IS NULL AND owner IS NULL")
    op.create_index("mstar_unclaimed", "mstar_jobs", columns, sqlite_where=where, postgresql_where=where)
