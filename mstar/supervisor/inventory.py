"""The inventory: which ranks are lost, and so which domains should run."""

from mstar.cluster.cluster import Cluster
from mstar.mesh import Domain, Placement
from mstar.mesh.shrinking import domains_without, is_elastic
from mstar.supervisor.domain import Spent


class Inventory:
    def __init__(self, cluster: Cluster) -> None:
        self.failed_devices: dict[int, Spent] = {}  # by rank
        self._cluster = cluster
        self._cached: tuple[Placement, set[int], list[Domain]] | None = None

    def wanted(self) -> list[Domain]:
        """The configured domains, shrunk where ranks are lost and the config allows it.

        A failed device that is left out gets a domain with no instance, which tries it now and then.
        """
        placement = self._cluster.placement
        absent = self._cluster.absent_ranks()
        failed = {rank for rank in self.failed_devices if rank < placement.layout.world_size}
        if not (self._cached and self._cached[0] is placement and self._cached[1] == absent | failed):
            is_whole = not (absent | failed) or not is_elastic(placement.layout)
            domains = placement.domains if is_whole else domains_without(placement.domains, absent | failed)
            self._cached = placement, absent | failed, list(domains)
        placed = self._cached[2]
        left_out = failed and failed - absent - {rank for domain in placed for rank in domain.ranks}
        return placed + [Domain(0, (rank,), ()) for rank in sorted(left_out)]
