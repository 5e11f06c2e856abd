"""Linear layers, whole or cut across a TP group."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mstar.distributed import CommGroup
from mstar.layers.weights import Weights

# For these numbers of tokens, as in decode steps, one thread of numpy's BLAS beats one of torch's.
FEW_TOKENS = frozenset([1, *range(4, 33)])


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`."""
    if x.size(0) in FEW_TOKENS and x.is_cpu and x.dtype == torch.float32 and torch.get_num_threads() == 1:
        result = torch.from_numpy(x.numpy() @ weight.numpy().T)
        return result if bias is None else result.add_(bias)
    return F.linear(x, weight, bias)


@dataclass(frozen=True)
class Linear:
    """Whole, or column-sharded: it gives some of the outputs and needs no collective."""

    weight: Tensor
    bias: Tensor | None = None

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
        """Fuse several projections into one product. `parts` gives each one's outputs and those kept here."""
        kept = [len(own) for _, own in parts.values()]
        fused = cls(weights.empty_matrix(sum(kept), inputs), weights.empty(sum(kept)) if bias else None)
        for place, (name, (outputs, own)) in enumerate(parts.items()):
            weights.read_into(fused.weight.split(kept)[place], f"{name}.weight", (outputs, inputs), own)
            if fused.bias is not None:
                weights.read_into(fused.bias.split(kept)[place], f"{name}.bias", (outputs,), own)
        return fused

    def __call__(self, x: Tensor) -> Tensor:
        return product(x, self.weight, self.bias)


@dataclass(frozen=True)
class RowLinear:
    """Row-sharded: it takes some of the inputs, and the group sums the products."""

    weight: Tensor
    bias: Tensor | None
    tp: CommGroup

    @classmethod
    def load(
        cls, weights: Weights, name: str, inputs: int, outputs: int, own: range, tp: CommGroup, *, bias: bool
    ) -> "RowLinear":
        weight = weights.empty_matrix(outputs, len(own))
        weights.read_into(weight, f"{name}.weight", (outputs, inputs), range(outputs), own)
        return cls(weight, weights.whole(f"{name}.bias", outputs) if bias else None, tp)

    def __call__(self, x: Tensor) -> Tensor:
        total = self.tp.all_reduce(product(x, self.weight))
        return total if self.bias is None else total.add_(self.bias)  # after the sum, so that it counts once
