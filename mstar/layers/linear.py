"""Linear layers: replicated, column-parallel and row-parallel."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mstar.distributed import CommGroup
from mstar.layers import fp8
from mstar.layers.cpu import product
from mstar.layers.fused import fusable
from mstar.layers.module import Layer, registered
from mstar.layers.weights import Matrix, Slice, Weights


class Product(Layer):
    """What the linear layers have in common. The weight may be FP8."""

    weight: Tensor = registered()
    bias: Tensor | None = registered()

    def __init__(self, weight: Tensor | Matrix, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight, self.scales, self.input_scale = weight if isinstance(weight, Matrix) else Matrix(weight)
        self.bias = bias

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.scales is None:
            return product(x, self.weight, bias)
        result = fp8.multiply(x, self.weight, self.scales, self.input_scale)
        return result if bias is None else result.add_(bias)


class Linear(Product):
    """A replicated or column-parallel linear layer. It needs no collective."""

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
        return cls(weights.load_matrix(matrices), weights.load_slices(biases) if bias else None)

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, self.bias)


class RowLinear(Product):
    """A row-parallel linear layer: each TP rank multiplies its slice of the inputs, then all-reduces."""

    def __init__(self, weight: Tensor | Matrix, bias: Tensor | None, tp: CommGroup) -> None:
        super().__init__(weight, bias)
        self.tp = tp

    @classmethod
    def load(
        cls, weights: Weights, name: str, inputs: int, outputs: int, own: range, tp: CommGroup, *, bias: bool
    ) -> "RowLinear":
        shard = Slice(f"{name}.weight", (outputs, inputs), (range(outputs), own))
        weight = weights.load_matrix([shard])
        return cls(weight, weights.whole(f"{name}.bias", outputs) if bias else None, tp)

    def forward(self, x: Tensor) -> Tensor:
        total, bias = self.tp.all_reduce(self.multiply(x)), self.bias
        return total if bias is None else total.add_(bias)  # after the all-reduce, so it is added only once

    def added_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """Return `residual + self(x)`. It may overwrite `residual`."""
        if self.tp.world_size == 1 and self.bias is None and self.scales is None:
            return add_product(residual, x, self.weight)
        return self(x).add_(residual)


@fusable(lambda residual, x, weight: residual.addmm_(x, weight.t()))
def add_product(residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return product(x, weight).add_(residual)
