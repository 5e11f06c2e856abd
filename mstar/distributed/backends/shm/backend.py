"""The shared-memory backend: members copy tensors into slots, pass a barrier, and read the others' slots."""

import math
import zlib
from array import array
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from mstar.distributed.backends.base import Backend, as_bytes
from mstar.distributed.backends.cuts import Cut
from mstar.distributed.backends.shm.semaphore_barrier import SLOT_BYTES, SemaphoreBarrier
from mstar.distributed.errors import CollectiveError
from mstar.mesh import name_ranks, split_sizes

# A header is a row of int64s. It begins with one of these, so that members that call different collectives
# get an error and not garbage. What follows:
#   ALL_REDUCE   dtype, number of elements
#   BROADCAST    source, number of bytes
#   ALL_TO_ALL   number of bytes for each member
#   DEAL         dtype, scatter_dim, gather_dim, ndim, the shape, scatter_sizes
ALL_REDUCE, BROADCAST, BARRIER, ALL_TO_ALL, DEAL = range(5)
MAX_DIMS = 11  # the longest shape that fits a header
TOO_LARGE = -1  # the ndim of a tensor that does not fit its slot or its header
# Above this, each member sums only its shard. That saves more than the second round costs.
DIRECT_SUM_BYTES = 128 * 2**10
MAX_CACHED = 256

K = TypeVar("K")
V = TypeVar("V")


class _ShardedSum(NamedTuple):
    """The cached views with which one member sums its shard of a tensor."""

    header: bytes
    around_own: list[int]  # the lengths before, of and after its shard
    before: Tensor  # in its own slot, the parts that the others sum
    after: Tensor
    terms: list[Tensor]  # its shard in each slot
    totals: list[Tensor]  # each member's sum, in the other buffer


