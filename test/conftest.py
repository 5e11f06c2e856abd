import os

import pytest

# Tests share their cores, and an OpenMP thread that spins keeps the one that it waits for from running.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

collect_ignore = ["guardrail"]  # it has an environment of its own: make test-guardrail


@pytest.fixture(scope="session", autouse=True)
def state_folder(tmp_path_factory):
    """So that no test keeps jobs, checkpoints or profiles in the user's own folders."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        run = tmp_path_factory.getbasetemp()
        patch.setenv(
            "MSTAR_CACHE_DIR", str((run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "cache")
        )
        yield


@pytest.fixture(scope="session")
def postgres():
    from test.support.programs import Postgres

    with Postgres() as server:
        yield server
