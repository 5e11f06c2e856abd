"""Attention over a TP x SP mesh. q, k and v are [tokens, heads, head_dim]."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mstar.distributed import CommGroup
from mstar.layers.linear import Linear, RowLinear
from mstar.layers.weights import Weights
from mstar.mesh import HeadShare


class Heads:
    """Which heads a rank projects (its TP share) and which it attends with (its SP part of that share).

    Ulysses SP: between attentions a rank holds some tokens for all of its TP share. One all-to-all
    turns that into all tokens for its own heads, and a second turns it back. Nothing is padded.
    """

    def __init__(
        self,
        query_heads: int,
        kv_heads: int,
        head_dim: int,
        tp: CommGroup,
        sp: CommGroup,
        device: torch.device,
    ) -> None:
        self.head_dim = head_dim
        self._tp, self._sp = tp, sp
        self._all = HeadShare.whole(query_heads, kv_heads)
        self.projected = self._all.part(tp.world_size, tp.rank)
        self._parts = [self.projected.part(sp.world_size, place) for place in range(sp.world_size)]
        self.own = self._parts[sp.rank]
        self._kv_index = {
            heads: torch.tensor(heads.kv_of_each_query, device=device) for heads in (self.projected, self.own)
        }

    def load_projection(
        self, weights: Weights, hidden: int, query: str | None, key: str, value: str, *, bias: bool
    ) -> Linear:
        """q, k and v of the TP share as one product. Without `query`, only k and v."""
        kv = len(self._all.kv) * self.head_dim, self._columns(self.projected.kv)
        q = len(self._all.queries) * self.head_dim, self._columns(self.projected.queries)
        return Linear.columns(
            weights, hidden, {**({query: q} if query else {}), key: kv, value: kv}, bias=bias
        )

    def load_output(self, weights: Weights, hidden: int, name: str, *, bias: bool) -> RowLinear:
        inputs, own = len(self._all.queries) * self.head_dim, self._columns(self.projected.queries)
        return RowLinear.load(weights, name, inputs, hidden, own, self._tp, bias=bias)

    def split(self, projected: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The result of `load_projection`'s product as q, k and v."""
        return self._split(projected.unflatten(-1, (-1, self.head_dim)), self.projected)

    def own_kv(self, x: Tensor) -> Tensor:
        """Of the TP share's keys or values, those that this rank attends with."""
        return self._take(x, self.projected.kv, self.own.kv)

    def to_own_heads(
        self, q: Tensor, k: Tensor, v: Tensor, tokens: Sequence[int]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Trade heads for tokens in one all-to-all. `tokens` has each SP member's number of them."""
        if self._sp.world_size == 1:
            return q, k, v
        pieces = []
        for part in self._parts:
            pieces.append(self._take(q, self.projected.queries, part.queries))
            pieces += [self._take(x, self.projected.kv, part.kv) for x in (k, v)]
        widths = [len(part.queries) + 2 * len(part.kv) for part in self._parts]
        return self._split(self._sp.all_to_all(torch.cat(pieces, 1), 1, 0, widths, tokens), self.own)

    def to_own_tokens(self, attended: Tensor, tokens: Sequence[int]) -> Tensor:
        """The way back, as the [tokens, features] that `load_output` takes."""
        return self._sp.all_to_all(
            attended, 0, 1, tokens, [len(part.queries) for part in self._parts]
        ).flatten(1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, heads: HeadShare, *, causal: bool = False) -> Tensor:
        """Attention for `heads`, which is `own` or `projected`."""
        # Repeated here: on GPUs, enable_gqa can fall back from the fused kernels to a full score matrix.
        if k.size(1) != q.size(1):
            k, v = k.index_select(1, self._kv_index[heads]), v.index_select(1, self._kv_index[heads])
        q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)[0].transpose(0, 1)

    def _columns(self, heads: range) -> range:
        return range(heads.start * self.head_dim, heads.stop * self.head_dim)

    @staticmethod
    def _split(x: Tensor, heads: HeadShare) -> tuple[Tensor, Tensor, Tensor]:
        kv = len(heads.kv)
        q, k, v = x.split_with_sizes([x.size(1) - 2 * kv, kv, kv], 1)
        return q, k, v

    @staticmethod
    def _take(x: Tensor, held: range, wanted: range) -> Tensor:
        return x.narrow(1, wanted.start - held.start, len(wanted))
