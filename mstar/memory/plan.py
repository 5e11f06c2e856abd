"""The memory plan: each rank's weights, a request's peak beside them, and whether its device holds that."""

import bisect
import contextlib
import copy
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from mstar.config import ConfigError
from mstar.mesh import Instance, Layout, Ranks
from mstar.models.memory import MemoryModel, Place, ShapeFlags, Usage
from mstar.models.model import Model
from mstar.sizes import name_both


class Margin(NamedTuple):
    fixed: int
    share: float  # of what requests take, for the gaps that an allocator leaves

    def of(self, request_bytes: int) -> int:
        return self.fixed + round(self.share * request_bytes)


class Settled(NamedTuple):
    """What became of a rank's memory when it started."""

    instances: tuple[Instance, ...]  # those that it then ran
    offloads: bool
    free_bytes: int | None  # after its warm-up, where it has an accelerator to itself


# Fixed on an accelerator are the driver's context and the buffers of NCCL and cuBLAS, until a rank has
# started and can say what is free. On CPU it is the process, with torch imported.
ACCELERATOR_MARGIN = Margin(1_200_000_000, 0.1)
CPU_MARGIN = Margin(410_000_000, 0.1)


def margin_on(device_type: str) -> Margin:
    return CPU_MARGIN if device_type == "cpu" else ACCELERATOR_MARGIN


@dataclass(frozen=True)
class RankPlan:
    """Equal for ranks that have the same places and the same limit, so that they are worked out once."""

    requests: MemoryModel[Any, Any] | None
    places: tuple[tuple[str, Place], ...]
    weights: int  # on its device, with the room for blocks in use
    margin: Margin
    limit: int | None
    offloaded: int = 0  # the weights that stay on its host
    in_use: int = 0  # of `weights`, what is there only during a step

    @property
    def at_rest(self) -> int:
        return self.weights + self.margin.fixed

    @property
    def room(self) -> int | None:
        """For the requests."""
        return None if self.limit is None else int((self.limit - self.at_rest) / (1 + self.margin.share))

    def usage(self, shape: Hashable) -> Usage:
        return _usage(self, shape)

    def peak(self, shape: Hashable) -> int:
        request = self.usage(shape).peak
        return self.weights + request + self.margin.of(request)

    def with_free(self, free_bytes: int) -> "RankPlan":
        """Let what the device has reported take the place of the fixed margin."""
        fixed = (self.limit or 0) - free_bytes - (self.weights - self.in_use)
        return dataclasses.replace(self, margin=Margin(fixed, self.margin.share))

    def fits(self, shape: Hashable) -> bool:
        return self.limit is None or self.peak(shape) <= self.limit

    def parts(self, shape: Hashable) -> dict[str, int]:
        usage = self.usage(shape)
        return {
            "weights": self.weights,
            **usage.lasting,
            **usage.phases,
            "margin": self.margin.of(usage.peak),
        }


@functools.lru_cache(4096)
def _usage(rank: RankPlan, shape: Hashable) -> Usage:
    return rank.requests.usage(shape, dict(rank.places), rank.room) if rank.requests else Usage()


