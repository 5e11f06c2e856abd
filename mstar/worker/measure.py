"""Timing each group's all-reduce, for `mstar check`."""

import statistics
import time

import torch

from mstar.distributed import CommGroup, WorkerParallelGroups
from mstar.mesh import Domain
from mstar.protocol.ranks import Measurement


def measure_groups(view: WorkerParallelGroups, domain: Domain, device: torch.device) -> list[Measurement]:
    large = (2**21 if device.type == "cpu" else 2**24) // 2  # float32 elements: 4 MiB or 32 MiB
    measurements = []
    for ranks in view.world_parallel_groups:
        view.barrier_all()  # one group at a time, so that none slows another
        if ranks in view.transports:
            group = CommGroup(ranks, view.global_rank, view.transports[ranks])
            small_is_right, latency_s = _time_all_reduce(group, 1, device, rounds=15)
            large_is_right, large_s = _time_all_reduce(group, large, device, rounds=3)
            is_right = small_is_right and large_is_right
            measurements.append(
                Measurement(domain.config_ranks(ranks), is_right, latency_s, 4 * large / large_s)
            )
    return measurements


def _time_all_reduce(group: CommGroup, size: int, device: torch.device, rounds: int) -> tuple[bool, float]:
    """Whether every sum was right, and the median seconds after a first round that warms up."""
    expected = sum(rank + 1 for rank in group.group_members)
    is_right, seconds = True, []
    for _ in range(1 + rounds):
        x = torch.full((size,), group.global_rank + 1.0, device=device)
        x[0].item()  # waits for the device
        group.barrier()
        began = time.perf_counter()
        total = group.all_reduce(x)
        total[0].item()
        seconds.append(time.perf_counter() - began)
        is_right &= bool((total == expected).all())
    return is_right, statistics.median(seconds[1:])
