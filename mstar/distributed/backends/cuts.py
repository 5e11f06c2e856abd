"""How a collective cuts and joins a tensor, checked once for each shape."""

from dataclasses import dataclass
from functools import lru_cache

import torch

from mstar.mesh import split_sizes

Sizes = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Cut:
    """Sizes are in the order of `group_members`. It hashes by identity, which makes it a cheap key."""

    shape: Sizes
    dtype: torch.dtype
    places: Sizes  # of each member among the sorted ranks
    member: int  # this one
    scatter_dim: int | None  # None: every member gets the whole
    scatter_sizes: Sizes
    gather_dim: int
    gather_sizes: Sizes | None  # None: the members have to tell each other

    def incoming_shape(self, length: int) -> list[int]:
        """Of a piece for this member that is `length` long on `gather_dim`."""
        shape = list(self.shape)
        if self.scatter_dim is not None:
            shape[self.scatter_dim] = self.scatter_sizes[self.member]
        shape[self.gather_dim] = length
        return shape


@lru_cache(maxsize=1024)
def plan_cut(
    shape: Sizes,
    dtype: torch.dtype,
    places: Sizes,
    member: int,
    scatter_dim: int | None,
    scatter_sizes: Sizes | None,
    gather_dim: int,
    gather_sizes: Sizes | None,
) -> Cut:
    """Raises before anything is sent, so that a refused call leaves the group in step."""
    members, own = len(places), list(shape)
    gather_dim = _positive(gather_dim, shape)
    if scatter_dim is not None:
        scatter_dim = _positive(scatter_dim, shape)
        length = shape[scatter_dim]
        if scatter_sizes is None:
            scatter_sizes = tuple(split_sizes(length, members))
        elif len(scatter_sizes) != members or sum(scatter_sizes) != length or min(scatter_sizes) < 0:
            raise ValueError(f"sizes {list(scatter_sizes)} do not cut {length} into {members} parts")
        own[scatter_dim] = scatter_sizes[member]
    if gather_sizes is not None and (
        len(gather_sizes) != members or gather_sizes[member] != own[gather_dim] or min(gather_sizes) < 0
    ):
        raise ValueError(
            f"sizes {list(gather_sizes)} need {members} lengths, with {own[gather_dim]} at {member}"
        )
    return Cut(
        tuple(shape), dtype, places, member, scatter_dim, scatter_sizes or (), gather_dim, gather_sizes
    )


def _positive(dim: int, shape: Sizes) -> int:
    if not -len(shape) <= dim < len(shape):
        raise IndexError(f"a tensor of shape {list(shape)} has no dimension {dim}")
    return dim % len(shape)
