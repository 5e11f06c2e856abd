"""Checks of a checkpoint's attention head counts, for every model family."""

from mstar.config import DeploymentConfig
from mstar.mesh import Layout
from mstar.mesh.shards import check_heads


def check_head_groups(query_heads: int, kv_heads: int) -> None:
    """Grouped-query attention needs equal groups. Raises `ValueError`, as a pydantic validator should."""
    if query_heads % kv_heads:
        raise ValueError(f"{query_heads} query heads do not divide by {kv_heads} KV heads")


def check_meshes(config: DeploymentConfig, node: str, query_heads: int) -> None:
    """Raises `ConfigError` if a rank of any replica of `node` would get no query head."""
    for instance in Layout.of(config).replicas(node):
        check_heads(node, instance.tp_size, instance.sp_size, query_heads)
