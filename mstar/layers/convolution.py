"""3-D convolutions where torch's own choice of kernel is a poor one."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mstar.layers.cpu import fast_conv3d

# With an older cuDNN, torch leaves a 16-bit 3-D convolution to a kernel that unfolds its whole input.
FIRST_SOUND_CUDNN = 91600


def lacks_conv3d(device: torch.device, dtype: torch.dtype) -> bool:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and dtype != torch.float32 and _cudnn_version() < FIRST_SOUND_CUDNN


def _cudnn_version() -> int:
    with contextlib.suppress(RuntimeError):  # only the first call objects to a cuDNN that is not torch's own
        torch.backends.cudnn.version()
    return torch.backends.cudnn.version() or 0


def best_conv3d(x: Tensor) -> contextlib.AbstractContextManager[object]:
    """A context for the 3-D convolutions of inputs like `x`."""
    return Conv3dByFrames() if lacks_conv3d(x.device, x.dtype) else fast_conv3d(x)


class Conv3dByFrames(TorchFunctionMode):
    """Each output frame is a 2-D convolution of the input frames that it sees, stacked as channels."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv3d and not kwargs:
            x, weight, bias, stride, padding, dilation, groups = args
            if not padding[0] and dilation[0] == 1:
                depth, rest = weight.size(2), (bias, stride[1:], padding[1:], dilation[1:], groups)
                frames = [
                    torch.conv2d(x[:, :, first : first + depth].flatten(1, 2), weight.flatten(1, 2), *rest)
                    for first in range(0, x.size(2) - depth + 1, stride[0])
                ]
                return torch.stack(frames, 2)
        return func(*args, **(kwargs or {}))
