"""The stages of `make test-gpu`: each test_NAME.py here is one. Plain pytest runs them too, on the CPU.

What a test gives to pytest's `record_property` goes into the report. A skipped test fails the run.
"""

import os
from pathlib import Path

import pytest

from test.gpu.runner.stage import ALONE_VARIABLE, SCRATCH_VARIABLE
from test.support import nano_shapes
from test.support.server import wait_until


@pytest.fixture(scope="session")
def device():
    return os.environ.get("MSTAR_TEST_DEVICE", "cpu")


@pytest.fixture(scope="session")
def flags(device):
    return "--device", device, "--share-devices", "--set", "shared_memory=false", "--set", "dist_timeout_s=60"


@pytest.fixture(scope="session")
def nano_shaped(device, tmp_path_factory):
    """Two of Nano's layers and the published VAE, or on the CPU the tiny checkpoint. All stages share it."""
    scratch = os.environ.get(SCRATCH_VARIABLE) or tmp_path_factory.getbasetemp()
    return nano_shapes.checkpoint(Path(scratch) / "nano-shaped", device)


@pytest.fixture(scope="session")
def wait_until_alone():
    """For the stage `speed`: returns once every other stage has ended."""

    def wait():
        if sign := os.environ.get(ALONE_VARIABLE):
            wait_until(Path(sign).exists, "the other stages to end", 450)

    return wait
