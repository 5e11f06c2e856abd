"""What to tell an operator whose deployment does not fit. Each change is tried on the plan first."""

from collections.abc import Callable, Hashable, Iterable, Iterator

from mstar.config import ConfigError
from mstar.memory.plan import MemoryPlan, Planner, RankPlan
from mstar.models.memory import Place
from mstar.sizes import name_both, name_bytes

FACTORS = (2, 4, 8, 16)


def describe_largest(plan: MemoryPlan, like: Hashable) -> str:
    return ", or ".join(map(str, dict.fromkeys(plan.largest_like(like))))


def check_weights_fit(planner: Planner, plan: MemoryPlan) -> None:
    """Raises `ConfigError`."""
    for rank, each in plan.ranks.items():
        if each.limit is not None and each.at_rest > each.limit:
            needed, available = name_both(each.at_rest, each.limit)
            changes = _mesh_changes(planner, each, lambda tried: tried.at_rest <= (tried.limit or 0))
            raise ConfigError(
                f"device_memory: rank {rank} needs {needed} for {name_bytes(each.weights)} of weights and a "
                f"margin, but has {available}. Change one of these: "
                + "; ".join(
                    [
                        *changes,
                        "use larger or unshared devices; overrule the plan with a higher device_memory",
                    ]
                )
            )


def check_offload_fits(
    planner: Planner, plan: MemoryPlan, ranks: Iterable[int], available: int, host: int
) -> None:
    """Raises `ConfigError` unless `host` has room for the blocks that its `ranks` offload."""
    shares: dict[Hashable, int] = {}
    for rank, each in ((rank, plan.ranks[rank]) for rank in ranks):
        # Ranks with the same TP shard of the node with the most blocks map one kept copy.
        shard = max((place.tp_size, place.position % place.tp_size) for _, place in each.places)
        holder = rank if planner.model.config.keep_weights is False else shard
        shares[holder] = max(each.offloaded, shares.get(holder, 0))
    if sum(shares.values()) > available:
        needed, free = name_both(sum(shares.values()), available)
        raise ConfigError(
            f"offload: the blocks need {needed} of host {host}'s memory, but its ranks leave {free}. "
            "Use more or larger devices, more memory, or quantization: fp8"
        )


def advise(planner: Planner, plan: MemoryPlan, rank: int, shape: Hashable) -> list[str]:
    """Changes, each of which is enough for `shape` to fit on `rank`."""
    each = plan.ranks[rank]
    changes = list(_mesh_changes(planner, each, lambda tried: tried.fits(shape)))
    if largest := describe_largest(plan, shape):
        changes.append(f"ask for less, at most {largest}")
    return [*changes, f"use devices of {name_bytes(_rounded_up(each.peak(shape)))} or more"]


def _mesh_changes(planner: Planner, rank: RankPlan, is_enough: Callable[[RankPlan], bool]) -> Iterator[str]:
    places = dict(rank.places)

    def helps(tried: dict[str, Place], by: Planner = planner) -> bool:
        try:
            return bool((changed := by.plan_rank(tried, rank.limit)) and is_enough(changed))
        except ConfigError:  # the model has too few heads for that mesh
            return False

    for node, (tp, sp, _, cfg) in places.items():
        for sizes in ([(tp * by, sp) for by in FACTORS], [(tp, sp * by) for by in FACTORS]):
            grown = (Place(*each, 0, cfg) for each in sizes)
            if enough := next((each for each in grown if helps(places | {node: each})), None):
                mesh = f"tp_size: {enough.tp_size} and sp_size: {enough.sp_size}"
                yield f"give {node} {mesh}, on {cfg * enough.tp_size * enough.sp_size} ranks"
    for node in list(places)[1:]:
        rest = {other: place for other, place in places.items() if other != node}
        if helps(rest) and helps({node: Place(1, 1, 0)}):
            yield f"move {node} to a rank of its own"
    options = planner.model.weight_options
    if "offload" in options and not rank.offloaded and helps(places, planner.with_config(offload=True)):
        yield "set offload: true"
    if "quantization" in options and helps(places, planner.with_config(quantization="fp8")):
        yield "set quantization: fp8, which changes the result a little"
    if planner.model.bytes_per_weight > 2 and helps(places, planner.with_config(dtype="bfloat16")):
        yield "set dtype: bfloat16"


def _rounded_up(count: int) -> int:
    step = 10**8 if count >= 10**9 else 10**5
    return -(-count // step) * step
