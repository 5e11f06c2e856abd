"""The half that runs on each rank: TP cuts the MLP's columns, and SP cuts the tokens."""

import torch

from mstar.layers.linear import Linear, RowLinear
from mstar.mesh import share
from mstar.models import Node, NodeContext, RequestState, step


class Encoder(Node):
    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        seeded = torch.Generator().manual_seed(0)  # in place of a checkpoint
        self.table, up, down = (
            torch.randn(shape, generator=seeded).to(context.device, context.dtype)
            for shape in [(256, 16), (63, 16), (4, 63)]
        )
        own = list(share(range(63), context.tp.world_size, context.tp.rank))
        self.up, self.down = Linear(up[own]), RowLinear(down[:, own], None, context.tp)

    @step
    def embed(self, state: RequestState, data: bytes) -> list[float]:
        sp = self.context.sp
        tokens = torch.tensor(list(data), device=self.context.device).tensor_split(sp.world_size)[sp.rank]
        x = self.down(self.up(self.table[tokens]).relu())
        return (sp.all_reduce(x.sum(0)) / len(data)).tolist()
