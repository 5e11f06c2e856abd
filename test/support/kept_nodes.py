"""The node of `kept_model`."""

import torch
from safetensors.torch import save_file

from mstar.layers.linear import Linear
from mstar.layers.weights import Weights
from mstar.mesh import share
from mstar.models import Node, step

SIZE = 1024
MATRIX_BYTES = 4 * SIZE**2


def save_weights(folder, value):
    """Returns the answer that they give."""
    folder.mkdir(exist_ok=True)
    tensors = {"up.weight": torch.full((SIZE, SIZE), value), "shift": torch.full((4,), value)}
    save_file(tensors | {"unused": torch.ones(3)}, folder / "model.safetensors")
    return value * (2 * SIZE**2 + 4)


class Sum(Node):
    def __init__(self, context):
        super().__init__(context)
        weights = Weights(context.checkpoint, "model", context.device, context.dtype)
        own = share(range(SIZE), context.tp.world_size, context.tp.rank)
        self.up = Linear.columns(weights, SIZE, {"up": (SIZE, own)}, bias=False)
        self.shift = weights.read_into(weights.empty(4), "shift", (4,)).mul_(0.5)

    @step
    def total(self, state):
        return 2 * (self.context.tp.all_reduce(self.up.weight.sum()) + self.shift.sum()).item()
