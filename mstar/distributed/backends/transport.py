"""The process groups of one tuple, and the few primitives that `CommGroup` builds on."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from mstar.distributed.backends.shm import SharedMemory
from mstar.mesh import Ranks


class Transport:
    """Shared by every `CommGroup` with the same members. Lists here are in ascending rank order."""

    def __init__(self, ranks: Ranks, rank: int) -> None:
        self.ranks = ranks
        self.place = ranks.index(rank)
        self.device_type = "cpu"
        self.device_group: dist.ProcessGroup | None = None
        self.cpu_group: dist.ProcessGroup | None = None
        self.may_share_memory = True  # False, on all members before `init_dist`, keeps it on gloo
        self.shared: SharedMemory | None = None  # on all members or on none
        # Of the members of a stalled group, the one that has entered the fewest holds up the rest.
        self.collectives_entered = 0
        self.creation_seconds = 0.0

    @property
    def uses_shared_memory(self) -> bool:
        return self.shared is not None

    def all_reduce(self, x: Tensor) -> None:
        if self.shared:
            self.shared.all_reduce(x)
        elif _is_lazy(x):
            self.all_reduce(plain := x.clone())
            x.copy_(plain)
        else:
            dist.all_reduce(x, group=self._group_for(x))

    def broadcast(self, x: Tensor, source: int) -> None:
        if _is_lazy(x):
            self.broadcast(plain := x.clone(), source)
            x.copy_(plain)
        elif self.shared:
            self.shared.broadcast(_as_bytes(x), source)
        else:
            dist.broadcast(_as_bytes(x), self.ranks[source], group=self._group_for(x))

    def all_gather(self, x: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Each member's `x`, flat. `counts` has their numbers of elements."""
        if self.shared:
            return self.exchange([x.contiguous()] * len(counts), counts)
        gathered = x.new_empty(len(counts), max(counts))
        own = x.reshape(-1)
        if len(own) < max(counts):  # gloo gathers equal sizes only
            own = torch.cat([own, own.new_zeros(max(counts) - len(own))])
        if max(counts):
            dist.all_gather([_as_bytes(row) for row in gathered], _as_bytes(own), group=self._group_for(x))
        return [row[:count] for row, count in zip(gathered, counts, strict=True)]

    def exchange(self, pieces: Sequence[Tensor], counts: Sequence[int]) -> list[Tensor]:
        """Send each member its piece. Returns what each sent here, flat, with `counts` elements."""
        incoming = pieces[0].new_empty(sum(counts))
        received = list(incoming.split_with_sizes(list(counts)))
        if self.shared:
            self.shared.exchange(list(map(_as_bytes, pieces)), list(map(_as_bytes, received)))
            return received
        sent = [piece.numel() for piece in pieces]
        outgoing = incoming.new_empty(sum(sent))
        for slot, piece in zip(outgoing.split_with_sizes(sent), pieces, strict=True):
            slot.view(piece.shape).copy_(piece)
        width = outgoing.element_size()
        dist.all_to_all_single(
            _as_bytes(incoming),
            _as_bytes(outgoing),
            [count * width for count in counts],
            [count * width for count in sent],
            group=self._group_for(outgoing),
        )
        return received

    def barrier(self) -> None:
        if self.shared:
            self.shared.barrier()
        else:  # on a bound mixed group, dist.barrier would use the accelerator
            self.all_reduce(torch.zeros(1, device="cpu"))

    def close(self) -> None:
        if self.shared:
            self.shared.close()
        self.device_group = self.cpu_group = self.shared = None

    def _group_for(self, x: Tensor) -> dist.ProcessGroup:
        group = self.device_group if x.device.type == self.device_type else self.cpu_group
        assert group is not None
        return group


def _is_lazy(x: Tensor) -> bool:
    """Whether `x` is conjugated or negated by a flag alone, so that its memory does not hold its values."""
    return x.is_conj() or x.is_neg()


def _as_bytes(x: Tensor) -> Tensor:
    """Backends that only move data then take every dtype."""
    if not x.numel():
        return x.new_empty(0, dtype=torch.uint8)
    if _is_lazy(x):
        x = x.clone()
    # A single element counts as contiguous whatever its stride, but only a stride of 1 changes dtype.
    return x.contiguous().as_strided([x.numel()], [1]).view(torch.uint8)
