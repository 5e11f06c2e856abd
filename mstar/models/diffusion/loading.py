"""Loading a part of a diffusers model through `Weights`, so that its host keeps it."""

from torch import nn

from mstar.layers.weights import Weights


def load_module(model: nn.Module, name: str, weights: Weights) -> None:
    """Fill the submodule `name` of a model that was built on the meta device."""
    part = model.get_submodule(name)
    loaded = {key: weights.whole(f"{name}.{key}", *meta.shape) for key, meta in part.state_dict().items()}
    part.load_state_dict(loaded, assign=True)
    part.eval().requires_grad_(False)
