"""`DiffusionNode`: the base of a diffusion family's nodes."""

from collections.abc import Mapping
from typing import Any, cast

from mstar.models.diffusion.model import DiffusionModel
from mstar.models.node import Node, NodeContext
from mstar.models.registry import model_class


class DiffusionNode(Node):
    """`model` is the family's `DiffusionModel`, with its `architecture` and `options` but no tokenizer."""

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        assert context.checkpoint
        self.folder = context.checkpoint
        self.model = cast(DiffusionModel[Any, Any], model_class(context.config.model)(context.config))
        self.model.read_configs(self.folder)

    def request_of(self, fields: Mapping[str, Any]) -> Any:
        """Make the request again from a step's argument."""
        return self.model.request_type.model_validate(fields)
