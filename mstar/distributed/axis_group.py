"""`AxisGroup`: a `CommGroup` in the form of a torch `ProcessGroup`, for one dimension of a `DeviceMesh`."""

# torch's stubs overload each collective for direct callers, and torch itself calls only one form.
# mypy: disable-error-code="override, assignment"

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp, Work

from mstar.distributed import torch_private
from mstar.distributed.comm_group import CommGroup

BACKEND_NAME = "mstar"
Fold = Callable[[Tensor], Tensor]
# Each takes the members' terms, stacked.
_FOLDS: dict[object, Fold] = {
    ReduceOp.SUM: lambda terms: terms.sum(0, dtype=terms.dtype),
    ReduceOp.AVG: lambda terms: terms.mean(0),
    ReduceOp.PRODUCT: lambda terms: terms.prod(0, dtype=terms.dtype),
    ReduceOp.MIN: lambda terms: terms.amin(0),
    ReduceOp.MAX: lambda terms: terms.amax(0),
    ReduceOp.BAND: lambda terms: functools.reduce(torch.bitwise_and, terms),
    ReduceOp.BOR: lambda terms: functools.reduce(torch.bitwise_or, terms),
    ReduceOp.BXOR: lambda terms: functools.reduce(torch.bitwise_xor, terms),
}


@torch_private.with_all_spellings
class AxisGroup(dist.ProcessGroup):
    """A process group whose ranks are a `CommGroup`'s positions, which `device_group`'s need not be.

    It connects to nobody: each collective is one of the `CommGroup`'s, with its transport, its count and its
    errors. torch calls these methods by name, with options that are `None` only in a direct call.
    """

    def __init__(self, comm: CommGroup, name: str) -> None:
        super().__init__(comm.rank, comm.world_size)  # type: ignore[call-arg]
        self.comm = comm
        self._name = name

    def __repr__(self) -> str:
        return f"AxisGroup({self.comm.group_members}, rank={self.comm.rank})"

    @property
    def group_name(self) -> Any:
        return self._name

    def getGroupName(self) -> str:
        return self._name

    def getBackendName(self) -> str:
        return BACKEND_NAME

    def allreduce(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        fold = _fold_of(opts)
        for x in tensors:
            if fold is _FOLDS[ReduceOp.SUM]:
                _fill(x, self.comm.all_reduce(x))
            else:
                _fill(x, fold(self.comm.all_gather(x[None], 0, [1] * self.size())))
        return torch_private.finished_work(tensors)

    allreduce_coalesced = allreduce

    def broadcast(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        for x in tensors:
            _fill(x, self.comm.broadcast(x, _root(opts)))
        return torch_private.finished_work(tensors)

    def barrier(self, opts: Any = None) -> Work:
        self.comm.barrier()
        return torch_private.finished_work([])

    def allgather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        for parts, x in zip(outputs, inputs, strict=True):
            counts = [part.numel() for part in parts]
            values = self.comm.all_gather(x.reshape(-1), 0, counts).split_with_sizes(counts)
            for part, value in zip(parts, values, strict=True):
                _fill(part, value)
        return torch_private.finished_work([part for parts in outputs for part in parts])

    def all_gather_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [x], opts)

    def all_gather_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        for output, x in zip(outputs, inputs, strict=True):
            _fill(output, self.comm.all_gather(x.reshape(-1), 0, [x.numel()] * self.size()))
        return torch_private.finished_work(outputs)

    def reduce_scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: Any = None
    ) -> Work:
        fold = _fold_of(opts)
        for output, pieces in zip(outputs, inputs, strict=True):
            shapes = dict.fromkeys(range(self.size()), output.shape)
            terms = self.comm.exchange(dict(enumerate(pieces)), shapes, output)
            _fill(output, fold(torch.stack(list(terms.values()))))
        return torch_private.finished_work(outputs)

    def reduce_scatter_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [x], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        return self.reduce_scatter(outputs, [x.reshape(-1).tensor_split(self.size()) for x in inputs], opts)

    def alltoall(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None) -> Work:
        return self._exchange(dict(enumerate(inputs)), dict(enumerate(outputs)))

    def all_to_all_single(
        self,
        output: Tensor,
        x: Tensor,
        output_sizes: Sequence[int] | None,
        input_sizes: Sequence[int] | None,
        opts: Any = None,
    ) -> Work:
        def cut(whole: Tensor, sizes: Sequence[int] | None) -> Sequence[Tensor]:
            return whole.detach().split_with_sizes(sizes or [len(whole) // self.size()] * self.size())

        return self.alltoall(cut(output, output_sizes), cut(x, input_sizes))

    def scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: Any = None
    ) -> Work:
        return self._exchange(dict(enumerate(inputs[0] if inputs else [])), {_root(opts): outputs[0]})

    def gather(self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None) -> Work:
        return self._exchange({_root(opts): inputs[0]}, dict(enumerate(outputs[0] if outputs else [])))

    def reduce(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        return self.allreduce(tensors if _root(opts) == self.rank() else [x.clone() for x in tensors], opts)

    def send(self, *_: object) -> NoReturn:
        raise NotImplementedError(
            "a group of device_mesh has no send or recv: use the CommGroup's exchange, or its device_group"
        )

    recv = recv_anysource = send

    def _exchange(self, sends: Mapping[int, Tensor], outputs: Mapping[int, Tensor]) -> Work:
        like, *_ = *sends.values(), *outputs.values()
        shapes = {peer: output.shape for peer, output in outputs.items()}
        for peer, value in self.comm.exchange(sends, shapes, like).items():
            _fill(outputs[peer], value)
        return torch_private.finished_work(list(outputs.values()))


def _fill(output: Tensor, value: Tensor) -> None:
    if value is not output:
        output.detach().copy_(value.detach().reshape(output.shape))


def _root(opts: Any) -> int:
    return 0 if opts is None else int(opts.rootRank)


def _fold_of(opts: Any) -> Fold:
    """Raises before anything is sent, so that the members stay in step."""
    op = ReduceOp.SUM if opts is None else opts.reduceOp.op
    if op not in _FOLDS:
        raise NotImplementedError(f"a group of device_mesh cannot reduce with {op}")
    return _FOLDS[op]
