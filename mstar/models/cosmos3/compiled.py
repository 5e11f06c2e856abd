"""`model_kwargs.compile`: all generation layers run one compiled graph, collectives included."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mstar.checkpoint.cache import cache_folder
from mstar.distributed import CommGroup
from mstar.layers.attention import Heads
from mstar.layers.attention_kernel import KeysAndValues
from mstar.layers.compiler import SHORTEST, CompiledBlock
from mstar.layers.module import Layer
from mstar.layers.rotary import Rotation
from mstar.models.cosmos3.transformer import Transformer


class CompiledLayer(Layer):
    """Takes the place of a `GenerationLayer`."""

    def __init__(self, layer: nn.Module, block: CompiledBlock) -> None:
        super().__init__()
        self.layer, self._block = layer, block

    def forward(
        self,
        x: Tensor,
        heads: Heads,
        texts: Sequence[KeysAndValues],
        rotation: Rotation,
        tokens: Sequence[int],
    ) -> Tensor:
        # Each rank's token count travels as the length of an empty tensor, so that it is no constant.
        counts = (x.new_empty(count, 0) for count in tokens)
        return self._block(self.layer, x, *texts[0], rotation.cos, rotation.signed_sin, *counts)


def compile_layers(transformer: Transformer, sp: CommGroup) -> None:
    heads = transformer.heads

    def run(layer: nn.Module, *tensors: Tensor) -> Tensor:
        x, k, v, cos, signed_sin, *counts = tensors
        rotation, tokens = Rotation.of_tables(cos, signed_sin), [each.size(0) for each in counts]
        result: Tensor = layer(x, heads, [(k, v)], rotation, tokens)
        return result

    text, table = (len(heads.own.kv), heads.head_dim), (1, heads.head_dim)
    shapes = [(transformer.config.hidden_size,), text, text, table, table, *[(0,)] * sp.world_size]
    examples = [
        torch.zeros(SHORTEST, *shape, device=transformer.device, dtype=transformer.dtype) for shape in shapes
    ]
    block = CompiledBlock(run, transformer.layers[0], examples, cache_folder())
    transformer.layers = nn.ModuleList(CompiledLayer(layer, block) for layer in transformer.layers)
