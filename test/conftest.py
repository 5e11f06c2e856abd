import os

import pytest

# Tests share their cores, and an OpenMP thread that spins keeps the one that it waits for from running.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

collect_ignore = ["guardrail"]  # it has an environment of its own: make test-guardrail


@pytest.fixture(scope="session")
def postgres():
    from test.support.programs import Postgres

    with Postgres() as server:
        yield server
