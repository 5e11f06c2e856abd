"""Running a flow and its nodes as one rank of a mesh on the meta device, under an accelerator's rules.

The meta device needs no memory and no time, so the published shapes run here. Alone it is too lenient: it
lets `linear`, `add_`, `index_select` and `conv3d` mix devices, and cannot give a value back to the host.
"""

import asyncio
import contextlib
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from mstar.mesh import Layout
from mstar.models import Call, Place, RequestState
from mstar.models.measuring import rank as measuring
from mstar.models.measuring.meter import COPIES, Meter, flatten
from mstar.models.node import STEP_MARK
from test.support.sessions import KeepsSnapshots

# On an accelerator these wait for the device: for the size of their result, or to check for an error.
HIDDEN_READS = {"linalg_solve", "linalg_inv", "linalg_cholesky"}
SIZED_BY_VALUES = {"nonzero", "masked_select", "unique_consecutive", "_unique2"}


class MisplacedTensor(AssertionError):
    pass


class Reached(Exception):
    pass


class StrictMeter(Meter):
    """Refuses ops that mix devices, and counts reads back to the host."""

    reads = 0

    def read_back(self, name, args, kwargs):
        if (value := super().read_back(name, args, kwargs)) is not None:
            self.reads += 1
            return value
        self.reads += name in HIDDEN_READS
        if name in SIZED_BY_VALUES:
            raise MisplacedTensor(f"{name} makes the host wait for the size of its result")
        for each in flatten([*args, *kwargs.values()]) if name not in COPIES else ():
            if isinstance(each, torch.Tensor) and each.is_cpu and each.ndim:
                raise MisplacedTensor(f"{name} got a CPU tensor of {list(each.shape)} beside the device's")
        return None


class StrictBackend(measuring.MetaBackend):
    def _group_for(self, x):
        if x.is_cpu:
            raise MisplacedTensor("a collective got a CPU tensor, and would go through gloo")


class StrictPlace(measuring.MetaRank):
    meter_type, backend_type = StrictMeter, StrictBackend


@dataclass
class Trace:
    """Of one request on one rank. The keys are steps, such as "dit.denoise"."""

    calls: list = field(default_factory=list)
    reads: dict = field(default_factory=lambda: defaultdict(set))  # the counts that its calls had
    peak_bytes: Counter = field(default_factory=Counter)  # beside the weights
    held_bytes: int = 0  # the most between two steps


class MetaRank:
    """The nodes of one rank. The checkpoint needs only its configs."""

    def __init__(self, model, rank):
        self.model, self.nodes = model, {}
        for name in model.nodes:
            for each in Layout.of(model.config).replicas(name):
                if rank in each.ranks:
                    place = Place(each.tp_size, each.sp_size, each.ranks.index(rank), each.cfg_size)
                    self.nodes[name] = StrictPlace(model, Path(model.config.checkpoint), place).node(name)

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
        with torch.inference_mode(), StrictMeter() as device:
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
