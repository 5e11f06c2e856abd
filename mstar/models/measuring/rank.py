"""`MetaRank`: a model's real nodes as one rank of a mesh, on the meta device and with no peers."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor

from mstar.distributed import CommGroup
from mstar.distributed.backends.torch_distributed import TorchBackend
from mstar.distributed.backends.transport import Transport
from mstar.layers.blocks import Blocks
from mstar.mesh import HeadShare
from mstar.models.measuring.meter import Meter
from mstar.models.measuring.profile import weight_factors
from mstar.models.measuring.samples import Samples
from mstar.models.memory import Place
from mstar.models.model import Model
from mstar.models.node import Node, NodeContext, RequestState
from mstar.models.registry import import_class

COLLECTIVES = ("all_reduce", "broadcast", "all_gather", "all_to_all_single")
WEIGHT_TERMS = ("", "columns", "heads", "kv_heads", "is_first", "is_in_first_sp_group")


class MetaBackend(TorchBackend):
    """Counts the bytes that this member would send."""

    # With no peers, a collective only allocates its buffers.
    collectives = SimpleNamespace(**dict.fromkeys(COLLECTIVES, lambda *args, group: None))

    def __init__(self, size: int, rank: int) -> None:
        super().__init__(tuple(range(size)))
        self.device_group = self.cpu_group = cast(Any, "no group")
        self.sent = 0
        self._size, self._rank = size, rank

    def all_reduce(self, x: Tensor) -> None:
        self.sent += 2 * x.nbytes * (self._size - 1) // self._size  # in a ring
        super().all_reduce(x)

    def all_gather(self, x: Tensor, counts: Sequence[int]) -> list[Tensor]:
        self.sent += x.nbytes * (self._size - 1)
        return super().all_gather(x, counts)

    def all_to_all(self, pieces: Sequence[Tensor], counts: Sequence[int]) -> list[Tensor]:
        self.sent += sum(each.nbytes for each in pieces) - pieces[self._rank].nbytes
        return super().all_to_all(pieces, counts)


class Reading(NamedTuple):
    """What one step took, beside the weights."""

    peak: int
    held: int  # once it had ended
    flops: int
    sent: dict[str, int]  # by axis


class MetaRank:
    """A rank on the meta device. It needs only JSON files, and builds a node when first asked for it."""

    meter_type, backend_type = Meter, MetaBackend

    def __init__(self, model: Model[Any], folder: Path, place: Place) -> None:
        self.weight_bytes: dict[str, int] = {}
        self.block_bytes: dict[str, list[int]] = {}
        self.meter = self.meter_type()
        self._model, self._nodes, self._backends = model, dict[str, Node](), dict[str, MetaBackend]()
        groups = (
            self._new_group("tp", place.tp_size, place.tp_rank),
            self._new_group("sp", place.sp_size, place.sp_rank),
            self._new_group("cfg", place.cfg_size, place.cfg_rank),
        )
        dtype = torch.float32 if model.bytes_per_weight == 4 else torch.bfloat16
        self._context = NodeContext(
            model.config, folder, torch.device("meta"), dtype, *groups, _no_device_mesh, lambda: None
        )

    def node(self, name: str) -> Any:
        if name not in self._nodes:
            node_type = import_class(self._model.nodes[name], Node)
            earlier = set(Blocks.made)
            with torch.inference_mode(), self.meter_type() as meter:
                self._nodes[name] = node_type(self._context)
            gc.collect(1)  # what the constructor has dropped may be in a cycle
            self.weight_bytes[name] = meter.live_bytes
            self.block_bytes[name] = [size for each in set(Blocks.made) - earlier for size in each.sizes]
        return self._nodes[name]

    @contextlib.contextmanager
    def measuring(self, readings: list[Reading]) -> Iterator[None]:
        """Run the block as one step, and add what it took to `readings`."""
        meter, backends = self.meter, self._backends
        meter.peak_bytes, meter.flops = meter.live_bytes, 0
        for backend in backends.values():
            backend.sent = 0
        with torch.inference_mode(), meter:
            yield
        sent = {axis: backend.sent for axis, backend in backends.items()}
        readings.append(Reading(meter.peak_bytes, meter.live_bytes, meter.flops, sent))

    def new_request(self) -> RequestState:
        """Count from nothing again, and return an empty state for a node."""
        self.meter = self.meter_type()
        return RequestState()

    def _new_group(self, axis: str, size: int, rank: int) -> CommGroup:
        transport = Transport(tuple(range(size)), rank)
        transport.backend = self._backends[axis] = self.backend_type(size, rank)
        return CommGroup(range(size), rank, transport)


def probe_weights(model: Model[Any], folder: Path, heads: HeadShare, samples: Samples) -> None:
    """Build every node at places that tell apart what is sharded, and how, from what only some ranks hold."""
    count = len(heads.queries)
    meshes = [(1, 1, 0), (1, 2, 1), (2, 1, 1), (3, 1, 0), (3, 1, 1), (5, 1, 2), (count, 1, 0)]
    for place in (Place(*each) for each in meshes if each[0] * each[1] <= count):
        rank = MetaRank(model, folder, place)
        for name in model.nodes:
            rank.node(name)
            blocks = rank.block_bytes[name]
            sizes = {
                "weights": rank.weight_bytes[name],
                "blocks": sum(blocks),
                "block": max(blocks, default=0),
            }
            for quantity, size in sizes.items():
                samples.add(f"{name} {quantity}", WEIGHT_TERMS, weight_factors(place, heads), size)


def probed_meshes(heads: HeadShare) -> list[tuple[int, int]]:
    """List TP and SP sizes that the heads allow: even and uneven ones, and some that repeat KV heads."""
    meshes = [(1, 1), (2, 1), (3, 1), (8, 1), (1, 2), (1, 3), (2, 2), (1, 8), (4, 2), (2, 8)]
    return [(tp, sp) for tp, sp in meshes if tp * sp <= len(heads.queries)]


def _no_device_mesh() -> NoReturn:
    raise NotImplementedError("a node that uses a DeviceMesh cannot be measured")
