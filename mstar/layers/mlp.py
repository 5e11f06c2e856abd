"""The tensor-parallel MLP: a column-parallel projection up, and a row-parallel one down."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from mstar.distributed import CommGroup
from mstar.layers.fused import fusable
from mstar.layers.linear import Linear, RowLinear
from mstar.layers.module import Layer, registered
from mstar.layers.weights import Weights
from mstar.mesh import share


class MLP(Layer):
    """SwiGLU, or squared ReLU without a gate."""

    up: Linear = registered()
    down: RowLinear = registered()

    def __init__(
        self,
        weights: Weights,
        name: str,
        hidden: int,
        intermediate: int,
        tp: CommGroup,
        *,
        activation: Literal["silu", "relu2"] = "silu",
        bias: bool = False,
    ) -> None:
        super().__init__()
        own = share(range(intermediate), tp.world_size, tp.rank)
        self.gated = activation == "silu"
        projections = ("gate_proj", "up_proj") if self.gated else ("up_proj",)
        parts = {f"{name}.{projection}": (intermediate, own) for projection in projections}
        self.up = Linear.columns(weights, hidden, parts, bias=bias)
        self.down = RowLinear.load(weights, f"{name}.down_proj", intermediate, hidden, own, tp, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self._inner(x))

    def added_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """Return `residual + self(x)`. It may overwrite `residual`."""
        return self.down.added_to(residual, self._inner(x))

    def _inner(self, x: Tensor) -> Tensor:
        return swiglu(self.up(x)) if self.gated else self.up(x).relu_().square_()


@fusable()
def swiglu(x: Tensor) -> Tensor:
    gate, up = x.tensor_split(2, dim=-1)
    return F.silu(gate).mul_(up)
