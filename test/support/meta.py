"""Running a flow and its nodes as one rank of a mesh on the meta device, under an accelerator's rules.

The meta device needs no memory and no time, so the published shapes run here. Alone it is too lenient: it
lets `linear`, `add_`, `index_select` and `conv3d` mix devices, and cannot give a value back to the host.
"""

import asyncio
import contextlib
import pkgutil
import sys
import tempfile
import weakref
from collections import Counter, defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mstar.distributed import CommGroup
from mstar.distributed.backends.transport import Transport
from mstar.layers.weights import MetaWeights
from mstar.mesh import Layout
from mstar.models import Call, RequestState
from mstar.models.node import STEP_MARK
from test.support.contexts import context_of
from test.support.sessions import KeepsSnapshots

META = torch.device("meta")
COPIES = {"to", "_to_copy", "copy_"}
SCALAR_READS = {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"}
# On an accelerator these wait for the device: for the size of their result, or to check for an error.
HIDDEN_READS = {"linalg_solve", "linalg_inv", "linalg_cholesky"}
SIZED_BY_VALUES = {"nonzero", "masked_select", "unique_consecutive", "_unique2"}


class MisplacedTensor(AssertionError):
    pass


class Reached(Exception):
    pass


_RESULT_LAYOUTS = {}


def _layout(x):
    return (x.shape, x.stride(), x.dtype, x.device) if isinstance(x, torch.Tensor) else repr(x)


def _quickly(func, args, kwargs, tensors):
    """Most meta kernels are Python, and slow. A new tensor's layout follows from the arguments' layouts."""
    if not tensors or not all(each.is_meta for each in tensors) or func._schema.is_mutable:
        return func(*args, **kwargs)
    flat = (item for each in (*args, *kwargs.values()) for item in _items(each))
    key = func, *kwargs, *map(_layout, flat)
    if known := _RESULT_LAYOUTS.get(key):
        return torch.empty_strided(*known[:2], dtype=known[2], device=META)
    result = func(*args, **kwargs)
    if isinstance(result, torch.Tensor) and result.is_meta:
        storage = result.untyped_storage()
        if storage.nbytes() == result.nbytes and all(
            each.untyped_storage() is not storage for each in tensors
        ):
            _RESULT_LAYOUTS[key] = _layout(result)
    return result


def _items(argument):
    return (*argument, "end") if isinstance(argument, list | tuple) else (argument,)


class StrictMeta(TorchDispatchMode):
    """Refuses ops that mix devices, counts reads back to the host, and follows the device's memory.

    A read gives ones. `workspace` says what an op's kernel allocates beside its result.
    """

    def __init__(self, workspace=lambda name, args, result: 0):
        super().__init__()
        self.reads = self.live_bytes = self.peak_bytes = 0
        self._workspace = workspace
        self._storages = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if any(each.is_meta for each in tensors):
            if (value := self._read_back(name, args, kwargs)) is not None:
                self.reads += 1
                return value
            self.reads += name in HIDDEN_READS
            if name in SIZED_BY_VALUES:
                raise MisplacedTensor(f"{func} makes the host wait for the size of its result")
            if name not in COPIES and (stray := [each for each in tensors if each.is_cpu and each.ndim]):
                raise MisplacedTensor(
                    f"{func} got a CPU tensor of {list(stray[0].shape)} beside the device's"
                )
        result = _quickly(func, args, kwargs, tensors)
        self._follow(tensors, result)
        self.peak_bytes = max(self.peak_bytes, self.live_bytes + self._workspace(name, args, result))
        return result

    def _read_back(self, name, args, kwargs):
        x, rest = args[0], [*args[1:], *kwargs.values()]
        if name in SCALAR_READS:
            return True if name != "item" or x.dtype == torch.bool else x.new_ones((), device="cpu").item()
        if name == "copy_":
            return x.fill_(1) if x.is_cpu else None
        devices = [getattr(each, "device", each) for each in rest]
        if (
            name in COPIES
            and x.is_meta
            and torch.device("cpu") in [e for e in devices if type(e) is torch.device]
        ):
            dtype = next((each for each in rest if isinstance(each, torch.dtype)), x.dtype)
            return torch.ones(x.shape, dtype=dtype)
        return None

    def _follow(self, inputs, result):
        old = {id(each.untyped_storage()) for each in inputs if each.is_meta} | self._storages
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in old:
                    old.add(id(storage))
                    self._storages.add(id(storage))
                    self.live_bytes += storage.nbytes()
                    weakref.finalize(storage, self._free, id(storage), storage.nbytes())

    def _free(self, storage, size):
        self._storages.remove(storage)
        self.live_bytes -= size


class NoPeers:
    """Takes the place of torch.distributed under a real `CommGroup`, whose buffers then count."""

    def __getattr__(self, name):
        def collective(*args, group):
            if group == "cpu":
                raise MisplacedTensor(f"{name} got a CPU tensor, and would go through gloo")

        return collective


def meta_group(members, rank):
    transport = Transport(tuple(sorted(members)), rank)
    backend = transport.torch_backend
    backend.device_type, backend.device_group, backend.cpu_group = "meta", "device", "cpu"
    return CommGroup(members, rank, transport)


@dataclass
class Trace:
    """Of one request on one rank. The keys are steps, such as "dit.denoise"."""

    calls: list = field(default_factory=list)
    reads: dict = field(default_factory=lambda: defaultdict(set))  # the counts that its calls had
    peak_bytes: Counter = field(default_factory=Counter)  # beside the weights
    held_bytes: int = 0  # the most between two steps


@contextlib.contextmanager
def _without_weight_files(dtype):
    with contextlib.ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("mstar.models.") and hasattr(module, "Weights"):
                patches.enter_context(mock.patch.object(module, "Weights", lambda *_: MetaWeights(dtype)))
        yield


class MetaRank:
    """The nodes of one rank. The checkpoint needs only its configs."""

    def __init__(self, model, rank, **options):
        self.model, self.rank, self._options = model, rank, options
        config, self.nodes = model.config, {}
        dtype = torch.bfloat16 if config.dtype == "auto" else getattr(torch, config.dtype)
        for name, path in model.nodes.items():
            for instance in Layout.of(config).replicas(name):
                if rank in instance.ranks:
                    groups = (
                        meta_group(instance.group_along(axis, rank), rank) for axis in ("tp", "sp", "cfg")
                    )
                    node = pkgutil.resolve_name(path)
                    context = context_of(config, Path(config.checkpoint), META, dtype, *groups)
                    with _without_weight_files(dtype), self._strictly():
                        self.nodes[name] = node(context)

    def warm_up(self):
        """Returns its peak, in bytes."""
        with self._strictly() as device:
            for node in self.nodes.values():
                node.warm_up()
        return device.peak_bytes

    def run(self, request, *, pieces=1, snapshot=None, until=None):
        """Run the real flow, for which this must be the first rank of every node. Returns its session.

        It stops short of the step `until`.
        """
        job = self.model.accept(request)
        with self._session() as session, contextlib.suppress(Reached):
            session.pieces, session.resumes_from, session.until = lambda node: pieces, snapshot, until
            asyncio.run(self.model.run(session, job))
        return session

    def follow(self, trace):
        """Run the steps that another rank has run, as this rank's part of them."""
        with self._session() as session:
            for node, method, args in trace.calls:
                if node in self.nodes:
                    session.step(node, method, args)
        return session

    @contextlib.contextmanager
    def _strictly(self):
        with (
            mock.patch("mstar.distributed.backends.torch_distributed.dist", NoPeers()),
            torch.inference_mode(),
            StrictMeta(**self._options) as device,
        ):
            yield device

    @contextlib.contextmanager
    def _session(self):
        with tempfile.TemporaryDirectory() as folder, self._strictly() as device:
            yield MetaSession(self.nodes, device, Path(folder))


class MetaSession(KeepsSnapshots):
    until = None

    def __init__(self, nodes, device, folder):
        self.trace = Trace()
        self._nodes, self._device, self._folder = nodes, device, folder
        self._states = {name: RequestState(0, folder) for name in nodes}

    def step(self, node, method, args):
        device, trace, name = self._device, self.trace, f"{node}.{method}"
        if name == self.until:
            raise Reached
        device.reads, device.peak_bytes = 0, device.live_bytes
        run, state = getattr(self._nodes[node], method), self._states[node]
        result = run([Call(state, args)])[0] if getattr(run, STEP_MARK) else run(state, **args)
        if self._nodes[node].context.is_first:  # its result goes through the host
            result = tree_map_only(torch.Tensor, torch.Tensor.cpu, result)
        else:
            result = None
        trace.calls.append((node, method, args))
        trace.reads[name].add(device.reads)
        trace.peak_bytes[name] = max(trace.peak_bytes[name], device.peak_bytes)
        trace.held_bytes = max(trace.held_bytes, device.live_bytes)
        return result

    async def call(self, node, method, /, **args):
        result = self.step(node, method, args)
        return await asyncio.wrap_future(result) if isinstance(result, Future) else result

    async def fetch(self, file):
        return self._folder / file.name

    def emit(self, output):
        pass
