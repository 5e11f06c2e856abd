"""For the ranks of a `RankPool` that share one device, and may hang where Python cannot see."""

import os

import torch

from test.support.groups import view_of
from test.support.ranks import held_port, run_ranks

RUN_S = 90


def share_device(rank, kind):
    """The device for this rank, set up as `--share-devices` does it."""
    os.environ["NCCL_HOSTID"] = f"mstar-rank-{rank}"
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "=lo")
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    if kind == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(device := torch.device(kind, 0))
    return device


class Trail:
    """What each rank has done, in files: a rank that is stuck in NCCL may hold the GIL, and cannot answer."""

    def __init__(self, folder, world_size):
        self._files = [folder / f"rank-{rank}.trail" for rank in range(world_size)]
        folder.mkdir(exist_ok=True)
        for file in self._files:
            file.touch()

    def add(self, rank, line):
        with self._files[rank].open("a") as file:
            file.write(f"{line}\n")

    def read(self):
        return [file.read_text().split("\n")[:-1] for file in self._files]

    def last_lines(self):
        return "\n".join(f"rank {rank}: {''.join(own[-1:])}" for rank, own in enumerate(self.read()))


def _start_and_call(rank, config, kind, url, trail, function, args):
    trail.add(rank, "init_dist")
    view = view_of(config, rank)
    view.init_dist(url, share_device(rank, kind))
    result = function(view, lambda line: trail.add(rank, line), *args)
    trail.add(rank, "the last barrier")
    view.barrier_all()
    return result


def run_on_mesh(config, kind, folder, function, *args):
    """Each rank's `function(view, note, *args)`. A failure says what each rank gave to `note` last."""
    trail = Trail(folder / "trail", config.world_size)
    with held_port() as port:
        arguments = config, kind, f"tcp://127.0.0.1:{port}", trail, function, args
        try:
            return run_ranks(config.world_size, _start_and_call, *arguments, timeout_s=RUN_S)
        except AssertionError as error:
            raise AssertionError(f"{error}\nThe ranks were at:\n{trail.last_lines()}") from None
