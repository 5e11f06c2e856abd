"""Alembic runs this, on the connection and in the transaction that `Database.open` gives it."""

from alembic import context

from mstar.jobs.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
