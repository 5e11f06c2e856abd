"""A request's KV cache, and attention for prefill and for decode. A rank caches only its own heads."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mstar.distributed import CommGroup
from mstar.layers.attention import Heads
from mstar.layers.attention_kernel import attention
from mstar.mesh import share, split_sizes


class KVCache:
    """Contiguous and allocated for the whole request up front, so it never has to grow."""

    def __init__(
        self, layers: int, heads: Heads, capacity: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        # [layer, key or value, KV head, token, head_dim]
        self.data = torch.empty(
            layers, 2, len(heads.own.kv), capacity, heads.head_dim, device=device, dtype=dtype
        )
        self.length = 0

    def extend(self, tokens: int) -> tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]:
        """Views for each layer: the new slots to fill, then all keys and all values, those slots included."""
        slots = self.data.narrow(3, self.length, tokens)
        self.length += tokens
        keys, values = self.data.narrow(3, 0, self.length).split(1, 1)
        return slots.unbind(), keys.unbind(), values.unbind()


class Prefill:
    """Attention for one chunk of one prompt, whose tokens are sharded across the SP group (Ulysses)."""

    def __init__(self, heads: Heads, sp: CommGroup, cache: KVCache, tokens: int) -> None:
        self.heads = heads
        self.sizes = split_sizes(tokens, sp.world_size)
        self.own = share(range(tokens), sp.world_size, sp.rank)
        self.positions = [cache.length + index for index in self.own]
        device, earlier = cache.data.device, cache.length
        self._slots, self._keys, self._values = cache.extend(tokens)
        self._kv_index = heads.own_kv_index
        # is_causal aligns its mask top-left, which is right only for the first chunk.
        self._mask = None
        if earlier:
            self._mask = torch.ones(tokens, cache.length, dtype=torch.bool, device=device).tril_(earlier)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = self.heads.to_own_heads(q, k, v, self.sizes)
        self._slots[layer].copy_(torch.stack([k, v]).transpose(1, 2))
        k, v = (x[layer].index_select(1, self._kv_index) for x in (self._keys, self._values))
        q = q.transpose(0, 1).unsqueeze(0)
        attended = attention(q, k, v, self._mask, causal=self._mask is None)
        return self.heads.to_own_tokens(attended[0].transpose(0, 1), self.sizes)


class Decode:
    """Attention for a batch of one token per request. Each SP rank has all tokens, and its own heads.

    The query heads of a GQA group are passed as the query tokens of their KV head, so that the cache
    is not copied to repeat heads. A rank that has only part of a group pads it with zeros.
    """

    def __init__(self, heads: Heads, sp: CommGroup, caches: Sequence[KVCache]) -> None:
        self.heads, self._sp = heads, sp
        self.positions = [cache.length for cache in caches]
        self._views = [cache.extend(1) for cache in caches]
        own = heads.own
        self._first = own.queries.start - heads.projected.queries.start
        self._count = len(own.queries)
        self._before = own.queries.start % own.queries_per_kv
        self._after = -own.queries.stop % own.queries_per_kv
        self._grouped = (len(caches), 1, len(own.kv), own.queries_per_kv, heads.head_dim)
        self._entries = (len(caches), 2, len(own.kv), 1, heads.head_dim)
        self._sizes = split_sizes(len(heads.projected.queries), sp.world_size)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self._sp.world_size > 1:
            q, k, v = q.narrow(1, self._first, self._count), self.heads.own_kv(k), self.heads.own_kv(v)
        if self._before or self._after:
            q = F.pad(q, (0, 0, self._before, self._after))
        queries = q.reshape(self._grouped).unbind()
        entries = torch.cat([k, v], 1).view(self._entries).unbind()
        results = []
        for query, entry, (slots, keys, values) in zip(queries, entries, self._views, strict=True):
            slots[layer].copy_(entry)
            results.append(F.scaled_dot_product_attention(query, keys[layer], values[layer]))
        attended = torch.cat(results) if len(results) > 1 else results[0]
        if self._sp.world_size > 1 or self._before or self._after:
            attended = attended.flatten(1, 2).narrow(1, self._before, self._count)
            attended = self._sp.all_gather(attended, 1, self._sizes)
        return attended.flatten(1)