class Planner:
    """Makes the plans of one model on one kind of device."""

    def __init__(self, model: Model[Any], device_type: str) -> None:
        self.model = copy.copy(model)
        self.model.config = model.config.model_copy(update={"device": device_type})
        self.model.measure()
        self.requests = self.model.memory_model()
        self._margin = margin_on(device_type)
        self._weight_bytes = functools.cache(self.model.weight_bytes)
        self._block_bytes = functools.cache(self.model.block_bytes)

    def with_config(self, **changes: object) -> "Planner":
        model = copy.copy(self.model)
        model.config = model.config.model_copy(update=changes)
        return Planner(model, model.config.device)

    def plan(
        self, layout: Layout, limit_of: Callable[[int], int | None], settled: Mapping[int, Settled] = {}
    ) -> "MemoryPlan | None":
        """None where the weights are not known."""
        places: dict[int, dict[str, Place]] = defaultdict(dict)
        for node in self.model.nodes:
            for instance in layout.replicas(node):
                for position, rank in enumerate(instance.ranks):
                    places[rank][node] = Place(
                        instance.tp_size, instance.sp_size, position, instance.cfg_size
                    )
        ranks = {}
        for rank in sorted({rank for instance in layout.instances for rank in instance.ranks}):
            found = settled.get(rank)
            found = found if found and found.instances == layout.instances_on(rank) else None
            if not (each := self.plan_rank(places[rank], limit_of(rank), found.offloads if found else None)):
                return None
            ranks[rank] = each.with_free(found.free_bytes) if found and found.free_bytes is not None else each
        return MemoryPlan(self.requests, layout, ranks)

    def plan_rank(
        self, places: dict[str, Place], limit: int | None, offloads: bool | None = None
    ) -> RankPlan | None:
        """`offloads` is what the rank has done under `offload: auto`, if it has started."""
        sizes = [self._weight_bytes(node, each.tp_size, each.position) for node, each in places.items()]
        if None in sizes:
            return None
        weights = sum(filter(None, sizes)) + (self.requests.standing_bytes(places) if self.requests else 0)
        blocks = [self._block_bytes(node, each.tp_size, each.position) for node, each in places.items()]
        widened = max((each.widened for each in blocks), default=0)
        on_host = sum(each.total for each in blocks)
        whole = RankPlan(
            self.requests, tuple(places.items()), weights + widened, self._margin, limit, 0, widened
        )
        if not (on_host and self.model.can_offload) or (setting := self.model.config.offload) is False:
            return whole
        in_use = widened + 2 * max(each.largest for each in blocks)
        streamed = dataclasses.replace(
            whole, weights=weights - on_host + in_use, offloaded=on_host, in_use=in_use
        )
        if offloads is None:  # on a CPU, the host's memory is the device's
            offloads = self.model.config.device != "cpu" and self._gains(whole, streamed)
        return streamed if offloads or setting is True else whole

    def _gains(self, whole: RankPlan, streamed: RankPlan) -> bool:
        """Whether the weights do not fit, or the default request fits only if they are offloaded."""
        if whole.limit is None or whole.at_rest > whole.limit:
            return whole.limit is not None
        with contextlib.suppress(ConfigError):  # the mesh or the default is refused elsewhere
            default = self.requests.planned_shape(ShapeFlags()) if self.requests else None
            return not whole.fits(default) and streamed.fits(default)
        return False


@dataclass(frozen=True)
class MemoryPlan:
    """A rank counts with all of a request's nodes that it runs, though a request may use another's."""

    requests: MemoryModel[Any, Any] | None
    layout: Layout
    ranks: dict[int, RankPlan]

    def tightest(self, ranks: Ranks, shape: Hashable) -> int:
        """The rank that has least to spare."""
        return min(ranks, key=lambda rank: self._spare(rank, shape))

    def bottleneck(self, shape: Hashable) -> int | None:
        """A rank that keeps the request from running on any replica of one of its nodes, if there is one."""
        for node in self.requests.nodes_of(shape) if self.requests else ():
            ranks = [self.tightest(each.ranks, shape) for each in self.layout.replicas(node)]
            if ranks and not any(self.ranks[rank].fits(shape) for rank in ranks):
                return max(ranks, key=lambda rank: self._spare(rank, shape))
        return None

    def describe_shortage(self, rank: int, shape: Hashable) -> str:
        needed, available = name_both(self.ranks[rank].peak(shape), self.ranks[rank].limit or 0)
        return f"{shape} needs {needed} on rank {rank}, which has {available}"

    def largest_like(self, shape: Hashable) -> Iterator[Hashable]:
        """The largest that fits of each of the model's series."""
        for series in self.requests.series(shape) if self.requests else ():
            if count := bisect.bisect_left(series, True, key=lambda each: self.bottleneck(each) is not None):
                yield series[count - 1]

    def _spare(self, rank: int, shape: Hashable) -> int:
        return (self.ranks[rank].limit or 2**63) - self.ranks[rank].peak(shape)
