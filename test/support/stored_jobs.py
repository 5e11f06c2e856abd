"""A copy of a job store that a release has written."""

import shutil
import sqlite3
from contextlib import closing


def copy_store(fixture, folder, request, statements):
    """Return `results` for it, on the database that `request.param` names, once `statements` have run."""
    folder, url = shutil.copytree(fixture, folder / "results"), None
    if request.param == "sqlite":
        with closing(sqlite3.connect(folder / "mstar-jobs/jobs.sqlite3")) as connection:
            connection.executescript(statements)
    else:
        import psycopg

        dump = (fixture / "postgresql.sql").read_text()
        with psycopg.connect(url := request.getfixturevalue("postgres").new_database()) as connection:
            connection.execute(f"{dump}; SET search_path = public; {statements}")
    return {"folder": str(folder), "database": url}
