"""`init_dist`, with its checks, against plain group creation: python -m benchmarks.group_startup

The baseline makes the default group, then an ordinary device group and a gloo group for each tuple, as
vLLM does, and runs one all-reduce on each. Both sides start in processes that have imported torch.
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from benchmarks.report import Row, main
from mstar.config import DeploymentConfig
from mstar.distributed import WorkerParallelGroups
from mstar.distributed.devices import DEVICE_BACKENDS, select_device
from mstar.distributed.startup.rendezvous import connect_store, host_store
from mstar.mesh import Layout
from test.support.groups import view_of
from test.support.meshes import mesh
from test.support.ranks import RankPool

MESHES = [(2, 2), (4, 2), (8, 4)]
TURNS = 7
TIMEOUT_S = 300


def run(device: str) -> list[Row]:
    rows = []
    with RankPool() as pool:
        for tp, sp in MESHES:
            if device != "cpu" and tp * sp > getattr(torch, device).device_count():
                continue
            config = mesh(tp, sp, dist_timeout_s=TIMEOUT_S)
            turns = []
            for _ in range(1 + TURNS):  # the first also starts the processes
                (plain, expected), (ours, sums) = (
                    _time(pool, way, config, device) for way in (_plain, _ours)
                )
                assert sums == expected, "the groups differ"
                turns.append((plain, ours))
            baseline, ours = (statistics.median(side) * 1e3 for side in zip(*turns[1:], strict=True))
            rows.append(Row(f"`init_dist` on {tp * sp} ranks ({tp}x{sp})", baseline, ours, "ms", 1 / 3))
    return rows


def _time(
    pool: RankPool, way: Callable[..., float], config: DeploymentConfig, device: str
) -> tuple[float, list[list[int]]]:
    """Until the last rank has its groups, and the sum of the ranks in each of every rank's groups."""
    store = host_store("127.0.0.1", 0, TIMEOUT_S)
    began = time.monotonic()
    results = pool.run(config.world_size, way, config, store.port, device, timeout_s=TIMEOUT_S)
    sums = pool.run(config.world_size, _sum_and_destroy, timeout_s=TIMEOUT_S)
    return max(results) - began, sums


# What this rank has started. It is taken down apart, so that a quick rank does not slow a timed one.
_groups: list[tuple[dist.ProcessGroup, torch.device]] = []
_views: list[WorkerParallelGroups] = []


def _plain(rank: int, config: DeploymentConfig, port: int, device_type: str) -> float:
    device, cpu = select_device(torch.device(device_type), rank), torch.device("cpu")
    store = connect_store("127.0.0.1", port, TIMEOUT_S, TIMEOUT_S)
    dist.init_process_group(
        DEVICE_BACKENDS[device_type], store=store, rank=rank, world_size=config.world_size
    )
    for ranks in Layout.of(config).groups:
        pair = [(dist.new_group(list(ranks)), device), (dist.new_group(list(ranks), backend="gloo"), cpu)]
        if rank in ranks:
            _groups.extend(pair)
    _sums(rank)
    return time.monotonic()


def _ours(rank: int, config: DeploymentConfig, port: int, device_type: str) -> float:
    view = view_of(config, rank)
    view.init_dist(device=device_type, store=connect_store("127.0.0.1", port, TIMEOUT_S, TIMEOUT_S))
    finished = time.monotonic()
    _views.append(view)
    for transport in view.transports.values():
        _groups.extend([(transport.device_group, view.device), (transport.cpu_group, torch.device("cpu"))])
    return finished


def _sums(rank: int) -> list[int]:
    sums = []
    for group, device in _groups:
        total = torch.tensor([rank], device=device)
        dist.all_reduce(total, group=group)
        sums.append(int(total))
    return sums


def _sum_and_destroy(rank: int) -> list[int]:
    sums = _sums(rank)
    dist.barrier()
    _groups.clear()
    if _views:
        _views.pop().destroy()
    else:
        dist.destroy_process_group()
    return sums


if __name__ == "__main__":
    main(run, __doc__)
