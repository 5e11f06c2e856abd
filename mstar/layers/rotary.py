"""Rotary position embedding (RoPE), in the rotate-half layout: dimension i pairs with i + head_dim / 2."""

import torch
from torch import Tensor


def rotary_frequencies(head_dim: int, theta: float) -> Tensor:
    """RoPE's inverse frequencies, [head_dim / 2], in float32 on the CPU."""
    return 1.0 / theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32, device="cpu") / head_dim)


class Rotation:
    """The cosines and sines for one forward pass, from float32 `angles` of shape [tokens, head_dim / 2]."""

    def __init__(self, angles: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        cos, sin = angles.cos(), angles.sin()
        self.cos = torch.cat([cos, cos], -1).unsqueeze(1).to(device, dtype)
        self.signed_sin = torch.cat([-sin, sin], -1).unsqueeze(1).to(device, dtype)

    def __call__(self, x: Tensor) -> Tensor:
        """Apply RoPE to [tokens, heads, head_dim]."""
        return (x * self.cos).addcmul_(x.roll(x.size(-1) // 2, -1), self.signed_sin)
