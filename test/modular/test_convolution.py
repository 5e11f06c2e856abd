"""What stands in for a 3-D convolution on an old cuDNN, run on the CPU."""

from unittest.mock import Mock

import pytest
import torch

from mstar.layers.convolution import Conv3dByFrames, lacks_conv3d


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "frames"),
    [(3, 1, (0, 1, 1), 3), ((3, 1, 1), (2, 1, 1), 0, 2), (3, 1, 1, 0)],  # padding in time is left to torch
)
def test_frame_by_frame_gives_torchs_result(monkeypatch, kernel, stride, padding, frames):
    convolution, x = torch.nn.Conv3d(4, 6, kernel, stride, padding), torch.randn(1, 4, 5, 8, 8)
    monkeypatch.setattr(torch, "conv2d", conv2d := Mock(wraps=torch.conv2d))
    with Conv3dByFrames():
        result = convolution(x)
    assert conv2d.call_count == frames
    torch.testing.assert_close(result, convolution(x))


def test_torchs_objection_to_a_foreign_cudnn_fails_no_decode(monkeypatch):
    version = Mock(side_effect=[RuntimeError("cuDNN version incompatibility"), 91002])
    monkeypatch.setattr(torch.backends.cudnn, "version", version)
    assert lacks_conv3d(torch.device("cuda"), torch.bfloat16)
