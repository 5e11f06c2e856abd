"""RMSNorm."""

from torch import Tensor

from mstar.layers.cpu import rms_norm
from mstar.layers.module import Layer, registered
from mstar.layers.weights import Weights


class RMSNorm(Layer):
    weight: Tensor = registered()

    def __init__(self, weights: Weights, name: str, size: int, eps: float) -> None:
        super().__init__()
        self.weight = weights.whole(f"{name}.weight", size)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)
