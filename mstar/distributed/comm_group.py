"""`CommGroup`: the collectives that model code uses."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mstar.distributed import custom_ops as ops
from mstar.distributed.backends.base import as_one
from mstar.distributed.backends.cuts import plan_cut
from mstar.distributed.backends.transport import Transport
from mstar.distributed.errors import CollectiveError
from mstar.mesh import split_sizes

T = TypeVar("T")


class CommGroup:
    """One group along a mesh axis, such as a TP or SP group, as one member sees it.

    Shards, sizes, `rank` and `src` go by *position*, the index in `group_members`, which need not ascend.
    torch sorts a group's ranks, so backends go by *group rank*, the index among the sorted members:

        group_members   7  4  5
        position        0  1  2
        group rank      2  0  1

    Shards may be uneven or empty. Passing their sizes saves an exchange on the host. In a group of one, every
    collective returns its input. No gradient flows through a collective, and one thread at a time calls.
    """

    def __init__(self, members: Sequence[int], global_rank: int, transport: Transport | None = None) -> None:
        self.group_members = list(members)
        self.global_rank = global_rank
        self.rank = self.group_members.index(global_rank)
        self.world_size = len(members)
        self._transport = transport or Transport(tuple(sorted(members)), global_rank)
        ascending = sorted(members)
        self._group_ranks = tuple(ascending.index(rank) for rank in members)  # by position
        self._key = ops.register(self)

    def __repr__(self) -> str:
        return f"CommGroup({self.group_members}, rank={self.rank})"

    def renumbered(self, numbers: Sequence[int]) -> "CommGroup":
        """The same group, in which torch's global rank `r` is called `numbers[r]`.

        The numbers must ascend, so that every member keeps its group rank.
        """
        if list(numbers) != sorted(set(numbers)):
            raise ValueError(f"the numbers {list(numbers)} do not ascend")
        members = [numbers[rank] for rank in self.group_members]
        return CommGroup(members, numbers[self.global_rank], self._transport)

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
            x = (x.detach() if x.requires_grad else x).contiguous()
            if is_dynamo_compiling():
                ops.all_reduce(ops.ORDER, self._key, x)
            else:
                self._run(self._transport.backend.all_reduce, x)
        return x

    def broadcast(self, x: Tensor, src: int = 0) -> Tensor:
        """The `x` of `group_members[src]`. A contiguous `x` is overwritten with it."""
        if not 0 <= src < self.world_size:
            raise ValueError(f"src is a place in {self.group_members}, so it cannot be {src}")
        if self.world_size > 1:
            x = (x.detach() if x.requires_grad else x).contiguous()
            if is_dynamo_compiling():
                ops.broadcast(ops.ORDER, self._key, x, src)
            else:
                self._run(self._transport.backend.broadcast, x, self._group_ranks[src])
        return x

    def barrier(self) -> None:
        """Wait for all members, on the host."""
        if self.world_size > 1:
            if is_dynamo_compiling():
                ops.barrier(ops.ORDER, self._key)
            else:
                self._run(self._transport.backend.barrier)

    def all_gather(self, x: Tensor, dim: int = -1, sizes: Sequence[int] | None = None) -> Tensor:
        """All members' `x`, joined along `dim`."""
        if self.world_size == 1:
            return x
        if is_dynamo_compiling():
            return cast(Tensor, ops.all_gather(ops.ORDER, self._key, x.detach(), dim, sizes))
        return torch.cat(self._deal(x, None, None, dim, sizes), dim)

    def reduce_scatter(self, x: Tensor, dim: int = -1, sizes: Sequence[int] | None = None) -> Tensor:
        """This member's part, along `dim`, of the sum. By default it is cut as `torch.tensor_split` does."""
        if self.world_size == 1:
            return x
        if is_dynamo_compiling():
            sizes = ops.or_even(sizes, x.size(dim), self.world_size)
            return cast(Tensor, ops.reduce_scatter(ops.ORDER, self._key, x.detach(), dim, sizes, self.rank))
        if sizes is None:
            sizes = split_sizes(x.size(dim), self.world_size)
        terms = self._deal(x, dim, sizes, dim, list(sizes[self.rank : self.rank + 1]) * self.world_size)
        return torch.stack(list(terms)).sum(0, dtype=x.dtype)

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
        if is_dynamo_compiling():
            sizes = ops.or_even(scatter_sizes, x.size(scatter_dim), self.world_size), gather_sizes
            dims = scatter_dim, gather_dim
            return cast(Tensor, ops.all_to_all(ops.ORDER, self._key, x.detach(), *dims, *sizes, self.rank))
        pieces = self._deal(x, scatter_dim, scatter_sizes, gather_dim, gather_sizes)
        if (
            gather_dim == 0
            and self._transport.backend.gives_own_memory
            and (flat := as_one(pieces)) is not None
        ):
            return flat.view(sum(map(len, pieces)), *pieces[0].shape[1:])
        return torch.cat(pieces, gather_dim)

    def exchange(
        self, sends: Mapping[int, Tensor], shapes: Mapping[int, Sequence[int]], like: Tensor
    ) -> dict[int, Tensor]:
        """Point to point: send each position its tensor, and get one of `shapes` from each of those.

        All members call, also those with nothing to send or get. All tensors have the dtype and the device
        of `like`. Only these bytes move, and no order of sends and receives can deadlock.
        As with torch's `recv`, the caller must see to it that a shape is that of what is sent.
        """
        if strangers := sorted({*sends, *shapes}.difference(range(self.world_size))):
            raise ValueError(f"the peers are places in {self.group_members}, so one cannot be {strangers[0]}")
        if any((x.dtype, x.device) != (like.dtype, like.device) for x in sends.values()):
            raise ValueError(f"all tensors must be {like.dtype} on {like.device}, as `like` is")
        nothing = like.new_empty(0)
        own, wanted = sends.get(self.rank, nothing), math.prod(shapes.get(self.rank, [0]))
        if own.numel() != wanted:
            raise ValueError(f"this member sends itself {own.numel()} values, but expects {wanted}")
        if self.world_size == 1:
            return {peer: own.reshape(shape) for peer, shape in shapes.items()}
        pieces, counts = [nothing] * self.world_size, [0] * self.world_size
        for peer, x in sends.items():
            pieces[self._group_ranks[peer]] = x.detach()
        for peer, shape in shapes.items():
            counts[self._group_ranks[peer]] = math.prod(shape)
        received = self._run(self._transport.backend.all_to_all, pieces, counts)
        return {peer: received[self._group_ranks[peer]].view(shape) for peer, shape in shapes.items()}

    def _deal(
        self,
        x: Tensor,
        scatter_dim: int | None,
        scatter_sizes: Sequence[int] | None,
        gather_dim: int,
        gather_sizes: Sequence[int] | None,
    ) -> tuple[Tensor, ...]:
        """The piece that each member sends here. The caller copies them before the next collective."""
        cut = plan_cut(
            x.shape,
            x.dtype,
            self._group_ranks,
            self.rank,
            scatter_dim,
            None if scatter_sizes is None else tuple(scatter_sizes),
            gather_dim,
            None if gather_sizes is None else tuple(gather_sizes),
        )
        if x.requires_grad:
            x = x.detach()
        return self._run(self._transport.backend.deal, x, cut)

    def _run(self, collective: Callable[..., T], *args: object) -> T:
        transport = self._transport
        backend = transport.backend
        if not backend.is_running:
            raise RuntimeError(f"the group {transport.ranks} is not running: call init_dist first")
        backend.collectives_entered += 1
        try:
            return collective(*args)
        except (CollectiveError, torch.OutOfMemoryError):
            raise
        except RuntimeError as error:
            raise CollectiveError(f"a collective of the group {transport.ranks} failed: {error}") from error
