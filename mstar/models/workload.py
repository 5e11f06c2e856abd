"""`Workload`: what `mstar suggest` needs to know of a family, computed without torch."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from mstar.mesh import Axis
from mstar.models.memory import Place, ShapeFlags


class Mesh(NamedTuple):
    cfg_size: int
    sp_size: int
    tp_size: int

    def __str__(self) -> str:
        sizes = zip(("CFG", "SP", "TP"), self, strict=True)
        return " x ".join(f"{axis} {size}" for axis, size in sizes if size > 1) or "one rank"

    @property
    def size(self) -> int:
        return self.cfg_size * self.sp_size * self.tp_size

    def entry(self, nodes: Sequence[str], replicas: int) -> dict[str, Any]:
        """For `node_groups`."""
        sizes = {name: size for name, size in self._asdict().items() if size > 1}
        count = replicas * self.size
        ranks = f"0-{count - 1}" if count > 4 else list(range(count))
        return {"node_names": list(nodes), "ranks": ranks, **sizes}


class StepWork(NamedTuple):
    """What one step costs one rank."""

    flops: int
    sent: Mapping[Axis, int]  # bytes


class Workload:
    """Compares meshes. This base suits a model with short steps, whose mesh only has to make it fit."""

    def __init__(self, nodes: Sequence[str]) -> None:
        self.nodes = nodes

    def meshes(self, ranks: int, shape: Hashable) -> list[Mesh]:
        """Return the meshes of that many ranks that are worth comparing."""
        return [Mesh(1, 1, ranks)]

    def node_groups(self, mesh: Mesh, replicas: int) -> list[dict[str, Any]]:
        """The first entry has the mesh."""
        return [mesh.entry(self.nodes, replicas)]

    def request_defaults(self, flags: ShapeFlags) -> dict[str, Any]:
        """Return the `request_defaults` that make the planned request the default one."""
        return {}

    def step(self, shape: Any, place: Place) -> StepWork | None:
        """The step that a request repeats. With None, the smallest mesh that fits wins, as replicas."""
        return None
