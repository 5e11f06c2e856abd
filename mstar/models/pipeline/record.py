"""The record of a denoiser's calls, from which a pipeline is resumed. It holds plain values and tensors."""

import math
import pkgutil
from collections.abc import Sequence
from typing import Any

import torch
from diffusers.utils.outputs import BaseOutput
from torch import Tensor

from mstar.distributed.torch_private import tree_leaves

# Text encoders round differently on other devices and meshes. Other noise is far outside this.
TOLERANCE = 0.02


def signature_of(inputs: object) -> list[float]:
    """Sum up each tensor among `inputs` as its norm and two sums, with one read of the device."""
    sums: list[Tensor] = []
    for x in (each for each in tree_leaves(inputs) if isinstance(each, Tensor) and not each.is_complex()):
        flat = x.flatten().float()
        three = torch.stack([flat.norm(), flat[::2].sum(), flat[1::2].sum()])
        sums.append(three.to(sums[0].device) if sums else three)
    return torch.cat(sums).tolist() if sums else []


def is_alike(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    return len(ours) == len(theirs) and all(
        # The repr is for a mask of minus infinity, and what sums make of it.
        repr(x) == repr(y) or math.isclose(x, y, rel_tol=TOLERANCE, abs_tol=TOLERANCE * ours[at - at % 3])
        for at, (x, y) in enumerate(zip(ours, theirs, strict=True))
    )


def pack(value: object) -> Any:
    """Return a denoiser's answer as a step may. Raise `TypeError` for one that holds anything else."""
    if isinstance(value, Tensor):
        # Kernels choose by the layout in memory, so that is restored too.
        order = sorted(range(value.ndim), key=value.stride().__getitem__, reverse=True)
        return ["tensor", value.permute(order), order]
    if isinstance(value, BaseOutput):
        kind = f"{type(value).__module__}:{type(value).__name__}"
        return ["output", {name: pack(each) for name, each in value.items()}, kind]
    if type(value) in (tuple, list):
        return [type(value).__name__, list(map(pack, value)), None]  # type: ignore[call-overload]
    if value is None or type(value) in (bool, int, float, str):
        return ["plain", value, None]
    raise TypeError(f"its denoiser answers with a {type(value).__name__}")


def unpack(packed: Any, device: torch.device) -> Any:
    kind, content, detail = packed
    match kind:
        case "tensor":
            return content.to(device, copy=True).permute([detail.index(dim) for dim in range(len(detail))])
        case "output":
            return _output_class(detail)(**{name: unpack(each, device) for name, each in content.items()})
        case "tuple" | "list":
            items = [unpack(each, device) for each in content]
            return tuple(items) if kind == "tuple" else items
    return content


def _output_class(path: str) -> Any:
    """A record may come from a file, so it names nothing but diffusers' outputs."""
    if not (path.startswith("diffusers.") and issubclass(found := pkgutil.resolve_name(path), BaseOutput)):
        raise TypeError(f"{path} is not an output of diffusers")
    return found
