"""`make test-gpu`: real servers on one accelerator. In the ordinary suite the same tests run on the CPU."""

import os

import pytest


@pytest.fixture(scope="session")
def device():
    return os.environ.get("MSTAR_TEST_DEVICE", "cpu")


@pytest.fixture(scope="session")
def flags(device):
    return "--device", device, "--share-devices", "--set", "shared_memory=false", "--set", "dist_timeout_s=60"
