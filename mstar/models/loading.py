"""Loading a node's weights, from the checkpoint or, where the node is being measured, from nowhere."""

from collections.abc import Sequence

from torch import nn

from mstar.checkpoint.weight_files import DIFFUSERS_STEM
from mstar.layers.lora import Lora
from mstar.layers.weights import MetaWeights, Weights
from mstar.models.node import NodeContext


def open_weights(context: NodeContext, folder: str, stem: str = DIFFUSERS_STEM) -> Weights:
    """Open the weights in a folder of the checkpoint, for the node's device and dtype."""
    assert context.checkpoint
    if context.device.type == "meta":
        return MetaWeights(context.dtype)
    weights = Weights(context.checkpoint / folder, stem, context.device, context.dtype, context.advance)
    weights.offloads = context.offloads
    return weights


def open_transformer(
    context: NodeContext, folder: str, stem: str = DIFFUSERS_STEM, experts: Sequence[str] = ()
) -> Weights:
    """As `open_weights`, with `quantization` and `adapters`. `experts` are the folders of all experts."""
    weights, parts = open_weights(context, folder, stem), experts or [folder]
    weights.quantises = context.config.quantization == "fp8"
    if context.device.type != "meta":
        weights.adapters = [
            Lora(each, folder, weights.stored.files, parts, parts) for each in context.config.adapters
        ]
    return weights


def load_module(model: nn.Module, name: str, weights: Weights, prefix: str = "") -> nn.Module:
    """Fill the submodule `name` of a model that was built on the meta device. Its keys have the `prefix`."""
    part = model.get_submodule(name)
    loaded = {
        key: weights.whole(f"{prefix}{name}.{key}", *meta.shape) for key, meta in part.state_dict().items()
    }
    part.load_state_dict(loaded, assign=True)
    return part.eval().requires_grad_(False)
