"""Tensors in the arguments and results of steps: small ones inside the message, and large ones by handle."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import safetensors.torch
import torch

from mstar.protocol import values
from mstar.protocol.ranks import Refusal, Report, Stored
from mstar.protocol.values import Handle
from mstar.refusal import status_of_failure
from mstar.storage.objects import Objects, new_name

LARGEST_INLINE_BYTES = 2**16


class TensorCodec:
    def __init__(self, rank: int, objects: Objects, report: Callable[[Report], None]) -> None:
        self._rank = rank
        self._objects = objects
        self._report = report
        self._writer = ThreadPoolExecutor(1, "store")

    def pack(self, value: object) -> bytes:
        """A large tensor is written while the next step runs, and `Stored` reports the end of that."""
        return values.pack(value, self._save)

    def unpack(self, data: bytes) -> Any:
        return values.unpack(data, lambda inline: safetensors.torch.load(inline)["value"], self._read)

    def _save(self, tensor: object) -> bytes | Handle:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(
                f"a step cannot return a {type(tensor).__name__}: use plain values, tensors or files"
            )
        if hasattr(tensor, "full_tensor"):  # importing DTensor would slow down every start
            raise TypeError("a step cannot return a DTensor: call its full_tensor() on every rank")
        if tensor.nbytes <= LARGEST_INLINE_BYTES:
            # A copy, since the result of one of DTensor's collectives is a wrapper with no memory of its own.
            return safetensors.torch.save({"value": tensor.detach().to("cpu", copy=True).contiguous()})
        # A copy on CPU too, since the node may go on to change the tensor. Pinned memory fills faster.
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=not tensor.is_cpu)
        handle = Handle(new_name(self._rank), str(tensor.dtype).removeprefix("torch."), list(tensor.shape))
        self._writer.submit(self._write, handle.name, _bytes_of(copy.copy_(tensor.detach())))
        return handle

    def _write(self, name: str, data: memoryview) -> None:
        refusal = None
        try:
            self._objects.write(name, data)
        except Exception as error:
            message = f"a tensor could not be stored: {getattr(error, 'strerror', None) or error}"
            refusal = Refusal(message, None, status_of_failure(error), "storage_failed")
        self._report(Stored(name, refusal))

    def _read(self, handle: Handle) -> torch.Tensor:
        tensor = torch.empty(handle.shape, dtype=getattr(torch, handle.dtype), device="cpu")
        self._objects.read_into(handle.name, _bytes_of(tensor))
        return tensor


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
