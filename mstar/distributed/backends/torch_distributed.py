"""The torch.distributed backend: collectives on NCCL, XCCL or gloo process groups."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mstar.distributed.backends.base import Backend, as_bytes, as_one, is_lazy
from mstar.distributed.errors import CollectiveError
from mstar.mesh import Ranks


class TorchBackend(Backend):
    """Tensors on `device_type` go through `device_group`, and the others through `cpu_group`.

    `init_dist` sets the three as it makes the groups.
    """

    gives_own_memory = True
    collectives: Any = dist  # a model is measured with others, which move nothing

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks
        self.device_type = "cpu"
        self.device_group: dist.ProcessGroup | None = None
        self.cpu_group: dist.ProcessGroup | None = None

    @property
    def is_running(self) -> bool:
        return self.device_group is not None

    def all_reduce(self, x: Tensor) -> None:
        if is_lazy(x):
            self.all_reduce(plain := x.clone())
            x.copy_(plain)
        else:
            self.collectives.all_reduce(x, group=self._group_for(x))

    def broadcast_bytes(self, data: Tensor, src: int) -> None:
        self.collectives.broadcast(data, self._ranks[src], group=self._group_for(data))

    def all_gather(self, x: Tensor, counts: Sequence[int]) -> list[Tensor]:
        gathered = x.new_empty(len(counts), max(counts))
        own = x.reshape(-1)
        if len(own) < max(counts):  # gloo gathers equal sizes only
            own = torch.cat([own, own.new_zeros(max(counts) - len(own))])
        if max(counts):
            self.collectives.all_gather(
                [as_bytes(row) for row in gathered], as_bytes(own), group=self._group_for(x)
            )
        return [row[:count] for row, count in zip(gathered, counts, strict=True)]

    def all_to_all(self, pieces: Sequence[Tensor], counts: Sequence[int]) -> list[Tensor]:
        incoming = pieces[0].new_empty(sum(counts))
        sent = [piece.numel() for piece in pieces]
        if (outgoing := as_one(pieces)) is None:
            outgoing = incoming.new_empty(sum(sent))
            for part, piece in zip(outgoing.split_with_sizes(sent), pieces, strict=True):
                part.view(piece.shape).copy_(piece)
        width = outgoing.element_size()
        self.collectives.all_to_all_single(
            as_bytes(incoming),
            as_bytes(outgoing),
            [count * width for count in counts],
            [count * width for count in sent],
            group=self._group_for(outgoing),
        )
        return list(incoming.split_with_sizes(list(counts)))

    def barrier(self) -> None:
        # On a mixed group with a bound device, dist.barrier would use the accelerator.
        self.all_reduce(torch.zeros(1, device="cpu"))

    def close(self) -> None:
        """Drop the handles. `WorkerParallelGroups.destroy` destroys the process groups."""
        self.device_group = self.cpu_group = None

    def _group_for(self, x: Tensor) -> dist.ProcessGroup:
        group = self.device_group if x.device.type == self.device_type else self.cpu_group
        assert group is not None
        return group


def world_barrier(device: torch.device, world_size: int) -> None:
    """Wait for every rank of the default group, on the host if it has a CPU backend."""
    on_host = "cpu:" in dist.get_backend_config()
    token = torch.zeros(1, device="cpu" if on_host else device)
    try:
        dist.all_reduce(token)
        token.item()  # an accelerator's collective is only queued until its result is read
    except RuntimeError as error:
        raise CollectiveError(f"the barrier of all {world_size} ranks failed: {error}") from error
