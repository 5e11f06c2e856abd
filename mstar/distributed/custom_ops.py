"""The collectives as torch custom ops, which `CommGroup` calls while `torch.compile` traces it.

The compiler sees only shapes. When its graph runs, each op calls the group's ordinary method, so checks,
errors, the transport and the count of collectives are those of eager code.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.library import custom_op

if TYPE_CHECKING:
    from mstar.distributed.comm_group import CommGroup

_groups: "weakref.WeakValueDictionary[int, CommGroup]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_is_dry_run = ContextVar("is_dry_run", default=False)

# Every op claims to write to this. Otherwise the compiler could drop a collective whose result one rank
# does not use, or order two of them differently on ranks whose shapes differ.
with torch.inference_mode(False):
    ORDER = torch.zeros(1, device="cpu")


def register(group: "CommGroup") -> Tensor:
    """What stands for `group` in an op. A number would become part of the graph, and of its cache key."""
    _groups[number := next(_numbers)] = group
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """Compiled collectives send nothing and give meaningless values, so that a rank can compile alone."""
    token = _is_dry_run.set(True)
    try:
        yield
    finally:
        _is_dry_run.reset(token)


@custom_op("mstar::all_reduce", mutates_args=("order", "x"))
def all_reduce(order: Tensor, group: Tensor, x: Tensor) -> None:
    if not _is_dry_run.get():
        _write_back(x, _groups[int(group)].all_reduce(x))


@custom_op("mstar::broadcast", mutates_args=("order", "x"))
def broadcast(order: Tensor, group: Tensor, x: Tensor, src: int) -> None:
    if not _is_dry_run.get():
        _write_back(x, _groups[int(group)].broadcast(x, src))


@custom_op("mstar::barrier", mutates_args=("order",))
def barrier(order: Tensor, group: Tensor) -> None:
    if not _is_dry_run.get():
        _groups[int(group)].barrier()


@custom_op("mstar::all_gather", mutates_args=("order",))
def all_gather(order: Tensor, group: Tensor, x: Tensor, dim: int, sizes: Sequence[int] | None) -> Tensor:
    if _is_dry_run.get():
        return _resized(x, dim, sum(sizes or [x.size(dim)] * _groups[int(group)].world_size)).zero_()
    return _groups[int(group)].all_gather(x, dim, sizes).contiguous()


@all_gather.register_fake
def _(order: Tensor, group: Tensor, x: Tensor, dim: int, sizes: Sequence[int] | None) -> Tensor:
    return _resized(x, dim, _total(sizes))


@custom_op("mstar::reduce_scatter", mutates_args=("order",))
def reduce_scatter(
    order: Tensor, group: Tensor, x: Tensor, dim: int, sizes: Sequence[int], position: int
) -> Tensor:
    if _is_dry_run.get():
        return _resized(x, dim, sizes[position]).zero_()
    return _groups[int(group)].reduce_scatter(x, dim, sizes).contiguous()


@reduce_scatter.register_fake
def _(order: Tensor, group: Tensor, x: Tensor, dim: int, sizes: Sequence[int], position: int) -> Tensor:
    return _resized(x, dim, sizes[position])


@custom_op("mstar::all_to_all", mutates_args=("order",))
def all_to_all(
    order: Tensor,
    group: Tensor,
    x: Tensor,
    scatter_dim: int,
    gather_dim: int,
    scatter_sizes: Sequence[int],
    gather_sizes: Sequence[int] | None,
    position: int,
) -> Tensor:
    if _is_dry_run.get():
        piece = _resized(x, scatter_dim, scatter_sizes[position])
        lengths = gather_sizes or [piece.size(gather_dim)] * len(scatter_sizes)
        return _resized(piece, gather_dim, sum(lengths)).zero_()
    return (
        _groups[int(group)].all_to_all(x, scatter_dim, gather_dim, scatter_sizes, gather_sizes).contiguous()
    )


@all_to_all.register_fake
def _(
    order: Tensor,
    group: Tensor,
    x: Tensor,
    scatter_dim: int,
    gather_dim: int,
    scatter_sizes: Sequence[int],
    gather_sizes: Sequence[int] | None,
    position: int,
) -> Tensor:
    return _resized(_resized(x, scatter_dim, scatter_sizes[position]), gather_dim, _total(gather_sizes))


def or_even(sizes: Sequence[int] | None, total: int, parts: int) -> Sequence[int]:
    """`sizes`, or those of `split_sizes`, whose comparison would tie a graph to one remainder."""
    return [(total + parts - 1 - part) // parts for part in range(parts)] if sizes is None else sizes


def _write_back(x: Tensor, result: Tensor) -> None:
    if result is not x:  # the compiler chose a layout that is not contiguous
        x.copy_(result)


def _total(sizes: Sequence[int] | None) -> int | torch.SymInt:
    """Without `sizes`, only the members' exchange will tell."""
    return torch.library.get_ctx().new_dynamic_size() if sizes is None else sum(sizes)


def _resized(x: Tensor, dim: int, length: int | torch.SymInt) -> Tensor:
    shape: list[int | torch.SymInt] = list(x.shape)
    shape[dim] = length
    return x.new_empty(shape)
