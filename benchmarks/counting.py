"""Counting what a GPU would do, on the meta device: FLOPs, bytes, kernels and waits of the host."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from mstar.layers import fused
from mstar.layers.attention_kernel import Video
from mstar.models.measuring.meter import Meter, flatten

# CUDA has one kernel for each of these, though torch could also build them from others.
ATOMS = ("scaled_dot_product_attention", "rms_norm", "layer_norm", "_upsample_nearest_exact2d")
ALLOCATIONS = ("empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided")
PRODUCTS = ("mm", "bmm", "addmm", "addmm_")
# What each Triton kernel returns.
TRITON = {
    "swiglu": lambda x: x.new_empty(len(x), x.size(1) // 2),
    "norm_and_rotate": lambda x: x,
    "scale_and_turn": lambda x: x,
    "layer_norm": torch.empty_like,
}


class Count(Meter):
    """`work` has FLOPs of attention, products and convolutions, and bytes of all other kernels."""

    current: "Count"

    def __init__(self) -> None:
        super().__init__()
        self.work, self.by_kernel = Counter[str](), Counter[str]()
        Count.current = self

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        inputs = _tensors([*args, *kwargs.values()])
        if any(each.is_meta for each in inputs) and (value := self.read_back(name, args, kwargs)) is not None:
            self.work["syncs"] += 1
            return value
        if name not in ATOMS:
            with self:
                if (composed := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return composed
        result = func(*args, **kwargs)
        outputs = [each for each in _tensors([result]) if each.is_meta and each.numel()]
        if func.is_view or name in (*ALLOCATIONS, "_unsafe_view") or not outputs:
            return result
        self.work["kernels"] += 1
        if "attention" in name:
            self.work["attention"] += 4 * args[0].numel() * args[1].size(-2)
            laid_out = outputs[0].new_empty(outputs[0].transpose(1, 2).shape).transpose(1, 2)  # as on CUDA
            return laid_out if isinstance(result, Tensor) else (laid_out, *result[1:])
        if name in PRODUCTS:
            self.work["products"] += 2 * result.numel() * args[-1].size(-2)
            self.move(name, inputs[:-2])  # what is added to it
        elif name == "convolution":
            self.work["convolutions"] += 2 * result.numel() * args[1][0].numel()
        else:
            is_copied_first = name.endswith("_norm") and not args[0].is_contiguous()
            read = [each for each in inputs if each is not kwargs.get("out")][name in ("copy_", "fill_") :]
            self.move(name, [*read, *outputs, *[args[0]] * 2 * is_copied_first])
        return result

    def move(self, kernel: str, tensors: list[Tensor], kind: str = "bytes") -> None:
        for each in tensors:
            sides = (side for side, stride in zip(each.shape, each.stride(), strict=True) if stride)
            size = each.element_size() * torch.Size(sides).numel()
            self.work[kind] += size
            self.by_kernel[kernel] += size


@contextlib.contextmanager
def as_on_cuda() -> Iterator[None]:
    """Take the paths that a warm-up turns on there. A Triton kernel reads and writes each tensor once."""

    def counted(name: str) -> fused.Function:
        def run(x: Tensor, *args: Any) -> Tensor:
            tables = [each for arg in args for each in getattr(arg, "__dict__", {}).values()]
            result = TRITON[name](x)
            Count.current.work["kernels"] += 1
            Count.current.move(name, _tensors([x, *args, *tables, result]), "fused bytes")
            return result

        return run

    paths = {name: counted(name) for name in TRITON} | {"add_product": fused.PATHS["add_product"].faster}
    with mock.patch.dict(fused.ACTIVE, paths), mock.patch.object(Video, "splits_off_prompt", True):
        yield


def _tensors(values: list[Any]) -> list[Tensor]:
    return [each for each in flatten(values) if isinstance(each, Tensor)]
