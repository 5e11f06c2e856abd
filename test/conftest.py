import os

import pytest

# Tests share their cores, and an OpenMP thread that spins keeps the one that it waits for from running.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

collect_ignore = ["guardrail"]  # it has an environment of its own: make test-guardrail


@pytest.fixture(scope="session", autouse=True)
def state_folder(tmp_path_factory):
    """So that no server of a test keeps its jobs in the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def postgres():
    from test.support.programs import Postgres

    with Postgres() as server:
        yield server
