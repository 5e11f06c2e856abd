"""Holding a deployment and its requests to the memory plan, before any work is done for them."""

import functools
import logging
from typing import Any, cast

from mstar.cluster.cluster import Cluster
from mstar.cluster.weight_budget import RANK_RESERVE_BYTES
from mstar.memory.advice import advise, check_offload_fits, check_weights_fit, describe_largest
from mstar.memory.plan import MemoryPlan, Planner
from mstar.mesh import Layout, Placement, name_ranks
from mstar.models import Model, Refused, ShapeFlags
from mstar.scheduler.ticket import Accepted
from mstar.sizes import name_both, name_bytes

log = logging.getLogger("mstar.memory")


class MemoryCheck:
    """Checks requests against the config's mesh, and not against what a fault has left of it."""

    def __init__(
        self, planner: Planner, layout: Layout, limits: dict[int, int | None], cluster: Cluster
    ) -> None:
        self.planner, self._cluster = planner, cluster
        self._plan_for = functools.lru_cache(1)(
            lambda settled: planner.plan(layout, limits.get, dict(settled))
        )

    @property
    def plan(self) -> MemoryPlan:
        """It follows what the ranks find free as they start."""
        return cast(MemoryPlan, self._plan_for(tuple(self._cluster.settled.items())))

    def offloading_ranks(self, layout: Layout) -> list[int]:
        plan = self.planner.plan(layout, self._cluster.memory_limit)
        sizes = {rank: each.offloaded for rank, each in plan.ranks.items() if each.offloaded} if plan else {}
        if sizes:
            most = name_bytes(max(sizes.values()))
            log.info(
                "offload: %s will stream up to %s of blocks from the host's memory", name_ranks(sizes), most
            )
        return list(sizes)

    @classmethod
    def of(cls, model: Model[Any], cluster: Cluster) -> "MemoryCheck | None":
        """None where nothing is limited or known. Raises `ConfigError` where the weights cannot fit."""
        placement = Placement.of(model.config, cluster.local.host_count)
        limits = {rank: cluster.memory_limit(rank, placement) for rank in range(model.config.world_size)}
        if not any(limits.values()):
            return None
        _warn_of_overruling(cluster, placement, model.config.world_size)
        planner = Planner(model, cluster.present[0].device_type)
        if not (plan := planner.plan(placement.layout, limits.get)):
            log.info("the model does not say how large its weights are, so its memory is not planned")
            return None
        check_weights_fit(planner, plan)
        for host, prepared in list(cluster.present.items()):
            ranks = placement.ranks_by_host[host]
            reserve = len(ranks) * RANK_RESERVE_BYTES * (prepared.device_type != "cpu")
            check_offload_fits(planner, plan, ranks, max(0, prepared.available_bytes - reserve), host)
        return cls(planner, placement.layout, limits, cluster)

    def log_what_fits(self) -> None:
        if not self.plan.requests:
            return
        default = self.plan.requests.planned_shape(ShapeFlags())
        if largest := describe_largest(self.plan, default):
            log.info("the largest requests that fit the memory and the limits: %s", largest)
        if (rank := self.plan.bottleneck(default)) is not None:
            log.warning(
                "the default request does not fit, and will be refused: %s. Change one of these: %s",
                self.plan.describe_shortage(rank, default),
                "; ".join(advise(self.planner, self.plan, rank, default)),
            )

    def fits(self, accepted: Accepted) -> bool:
        requests = self.plan.requests
        return not requests or self.plan.bottleneck(requests.shape_of(accepted.job)) is None

    def check(self, accepted: Accepted) -> None:
        """Raises `Refused` for a request that cannot fit even alone."""
        if not (requests := self.plan.requests):
            return
        shape = requests.shape_of(accepted.job)
        if (rank := self.plan.bottleneck(shape)) is not None:
            message = f"the request does not fit in memory: {self.plan.describe_shortage(rank, shape)}"
            if largest := describe_largest(self.plan, shape):
                message += f". The largest that fit: {largest}"
            raise Refused(message, requests.param, code="insufficient_memory")


def _warn_of_overruling(cluster: Cluster, placement: Placement, world_size: int) -> None:
    least = min(
        filter(None, (cluster.device_share(rank, placement) for rank in range(world_size))), default=0
    )
    if 0 < least < (allowed := cluster.config.device_memory or 0):
        log.warning(
            "device_memory is %s, but a rank has only %s of its device, so requests may run out of memory",
            *name_both(allowed, least),
        )
