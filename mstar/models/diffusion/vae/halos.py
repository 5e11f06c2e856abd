"""Sharding the decoder by rows: before each convolution, neighbours exchange the one row that it reaches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mstar.distributed import CommGroup

ROWS = -2  # the dimension, in 2-D and 3-D alike


class HaloExchange(TorchFunctionMode):
    """Within it, a convolution of a rank's rows gives its rows of the convolution of all ranks' rows.

    Only the first `holders` ranks of the group have rows. The others must run the same convolutions on
    anything, to keep in step, and neither send nor get.
    """

    def __init__(self, group: CommGroup, holders: int) -> None:
        super().__init__()
        self._group = group
        sides = group.rank - 1, group.rank + 1
        self._neighbours = [each for each in sides if group.rank < holders and 0 <= each < holders]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv3d and args[1].size(ROWS) > 1:
            self._fill_padding(args[0])
        elif func is torch.conv2d and args[1].size(ROWS) > 1:
            assert (args[1].shape[2:], *args[3:]) == ((3, 3), (1, 1), (1, 1), (1, 1), 1), "not Wan's kind"
            return self._convolve_2d(*args[:3])
        return func(*args, **(kwargs or {}))

    def _fill_padding(self, padded: Tensor) -> None:
        """Wan's causal convolution has made a copy of its input, with a row of zeros at each end."""
        for is_above, row in self._swap(padded[..., 1:-1, :]):
            _edge(padded, is_above, 1).copy_(row)

    def _convolve_2d(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Redoing the two edge rows is cheaper than a padded copy of `x`, which is the decoder's largest."""
        halos, result = self._swap(x), torch.conv2d(x, weight, bias, 1, 1)
        for is_above, row in halos:
            inner = _edge(x, is_above, 2)  # it has just been upsampled, so there are two
            seen = torch.cat([row, inner] if is_above else [inner, row], ROWS)
            _edge(result, is_above, 1).copy_(torch.conv2d(seen, weight, bias, 1, (0, 1)))
        return result

    def _swap(self, x: Tensor) -> list[tuple[bool, Tensor]]:
        """Return each neighbour's nearest row, and whether that lies above."""
        own = self._group.rank
        sends = {peer: _edge(x, peer < own, 1) for peer in self._neighbours}
        received = self._group.exchange(sends, {peer: row.shape for peer, row in sends.items()}, x)
        return [(peer < own, row) for peer, row in received.items()]


def gather_rows(group: CommGroup, x: Tensor, rows: Sequence[range]) -> Tensor:
    """Give every rank all rows, from the first ranks, which hold `rows`."""
    sizes = [len(rows[rank]) if rank < len(rows) else 0 for rank in range(group.world_size)]
    return group.all_gather(x.narrow(ROWS, 0, sizes[group.rank]), ROWS, sizes)


def _edge(x: Tensor, is_top: bool, rows: int) -> Tensor:
    return x.narrow(ROWS, 0 if is_top else x.size(ROWS) - rows, rows)
