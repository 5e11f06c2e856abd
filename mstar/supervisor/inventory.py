"""The inventory: which ranks are lost, and so which domains should run."""

from collections.abc import Iterable

from mstar.cluster.cluster import Cluster
from mstar.mesh import Domain, Placement
from mstar.mesh.shrinking import domains_without, is_elastic, rehearsals
from mstar.supervisor.domain import Spent


class Inventory:
    """A rank that a mesh has gone on without is taken back only once it has passed a rehearsal."""

    def __init__(self, cluster: Cluster) -> None:
        self.failed_devices: dict[int, Spent] = {}  # by rank
        self._cluster = cluster
        self._returning: set[int] = set()  # their host has been away
        self._cached: tuple[Placement, object, list[Domain]] | None = None

    def record_serving(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self.failed_devices.pop(rank, None)
            self._returning.discard(rank)

    def record_absence(self) -> None:
        """A host that comes back may have been mended or replaced, so its devices get a new chance."""
        self.record_serving(absent := self._cluster.absent_ranks())
        self._returning |= absent

    def wanted(self) -> list[Domain]:
        """The configured domains, shrunk where ranks are lost and the config allows it."""
        placement, absent = self._cluster.placement, self._cluster.absent_ranks()
        key = absent, set(self.failed_devices), set(self._returning)
        if not (self._cached and self._cached[0] is placement and self._cached[1] == key):
            self._cached = placement, key, _place(placement, *key)
        return self._cached[2]


def _place(placement: Placement, absent: set[int], failed: set[int], returning: set[int]) -> list[Domain]:
    if not (absent or failed or returning) or not is_elastic(placement.layout):
        return list(placement.domains)
    placed = domains_without(placement.domains, absent | failed | returning)
    # Where no mesh can go on without them, there is none to protect.
    if needed_at_once := (returning - absent) & {rank for domain in placed for rank in domain.ranks}:
        return _place(placement, absent, failed, returning - needed_at_once)
    taken = absent.union(*(domain.ranks for domain in placed))
    return [*placed, *rehearsals(placement.layout, taken, returning, failed)]
