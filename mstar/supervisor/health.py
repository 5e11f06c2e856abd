"""The server's health, computed from the states of its domains."""

from collections.abc import Sequence, Set

from mstar.cluster.cluster import Cluster
from mstar.mesh import name_ranks
from mstar.protocol.hosts import Health, Status
from mstar.supervisor.domain import DomainSupervisor
from mstar.supervisor.states import State

MOST_REASONS = 3


def health_of(
    domains: Sequence[DomainSupervisor],
    cluster: Cluster,
    needed: Set[str],
    generation: int,
    *,
    has_served: bool,
) -> Health:
    ranks = set(range(cluster.placement.layout.world_size))
    meshes = [each for each in domains if each.domain.instances]
    serving = [each.domain for each in meshes if each.state is State.SERVING]
    missing = ranks.difference(*(domain.ranks for domain in serving))
    can_serve = needed <= {node for domain in serving for node in domain.layout.nodes}
    if can_serve and not missing:
        return Health("healthy", True, len(ranks), len(ranks), generation, "every rank is ready")

    left_out = ranks.difference(*(each.domain.ranks for each in meshes))
    causes = [each.why_not_serving() for each in domains if each.state is not State.SERVING]
    causes += [cluster.describe_absent(left_out)] if left_out else []
    reasons = list(dict.fromkeys(filter(None, causes))) or ["the mesh is changing"]
    if more := len(reasons[MOST_REASONS:]):
        reasons[MOST_REASONS:] = [f"and {more} more in /status"]
    status: Status = "starting" if not has_served else "degraded" if can_serve else "recovering"
    if status == "degraded":
        reasons.append(f"serving without {name_ranks(missing)}")
    groups_ready = not left_out and all(each.generation and each.generation.groups_ready for each in meshes)
    ranks_ready = len(ranks - missing) if has_served else 0
    return Health(status, groups_ready, ranks_ready, len(ranks), generation, "; ".join(reasons))
