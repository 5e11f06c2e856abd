"""FP8 matrices: E4M3 values with a scale for each row, widened as they are used or multiplied as they are."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from mstar.distributed import torch_private
from mstar.layers.cpu import product
from mstar.layers.fused import fusable

FP8 = torch.float8_e4m3fn
LARGEST = 448.0
ALIGNMENT = 16  # of a product's sides

_IS_ALLOWED = ContextVar("FP8 products", default=False)


@contextlib.contextmanager
def products(*, allowed: bool) -> Iterator[None]:
    """Within it, activations may be rounded to FP8 too, where the device has passed the trial of that."""
    token = _IS_ALLOWED.set(allowed)
    try:
        yield
    finally:
        _IS_ALLOWED.reset(token)


def scales_of(x: Tensor) -> Tensor:
    """Return the scale that brings each row's largest value to FP8's, as [rows, 1]."""
    largest: Tensor = torch.linalg.vector_norm(x, torch.inf, 1, keepdim=True).float()
    return largest.clamp_(min=1e-12).div_(LARGEST)


@fusable()
def to_fp8(x: Tensor, scales: Tensor) -> Tensor:
    return (x / scales).clamp_(-LARGEST, LARGEST).to(FP8)


def widen(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype).mul_(scales.to(dtype))


def multiply(x: Tensor, weight: Tensor, scales: Tensor, input_scale: Tensor | None) -> Tensor:
    is_aligned = not any(side % ALIGNMENT for side in weight.shape)
    if not torch.compiler.is_dynamo_compiling() and _IS_ALLOWED.get() and is_aligned and x.ndim == 2:
        return fp8_product(x, weight, scales, input_scale)
    return product(x, widen(weight, scales, x.dtype))


def _on_fp8_units(x: Tensor, weight: Tensor, scales: Tensor, input_scale: Tensor | None) -> Tensor:
    """With no scale from the checkpoint's calibration, each token gets its own."""
    own = scales_of(x) if input_scale is None else input_scale.expand(len(x), 1).contiguous()
    return torch_private.scaled_product(to_fp8(x, own), weight.t(), own, scales.t(), x.dtype)


@fusable(_on_fp8_units, tolerance=0.1)  # E4M3 has three bits after the point
def fp8_product(x: Tensor, weight: Tensor, scales: Tensor, input_scale: Tensor | None) -> Tensor:
    return product(x, widen(weight, scales, x.dtype))
