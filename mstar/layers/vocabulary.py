"""A vocabulary-parallel table: the token embedding, the LM head, or both when they are tied."""

from torch import Tensor

from mstar.distributed import CommGroup
from mstar.layers.cpu import product
from mstar.layers.module import Layer
from mstar.layers.weights import Slice, Weights
from mstar.mesh import share, split_sizes


class Vocabulary(Layer):
    """Each TP rank holds a range of rows."""

    def __init__(self, weights: Weights, name: str, size: int, hidden: int, tp: CommGroup) -> None:
        super().__init__()
        self._tp = tp
        self._own = share(range(size), tp.world_size, tp.rank)
        self._sizes = split_sizes(size, tp.world_size)
        shard = Slice(f"{name}.weight", (size, hidden), (self._own,))
        self.weight = weights.load_slices([shard], matrix=True)

    def forward(self, tokens: Tensor) -> Tensor:
        """[tokens, hidden]. A rank gives zeros for the tokens outside its range, and an all-reduce sums."""
        rows = tokens - self._own.start
        held = rows.clamp(0, len(self._own) - 1)
        return self._tp.all_reduce(self.weight[held].masked_fill_((held != rows).unsqueeze(1), 0))

    def logits(self, x: Tensor) -> Tensor:
        """[tokens, vocabulary size], all-gathered to every TP rank."""
        return self._tp.all_gather(product(x, self.weight), 1, self._sizes)
