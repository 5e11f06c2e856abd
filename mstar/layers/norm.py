"""Norms, of whole rows and of rows that TP has cut. Those of queries and keys apply RoPE in the same pass."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mstar.distributed import CommGroup
from mstar.layers.cpu import rms_norm
from mstar.layers.fused import fusable
from mstar.layers.module import Layer, registered
from mstar.layers.rotary import Rotation
from mstar.layers.weights import Slice, Weights


class RMSNorm(Layer):
    weight: Tensor = registered()

    def __init__(self, weights: Weights, name: str, size: int, eps: float) -> None:
        super().__init__()
        self.weight = weights.whole(f"{name}.weight", size)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)

    def rotated(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Norm each head of [tokens, heads, head_dim], and apply RoPE. It may overwrite `x`."""
        return norm_and_rotate(x, self.weight, self.eps, rotation)


@fusable()
def norm_and_rotate(x: Tensor, weight: Tensor, eps: float, rotation: Rotation) -> Tensor:
    return rotation(rms_norm(x, weight, eps))


class ShardedRMSNorm(Layer):
    """Each TP rank has the features `own` of `size`. An all-reduce adds up each token's squares."""

    weight: Tensor = registered()

    def __init__(self, weights: Weights, name: str, size: int, own: range, eps: float, tp: CommGroup) -> None:
        super().__init__()
        self.weight = weights.load_slices([Slice(f"{name}.weight", (size,), (own,))])
        self.size, self.eps, self.tp = size, eps, tp

    def forward(self, x: Tensor, phases: Tensor | None = None) -> Tensor:
        """Norm [tokens, heads, head_dim] across its heads, in place.

        `phases` are RoPE's for neighbouring pairs of features, as complex [tokens, 1, head_dim / 2].
        """
        squares = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=torch.float32).square_()
        scales = self.tp.all_reduce(squares).div_(self.size).add_(self.eps).rsqrt_()
        return scale_and_turn(x, scales, self.weight, phases)


@fusable()
def scale_and_turn(x: Tensor, scales: Tensor, weight: Tensor, phases: Tensor | None) -> Tensor:
    normed = (x * scales).mul_(weight.view(x.shape[1:]))
    if phases is not None:
        torch.view_as_complex(normed.unflatten(-1, (-1, 2))).mul_(phases)
    return x.copy_(normed)


@fusable()
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """It is computed in float32, which `weight` and `bias` are in."""
    return F.layer_norm(x.float(), weight.shape, weight, bias, eps).to(x.dtype)
