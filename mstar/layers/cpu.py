"""All tuning for CPUs: which BLAS multiplies, how matrices are laid out, and which kernels a VAE runs.

Each choice applies to float32 on the CPU only, and changes results by no more than rounding.
"""

import contextlib
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# For these token counts, typical of decoding, numpy's BLAS beats torch's on one thread.
FEW_TOKENS = frozenset([1, *range(4, 33)])
MANY_TOKENS = 64
DECODED_AT_ONCE = frozenset(range(1, 17))


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on any device, through numpy where that is faster."""
    if is_bound_by_overhead(x, FEW_TOKENS):
        result = torch.from_numpy(x.numpy() @ weight.numpy().T)
        return result if bias is None else result.add_(bias)
    if _is_large_product(x, weight):
        result = x.new_empty(len(x), len(weight))
        with np.errstate(all="ignore"):  # as torch does
            np.matmul(x.numpy(), weight.numpy().T, out=result.numpy())
        return result if bias is None else result.add_(bias)
    return F.linear(x, weight, bias)


def _is_large_product(x: Tensor, weight: Tensor) -> bool:
    """On one thread. On AMD's cores, torch's BLAS then reaches about three quarters of numpy's rate."""
    return (
        x.is_cpu  # first, so that an accelerator's products pay for no more
        and not torch.compiler.is_compiling()
        and _is_plain_matrix(x)
        and len(x) >= MANY_TOKENS
        and _is_plain_matrix(weight)
        and torch.get_num_threads() == 1
        and not torch.is_autocast_enabled("cpu")
    )


def _is_plain_matrix(x: Tensor) -> bool:
    is_plain = type(x) in (Tensor, nn.Parameter)  # numpy cannot read a subclass such as DTensor
    return x.is_cpu and is_plain and x.dtype == torch.float32 and x.ndim == 2 and not x.requires_grad


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`torch.rms_norm` on any device, through numpy where that is faster."""
    if x.ndim > 1 and is_bound_by_overhead(x) and weight.dtype == x.dtype and not weight.requires_grad:
        values = x.numpy()
        mean_square = np.add.reduce(values * values, -1, keepdims=True) / values.shape[-1]
        return torch.from_numpy(values / np.sqrt(mean_square + eps) * weight.numpy())
    return torch.rms_norm(x, weight.shape, weight, eps)


def is_bound_by_overhead(x: Tensor, token_counts: frozenset[int] = DECODED_AT_ONCE) -> bool:
    """Whether `x` is a few tokens on one CPU thread, where calling a torch op costs more than its work."""
    return (
        x.is_cpu
        and not torch.compiler.is_dynamo_compiling()  # a compiler picks its own kernels
        and x.size(0) in token_counts
        and x.dtype == torch.float32
        and not x.requires_grad
        and torch.get_num_threads() == 1
    )


def prefers_column_major(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether BLAS reads an [outputs, inputs] weight faster when it is stored transposed."""
    return device.type == "cpu" and dtype == torch.float32


def fast_conv3d(x: Tensor) -> contextlib.AbstractContextManager[object]:
    """A context with faster kernels for 3-D convolutions and channel norms of inputs like `x`."""
    is_eager = not torch.compiler.is_dynamo_compiling()  # a compiler picks its own kernels
    if is_eager and x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return _FastConv3d()
    return contextlib.nullcontext()


class _FastConv3d(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv3d and not kwargs:
            # torch's heuristic ignores the input's width, so it picks a slow kernel for short, wide inputs.
            x, weight, bias, stride, padding, dilation, groups = args
            return torch.mkldnn_convolution(x, weight, bias, padding, stride, dilation, groups)
        if func is F.normalize and (kwargs["p"], kwargs["dim"], kwargs["out"]) == (2, 1, None):
            # torch's norm is vectorised only along the last dimension, and its sum along any.
            return args[0] / args[0].square().sum(1, keepdim=True).sqrt().clamp_min(kwargs["eps"])
        return func(*args, **(kwargs or {}))
