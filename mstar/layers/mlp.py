"""The tensor-parallel MLP: a column-parallel projection up, and a row-parallel one down."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from mstar.distributed import CommGroup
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
        x = self.up(x)
        if not self.gated:
            return self.down(x.relu_().square_())
        gate, up = x.tensor_split(2, dim=-1)
        return self.down(F.silu(gate).mul_(up))
