"""Verification: an all-reduce that checks that each new process group has the right members."""

import torch
import torch.distributed as dist

from mstar.distributed.backends.transport import Transport
from mstar.distributed.errors import GroupStartupError


def verify_members(transport: Transport, device: torch.device, *, vote: bool) -> bool:
    """Check the members of the device group and the CPU group. Returns whether all passed `vote=True`.

    The vote on shared memory shares this all-reduce, since one of its own would make verification 50% slower.
    """
    ranks = transport.ranks
    handles = [(transport.device_group, device), (transport.cpu_group, torch.device("cpu"))]
    votes = 0
    for group, where in dict.fromkeys(handles):
        # Each member fills in its own entry, with its rank plus one so that 0 means nobody.
        entries = [0] * len(ranks)
        entries[transport.group_rank] = ranks[transport.group_rank] + 1
        answer = torch.tensor([int(vote), *entries], device=where)
        dist.all_reduce(answer, group=group)
        votes, *entries = answer.tolist()
        found = tuple(entry - 1 for entry in entries)
        if found != ranks:
            raise GroupStartupError(f"the group {ranks} answered on {where} as the ranks {found}")
    return votes == len(ranks)
