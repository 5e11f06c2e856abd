import gc
import importlib
import os
import sys

import pytest

# Tests share their cores, and an OpenMP thread that spins keeps the one that it waits for from running.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# As a server sets it for its ranks. Those that tests fork have imported numpy before that.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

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


def pytest_collection_finish():
    """Only where tests start servers. The stages of a GPU start theirs as a user does."""
    gc.freeze()  # torch and diffusers leave millions of objects, which each full collection would visit
    if (server := sys.modules.get("test.support.server")) and "MSTAR_TEST_DEVICE" not in os.environ:
        server.Server.forked = importlib.import_module("test.support.forked")


@pytest.fixture(scope="session")
def postgres():
    from test.support.programs import Postgres

    with Postgres() as server:
        yield server
