"""All tuning for CPUs: which BLAS multiplies, how matrices are laid out, and which convolution runs.

Each choice applies to float32 on the CPU only, and changes results by no more than rounding.
"""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# For these token counts, typical of decoding, numpy's BLAS beats torch's on one thread.
FEW_TOKENS = frozenset([1, *range(4, 33)])


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on any device, through numpy where that is faster."""
    if (
        x.is_cpu
        and not torch.compiler.is_dynamo_compiling()  # a compiler picks its own kernels
        and x.size(0) in FEW_TOKENS
        and x.dtype == torch.float32
        and torch.get_num_threads() == 1
    ):
        result = torch.from_numpy(x.numpy() @ weight.numpy().T)
        return result if bias is None else result.add_(bias)
    return F.linear(x, weight, bias)


def prefers_column_major(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether BLAS reads an [outputs, inputs] weight faster when it is stored transposed."""
    return device.type == "cpu" and dtype == torch.float32


def fast_conv3d(x: Tensor) -> contextlib.AbstractContextManager[object]:
    """A context that sends 3-D convolutions to oneDNN, if it is faster for inputs like `x`."""
    if x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return _OneDnnConv3d()
    return contextlib.nullcontext()


class _OneDnnConv3d(TorchFunctionMode):
    """torch's heuristic ignores the input's width, so it picks a slow kernel for short, wide inputs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv3d and not kwargs:
            x, weight, bias, stride, padding, dilation, groups = args
            return torch.mkldnn_convolution(x, weight, bias, padding, stride, dilation, groups)
        return func(*args, **(kwargs or {}))
