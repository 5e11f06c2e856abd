"""The `Backend` interface: the collectives that `CommGroup` needs from whatever moves its tensors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from mstar.distributed.backends.cuts import Cut


class Backend(ABC):
    """One member's end of a group of two or more ranks.

    Lists are indexed by group rank, unless a `Cut` gives another order. A new collective that can be built
    from the abstract methods belongs here, as `deal` does; a backend overrides it only to be faster.
    """

    gives_own_memory = False  # so that what it returns need not be copied before the next collective

    def __init__(self) -> None:
        # `CommGroup` adds one for each call. A call that is several collectives adds the others itself.
        self.collectives_entered = 0

    @property
    @abstractmethod
    def is_running(self) -> bool: ...

    @abstractmethod
    def all_reduce(self, x: Tensor) -> None:
        """Overwrite the contiguous `x` with the sum over all members."""

    @abstractmethod
    def broadcast_bytes(self, data: Tensor, src: int) -> None:
        """Overwrite the flat uint8 `data` with that of the group rank `src`."""

    @abstractmethod
    def all_gather(self, x: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Each member's `x`, flat. `counts` has their numbers of elements."""

    @abstractmethod
    def all_to_all(self, pieces: Sequence[Tensor], counts: Sequence[int]) -> list[Tensor]:
        """Send each member its piece. Returns what each sent here, flat, with `counts` elements."""

    @abstractmethod
    def barrier(self) -> None:
        """Wait for all members, on the host."""

    @abstractmethod
    def close(self) -> None: ...

    def broadcast(self, x: Tensor, src: int) -> None:
        """Overwrite the contiguous `x` with that of the group rank `src`."""
        if is_lazy(x):
            self.broadcast(plain := x.clone(), src)
            x.copy_(plain)
        else:
            self.broadcast_bytes(as_bytes(x), src)

    def deal(self, x: Tensor, cut: Cut) -> tuple[Tensor, ...]:
        """Send each member its piece of `x`, or all of it, as `cut` says.

        Returns the pieces that arrive, by position. They may be views that the next collective overwrites.
        """
        if cut.scatter_dim is None:
            pieces = [x] * len(cut.positions)
        else:
            by_position = x.split_with_sizes(cut.scatter_sizes, cut.scatter_dim)
            pieces = [by_position[position] for position in cut.positions]
        lengths = cut.gather_sizes
        if lengths is None:
            lengths = self._exchange_lengths(pieces, cut)
            self.collectives_entered += 1
        shapes = [cut.incoming_shape(length) for length in lengths]
        counts = [math.prod(shapes[position]) for position in cut.positions]
        received = self.all_gather(x, counts) if cut.scatter_dim is None else self.all_to_all(pieces, counts)
        return tuple(
            received[sender].view(shape) for sender, shape in zip(cut.group_ranks, shapes, strict=True)
        )

    def _exchange_lengths(self, pieces: Sequence[Tensor], cut: Cut) -> tuple[int, ...]:
        """The `gather_sizes` that the caller left out, through an all-to-all on the host."""
        lengths = torch.tensor([piece.size(cut.gather_dim) for piece in pieces], device="cpu")
        received = self.all_to_all(lengths.unbind(), [1] * len(pieces))
        return tuple(int(received[sender]) for sender in cut.group_ranks)


def is_lazy(x: Tensor) -> bool:
    """Whether `x` is conjugated or negated by a flag alone, so that its memory does not hold its values."""
    return x.is_conj() or x.is_neg()


def as_one(pieces: Sequence[Tensor]) -> Tensor | None:
    """Return a flat view of all the pieces, if they already lie in one buffer in this order."""
    first, end = pieces[0], pieces[0].storage_offset()
    for piece in pieces:
        is_next = piece.untyped_storage() is first.untyped_storage() and piece.storage_offset() == end
        if not (is_next and piece.is_contiguous()) or is_lazy(piece):
            return None
        end += piece.numel()
    return first.as_strided([end - first.storage_offset()], [1])


def as_bytes(x: Tensor) -> Tensor:
    """`x` as flat uint8, so that collectives that only move data take every dtype."""
    if not x.numel():
        return x.new_empty(0, dtype=torch.uint8)
    if is_lazy(x):
        x = x.clone()
    # A single element counts as contiguous whatever its stride, but viewing it as bytes needs a stride of 1.
    return x.contiguous().as_strided([x.numel()], [1]).view(torch.uint8)
