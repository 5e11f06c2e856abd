"""Choosing a mesh for some devices: of those that fit, the one whose step is estimated to be shortest."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from mstar.config import ConfigError, DeploymentConfig
from mstar.memory.plan import Planner
from mstar.mesh import Instance, Layout, Ranks
from mstar.models.memory import Place, ShapeFlags
from mstar.models.registry import load_model
from mstar.models.workload import Mesh, Workload

# Round figures for a current data-centre GPU, a second. Only their ratios matter, and only between meshes
# that are close, since most meshes do the same arithmetic.
FLOPS = 500e12
BYTES_WITHIN_A_HOST = 100e9
BYTES_BETWEEN_HOSTS = 10e9


@dataclass(frozen=True)
class Candidate:
    """Each figure is that of the rank for which it is worst."""

    mesh: Mesh
    replicas: int
    fields: dict[str, Any]  # of the deployment file
    peak: int
    weights_fit: bool
    shortage: str | None
    splits_tp_group: bool  # between hosts
    offloaded: int  # bytes on the host
    flops: int | None = None
    sent: int | None = None
    seconds: float | None = None

    @property
    def is_eligible(self) -> bool:
        return not (self.shortage or self.splits_tp_group)


class Chooser:
    """`fields` are those of a deployment file, but for its `node_groups`."""

    def __init__(self, fields: dict[str, Any], workload: Workload, flags: ShapeFlags, memory: int) -> None:
        self._fields, self._workload, self._memory = fields, workload, memory
        _, planner = self._planner(Mesh(1, 1, 1), 1)
        assert planner.requests
        self.shape: Hashable = planner.requests.planned_shape(flags)
        if not planner.requests.is_within_limits(self.shape):
            raise ConfigError(f"{self.shape} is past the server's limits; ask for less")
        self._alone = workload.step(self.shape, Place(1, 1, 0))

    def compare(self, devices: int, per_host: int) -> list[Candidate]:
        """The best first, and those that offload after all that need not.

        Every device is used, as a replica where one mesh cannot or need not use it.
        """
        sizes = [size for size in range(1, devices + 1) if devices % size == 0]
        found: list[Candidate] = []
        for size in reversed(sizes) if self._alone else sizes:
            if best := next((each for each in found if each.is_eligible), None):
                found += self._faster_than(best, size, devices // size, per_host)
            else:
                found += self._of_size(size, devices // size, per_host)
            found.sort(
                key=lambda each: (not each.is_eligible, bool(each.offloaded), each.seconds or 0, each.peak)
            )
        return found

    def faster_on_fewer(self, best: Candidate, per_host: int) -> Candidate | None:
        """A mesh that beats `best` by leaving some devices idle, as when their number is a prime."""
        found = best
        for size in reversed(range(1, min(best.mesh.size, per_host + 1))):
            found = min([found, *self._faster_than(found, size, 1, per_host)], key=lambda x: x.seconds or 0)
        return None if found is best else found

    def _faster_than(self, best: Candidate, ranks: int, replicas: int, per_host: int) -> list[Candidate]:
        if not (self._alone and best.seconds) or self._alone.flops / ranks / FLOPS >= best.seconds:
            return []  # not even if it sent nothing
        found = self._of_size(ranks, replicas, per_host)
        found = (each for each in found if each.is_eligible and bool(each.offloaded) <= bool(best.offloaded))
        return [each for each in found if (each.seconds or 0) < best.seconds]

    def _of_size(self, ranks: int, replicas: int, per_host: int) -> Iterator[Candidate]:
        for mesh in self._workload.meshes(ranks, self.shape):
            try:
                if candidate := self._candidate(mesh, replicas, per_host):
                    yield candidate
            except ConfigError:  # the model has too few heads for that mesh
                continue

    def _candidate(self, mesh: Mesh, replicas: int, per_host: int) -> Candidate | None:
        fields, planner = self._planner(mesh, replicas)
        layout = Layout.of(planner.model.config)
        if not (plan := planner.plan(layout, lambda _: self._memory)):
            return None
        rank = plan.tightest(tuple(plan.ranks), self.shape)
        instances = layout.replicas(self._workload.nodes[0])
        work = [each for instance in instances for each in self._work(instance, per_host)]
        return Candidate(
            mesh,
            replicas,
            fields,
            plan.ranks[rank].peak(self.shape),
            plan.ranks[rank].at_rest < self._memory,
            None if plan.ranks[rank].fits(self.shape) else plan.describe_shortage(rank, self.shape),
            any(_spans_hosts(group, per_host) for each in instances for group in each.tp_groups),
            max(each.offloaded for each in plan.ranks.values()),
            *map(max, zip(*work, strict=True)),
        )

    def _work(self, instance: Instance, per_host: int) -> Iterator[tuple[int, int, float]]:
        """Each rank's FLOPs, bytes sent and seconds in a step."""
        rates = {
            (axis, rank): BYTES_BETWEEN_HOSTS if _spans_hosts(group, per_host) else BYTES_WITHIN_A_HOST
            for axis in instance.shape
            for group in instance.groups_along(axis)
            for rank in group
        }
        for position, rank in enumerate(instance.ranks):
            place = Place(instance.tp_size, instance.sp_size, position, instance.cfg_size)
            if work := self._workload.step(self.shape, place):
                sending = sum(count / rates[axis, rank] for axis, count in work.sent.items())
                yield work.flops, sum(work.sent.values()), work.flops / FLOPS + sending

    def _planner(self, mesh: Mesh, replicas: int) -> tuple[dict[str, Any], Planner]:
        fields = self._fields | {"node_groups": self._workload.node_groups(mesh, replicas)}
        config = DeploymentConfig.model_validate(fields)
        return fields, Planner(load_model(config), "cuda" if config.device == "auto" else config.device)


def _spans_hosts(group: Ranks, per_host: int) -> bool:
    return min(group) // per_host != max(group) // per_host
