"""Attention with heads sharded by TP and by Ulysses SP. q, k and v are [tokens, heads, head_dim]."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mstar.distributed import CommGroup
from mstar.layers.attention_kernel import KeysAndValues, attention, attention_after
from mstar.layers.linear import Linear, RowLinear
from mstar.layers.norm import ShardedRMSNorm
from mstar.layers.rotary import interleave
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
        self._uneven = [
            x for x in (self.projected, self.own) if len(set(Counter(x.kv_of_each_query).values())) > 1
        ]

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

    def load_query(self, weights: Weights, hidden: int, name: str, *, bias: bool) -> Linear:
        """The projection of the queries alone, for cross-attention."""
        own = len(self._all.queries) * self.head_dim, self._columns(self.projected.queries)
        return Linear.columns(weights, hidden, {name: own}, bias=bias)

    def load_norm(self, weights: Weights, name: str, eps: float) -> ShardedRMSNorm:
        """An RMS norm across all query heads, of which this rank has the `projected` ones."""
        size, own = len(self._all.queries) * self.head_dim, self._columns(self.projected.queries)
        return ShardedRMSNorm(weights, name, size, own, eps, self._tp)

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
        widths = [len(part.queries) + 2 * len(part.kv) for part in self._parts]
        sent = [len(q) * width * self.head_dim for width in widths]
        outgoing = q.new_empty(sum(sent))  # each peer's piece lies in a row, so that nothing packs it again
        for part, width, piece in zip(self._parts, widths, outgoing.split_with_sizes(sent), strict=True):
            own = [self._take(q, self.projected.queries, part.queries)]
            own += [self._take(x, self.projected.kv, part.kv) for x in (k, v)]
            torch.cat(own, 1, out=piece.view(len(q), width, self.head_dim))
        width = widths[self._sp.rank]
        arrived = self._sp.all_to_all(
            outgoing, 0, 0, sent, [count * width * self.head_dim for count in tokens]
        )
        return self._split(arrived.view(sum(tokens), width, self.head_dim), self.own)

    def to_own_tokens(self, attended: Tensor, tokens: Sequence[int]) -> Tensor:
        """The all-to-all after attention. Returns [tokens, features] for the output projection."""
        return self._sp.all_to_all(
            attended, 0, 1, tokens, [len(part.queries) for part in self._parts]
        ).flatten(1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, heads: HeadShare, *, causal: bool = False) -> Tensor:
        """Attention for `heads`, which is `own` or `projected`."""
        return attention(_by_head(q), *self._for_kernel((k, v), heads), causal=causal)[0].transpose(0, 1)

    def attend_in_passes(
        self, q: Tensor, k: Tensor, v: Tensor, prompts: Sequence[KeysAndValues | None]
    ) -> Tensor:
        """Attention for the `own` heads, of interleaved passes. Each also attends to any prompt it has."""
        count, attended = len(prompts), []
        for at, prompt in enumerate(prompts):
            queries, own = _by_head(q[at::count]), self._for_kernel((k[at::count], v[at::count]), self.own)
            if prompt:
                attended.append(attention_after(self._for_kernel(prompt, self.own), queries, *own))
            else:
                attended.append(attention(queries, *own))
        return interleave([each[0].transpose(0, 1) for each in attended])

    def _for_kernel(self, kv: KeysAndValues, heads: HeadShare) -> KeysAndValues:
        """A kernel shares each KV head among equally many queries, which an uneven shard may not."""
        k, v = kv
        if heads in self._uneven and k.size(1) != len(heads.queries):
            k, v = (x.index_select(1, self._kv_index(heads)) for x in kv)
        return _by_head(k), _by_head(v)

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


def _by_head(x: Tensor) -> Tensor:
    return x.transpose(0, 1).unsqueeze(0)
