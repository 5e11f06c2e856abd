"""Single points of failure: where one rank or host can stop several replicas of a needed node."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from mstar.mesh.placement import Domain, Placement
from mstar.mesh.shrinking import domains_without, is_elastic
from mstar.mesh.words import name_ranks


def single_points_of_failure(placement: Placement, needed: Collection[str]) -> Iterator[str]:
    """A warning for each."""
    nodes = [node for node in placement.layout.nodes if node in needed]
    for node in nodes:
        yield from _joined_replicas(placement, node)
    yield from _rigid_neighbours(placement)
    if replicated := next((node for node in nodes if len(placement.domains_with(node)) > 1), None):
        yield from _shared_nodes(placement, nodes, replicated)
        yield from _shared_hosts(placement, replicated)


def _joined_replicas(placement: Placement, node: str) -> Iterator[str]:
    for domain in placement.domains_with(node):
        if len(replicas := [set(each.ranks) for each in domain.layout.replicas(node)]) > 1:
            bridges = (each for each in domain.instances if not any(own >= {*each.ranks} for own in replicas))
            names = " and ".join(dict.fromkeys(name for each in bridges for name in each.nodes))
            yield (
                f"each of {name_ranks(domain.ranks)} is a single point of failure for "
                f"{len(replicas)} replicas of {node}, since other nodes' meshes join them in one "
                f"failure domain. Place {names or 'each node'} within each replica's own ranks."
            )


def _rigid_neighbours(placement: Placement) -> Iterator[str]:
    for domain in placement.domains:
        meshes = [each for each in domain.instances if len(each.ranks) > 1]
        elastic = [each for each in meshes if each.fewest_rows < each.sp_size]
        for rigid in (each for each in meshes if elastic and each not in elastic):
            yield (
                f"each of {name_ranks(rigid.ranks)} is a single point of failure in spite of the min_sp_size "
                f"of {elastic[0].nodes[0]}, since {rigid.nodes[0]} cannot shrink. Give its entry one too."
            )


def _shared_nodes(placement: Placement, nodes: list[str], replicated: str) -> Iterator[str]:
    alone: dict[Domain, list[str]] = defaultdict(list)
    for node in nodes:
        if len(domains := placement.domains_with(node)) == 1:
            alone[domains[0]].append(node)
    first_ranks = [domain.ranks[0] for domain in placement.domains_with(replicated)]
    for domain, lone_nodes in alone.items():
        who = f"{'each of ' if len(domain.ranks) > 1 else ''}{name_ranks(domain.ranks)}"
        yield (
            f"{who} is a single point of failure for the {len(placement.layout.replicas(replicated))} "
            f"replicas of {replicated}, since no other failure domain runs {' or '.join(lone_nodes)}. "
            f"Give each replica its own, as with `ranks: {first_ranks}`."
        )


def _shared_hosts(placement: Placement, replicated: str) -> Iterator[str]:
    """Followers only, since no placement outlives the leader."""
    layout = placement.layout
    for host, ranks in enumerate(map(set, placement.ranks_by_host[1:]), start=1):
        left = domains_without(placement.domains, ranks) if is_elastic(layout) else placement.domains
        if not any(replicated in each.layout.nodes and ranks.isdisjoint(each.ranks) for each in left):
            yield (
                f"host {host} is a single point of failure for the {len(layout.replicas(replicated))} "
                f"replicas of {replicated}, since each of their failure domains has a rank there. "
                "Keep each replica on hosts of its own."
            )
