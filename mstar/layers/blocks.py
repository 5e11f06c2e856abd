"""`Blocks`: a model's repeated layers, which may stay in the host's memory and be streamed to the device."""

import weakref
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mstar.layers.weights import Weights

ALIGNMENT = 256  # bytes, as the device's allocator has it
COPY_TIMEOUT_S = 120


class Blocks(nn.ModuleList):
    """Use a block only while a loop over them is at it, and keep all its tensors as parameters.

    Offloaded blocks take turns in two slots on the device: one runs while the next is copied. A thread
    copies them, since pinning the kept weights would give each rank its own copy of them.
    """

    made: ClassVar["weakref.WeakSet[Blocks]"] = weakref.WeakSet()  # for the memory plan

    def __init__(self, weights: Weights, blocks: Iterator[nn.Module]) -> None:
        """`blocks` is a generator, which loads each from `weights` as it is asked for."""
        with weights.for_blocks():
            super().__init__(blocks)
        self._device = torch.device(weights.device) if weights.offloads else None
        self._copier = ThreadPoolExecutor(1, "offload") if weights.offloads else None
        self.made.add(self)

    @property
    def sizes(self) -> list[int]:
        """The bytes of each block."""
        return [sum(_aligned(each.nbytes) for each in block.parameters()) for block in self.children()]

    def __iter__(self) -> Iterator[Any]:
        return self._streamed(self._device) if self._device else super().__iter__()

    def _streamed(self, device: torch.device) -> Iterator[nn.Module]:
        assert self._copier
        copier, blocks = self._copier, list(self.children())
        api = torch.get_device_module(device.type.replace("meta", "cpu"))
        slots = torch.empty(2, max(self.sizes), dtype=torch.uint8, device=device)
        if not hasattr(self, "_stream"):
            self._stream = api.Stream()

        def fetch(index: int) -> Future[list[Tensor]]:
            """Copy a block once the device has done all that it has been given so far."""
            (is_free := api.Event()).record()
            return copier.submit(_copy, blocks[index], slots[index % 2], is_free, api.stream(self._stream))

        coming = fetch(0)
        try:
            for index, block in enumerate(blocks):
                copies = coming.result(COPY_TIMEOUT_S)
                coming = fetch(index + 1) if index + 1 < len(blocks) else coming
                on_host = _swap(block, copies)
                try:
                    yield block
                finally:
                    _swap(block, on_host)
        finally:
            coming.exception(COPY_TIMEOUT_S)  # the slots must outlive a copy that is under way


@torch.inference_mode()
def _copy(block: nn.Module, slot: Tensor, is_free: Any, on_stream: Any) -> list[Tensor]:
    if slot.device.index is not None:  # or this thread would open a context on the first GPU
        torch.get_device_module(slot.device).set_device(slot.device)
    is_free.synchronize()
    copies, offset = [], 0
    with on_stream:
        for each in (table[name] for table, name in _places(block)):
            flat = slot[offset : offset + each.nbytes].view(each.dtype)
            copies.append(flat.as_strided(each.shape, each.stride()).copy_(each))  # it returns when done
            offset += _aligned(each.nbytes)
    return copies


def _swap(block: nn.Module, tensors: list[Tensor]) -> list[Tensor]:
    before = []
    for (table, name), tensor in zip(_places(block), tensors, strict=True):
        before.append(table[name])
        table[name] = tensor
    return before


def _places(block: nn.Module) -> list[tuple[dict[str, Any], str]]:
    tables = (module._parameters for module in block.modules())
    return [(table, name) for table in tables for name in table if table[name] is not None]


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
