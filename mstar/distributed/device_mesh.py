"""torch `DeviceMesh`es over a rank's groups. Nothing here waits for another rank."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from mstar.distributed import torch_private
from mstar.distributed.axis_group import BACKEND_NAME, AxisGroup
from mstar.distributed.comm_group import CommGroup
from mstar.mesh import AXES, Axis, Instance, Ranks

DIMENSIONS = AXES[::-1]  # outermost first, as a block is laid out

# DTensor's caches hand back an equal mesh from an earlier start in place of the caller's. So the same members
# always get the same `AxisGroup`, which is pointed at whichever `CommGroup` runs now.
_axis_groups: dict[tuple[Ranks, int], AxisGroup] = {}
_open: list["DeviceMeshes"] = []


class FixedMesh(DeviceMesh):
    """A mesh that makes no groups, and whose slices make none.

    torch makes them with calls that all ranks of the world must join, which other instances never would.
    """

    def __getitem__(self, mesh_dim_names: str | tuple[str, ...]) -> DeviceMesh:
        return _fixed(super().__getitem__(mesh_dim_names))


class DeviceMeshes:
    """One view's meshes, from its first `device_mesh` to its `destroy`."""

    def __init__(self, rank: int, timeout_s: float) -> None:
        self._rank = rank
        self._timeout = timedelta(seconds=timeout_s)
        self._meshes: dict[Instance, DeviceMesh] = {}
        self._groups: set[AxisGroup] = set()
        self._own_world: dist.ProcessGroup | None = None

    def of(self, instance: Instance, comms: Mapping[Axis, CommGroup], device_type: str) -> DeviceMesh:
        torch_private.replace_mesh_reshaping(FixedMesh, _flatten, _unflatten)
        ranks = instance.ranks
        if len(ranks) == 1:
            # With no parallel group, `init_dist` has neither made a default group nor checked the program's.
            ranks = (self._rank_in_a_world(),)
            comms = dict.fromkeys(DIMENSIONS, CommGroup(ranks, ranks[0]))
        groups = [self._axis_group(comms[axis]) for axis in DIMENSIONS]
        known = self._meshes.get(instance)
        if known is None or known.mesh.flatten().tolist() != list(ranks):
            grid = torch.tensor(ranks, device="cpu").view([instance.shape[axis] for axis in DIMENSIONS])
            self._meshes[instance] = _mesh_over(groups, device_type, grid, DIMENSIONS)
        return self._meshes[instance]

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
        for group in self._groups.difference(*(other._groups for other in _open)):
            torch_private.unregister_group(group)
        if self._own_world is not None and self._own_world is dist.group.WORLD:
            dist.destroy_process_group()
        self._meshes, self._groups, self._own_world = {}, set(), None

    def _rank_in_a_world(self) -> int:
        """A `DeviceMesh` asks the default group for its rank, so without one this process is a world."""
        if not dist.is_initialized():
            dist.init_process_group(
                "gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=self._timeout
            )
            self._own_world = dist.group.WORLD
        return dist.get_rank()

    def _axis_group(self, comm: CommGroup) -> AxisGroup:
        members = tuple(comm.group_members)
        group = _axis_groups.setdefault((members, comm.global_rank), AxisGroup(comm))
        if len(members) > 1 and any(group in other._groups for other in _open if other is not self):
            raise RuntimeError(
                f"another view on rank {self._rank} has a device mesh over the ranks {members}, and DTensor "
                "could not tell the two apart: destroy that view first"
            )
        torch_private.register_group(group, members, BACKEND_NAME)
        group.comm = comm
        self._groups.add(group)
        if self not in _open:
            _open.append(self)
        return group


def _mesh_over(
    groups: Sequence[dist.ProcessGroup], device_type: str, grid: torch.Tensor, names: tuple[str, ...]
) -> DeviceMesh:
    return _fixed(DeviceMesh.from_group(list(groups), device_type, grid, mesh_dim_names=names))


def _fixed(mesh: DeviceMesh) -> DeviceMesh:
    mesh.__class__ = FixedMesh  # torch builds a plain DeviceMesh, whichever class it is asked through
    return mesh


def _flatten(mesh: DeviceMesh, mesh_dim_name: str | None = None, backend_override: object = None) -> DeviceMesh:
    """Where at most one dimension has several ranks, its group is the flat one."""
    names = mesh.mesh_dim_names or ()
    wide = [name for name, size in zip(names, mesh.shape, strict=True) if size > 1]
    if len(wide) > 1:
        raise _needs_new_groups(f"flattening {' and '.join(wide)}")
    if backend_override is not None:
        raise _needs_new_groups("backend_override")
    flat_names = (mesh_dim_name or "_".join(names),)
    if flat_names == names:
        return mesh
    return _mesh_over([mesh.get_group((wide or names)[0])], mesh.device_type, mesh.mesh.flatten(), flat_names)


def _unflatten(mesh: DeviceMesh, *_: object, **__: object) -> NoReturn:
    raise _needs_new_groups("unflattening a dimension")


def _needs_new_groups(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{what} needs new process groups, and making them here could hang. Give a placement for each "
        "dimension, or add a node with the mesh that you need to node_groups"
    )
