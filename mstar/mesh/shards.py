"""Who gets which tokens, columns and heads when the numbers do not divide."""

from dataclasses import dataclass

from mstar.config import ConfigError


def split_sizes(total: int, parts: int) -> list[int]:
    """Sizes that differ by at most one, the larger first, as `torch.tensor_split` gives."""
    size, extra = divmod(total, parts)
    return [size + (part < extra) for part in range(parts)]


def share(items: range, parts: int, part: int) -> range:
    """The slice of `items` that `split_sizes` gives to one part."""
    size, extra = divmod(len(items), parts)
    start = part * size + min(part, extra)
    return items[start : start + size + (part < extra)]


@dataclass(frozen=True)
class HeadShare:
    """Whole query heads, and the KV heads that they read. Neighbours may both hold a KV head."""

    queries: range
    queries_per_kv: int

    @classmethod
    def whole(cls, query_heads: int, kv_heads: int) -> "HeadShare":
        if query_heads % kv_heads:  # grouped-query attention needs equal groups
            raise ValueError(f"{query_heads} query heads do not divide by {kv_heads} KV heads")
        return cls(range(query_heads), query_heads // kv_heads)

    @property
    def kv(self) -> range:
        return range(self.queries[0] // self.queries_per_kv, self.queries[-1] // self.queries_per_kv + 1)

    @property
    def kv_of_each_query(self) -> list[int]:
        """For each query head, the index of its KV head within `kv`."""
        return [query // self.queries_per_kv - self.kv.start for query in self.queries]

    def part(self, parts: int, part: int) -> "HeadShare":
        return HeadShare(share(self.queries, parts, part), self.queries_per_kv)


def check_heads(node: str, tp_size: int, sp_size: int, query_heads: int) -> None:
    """Refuse a mesh on which some rank would get no query head."""
    if tp_size * sp_size <= query_heads:
        return
    largest = [f"{tp}x{query_heads // tp}" for tp in range(query_heads, 0, -1) if query_heads % tp == 0]
    raise ConfigError(
        f"node_groups: {node} has tp_size {tp_size} x sp_size {sp_size} = {tp_size * sp_size} ranks, but the "
        f"checkpoint has {query_heads} query heads and each rank needs one. Any mesh of up to {query_heads} "
        f"ranks works, such as (TP x SP) {', '.join(largest)}; further ranks can be replicas."
    )
