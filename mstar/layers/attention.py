"""Attention with heads sharded by TP and by Ulysses SP. q, k and v are [tokens, heads, head_dim]."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mstar.distributed import CommGroup
from mstar.layers.attention_kernel import attention
from mstar.layers.linear import Linear, RowLinear
from mstar.layers.weights import Weights
from mstar.mesh import HeadShare


class Heads(nn.Module):
    """A rank's attention heads, and the all-to-alls of Ulysses. One instance serves all layers.

    `projected` is the rank's TP shard of the heads, for which it computes q, k and v. `own` is its SP
    part of those, for which it computes attention. Outside attention a rank holds its slice of the
    tokens for all `projected` heads. One all-to-all turns that into all tokens for its `own` heads, and
    a second turns it back. Shards may be uneven, and nothing is padded.
    """

    # For each query head, the index of the KV head that it reads.
    projected_kv_index: Tensor
    own_kv_index: Tensor

    def __init__(
        self,
        query_heads: int,
        kv_heads: int,
        head_dim: int,
        tp: CommGroup,
        sp: CommGroup,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.head_dim = head_dim
        self._tp, self._sp = tp, sp
        self._all = HeadShare.whole(query_heads, kv_heads)
        self.projected = self._all.part(tp.world_size, tp.rank)
        self._parts = [self.projected.part(sp.world_size, sp_rank) for sp_rank in range(sp.world_size)]
        self.own = self._parts[sp.rank]
        for name, heads in (("projected_kv_index", self.projected), ("own_kv_index", self.own)):
            self.register_buffer(name, torch.tensor(heads.kv_of_each_query, device=device))

    def load_projection(
        self, weights: Weights, hidden: int, query: str | None, key: str, value: str, *, bias: bool
    ) -> Linear:
        """The fused QKV projection of the `projected` heads. Without `query`, only K and V."""
        kv = len(self._all.kv) * self.head_dim, self._columns(self.projected.kv)
        q = len(self._all.queries) * self.head_dim, self._columns(self.projected.queries)
        return Linear.columns(
            weights, hidden, {**({query: q} if query else {}), key: kv, value: kv}, bias=bias
        )

    def load_output(self, weights: Weights, hidden: int, name: str, *, bias: bool) -> RowLinear:
        inputs, own = len(self._all.queries) * self.head_dim, self._columns(self.projected.queries)
        return RowLinear.load(weights, name, inputs, hidden, own, self._tp, bias=bias)

    def split(self, projected: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split the output of the fused projection into q, k and v."""
        return self._split(projected.unflatten(-1, (-1, self.head_dim)), self.projected)

    def own_kv(self, x: Tensor) -> Tensor:
        """Narrow keys or values from the `projected` heads to the `own` heads."""
        return self._take(x, self.projected.kv, self.own.kv)

    def to_own_heads(
        self, q: Tensor, k: Tensor, v: Tensor, tokens: Sequence[int]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The all-to-all before attention. `tokens` is the token count of each SP rank."""
        if self._sp.world_size == 1:
            return q, k, v
        pieces = []
        for part in self._parts:
            pieces.append(self._take(q, self.projected.queries, part.queries))
            pieces += [self._take(x, self.projected.kv, part.kv) for x in (k, v)]
        widths = [len(part.queries) + 2 * len(part.kv) for part in self._parts]
        return self._split(self._sp.all_to_all(torch.cat(pieces, 1), 1, 0, widths, tokens), self.own)

    def to_own_tokens(self, attended: Tensor, tokens: Sequence[int]) -> Tensor:
        """The all-to-all after attention. Returns [tokens, features] for the output projection."""
        return self._sp.all_to_all(
            attended, 0, 1, tokens, [len(part.queries) for part in self._parts]
        ).flatten(1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, heads: HeadShare, *, causal: bool = False) -> Tensor:
        """Attention for `heads`, which is `own` or `projected`."""
        # KV heads are repeated by hand: on GPUs, enable_gqa can fall back to the unfused kernel.
        if k.size(1) != q.size(1):
            index = self._kv_index(heads)
            k, v = k.index_select(1, index), v.index_select(1, index)
        q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (q, k, v))
        return attention(q, k, v, causal=causal)[0].transpose(0, 1)

    def _kv_index(self, heads: HeadShare) -> Tensor:
        if heads == self.own:
            return self.own_kv_index
        if heads == self.projected:
            return self.projected_kv_index
        raise KeyError(heads)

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
