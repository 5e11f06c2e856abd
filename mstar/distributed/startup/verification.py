"""Each group proves itself before it is used."""

import torch
import torch.distributed as dist

from mstar.distributed.backends.transport import Transport
from mstar.distributed.errors import GroupStartupError


def verify_members(transport: Transport, device: torch.device, *, vote: bool) -> bool:
    """Have the group say, on both handles, who its members are. Returns whether all of them voted yes.

    The vote rides along because a collective of its own would add half to the time of a verification.
    """
    ranks = transport.ranks
    handles = [(transport.device_group, device), (transport.cpu_group, torch.device("cpu"))]
    votes = 0
    for group, where in dict.fromkeys(handles):
        seats = [
            rank + 1 if group_rank == transport.group_rank else 0 for group_rank, rank in enumerate(ranks)
        ]
        answer = torch.tensor([int(vote), *seats], device=where)
        dist.all_reduce(answer, group=group)
        votes, *seats = answer.tolist()
        found = tuple(seat - 1 for seat in seats)
        if found != ranks:
            raise GroupStartupError(f"the group {ranks} answered on {where} as the ranks {found}")
    return votes == len(ranks)
