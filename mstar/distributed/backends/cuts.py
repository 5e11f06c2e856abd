"""`Cut`: how a collective splits and concatenates a tensor, validated once for each shape and cached."""

from dataclasses import dataclass
from functools import lru_cache

import torch

from mstar.mesh import split_sizes

Sizes = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Cut:
    """Sizes are indexed by position in `group_members`. It hashes by identity, so it is a cheap key."""

    shape: Sizes
    dtype: torch.dtype
    group_ranks: tuple[int, ...]  # by position
    positions: tuple[int, ...]  # by group rank
    position: int  # this member's
    scatter_dim: int | None  # None: every member gets the whole tensor
    scatter_sizes: Sizes
    gather_dim: int
    gather_sizes: Sizes | None  # None: unknown until the members exchange them

    def incoming_shape(self, length: int) -> list[int]:
        """The shape of a piece sent to this member, given its `length` on `gather_dim`."""
        shape = list(self.shape)
        if self.scatter_dim is not None:
            shape[self.scatter_dim] = self.scatter_sizes[self.position]
        shape[self.gather_dim] = length
        return shape


@lru_cache(maxsize=1024)
def plan_cut(
    shape: Sizes,
    dtype: torch.dtype,
    group_ranks: tuple[int, ...],
    position: int,
    scatter_dim: int | None,
    scatter_sizes: Sizes | None,
    gather_dim: int,
    gather_sizes: Sizes | None,
) -> Cut:
    """Raises before anything is sent, so that a refused call leaves the group in step."""
    members, own = len(group_ranks), list(shape)
    gather_dim = _normalize_dim(gather_dim, shape)
    if scatter_dim is not None:
        scatter_dim = _normalize_dim(scatter_dim, shape)
        length = shape[scatter_dim]
        if scatter_sizes is None:
            scatter_sizes = tuple(split_sizes(length, members))
        elif len(scatter_sizes) != members or sum(scatter_sizes) != length or min(scatter_sizes) < 0:
            raise ValueError(f"sizes {list(scatter_sizes)} do not cut {length} into {members} parts")
        own[scatter_dim] = scatter_sizes[position]
    if gather_sizes is not None and (
        len(gather_sizes) != members or gather_sizes[position] != own[gather_dim] or min(gather_sizes) < 0
    ):
        raise ValueError(
            f"sizes {list(gather_sizes)} need {members} lengths, with {own[gather_dim]} at {position}"
        )
    return Cut(
        shape=tuple(shape),
        dtype=dtype,
        group_ranks=group_ranks,
        positions=tuple(map(group_ranks.index, range(members))),
        position=position,
        scatter_dim=scatter_dim,
        scatter_sizes=scatter_sizes or (),
        gather_dim=gather_dim,
        gather_sizes=gather_sizes,
    )


def _normalize_dim(dim: int, shape: Sizes) -> int:
    if not -len(shape) <= dim < len(shape):
        raise IndexError(f"a tensor of shape {list(shape)} has no dimension {dim}")
    return dim % len(shape)
