"""Shrinking: the instances that a deployment goes on with while some ranks are lost."""

import dataclasses
from collections.abc import Sequence, Set

from mstar.mesh.layout import Instance, Layout
from mstar.mesh.placement import Domain, find_domains


def is_elastic(layout: Layout) -> bool:
    """Whether some instance may lose SP rows. If none may, no rank is ever given up."""
    return any(each.fewest_rows < each.sp_size for each in layout.instances)


def domains_without(domains: Sequence[Domain], lost: Set[int]) -> tuple[Domain, ...]:
    """A domain that cannot do without its lost ranks stays as it is, and so stays down."""
    working: list[Instance] = []
    down: list[Instance] = []
    homeless: list[tuple[Instance, Domain]] = []
    for domain in domains:
        alone = [each for each in domain.instances if len(each.ranks) == 1 and each.ranks[0] in lost]
        rest = [_without(each, lost) for each in domain.instances if each not in alone]
        if all(rest):
            working += filter(None, rest)
            homeless += [(each, domain) for each in alone]
        else:
            down += domain.instances
    for instance, origin in homeless:
        # It stays with its own replica. If that has gone, it moves only where it is the last of its kind.
        ranks = {rank for each in working for rank in each.ranks}
        homes = ranks & set(origin.ranks)
        near = [each for each in working if not homes or not homes.isdisjoint(each.ranks)]
        nodes = tuple(node for node in instance.nodes if not any(node in each.nodes for each in near))
        if nodes and ranks:
            rank = min(homes or ranks, key=lambda rank: (sum(rank in each.ranks for each in working), rank))
            working.append(dataclasses.replace(instance, nodes=nodes, ranks=(rank,)))
        elif not homes:
            down.append(instance)
    return find_domains([*working, *down])


def _without(instance: Instance, lost: Set[int]) -> Instance | None:
    """An SP row holds one whole copy of the weights, so it goes or stays whole, and may change halves."""
    rows, size = instance.tp_groups, instance.sp_size
    halves = [
        [row for row in rows[first : first + size] if lost.isdisjoint(row)]
        for first in range(0, len(rows), size)
    ]
    size = sum(map(len, halves)) // len(halves)
    if size < instance.fewest_rows:
        return None
    spare = [row for half in halves for row in half[size:]]
    ranks = tuple(rank for half in halves for row in (half + spare)[:size] for rank in row)
    return dataclasses.replace(instance, ranks=ranks, sp_size=size)


def rehearsals(layout: Layout, taken: Set[int], returning: Set[int], failed: Set[int]) -> list[Domain]:
    """Domains in which rows load and warm up beside a shrunk mesh, before it is stopped to take them back.

    That proves their devices, and fills their host's kept weights. A failed device's row is tried apart.
    """
    parts = []
    for instance in layout.instances:
        rows = [row for row in instance.tp_groups if taken.isdisjoint(row)]
        together = [row for row in rows if failed.isdisjoint(row) and not returning.isdisjoint(row)]
        for part in filter(None, [together, *([row] for row in rows if not failed.isdisjoint(row))]):
            parts.append(
                dataclasses.replace(
                    instance, ranks=sum(part, ()), sp_size=len(part), min_sp_size=None, cfg_size=1
                )
            )
    # A rank whose row is not free can only try its device.
    alone = set(range(layout.world_size)).intersection({*returning, *failed}) - {*taken}
    alone.difference_update(*(each.ranks for each in parts))
    in_rows = [Domain(0, each.ranks, (), rehearsed=each.instances) for each in find_domains(parts)]
    return in_rows + [Domain(0, (rank,), ()) for rank in sorted(alone)]
