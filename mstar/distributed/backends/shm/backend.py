"""Collectives as rounds on a segment."""

import math
import zlib
from array import array
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from mstar.distributed.backends.cuts import Cut
from mstar.distributed.backends.shm.semaphore_barrier import SLOT_BYTES, Rounds
from mstar.distributed.errors import CollectiveError
from mstar.mesh import name_ranks, split_sizes

# A note begins with one of these, so that members in different collectives get an error and not garbage.
ALL_REDUCE, BROADCAST, BARRIER, EXCHANGE, DEAL = range(5)
MOST_DIMS = 11  # that a note has room for
TOO_LARGE = -1  # in place of the number of dimensions
# Above this, each member sums only its share. That saves more than the second round costs.
DIRECT_SUM_BYTES = 128 * 2**10
MOST_CACHED = 256

K = TypeVar("K")
V = TypeVar("V")


class _Shares(NamedTuple):
    """The views with which one member sums its share of a tensor."""

    note: bytes
    around_own: list[int]  # the lengths before, of and after its share
    before: Tensor  # in its own slot
    after: Tensor
    terms: list[Tensor]  # its share in each slot
    totals: list[Tensor]  # each member's sum, on the other side


class SharedMemory:
    """One member's end. Lists are in ascending rank order, unless a `Cut` gives another.

    A torch call costs a microsecond or more, which is most of a small collective. So the views into the
    slots are made once for each shape, and kept.
    """

    def __init__(self, rounds: Rounds) -> None:
        self._rounds = rounds
        self._place, self._size = rounds.place, len(rounds.ranks)
        self._sums: dict[tuple[torch.Size, torch.dtype], tuple[bytes, bytes, list[list[Tensor]]]] = {}
        self._shares: dict[tuple[int, torch.dtype, int], _Shares] = {}
        self._dealt: dict[Cut, tuple[bytes, list[Tensor]]] = {}
        self._received: dict[tuple[Cut, int, bytes], tuple[Tensor, ...]] = {}

    def all_reduce(self, x: Tensor) -> None:
        """Summed in rank order whatever the size, so that all members get the same bits."""
        plan = self._sums.get((x.shape, x.dtype))
        if plan is None:
            if x.nbytes > SLOT_BYTES:
                self._meet_alike(self._note(ALL_REDUCE, _code(x.dtype), x.numel()))  # chunks hide the length
                for chunk in x.view(-1).split(SLOT_BYTES // x.element_size()):
                    self.all_reduce(chunk)
                return
            if x.nbytes > DIRECT_SUM_BYTES and self._size > 2:
                self._sum_in_shares(x.view(-1))
                return
            note = self._note(ALL_REDUCE, _code(x.dtype), x.numel())
            sides = [[self._view(side, at, x.dtype, x.shape) for at in range(self._size)] for side in (0, 1)]
            plan = _keep(self._sums, (x.shape, x.dtype), (note, note * self._size, sides))
        note, expected, sides = plan
        slots = sides[self._rounds.side]
        slots[self._place].copy_(x)
        if (notes := self._rounds.meet(note)) != expected:
            raise self._out_of_step(notes, 3)
        if self._size == 2:  # two terms have one sum in either order
            x.add_(slots[1 - self._place])
        else:
            _sum(slots, x)

    def broadcast(self, data: Tensor, source: int) -> None:
        """`data` is flat bytes."""
        note = self._note(BROADCAST, source, len(data))
        for chunk in data.split(SLOT_BYTES):
            slot = self._view(self._rounds.side, source, torch.uint8, chunk.shape)
            if source == self._place:
                slot.copy_(chunk)
            self._meet_alike(note)
            if source != self._place:
                chunk.copy_(slot)

    def barrier(self) -> None:
        self._meet_alike(self._note(BARRIER))

    def deal(self, x: Tensor, cut: Cut) -> tuple[Tensor, ...]:
        """Each member's piece for this one, in one round, as views that hold until the next collective.

        Members show their whole tensor, with its shape in the note. If one of them does not fit its slot,
        all get nothing, and go on to `exchange`.
        """
        rounds = self._rounds
        side = rounds.side
        note, own = self._dealt.get(cut) or _keep(self._dealt, cut, self._plan_deal(cut))
        if own:
            own[side].copy_(x)
        key = cut, side, rounds.meet(note)
        return self._received.get(key) or _keep(self._received, key, self._find_pieces(*key))

    def exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        """Send each member its flat bytes, of any length, through a lane of this member's slot."""
        lane = SLOT_BYTES // self._size
        note = self._note(EXCHANGE, *map(len, outgoing))
        peers = [peer for peer in range(self._size) if peer != self._place]
        incoming[self._place].copy_(outgoing[self._place])
        done, longest = 0, 1
        while done < longest:
            slots = [self._rounds.slot(self._rounds.side, at, torch.uint8) for at in range(self._size)]
            for peer in peers:
                chunk = outgoing[peer][done : done + lane]
                slots[self._place].narrow(0, peer * lane, len(chunk)).copy_(chunk)
            notes = self._rounds.meet(note)
            if not done:
                longest = self._longest_message(notes, [len(each) for each in incoming])
            for peer in peers:
                chunk = incoming[peer][done : done + lane]
                chunk.copy_(slots[peer].narrow(0, self._place * lane, len(chunk)))
            done += lane

    def close(self) -> None:
        self._rounds.close()

    def _sum_in_shares(self, x: Tensor) -> None:
        """A reduce-scatter and then an all-gather, of a flat `x` that fits a slot."""
        key = len(x), x.dtype, self._rounds.side
        plan = self._shares.get(key) or _keep(self._shares, key, self._plan_shares(*key))
        before, own, after = x.split_with_sizes(plan.around_own)
        plan.before.copy_(before)
        plan.after.copy_(after)
        self._meet_alike(plan.note)
        _sum([*plan.terms[: self._place], own, *plan.terms[self._place + 1 :]], plan.totals[self._place])
        self._meet_alike(plan.note)
        torch.cat(plan.totals, out=x)

    def _plan_shares(self, length: int, dtype: torch.dtype, side: int) -> _Shares:
        sizes = split_sizes(length, self._size)
        around_own = [sum(sizes[: self._place]), sizes[self._place], sum(sizes[self._place + 1 :])]
        with torch.inference_mode(False):
            slots = [self._view(side, at, dtype, [length]).split(around_own) for at in range(self._size)]
        before, _, after = slots[self._place]
        totals = [self._view(1 - side, at, dtype, [size]) for at, size in enumerate(sizes)]
        note = self._note(ALL_REDUCE, _code(dtype), length)
        return _Shares(note, around_own, before, after, [slot[1] for slot in slots], totals)

    def _plan_deal(self, cut: Cut) -> tuple[bytes, list[Tensor]]:
        what = _code(cut.dtype), -1 if cut.scatter_dim is None else cut.scatter_dim, cut.gather_dim
        if math.prod(cut.shape) * cut.dtype.itemsize > SLOT_BYTES or len(cut.shape) > MOST_DIMS:
            return self._note(DEAL, *what, TOO_LARGE), []
        note = self._note(DEAL, *what, len(cut.shape), *cut.shape, *cut.scatter_sizes)
        return note, [self._view(side, self._place, cut.dtype, cut.shape) for side in (0, 1)]

    def _find_pieces(self, cut: Cut, side: int, notes: bytes) -> tuple[Tensor, ...]:
        rows = self._rows(notes)
        if any(row[:4] != rows[self._place][:4] for row in rows):
            raise self._out_of_step(notes, 4)
        if any(row[4] == TOO_LARGE for row in rows):
            return ()
        pieces = []
        for member, place in enumerate(cut.places):
            dims, *numbers = rows[place][4:]
            if dims != len(cut.shape):
                raise self._out_of_step(notes, 5)
            piece, sizes = self._view(side, place, cut.dtype, numbers[:dims]), numbers[dims:]
            if cut.scatter_dim is not None:
                piece = piece.narrow(cut.scatter_dim, sum(sizes[: cut.member]), sizes[cut.member])
            length = cut.gather_sizes[member] if cut.gather_sizes else piece.size(cut.gather_dim)
            if list(piece.shape) != cut.incoming_shape(length):
                raise self._unexpected(place, list(piece.shape), cut.incoming_shape(length))
            pieces.append(piece)
        return tuple(pieces)

    def _longest_message(self, notes: bytes, expected: Sequence[int]) -> int:
        rows = self._rows(notes)
        if any(row[0] != EXCHANGE for row in rows):
            raise self._out_of_step(notes, 1)
        for place, row in enumerate(rows):
            if row[1 + self._place] != expected[place]:
                raise self._unexpected(place, f"{row[1 + self._place]} bytes", expected[place])
        return max(max(row[1:]) for row in rows)

    def _view(self, side: int, place: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        with torch.inference_mode(False):
            return self._rounds.slot(side, place, dtype)[: math.prod(shape)].view(shape)

    def _note(self, *numbers: int) -> bytes:
        return array("q", numbers).tobytes().ljust(self._rounds.note_bytes, b"\0")

    def _rows(self, notes: bytes) -> list[list[int]]:
        numbers, width = array("q", notes).tolist(), self._rounds.note_bytes // 8
        return [numbers[at : at + width] for at in range(0, len(numbers), width)]

    def _meet_alike(self, note: bytes) -> None:
        if (notes := self._rounds.meet(note)) != note * self._size:
            raise self._out_of_step(notes, 3)

    def _out_of_step(self, notes: bytes, compared: int) -> CollectiveError:
        ranks, rows = self._rounds.ranks, [row[:compared] for row in self._rows(notes)]
        others = name_ranks(rank for rank, row in zip(ranks, rows, strict=True) if row != rows[self._place])
        return self._rounds.fail(
            f"{others} and rank {ranks[self._place]} differ in the collective, its dtype or its shape"
        )

    def _unexpected(self, place: int, sent: object, expected: object) -> CollectiveError:
        sender, receiver = self._rounds.ranks[place], self._rounds.ranks[self._place]
        return self._rounds.fail(f"rank {sender} sent {sent} where rank {receiver} expected {expected}")


def _sum(terms: Sequence[Tensor], total: Tensor) -> None:
    torch.add(terms[0], terms[1], out=total)
    for term in terms[2:]:
        total.add_(term)


def _code(dtype: torch.dtype) -> int:
    return zlib.crc32(str(dtype).encode())


def _keep(cache: dict[K, V], key: K, value: V) -> V:
    if len(cache) >= MOST_CACHED:
        cache.clear()
    cache[key] = value
    return value