class SharedMemoryBackend(Backend):
    """Collectives as rounds of a `SemaphoreBarrier`. What does not fit a slot takes several rounds.

    A torch call costs a microsecond or more, which is most of a small collective. So the views into the
    slots are made once for each shape, and cached.
    """

    is_running = True  # after `close`, the barrier refuses

    def __init__(self, barrier: SemaphoreBarrier) -> None:
        super().__init__()
        self._barrier = barrier
        self._group_rank, self._size = barrier.group_rank, len(barrier.ranks)
        self._sums: dict[tuple[torch.Size, torch.dtype], tuple[bytes, bytes, list[list[Tensor]]]] = {}
        self._sharded_sums: dict[tuple[int, torch.dtype, int], _ShardedSum] = {}
        self._dealt: dict[Cut, tuple[bytes, list[Tensor]]] = {}
        self._received: dict[tuple[Cut, int, bytes], tuple[Tensor, ...]] = {}

    def all_reduce(self, x: Tensor) -> None:
        """Summed in rank order whatever the size, so that all members get the same bits."""
        plan = self._sums.get((x.shape, x.dtype))
        if plan is None:
            if x.nbytes > SLOT_BYTES:
                # Compare the total length first: the chunks' headers do not show it.
                self._wait_and_compare(self._header(ALL_REDUCE, _dtype_code(x.dtype), x.numel()))
                for chunk in x.view(-1).split(SLOT_BYTES // x.element_size()):
                    self.all_reduce(chunk)
                return
            if x.nbytes > DIRECT_SUM_BYTES and self._size > 2:
                self._sum_in_shards(x.view(-1))
                return
            header = self._header(ALL_REDUCE, _dtype_code(x.dtype), x.numel())
            buffers = [
                [self._view(buffer, member, x.dtype, x.shape) for member in range(self._size)]
                for buffer in (0, 1)
            ]
            plan = _cache(self._sums, (x.shape, x.dtype), (header, header * self._size, buffers))
        header, expected, buffers = plan
        slots = buffers[self._barrier.buffer]
        slots[self._group_rank].copy_(x)
        if (headers := self._barrier.wait(header)) != expected:
            raise self._out_of_step(headers, 3)
        if self._size == 2:  # a + b and b + a have the same bits
            x.add_(slots[1 - self._group_rank])
        else:
            _sum(slots, x)

    def broadcast_bytes(self, data: Tensor, src: int) -> None:
        header = self._header(BROADCAST, src, len(data))
        for chunk in data.split(SLOT_BYTES):
            slot = self._view(self._barrier.buffer, src, torch.uint8, chunk.shape)
            if src == self._group_rank:
                slot.copy_(chunk)
            self._wait_and_compare(header)
            if src != self._group_rank:
                chunk.copy_(slot)

    def barrier(self) -> None:
        self._wait_and_compare(self._header(BARRIER))

    def deal(self, x: Tensor, cut: Cut) -> tuple[Tensor, ...]:
        """The fast path: one round, which returns views into the slots.

        Each member copies its whole tensor into its slot, and the readers slice it by the shape in the
        header. If any member's does not fit, all see that in the headers and take the general path.
        """
        barrier = self._barrier
        buffer = barrier.buffer
        header, own = self._dealt.get(cut) or _cache(self._dealt, cut, self._plan_deal(cut))
        if own:
            own[buffer].copy_(x)
        key = cut, buffer, barrier.wait(header)
        return (
            self._received.get(key)
            or _cache(self._received, key, self._find_pieces(*key))
            or self._deal_in_chunks(x, cut)
        )

    def all_gather(self, x: Tensor, counts: Sequence[int]) -> list[Tensor]:
        return self.all_to_all([x.contiguous()] * len(counts), counts)

    def all_to_all(self, pieces: Sequence[Tensor], counts: Sequence[int]) -> list[Tensor]:
        received = list(pieces[0].new_empty(sum(counts)).split_with_sizes(list(counts)))
        self._all_to_all_bytes(list(map(as_bytes, pieces)), list(map(as_bytes, received)))
        return received

    def close(self) -> None:
        self._barrier.close()

    def _deal_in_chunks(self, x: Tensor, cut: Cut) -> tuple[Tensor, ...]:
        self.collectives_entered += 1
        return super().deal(x, cut)

    def _all_to_all_bytes(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        """Each slot is divided into a lane for each receiver, which carries one chunk a round."""
        lane = SLOT_BYTES // self._size
        header = self._header(ALL_TO_ALL, *map(len, outgoing))
        peers = [peer for peer in range(self._size) if peer != self._group_rank]
        incoming[self._group_rank].copy_(outgoing[self._group_rank])
        done, longest = 0, 1
        while done < longest:
            slots = [
                self._barrier.slot(self._barrier.buffer, member, torch.uint8) for member in range(self._size)
            ]
            for peer in peers:
                chunk = outgoing[peer][done : done + lane]
                slots[self._group_rank].narrow(0, peer * lane, len(chunk)).copy_(chunk)
            headers = self._barrier.wait(header)
            if not done:
                longest = self._longest_message(headers, [len(each) for each in incoming])
            for peer in peers:
                chunk = incoming[peer][done : done + lane]
                chunk.copy_(slots[peer].narrow(0, self._group_rank * lane, len(chunk)))
            done += lane

    def _sum_in_shards(self, x: Tensor) -> None:
        """A reduce-scatter and then an all-gather, of a flat `x` that fits a slot."""
        key = len(x), x.dtype, self._barrier.buffer
        plan = self._sharded_sums.get(key) or _cache(self._sharded_sums, key, self._plan_sharded_sum(*key))
        before, own, after = x.split_with_sizes(plan.around_own)
        plan.before.copy_(before)
        plan.after.copy_(after)
        self._wait_and_compare(plan.header)
        _sum(
            [*plan.terms[: self._group_rank], own, *plan.terms[self._group_rank + 1 :]],
            plan.totals[self._group_rank],
        )
        self._wait_and_compare(plan.header)
        torch.cat(plan.totals, out=x)

    def _plan_sharded_sum(self, length: int, dtype: torch.dtype, buffer: int) -> _ShardedSum:
        sizes = split_sizes(length, self._size)
        around_own = [
            sum(sizes[: self._group_rank]),
            sizes[self._group_rank],
            sum(sizes[self._group_rank + 1 :]),
        ]
        with torch.inference_mode(False):
            slots = [
                self._view(buffer, member, dtype, [length]).split(around_own) for member in range(self._size)
            ]
        before, _, after = slots[self._group_rank]
        totals = [self._view(1 - buffer, member, dtype, [size]) for member, size in enumerate(sizes)]
        header = self._header(ALL_REDUCE, _dtype_code(dtype), length)
        return _ShardedSum(header, around_own, before, after, [slot[1] for slot in slots], totals)

    def _plan_deal(self, cut: Cut) -> tuple[bytes, list[Tensor]]:
        """This member's header, and its slot in each buffer. No slots if the tensor does not fit."""
        what = _dtype_code(cut.dtype), -1 if cut.scatter_dim is None else cut.scatter_dim, cut.gather_dim
        if math.prod(cut.shape) * cut.dtype.itemsize > SLOT_BYTES or len(cut.shape) > MAX_DIMS:
            return self._header(DEAL, *what, TOO_LARGE), []
        header = self._header(DEAL, *what, len(cut.shape), *cut.shape, *cut.scatter_sizes)
        return header, [self._view(buffer, self._group_rank, cut.dtype, cut.shape) for buffer in (0, 1)]

    def _find_pieces(self, cut: Cut, buffer: int, headers: bytes) -> tuple[Tensor, ...]:
        """This member's piece in each slot, by position. Empty if any member's tensor did not fit."""
        rows = self._parse_headers(headers)
        if any(row[:4] != rows[self._group_rank][:4] for row in rows):
            raise self._out_of_step(headers, 4)
        if any(row[4] == TOO_LARGE for row in rows):
            return ()
        pieces = []
        for position, group_rank in enumerate(cut.group_ranks):
            dims, *numbers = rows[group_rank][4:]
            if dims != len(cut.shape):
                raise self._out_of_step(headers, 5)
            piece, sizes = self._view(buffer, group_rank, cut.dtype, numbers[:dims]), numbers[dims:]
            if cut.scatter_dim is not None:
                piece = piece.narrow(cut.scatter_dim, sum(sizes[: cut.position]), sizes[cut.position])
            length = cut.gather_sizes[position] if cut.gather_sizes else piece.size(cut.gather_dim)
            if list(piece.shape) != cut.incoming_shape(length):
                raise self._unexpected(group_rank, list(piece.shape), cut.incoming_shape(length))
            pieces.append(piece)
        return tuple(pieces)

    def _longest_message(self, headers: bytes, expected: Sequence[int]) -> int:
        rows = self._parse_headers(headers)
        if any(row[0] != ALL_TO_ALL for row in rows):
            raise self._out_of_step(headers, 1)
        for group_rank, row in enumerate(rows):
            if row[1 + self._group_rank] != expected[group_rank]:
                raise self._unexpected(group_rank, f"{row[1 + self._group_rank]} bytes", expected[group_rank])
        return max(max(row[1:]) for row in rows)

    def _view(self, buffer: int, group_rank: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        with torch.inference_mode(False):
            return self._barrier.slot(buffer, group_rank, dtype)[: math.prod(shape)].view(shape)

    def _header(self, *numbers: int) -> bytes:
        return array("q", numbers).tobytes().ljust(self._barrier.header_bytes, b"\0")

    def _parse_headers(self, headers: bytes) -> list[list[int]]:
        numbers, width = array("q", headers).tolist(), self._barrier.header_bytes // 8
        return [numbers[start : start + width] for start in range(0, len(numbers), width)]

    def _wait_and_compare(self, header: bytes) -> None:
        """Pass the barrier, and raise unless every member wrote this same header."""
        if (headers := self._barrier.wait(header)) != header * self._size:
            raise self._out_of_step(headers, 3)

    def _out_of_step(self, headers: bytes, compared: int) -> CollectiveError:
        """Name the members whose headers differ from this one's in the first `compared` fields."""
        ranks, rows = self._barrier.ranks, [row[:compared] for row in self._parse_headers(headers)]
        others = name_ranks(
            rank for rank, row in zip(ranks, rows, strict=True) if row != rows[self._group_rank]
        )
        return self._barrier.fail(
            f"{others} and rank {ranks[self._group_rank]} differ in the collective, its dtype or its shape"
        )

    def _unexpected(self, group_rank: int, sent: object, expected: object) -> CollectiveError:
        sender, receiver = self._barrier.ranks[group_rank], self._barrier.ranks[self._group_rank]
        return self._barrier.fail(f"rank {sender} sent {sent} where rank {receiver} expected {expected}")


def _sum(terms: Sequence[Tensor], total: Tensor) -> None:
    torch.add(terms[0], terms[1], out=total)
    for term in terms[2:]:
        total.add_(term)


def _dtype_code(dtype: torch.dtype) -> int:
    return zlib.crc32(str(dtype).encode())


def _cache(entries: dict[K, V], key: K, value: V) -> V:
    if len(entries) >= MAX_CACHED:
        entries.clear()
    entries[key] = value
    return value
