"""Rotary position embedding (RoPE), in the rotate-half layout: dimension i pairs with i + head_dim / 2."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mstar.layers.cpu import is_bound_by_overhead


def rotary_frequencies(head_dim: int, theta: float) -> Tensor:
    """RoPE's inverse frequencies, [head_dim / 2], in float32 on the CPU."""
    return 1.0 / theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32, device="cpu") / head_dim)


def interleave(passes: Sequence[Tensor]) -> Tensor:
    """Join the rows of several passes token by token, so that SP cuts their batch where it cuts one pass."""
    return passes[0] if len(passes) == 1 else torch.stack(list(passes), 1).flatten(0, 1)


class Rotation:
    """The cosines and sines for one forward pass, from float32 `angles` of shape [tokens, head_dim / 2]."""

    def __init__(self, angles: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        cos, sin = angles.cos(), angles.sin()
        self.cos = torch.cat([cos, cos], -1).unsqueeze(1).to(device, dtype)
        self.signed_sin = torch.cat([-sin, sin], -1).unsqueeze(1).to(device, dtype)
        self._matrices = None
        if is_bound_by_overhead(self.cos):  # then one product is quicker than three elementwise ops
            swap = self.signed_sin[:, 0].diag_embed().roll(angles.size(-1), 1)
            self._matrices = self.cos[:, 0].diag_embed() + swap

    @classmethod
    def of_tables(cls, cos: Tensor, signed_sin: Tensor) -> "Rotation":
        """From the attributes of another, since a compiled block takes only tensors."""
        rotation = cls.__new__(cls)
        rotation.cos, rotation.signed_sin, rotation._matrices = cos, signed_sin, None
        return rotation

    @classmethod
    def interleaved(cls, rotations: Sequence["Rotation"]) -> "Rotation":
        """For several passes that run as one batch."""
        if len(rotations) == 1:
            return rotations[0]
        return cls.of_tables(
            interleave([x.cos for x in rotations]), interleave([x.signed_sin for x in rotations])
        )

    def __call__(self, x: Tensor) -> Tensor:
        """Apply RoPE to [tokens, heads, head_dim]."""
        if self._matrices is not None and x.shape[:-2] == self.cos.shape[:1] and x.dtype == self.cos.dtype:
            return torch.bmm(x, self._matrices)
        return (x * self.cos).addcmul_(x.roll(x.size(-1) // 2, -1), self.signed_sin)
