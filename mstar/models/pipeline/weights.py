"""`adapters` and `quantization` for a pipeline that diffusers has loaded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mstar.config.schema import Adapter
from mstar.layers import fp8
from mstar.layers.lora import Lora
from mstar.models.pipeline.interface import Interface


def add_adapters(pipe: Any, interface: Interface, adapters: Sequence[Adapter]) -> None:
    parts = list(interface.components)
    for part in parts if adapters else ():
        weights = dict(getattr(pipe, part).named_parameters())
        loras = [Lora(each, part, weights, parts, list(interface.denoisers)) for each in adapters]
        for key, weight in weights.items():
            if any(key in each for each in loras):
                values = weight.to(torch.float32, copy=True)
                for each in loras:
                    each.add_to(values, key, weight.shape)
                weight.data = values.to(weight.dtype)


class WidenedLinear(nn.Linear):
    """Its `weight` is made from FP8 whenever it is read, so the model's own code need not know."""

    packed: Tensor  # as bytes, which no change of the model's dtype touches
    scales: Tensor

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return fp8.widen(self.packed.view(fp8.FP8), self.scales, self.scales.dtype)


def store_in_fp8(denoiser: nn.Module) -> None:
    """Only the matrices of its repeated blocks, and not their modulation, which is sensitive."""
    blocks = [each for each in denoiser.children() if isinstance(each, nn.ModuleList)]
    for name, layer in (each for part in blocks for each in part.named_modules()):
        if type(layer) is nn.Linear and not any(word in name for word in ("norm", "mod", "emb")):
            weight = layer.weight.data
            # In float16 the scale of a row of zeros would round to 0.
            scales = fp8.scales_of(weight).to(weight.dtype).clamp_(min=torch.finfo(weight.dtype).tiny / 2**7)
            del layer.weight
            layer.__class__ = WidenedLinear
            layer.register_buffer("packed", fp8.to_fp8(weight, scales.float()).view(torch.uint8))
            layer.register_buffer("scales", scales)
