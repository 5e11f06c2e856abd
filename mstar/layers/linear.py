"""Linear layers: replicated, column-parallel and row-parallel."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mstar.distributed import CommGroup
from mstar.layers.cpu import product
from mstar.layers.module import Layer, registered
from mstar.layers.weights import Slice, Weights


class Linear(Layer):
    """A replicated or column-parallel linear layer. It needs no collective."""

    weight: Tensor = registered()
    bias: Tensor | None = registered()

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    @classmethod
    def whole(
        cls,
        weights: Weights,
        name: str,
        inputs: int,
        outputs: int,
        *,
        bias: bool,
        dtype: torch.dtype | None = None,
    ) -> "Linear":
        weight = weights.whole(f"{name}.weight", outputs, inputs, dtype=dtype)
        return cls(weight, weights.whole(f"{name}.bias", outputs, dtype=dtype) if bias else None)

    @classmethod
    def columns(
        cls, weights: Weights, inputs: int, parts: Mapping[str, tuple[int, range]], *, bias: bool
    ) -> "Linear":
        """Load several column-parallel projections, fused into one matrix.

        `parts` maps each projection's name to its full output size and the outputs that this rank keeps.
        """
        matrices = [Slice(f"{name}.weight", (size, inputs), (own,)) for name, (size, own) in parts.items()]
        biases = [Slice(f"{name}.bias", (size,), (own,)) for name, (size, own) in parts.items()]
        return cls(weights.load_slices(matrices, matrix=True), weights.load_slices(biases) if bias else None)

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.weight, self.bias)


class RowLinear(Layer):
    """A row-parallel linear layer: each TP rank multiplies its slice of the inputs, then all-reduces."""

    weight: Tensor = registered()
    bias: Tensor | None = registered()
    tp: CommGroup

    def __init__(self, weight: Tensor, bias: Tensor | None, tp: CommGroup) -> None:
        super().__init__()
        self.weight, self.bias, self.tp = weight, bias, tp

    @classmethod
    def load(
        cls, weights: Weights, name: str, inputs: int, outputs: int, own: range, tp: CommGroup, *, bias: bool
    ) -> "RowLinear":
        shard = Slice(f"{name}.weight", (outputs, inputs), (range(outputs), own))
        weight = weights.load_slices([shard], matrix=True)
        return cls(weight, weights.whole(f"{name}.bias", outputs) if bias else None, tp)

    def forward(self, x: Tensor) -> Tensor:
        total, bias = self.tp.all_reduce(product(x, self.weight)), self.bias
        return total if bias is None else total.add_(bias)  # after the all-reduce, so it is added only once
