"""The collectives that model code uses."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mstar.distributed.errors import CollectiveError
from mstar.distributed.transport import Transport
from mstar.mesh import split_sizes

T = TypeVar("T")


class CommGroup:
    """One TP or SP group as one member sees it.

    Shards, sizes and `src` all follow the order of `group_members`, which need not ascend. Shards may
    be uneven or empty. Passing their sizes saves an exchange on the host. In a group of one, every
    collective returns its input.
    """

    def __init__(self, members: Sequence[int], global_rank: int, transport: Transport | None = None) -> None:
        self.group_members = list(members)
        self.global_rank = global_rank
        self.rank = self.group_members.index(global_rank)
        self.world_size = len(members)
        self._transport = transport or Transport(tuple(sorted(members)), global_rank)
        # torch sorts a group's ranks, so the order is mapped on the way in and out.
        self._member_at = [self.group_members.index(rank) for rank in self._transport.ranks]
        self._place_of = [self._transport.ranks.index(rank) for rank in members]

    def __repr__(self) -> str:
        return f"CommGroup({self.group_members}, rank={self.rank})"

    @property
    def device_group(self) -> dist.ProcessGroup | None:
        """None in a group of one, and before `init_dist`."""
        return self._transport.device_group

    @property
    def cpu_group(self) -> dist.ProcessGroup | None:
        return self._transport.cpu_group

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over all members. A contiguous `x` is overwritten with it."""
        if self.world_size > 1:
            x = x.contiguous()
            self._run(self._transport.all_reduce, x)
        return x

    def broadcast(self, x: Tensor, src: int = 0) -> Tensor:
        """The `x` of `group_members[src]`. A contiguous `x` is overwritten with it."""
        if not 0 <= src < self.world_size:
            raise ValueError(f"src is a place in {self.group_members}, so it cannot be {src}")
        if self.world_size > 1:
            x = x.contiguous()
            self._run(self._transport.broadcast, x, self._place_of[src])
        return x

    def barrier(self) -> None:
        """Wait for all members, on the host."""
        if self.world_size > 1:
            self._run(self._transport.barrier)

    def all_gather(self, x: Tensor, dim: int = -1, sizes: Sequence[int] | None = None) -> Tensor:
        """All members' `x`, joined along `dim`."""
        if self.world_size == 1:
            return x
        shapes = self._shapes_from([x] * self.world_size, dim, sizes)
        counts = [math.prod(shapes[member]) for member in self._member_at]
        return torch.cat(self._unflatten(self._run(self._transport.all_gather, x, counts), shapes), dim)

    def reduce_scatter(self, x: Tensor, dim: int = -1, sizes: Sequence[int] | None = None) -> Tensor:
        """This member's part, along `dim`, of the sum. By default it is cut as `torch.tensor_split` does."""
        if self.world_size == 1:
            return x
        pieces = self._split(x, dim, sizes)
        received = self._exchange(pieces, [pieces[self.rank].shape] * self.world_size)
        return torch.stack(received).sum(0, dtype=x.dtype)

    def all_to_all(
        self,
        x: Tensor,
        scatter_dim: int,
        gather_dim: int,
        scatter_sizes: Sequence[int] | None = None,
        gather_sizes: Sequence[int] | None = None,
    ) -> Tensor:
        """Cut `x` along `scatter_dim`, send member i piece i, and join what arrives along `gather_dim`."""
        if self.world_size == 1:
            return x
        pieces = self._split(x, scatter_dim, scatter_sizes)
        return torch.cat(
            self._exchange(pieces, self._shapes_from(pieces, gather_dim, gather_sizes)), gather_dim
        )

    def _split(self, x: Tensor, dim: int, sizes: Sequence[int] | None) -> Sequence[Tensor]:
        if sizes is None:
            sizes = split_sizes(x.size(dim), self.world_size)
        elif len(sizes) != self.world_size or sum(sizes) != x.size(dim):
            raise ValueError(f"sizes {list(sizes)} do not cut {x.size(dim)} into {self.world_size} parts")
        return x.split_with_sizes(list(sizes), dim)

    def _shapes_from(
        self, pieces: Sequence[Tensor], dim: int, sizes: Sequence[int] | None
    ) -> list[list[int]]:
        """The shape of what each member sends here, given what this one sends to each."""
        own = pieces[self.rank]
        if sizes is None:
            lengths = torch.tensor([[piece.size(dim)] for piece in pieces], device="cpu")
            sizes = [int(length) for length in self._exchange(lengths.unbind(), [[1]] * self.world_size)]
        elif len(sizes) != self.world_size or sizes[self.rank] != own.size(dim):
            raise ValueError(
                f"sizes {list(sizes)} need {self.world_size} entries, with {own.size(dim)} at {self.rank}"
            )
        shapes = [list(own.shape) for _ in sizes]
        for shape, size in zip(shapes, sizes, strict=True):
            shape[dim] = size
        return shapes

    def _exchange(self, pieces: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        outgoing = [pieces[member] for member in self._member_at]
        counts = [math.prod(shapes[member]) for member in self._member_at]
        return self._unflatten(self._run(self._transport.exchange, outgoing, counts), shapes)

    def _unflatten(self, received: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        return [received[place].view(shape) for place, shape in zip(self._place_of, shapes, strict=True)]

    def _run(self, primitive: Callable[..., T], *args: object) -> T:
        transport = self._transport
        if transport.device_group is None:
            raise RuntimeError(f"the group {transport.ranks} is not running: call init_dist first")
        transport.collectives_entered += 1
        try:
            return primitive(*args)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CollectiveError(f"a collective of the group {transport.ranks} failed: {error}") from error
