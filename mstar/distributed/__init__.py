"""Process groups that start, or say who is missing. Usable by itself inside another server."""

from mstar.distributed.comm_group import CommGroup
from mstar.distributed.communication import GlobalParallelConfig, WorkerParallelGroups
from mstar.distributed.errors import CollectiveError, GroupStartupError
from mstar.distributed.startup.member_groups import new_groups, new_member_group

__all__ = [
    "CollectiveError",
    "CommGroup",
    "GlobalParallelConfig",
    "GroupStartupError",
    "WorkerParallelGroups",
    "new_groups",
    "new_member_group",
]
