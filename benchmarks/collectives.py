"""`CommGroup` against plain torch.distributed calls on the same group: python -m benchmarks.collectives"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from benchmarks.report import Row, main
from mstar.distributed import CommGroup
from test.support.groups import running
from test.support.meshes import mesh
from test.support.ranks import held_port, run_ranks

KIB, MIB = 2**10, 2**20
# The collective, the bytes on each rank, and the speed-up that shared memory aims for.
CASES = [
    *((name, size, 20) for name in ("all_reduce", "all_to_all") for size in (KIB, 16 * KIB, 64 * KIB)),
    ("all_reduce", MIB, 5),
    ("all_reduce", 8 * MIB, 2),
]
TURNS = 9
TURN_S = 0.05

Collective = Callable[[torch.Tensor], torch.Tensor]


def run(device: str) -> list[Row]:
    rows = []
    for ranks in (2, 4):
        if device != "cpu" and ranks > getattr(torch, device).device_count():
            continue
        with held_port() as port:
            timings = run_ranks(ranks, _measure, ranks, f"tcp://127.0.0.1:{port}", device, timeout_s=900)[0]
        for (name, size, target), (baseline, ours) in zip(CASES, timings, strict=True):
            amount = f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"
            what = f"`{name}` of {amount}, {ranks} ranks"
            rows.append(Row(what, baseline * 1e6, ours * 1e6, "µs", target if device == "cpu" else None))
    return rows


def _measure(rank: int, ranks: int, url: str, device: str) -> list[list[float]]:
    timings = []
    with running(mesh(ranks, 1), rank, url, device) as view, torch.inference_mode():
        group = view.node_to_tp_group["dit"]
        for name, size, _ in CASES:
            x = (torch.arange(size // 4, device=view.device) % 251 + rank).float()
            pair = _all_reduce(group) if name == "all_reduce" else _all_to_all(group, len(x))
            assert torch.equal(*(collective(x.clone()) for collective in pair)), f"{name} differs"
            x.zero_()  # sums in place would overflow
            calls = [_calls_per_turn(group, collective, x) for collective in pair]
            turns = [
                [_seconds(group, collective, x, count) for collective, count in zip(pair, calls, strict=True)]
                for _ in range(TURNS)
            ]
            timings.append([statistics.median(side) for side in zip(*turns, strict=True)])
    return timings


def _all_reduce(group: CommGroup) -> tuple[Collective, Collective]:
    def plain(x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(x, group=group.device_group)
        return x

    return plain, group.all_reduce


def _all_to_all(group: CommGroup, length: int) -> tuple[Collective, Collective]:
    sizes = [length // group.world_size] * group.world_size

    def plain(x: torch.Tensor) -> torch.Tensor:
        result = torch.empty_like(x)
        dist.all_to_all_single(result, x, group=group.device_group)
        return result

    return plain, lambda x: group.all_to_all(x, 0, 0, sizes, sizes)


def _calls_per_turn(group: CommGroup, collective: Collective, x: torch.Tensor) -> int:
    calls = max(10, int(TURN_S / _seconds(group, collective, x, 10)))
    return int(group.broadcast(torch.tensor(calls)))


def _seconds(group: CommGroup, collective: Collective, x: torch.Tensor, calls: int) -> float:
    """Of one call, as the mean of `calls` in a row."""
    group.barrier()
    began = time.perf_counter()
    for _ in range(calls):
        result = collective(x)
    result[0].item()  # an accelerator has only queued them
    return (time.perf_counter() - began) / calls


if __name__ == "__main__":
    main(run, __doc__)
