"""torch `DeviceMesh`es over a rank's groups. Nothing here waits for another rank."""

import itertools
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

_serials = itertools.count(1)


@torch_private.with_private_reshaping
class FixedMesh(DeviceMesh):
    """A mesh that makes no groups, and whose slices make none.

    torch makes them with calls that all ranks of the world must join, which other instances never would.
    """

    serial: int

    @classmethod
    def over(
        cls,
        groups: Sequence[dist.ProcessGroup],
        device_type: str,
        grid: torch.Tensor,
        names: tuple[str, ...],
        serial: int,
    ) -> "FixedMesh":
        return cls._adopt(
            DeviceMesh.from_group(list(groups), device_type, grid, mesh_dim_names=names), serial
        )

    @classmethod
    def _adopt(cls, mesh: DeviceMesh, serial: int) -> "FixedMesh":
        """torch builds a plain `DeviceMesh`, whichever class it is asked through."""
        # DTensor's caches hand back any equal mesh in place of the caller's, and torch does not compare
        # groups. So a mesh must differ from the program's own, another view's and an earlier start's.
        torch_private.set_mesh_apart(mesh, serial)
        mesh.__class__ = cls
        assert isinstance(mesh, FixedMesh)
        mesh.serial = serial
        return mesh

    def __getitem__(self, mesh_dim_names: str | tuple[str, ...]) -> DeviceMesh:
        return self._adopt(super().__getitem__(mesh_dim_names), self.serial)

    def flatten(self, mesh_dim_name: str | None = None, backend_override: object = None) -> DeviceMesh:
        """Where at most one dimension has several ranks, its group is the flat one."""
        names = self.mesh_dim_names or ()
        wide = [name for name, size in zip(names, self.shape, strict=True) if size > 1]
        if len(wide) > 1:
            raise _would_make_groups(f"flattening {' and '.join(wide)}")
        if backend_override is not None:
            raise _would_make_groups("backend_override")
        flat_names = (mesh_dim_name or "_".join(names),)
        if flat_names == names:
            return self
        group = self.get_group((wide or names)[0])
        return self.over([group], self.device_type, self.mesh.flatten(), flat_names, self.serial)

    def unflatten(self, *_: object, **__: object) -> NoReturn:
        raise _would_make_groups("unflattening a dimension")


class DeviceMeshes:
    """One view's meshes, from its first `device_mesh` to its `destroy`."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout = timedelta(seconds=timeout_s)
        self._serial = 0
        self._meshes: dict[Instance, DeviceMesh] = {}
        self._groups: dict[Ranks, AxisGroup] = {}
        self._own_world: dist.ProcessGroup | None = None

    def of(self, instance: Instance, comms: Mapping[Axis, CommGroup], device_type: str) -> DeviceMesh:
        if instance not in self._meshes:
            torch_private.check_mesh_names()
            self._serial = self._serial or next(_serials)
            ranks = instance.ranks
            if len(ranks) == 1:
                # With no parallel group, `init_dist` has neither made a default group nor checked one.
                ranks = (self._rank_in_a_world(),)
                comms = dict.fromkeys(DIMENSIONS, CommGroup(ranks, ranks[0]))
            groups = [self._axis_group(comms[axis]) for axis in DIMENSIONS]
            grid = torch.tensor(ranks, device="cpu").view([instance.shape[axis] for axis in DIMENSIONS])
            self._meshes[instance] = FixedMesh.over(groups, device_type, grid, DIMENSIONS, self._serial)
        return self._meshes[instance]

    def close(self) -> None:
        for group in self._groups.values():
            torch_private.unregister_group(group)
        if self._own_world is not None and self._own_world is dist.group.WORLD:
            dist.destroy_process_group()
        self._serial, self._meshes, self._groups, self._own_world = 0, {}, {}, None

    def _rank_in_a_world(self) -> int:
        """A `DeviceMesh` asks the default group for its rank, so without one this process is a world."""
        if not dist.is_initialized():
            store = dist.HashStore()
            dist.init_process_group("gloo", store=store, rank=0, world_size=1, timeout=self._timeout)
            self._own_world = dist.group.WORLD
        return dist.get_rank()

    def _axis_group(self, comm: CommGroup) -> AxisGroup:
        members = tuple(comm.group_members)
        if members not in self._groups:
            group = AxisGroup(comm, f"mstar-{self._serial}-axis-{'-'.join(map(str, members))}")
            torch_private.register_group(group, members, BACKEND_NAME)
            self._groups[members] = group
        return self._groups[members]


def _would_make_groups(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{what} would make new process groups, which could hang. Give a placement for each dimension, "
        "or add a node with the mesh that you need to node_groups"
    )
