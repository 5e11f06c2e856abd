"""A `NodeContext` for a node that a test makes by itself."""

from mstar.distributed import CommGroup
from mstar.models import NodeContext


def context_of(config, folder, device, dtype, tp, sp, cfg=None):
    return NodeContext(config, folder, device, dtype, tp, sp, cfg or CommGroup([0], 0), None, lambda: None)
