"""Loading a node's weights, from the checkpoint or, where the node is being measured, from nowhere."""

from torch import nn

from mstar.checkpoint.weight_files import DIFFUSERS_STEM
from mstar.layers.weights import MetaWeights, Weights
from mstar.models.node import NodeContext


def open_weights(context: NodeContext, folder: str, stem: str = DIFFUSERS_STEM) -> Weights:
    """Open the weights in a folder of the checkpoint, for the node's device and dtype."""
    assert context.checkpoint
    if context.device.type == "meta":
        return MetaWeights(context.dtype)
    return Weights(context.checkpoint / folder, stem, context.device, context.dtype, context.advance)


def load_module(model: nn.Module, name: str, weights: Weights) -> None:
    """Fill the submodule `name` of a model that was built on the meta device."""
    part = model.get_submodule(name)
    loaded = {key: weights.whole(f"{name}.{key}", *meta.shape) for key, meta in part.state_dict().items()}
    part.load_state_dict(loaded, assign=True)
    part.eval().requires_grad_(False)
