"""From a config to instances and tuples."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from mstar.config import ConfigError, DeploymentConfig

Ranks = tuple[int, ...]
Axis = Literal["tp", "sp", "cfg"]

# Innermost first: neighbours in an instance's `ranks` differ on the first axis.
AXES: tuple[Axis, ...] = ("tp", "sp", "cfg")


@dataclass(frozen=True)
class Instance:
    """One TP x SP block that runs its nodes in lockstep.

    A rank's position in `ranks`, not its number, picks its shard. For ranks (3, 1, 2, 0) at 2x2:

                tp 0   tp 1
        sp 0      3      1      TP groups (3, 1) and (2, 0)
        sp 1      2      0      SP groups (3, 2) and (1, 0)

    With `cfg_size` 2 it has two such halves, for the two passes of classifier-free guidance. A CFG group
    pairs the ranks that have the same position in each.
    """

    nodes: tuple[str, ...]
    ranks: Ranks
    tp_size: int
    sp_size: int
    graph_walks: tuple[str, ...] | None = None
    min_sp_size: int | None = None
    cfg_size: int = 1

    @property
    def fewest_rows(self) -> int:
        """How few SP rows it may go on with, in each half."""
        return self.min_sp_size or self.sp_size

    @property
    def shape(self) -> dict[Axis, int]:
        return {"tp": self.tp_size, "sp": self.sp_size, "cfg": self.cfg_size}

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The axes that are shown to users."""
        return AXES if self.cfg_size > 1 else AXES[:-1]

    @property
    def mesh(self) -> tuple[Ranks, int, int]:
        """All that decides its groups and its shards."""
        return self.ranks, self.tp_size, self.sp_size

    def groups_along(self, axis: Axis) -> list[Ranks]:
        """The sets of ranks that differ on `axis` alone, each in the order of its shards."""
        size, stride = self.shape[axis], self._stride(axis)
        firsts = (at for at in range(len(self.ranks)) if at // stride % size == 0)
        return [self.ranks[at : at + size * stride : stride] for at in firsts]

    def group_along(self, axis: Axis, rank: int) -> Ranks:
        """The one of `groups_along` that has `rank`."""
        size, stride, at = self.shape[axis], self._stride(axis), self.ranks.index(rank)
        first = at - at // stride % size * stride
        return self.ranks[first : first + size * stride : stride]

    @property
    def tp_groups(self) -> list[Ranks]:
        return self.groups_along("tp")

    def _stride(self, axis: Axis) -> int:
        return math.prod(self.shape[inner] for inner in AXES[: AXES.index(axis)])


@dataclass(frozen=True)
class Layout:
    """Every instance of a deployment."""

    world_size: int
    instances: tuple[Instance, ...]

    @classmethod
    def of(cls, config: DeploymentConfig) -> "Layout":
        instances = []
        for entry in config.node_groups:
            block, nodes = entry.ranks_per_replica, tuple(entry.node_names)
            walks = tuple(entry.graph_walks) if entry.graph_walks else None
            for at in range(0, len(entry.ranks), block):
                ranks = tuple(entry.ranks[at : at + block])
                sizes = entry.tp_size, entry.sp_size
                instances.append(Instance(nodes, ranks, *sizes, walks, entry.min_sp_size, entry.cfg_size))
        return cls(config.world_size, tuple(instances))

    @cached_property
    def groups(self) -> list[Ranks]:
        """The sorted tuples of two or more ranks. Equal tuples share one process group."""
        groups = (group for each in self.instances for axis in AXES for group in each.groups_along(axis))
        return sorted({tuple(sorted(group)) for group in groups if len(group) > 1})

    @cached_property
    def nodes(self) -> list[str]:
        return sorted({node for instance in self.instances for node in instance.nodes})

    def instances_on(self, rank: int) -> tuple["Instance", ...]:
        return tuple(each for each in self.instances if rank in each.ranks)

    def replicas(self, node: str) -> list[Instance]:
        """The distinct instances that run a node."""
        distinct = {each.mesh: each for each in self.instances if node in each.nodes}
        return list(distinct.values())

    def ranks_by_host(self, hosts: int) -> list[range]:
        """Host h runs the h-th equal block of ranks."""
        if hosts < 1 or self.world_size % hosts:
            raise ConfigError(f"--nnodes: {self.world_size} ranks do not divide among {hosts} hosts")
        block = self.world_size // hosts
        return [range(host * block, (host + 1) * block) for host in range(hosts)]
