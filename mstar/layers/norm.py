"""Root-mean-square normalisation."""

import torch.nn.functional as F
from torch import Tensor

from mstar.layers.weights import Weights


class RMSNorm:
    def __init__(self, weights: Weights, name: str, size: int, eps: float) -> None:
        self.weight = weights.whole(f"{name}.weight", size)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)
