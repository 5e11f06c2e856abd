"""A memory plan for the tests' models, in which each request says what it takes."""

from typing import NamedTuple

from mstar.models.memory import MemoryModel, Usage

GB = 10**9


class Size(NamedTuple):
    holds: float  # GB, between its steps
    peaks: float

    def __str__(self):
        return f"a request of {self.peaks} GB"


class SizedMemory(MemoryModel):
    """SP divides what a request takes on `core`. The default request peaks at 4 GB."""

    param = "peaks"

    def __init__(self, nodes):
        self._nodes = nodes

    def shape_of(self, job):
        params = getattr(job, "params", job)
        return Size(params.get("holds", 0), params.get("peaks", params.get("holds", 0)))

    def planned_shape(self, flags):
        return Size(0, 4)

    def series(self, like):
        return [[Size(0, peaks) for peaks in range(1, 100)]]

    def nodes_of(self, shape):
        return self._nodes

    def usage(self, shape, places, room):
        if "core" not in places:
            return Usage()
        holds, peaks = (round(each * GB / places["core"].sp_size) for each in shape)
        return Usage({"kv": holds}, {"activations": peaks - holds})


class Sized:
    """Mix into a `Model`. TP divides the 4 GB of weights of `core`."""

    def weight_bytes(self, node, tp_size, place):
        return 4 * GB // tp_size if node == "core" else 0

    def memory_model(self):
        return SizedMemory(self.nodes)
