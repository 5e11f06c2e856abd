"""Placement: each rank's host, and the failure domains."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from mstar.config import DeploymentConfig, NodeGroup
from mstar.mesh.layout import Instance, Layout, Ranks


@dataclass(frozen=True, eq=False)
class Domain:
    """A failure domain: instances that are connected by shared ranks, and so start and fail together.

    Each is a torch world of its own, in which `ranks[i]` is torch's rank `i`. With dit on (0, 1) and on
    (2, 3), and a VAE on 0 and on 2:

        domain   the config's ranks   torch's ranks
             0                 0, 1            0, 1
             1                 2, 3            0, 1

    torch's numbers stay inside a rank's process. Everything here is in the config's, unless it says so.
    Two domains are equal if they run the same nodes on the same meshes, whatever their `index`.
    """

    index: int
    ranks: Ranks  # ascending
    instances: tuple[Instance, ...]
    rehearsed: tuple[Instance, ...] = ()  # in place of `instances`: they load and warm up, but serve nothing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Domain) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @cached_property
    def layout(self) -> Layout:
        return Layout(len(self.ranks), self.instances)

    def as_launched(self) -> "Domain":
        """What its ranks run."""
        return Domain(self.index, self.ranks, self.rehearsed) if self.rehearsed else self

    def torch_ranks(self, ranks: Iterable[int]) -> Ranks:
        return tuple(self._torch_rank_of[rank] for rank in ranks)

    def config_ranks(self, torch_ranks: Iterable[int]) -> Ranks:
        return tuple(self.ranks[rank] for rank in torch_ranks)

    def torch_config(self, config: DeploymentConfig) -> DeploymentConfig:
        """The deployment of this domain alone, in torch's numbers, for `init_dist`."""
        entries = [
            NodeGroup(
                node_names=list(each.nodes),
                ranks=list(self.torch_ranks(each.ranks)),
                tp_size=each.tp_size,
                sp_size=each.sp_size,
                cfg_size=each.cfg_size,
                graph_walks=list(each.graph_walks) if each.graph_walks else None,
            )
            for each in self.instances
        ]
        return config.model_copy(update={"node_groups": entries})

    def in_config_numbers(self, message: str) -> str:
        """Reword an error of `mstar.distributed`, which names ranks and groups in torch's numbers."""

        def number(found: re.Match[str]) -> str:
            rank = int(found[0])
            return str(self.ranks[rank]) if rank < len(self.ranks) else found[0]

        named = r"\brank \d+|\b(?:group|of|ranks) \(\d+(?:, \d+)*,?\)"
        return re.sub(named, lambda found: re.sub(r"\d+", number, found[0]), message)

    @cached_property
    def _identity(self) -> frozenset[object]:
        meshes = ((node, each.mesh) for each in self.instances for node in each.nodes)
        return frozenset([*self.ranks, *meshes, self.rehearsed])

    @cached_property
    def _torch_rank_of(self) -> dict[int, int]:
        return {rank: torch_rank for torch_rank, rank in enumerate(self.ranks)}


@dataclass(frozen=True)
class Placement:
    """Where a deployment runs. It is a pure function of the config and the hosts, so all hosts agree."""

    layout: Layout
    ranks_by_host: tuple[range, ...]
    domains: tuple[Domain, ...]  # by their lowest rank

    @classmethod
    def of(cls, config: DeploymentConfig, hosts: int = 1) -> "Placement":
        layout = Layout.of(config)
        return cls(layout, tuple(layout.ranks_by_host(hosts)), find_domains(layout.instances))

    def domain_of(self, rank: int) -> Domain:
        return self._domain_of[rank]

    def host_of(self, rank: int) -> int:
        """On one host, that includes the ranks that an edit of the config has just removed."""
        return min(rank // len(self.ranks_by_host[0]), len(self.ranks_by_host) - 1)

    def by_host(self, ranks: Iterable[int]) -> dict[int, list[int]]:
        grouped = defaultdict(list)
        for rank in ranks:
            grouped[self.host_of(rank)].append(rank)
        return dict(grouped)

    def domains_with(self, node: str) -> list[Domain]:
        return [domain for domain in self.domains if node in domain.layout.nodes]

    @cached_property
    def _domain_of(self) -> dict[int, Domain]:
        return {rank: domain for domain in self.domains for rank in domain.ranks}


def find_domains(instances: Sequence[Instance]) -> tuple[Domain, ...]:
    """Connected components, by union-find. Each set's root is its lowest rank."""
    parent = {rank: rank for instance in instances for rank in instance.ranks}

    def root(rank: int) -> int:
        while parent[rank] != rank:
            parent[rank] = parent[parent[rank]]
            rank = parent[rank]
        return rank

    for instance in instances:
        roots = {root(rank) for rank in instance.ranks}
        lowest = min(roots)
        for each in roots:
            parent[each] = lowest
    connected = defaultdict(list)
    for instance in instances:
        connected[root(instance.ranks[0])].append(instance)
    return tuple(
        Domain(index, tuple(sorted({rank for each in members for rank in each.ranks})), tuple(members))
        for index, (_, members) in enumerate(sorted(connected.items()))
    )
