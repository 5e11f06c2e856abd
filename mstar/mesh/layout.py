"""From a config to instances and tuples."""

from dataclasses import dataclass
from functools import cached_property

from mstar.config import ConfigError, DeploymentConfig

Ranks = tuple[int, ...]


@dataclass(frozen=True)
class Instance:
    """One TP x SP block that runs its nodes in lockstep.

    A rank's place in `ranks`, not its number, picks its shard. For ranks (3, 1, 2, 0) at 2x2:

                tp 0   tp 1
        sp 0      3      1      TP groups (3, 1) and (2, 0)
        sp 1      2      0      SP groups (3, 2) and (1, 0)
    """

    nodes: tuple[str, ...]
    ranks: Ranks
    tp_size: int
    sp_size: int
    graph_walks: tuple[str, ...] | None = None

    @property
    def tp_groups(self) -> list[Ranks]:
        return [self.ranks[at : at + self.tp_size] for at in range(0, len(self.ranks), self.tp_size)]

    @property
    def sp_groups(self) -> list[Ranks]:
        return [self.ranks[column :: self.tp_size] for column in range(self.tp_size)]

    def groups_of(self, rank: int) -> tuple[Ranks, Ranks]:
        """The TP group and the SP group of a member."""
        row, column = divmod(self.ranks.index(rank), self.tp_size)
        return self.ranks[row * self.tp_size :][: self.tp_size], self.ranks[column :: self.tp_size]


@dataclass(frozen=True)
class Layout:
    """Every instance of a deployment."""

    world_size: int
    instances: tuple[Instance, ...]

    @classmethod
    def of(cls, config: DeploymentConfig) -> "Layout":
        instances = []
        for entry in config.node_groups:
            block = entry.tp_size * entry.sp_size
            walks = tuple(entry.graph_walks) if entry.graph_walks else None
            for at in range(0, len(entry.ranks), block):
                ranks = tuple(entry.ranks[at : at + block])
                instances.append(
                    Instance(tuple(entry.node_names), ranks, entry.tp_size, entry.sp_size, walks)
                )
        return cls(config.world_size, tuple(instances))

    @cached_property
    def groups(self) -> list[Ranks]:
        """The sorted tuples of two or more ranks. Equal tuples share one process group."""
        groups = (group for block in self.instances for group in block.tp_groups + block.sp_groups)
        return sorted({tuple(sorted(group)) for group in groups if len(group) > 1})

    @cached_property
    def nodes(self) -> list[str]:
        return sorted({node for instance in self.instances for node in instance.nodes})

    def replicas(self, node: str) -> list[Instance]:
        """The distinct instances that run a node."""
        distinct = {(each.ranks, each.tp_size): each for each in self.instances if node in each.nodes}
        return list(distinct.values())

    def ranks_by_host(self, hosts: int) -> list[range]:
        """Host h runs the h-th equal block of ranks."""
        if hosts < 1 or self.world_size % hosts:
            raise ConfigError(f"--nnodes: {self.world_size} ranks do not divide among {hosts} hosts")
        block = self.world_size // hosts
        return [range(host * block, (host + 1) * block) for host in range(hosts)]
