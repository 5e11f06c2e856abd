"""A table with a row for each token, cut across a TP group: an embedding, an output head, or both."""

from torch import Tensor

from mstar.distributed import CommGroup
from mstar.layers.linear import product
from mstar.layers.weights import Weights
from mstar.mesh import share, split_sizes


class Vocabulary:
    def __init__(self, weights: Weights, name: str, size: int, hidden: int, tp: CommGroup) -> None:
        self._tp = tp
        self._own = share(range(size), tp.world_size, tp.rank)
        self._sizes = split_sizes(size, tp.world_size)
        self.weight = weights.empty_matrix(len(self._own), hidden)
        weights.read_into(self.weight, f"{name}.weight", (size, hidden), self._own)

    def embed(self, tokens: Tensor) -> Tensor:
        """Each row comes from the one member that holds it, and the others add zeros."""
        rows = tokens - self._own.start
        held = rows.clamp(0, len(self._own) - 1)
        return self._tp.all_reduce(self.weight[held].masked_fill_((held != rows).unsqueeze(1), 0))

    def logits(self, x: Tensor) -> Tensor:
        """[tokens, size], on every member."""
        return self._tp.all_gather(product(x, self.weight), 1, self._sizes)
