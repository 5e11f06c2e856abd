"""How much of its device a rank has left for requests, once all that stays there is there."""

from collections.abc import Iterable

import torch

from mstar.distributed import CommGroup

# NCCL allocates a protocol's buffers at its first use, and picks the protocol by a message's size.
MESSAGE_ELEMENTS = (2**8, 2**23)


def use_groups(groups: Iterable[CommGroup], device: torch.device) -> None:
    """All ranks must give their groups in one order."""
    for group in groups:
        for elements in MESSAGE_ELEMENTS:
            x = torch.zeros(group.world_size, elements // group.world_size, device=device)
            sizes = [1] * group.world_size
            group.all_reduce(x)
            group.all_gather(group.all_to_all(x, 0, 0, sizes, sizes)[:1], 0, sizes)


def free_bytes(device: torch.device) -> int:
    accelerator = torch.get_device_module(device)
    accelerator.synchronize(device)
    accelerator.empty_cache()
    free: int = accelerator.mem_get_info(device)[0]
    return free
