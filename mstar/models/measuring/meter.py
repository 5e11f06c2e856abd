"""`Meter`: counts the bytes and the FLOPs of what runs on the meta device."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from mstar.distributed import torch_private

COPIES = {"to", "_to_copy", "copy_"}
SCALAR_READS = {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"}
PRODUCTS = {"linear", "matmul", "mm", "bmm"}

_result_layouts: dict[tuple[object, ...], Any] = {}


class Meter(torch_private.DispatchMode):
    """Use it in inference mode, where attention reaches it as one op, as a fused kernel would run it.

    A meta tensor has no values, so whatever is read back to the host comes as ones.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live_bytes = self.peak_bytes = self.flops = 0
        self._storages: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        tensors = [each for each in flatten([*args, *kwargs.values()]) if isinstance(each, Tensor)]
        if not any(each.is_meta for each in tensors):
            result = func(*args, **kwargs)
        elif (value := self.read_back(name, args, kwargs)) is not None:
            return value
        else:
            result = _run_quickly(func, args, kwargs, tensors)
        self._follow_storages(tensors, result)
        # cuDNN and oneDNN copy a convolution's input and output, unless their channels lie last already.
        is_copied = name.startswith("conv") and args[0].stride(1) != 1
        workspace = args[0].nbytes + result.nbytes if is_copied else 0
        self.peak_bytes = max(self.peak_bytes, self.live_bytes + workspace)
        if name in PRODUCTS:
            self.flops += 2 * result.numel() * args[0].size(-1)
        elif name == "scaled_dot_product_attention":
            self.flops += 4 * args[0].numel() * args[1].size(-2)
        return result

    def read_back(self, name: str, args: Any, kwargs: Any) -> Any:
        """Return what the host gets from an op that reads the device, or None for any other op."""
        x, options = args[0], [*args[1:], *kwargs.values()]
        if name in SCALAR_READS:
            return True if name != "item" or x.dtype == torch.bool else x.new_ones((), device="cpu").item()
        if name == "copy_":
            return x.fill_(1) if x.is_cpu else None
        devices = (getattr(each, "device", each) for each in options)
        if name in COPIES and x.is_meta and any(str(each) == "cpu" for each in devices):
            dtype = next((each for each in options if isinstance(each, torch.dtype)), x.dtype)
            return torch.ones(x.shape, dtype=dtype)
        return None

    def _follow_storages(self, inputs: list[Tensor], result: Any) -> None:
        given = {id(each.untyped_storage()) for each in inputs if each.is_meta}
        for tensor in flatten([result]):
            if isinstance(tensor, Tensor) and tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in given and id(storage) not in self._storages:
                    self._storages.add(id(storage))
                    self.live_bytes += storage.nbytes()
                    weakref.finalize(storage, self._free, id(storage), storage.nbytes())

    def _free(self, storage: int, size: int) -> None:
        self._storages.remove(storage)
        self.live_bytes -= size


def flatten(arguments: Iterable[Any]) -> Iterator[Any]:
    """Yield the arguments with each list spread out, and its length after it."""
    for each in arguments:
        yield from (*each, len(each)) if isinstance(each, list | tuple) else (each,)


def _run_quickly(func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    """Most meta kernels are slow Python. A new tensor's layout follows from its arguments', so reuse it."""
    if not all(each.is_meta for each in tensors) or torch_private.mutates(func):
        return func(*args, **kwargs)
    key = func, *kwargs, *map(_layout, flatten([*args, *kwargs.values()]))
    if known := _result_layouts.get(key):
        return torch.empty_strided(*known[:2], dtype=known[2], device="meta")
    result = func(*args, **kwargs)
    if isinstance(result, Tensor) and result.is_meta:
        storage = result.untyped_storage()
        if storage.nbytes() == result.nbytes and all(x.untyped_storage() is not storage for x in tensors):
            _result_layouts[key] = _layout(result)
    return result


def _layout(x: object) -> object:
    return (x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else repr(x)
