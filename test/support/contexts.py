"""A `NodeContext` for a node that a test makes by itself."""

from mstar.distributed import CommGroup
from mstar.models import NodeContext


def context_of(config, folder, device, dtype, tp, sp, cfg=None):
    groups = tp, sp, cfg or CommGroup([0], 0)
    return NodeContext(
        config, folder, device, dtype, *groups, None, lambda: None, bool(config) and config.offload is True
    )
