"""What the trial of an idle device takes for a dead one."""

from unittest import mock

import pytest
import torch

from mstar.worker.device_trial import DeviceTrial


@pytest.fixture
def trial():
    return DeviceTrial(torch.device("cpu"))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: out of memory")])
def test_a_device_that_is_full_passes(trial, error):
    with mock.patch.object(torch.Tensor, "item", side_effect=error) as item:
        trial.run()
    item.assert_called_once()


def test_an_error_of_the_driver_is_raised(trial):
    error = RuntimeError("CUDA error: unspecified launch failure")
    with (
        mock.patch.object(torch.Tensor, "item", side_effect=error),
        pytest.raises(RuntimeError, match="launch"),
    ):
        trial.run()


def test_a_device_that_drops_a_write_fails(trial):
    trial.run()
    with (
        mock.patch.object(torch.Tensor, "fill_", lambda cell, _: cell),
        pytest.raises(RuntimeError, match="gave"),
    ):
        trial.run()
