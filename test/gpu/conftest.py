"""The stages of `make test-gpu`: each test_NAME.py here is one. Plain pytest runs them too, on the CPU.

What a test gives to pytest's `record_property` goes into the report. A skipped test fails the run.
"""

import os
from pathlib import Path

import pytest

from test.gpu.runner import turn
from test.gpu.runner.stage import SCRATCH_VARIABLE
from test.support import nano_shapes


@pytest.fixture(scope="session")
def device():
    return os.environ.get("MSTAR_TEST_DEVICE", "cpu")


@pytest.fixture(scope="session")
def flags(device):
    settings = ["shared_memory=false", "dist_timeout_s=60"]
    settings += ["device_memory=80GB"] * (device == "cpu")  # so that requests are planned, as on any GPU
    return "--device", device, "--share-devices", *(f"--set={each}" for each in settings)


@pytest.fixture(scope="session")
def nano_shaped(device, tmp_path_factory):
    """Two of Nano's layers and the published VAE, or on the CPU the tiny checkpoint. All stages share it."""
    scratch = os.environ.get(SCRATCH_VARIABLE) or tmp_path_factory.getbasetemp()
    return nano_shapes.checkpoint(Path(scratch) / "nano-shaped", device)


@pytest.fixture(scope="session")
def wait_until_alone(device):
    """A function after which this stage has the GPU to itself. On the CPU no figure is worth an idle core."""
    return (lambda: None) if device == "cpu" else turn.wait_until_alone


@pytest.fixture
def record_property(record_property):
    """numpy's numbers cannot pass between the suite's workers."""
    return lambda name, value: record_property(name, value.item() if hasattr(value, "item") else value)
