"""`keep_weights`: whether a host keeps its ranks' weights, and how many bytes of them."""

import math
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, NamedTuple

from safetensors import SafetensorError, safe_open

from mstar.checkpoint.kept.weight_store import UNLIMITED
from mstar.config import ConfigError
from mstar.mesh import Layout
from mstar.models import Model
from mstar.protocol.manifest import Manifest
from mstar.sizes import name_bytes

# Host memory for an accelerator's rank: the driver, the tensor that it is loading, and decoded frames.
RANK_RESERVE_BYTES = 8 * 10**9


class WeightBudget(NamedTuple):
    capacity: int  # for weights of which the ranks have copies too. 0 keeps nothing at all
    explanation: str


def choose_budget(
    setting: bool | Literal["auto"],
    device_type: str,
    *,
    has_memfd: bool,
    estimate: int | None,
    available: int,
    ranks: int,
) -> WeightBudget:
    size = "the weights" if estimate is None else f"about {name_bytes(estimate)} of weights"
    if setting is False:
        return WeightBudget(0, "keep_weights: false, so a recovery reads the weights from disk")
    if not has_memfd:
        if setting is True:
            raise ConfigError("keep_weights: true needs Linux's memfd_create, which fails here; use auto")
        return WeightBudget(0, "keep_weights: auto keeps nothing, since memfd_create is not available")
    if setting is True:
        return WeightBudget(
            UNLIMITED, f"keep_weights: true keeps {size}; {name_bytes(available)} is available"
        )
    if device_type == "cpu":
        if (estimate or 0) > available:
            return WeightBudget(
                0, f"keep_weights: auto keeps nothing, since {size} would not fit in {name_bytes(available)}"
            )
        # Weights that the ranks use in place are not bounded. This is for a model that copies them, so
        # that a copy on each rank, the kept one and some room for the work all fit.
        why = f"which CPU ranks share in place of their own copies; {name_bytes(available)} is available"
        return WeightBudget(available // (ranks + 2), f"keep_weights: auto keeps {size}, {why}")
    reserve = ranks * RANK_RESERVE_BYTES
    room = max(0, available - reserve)
    numbers = (
        f"{name_bytes(room)} ({name_bytes(available)} available, less {name_bytes(reserve)} for the ranks)"
    )
    if not room or (estimate or 0) > room:
        # Not 0: ranks use offloaded blocks in place, and would otherwise each hold a copy of them.
        why = f"since {size} would not fit in {numbers}"
        return WeightBudget(1, f"keep_weights: auto keeps nothing but any offloaded blocks, {why}")
    return WeightBudget(room, f"keep_weights: auto keeps {size}, up to {numbers}")


def estimate_bytes(model: Model[Any], ranks: Collection[int], manifest: Manifest | None) -> int | None:
    """The size of the distinct shards on `ranks`: SP rows and replicas share theirs."""
    shards: dict[tuple[str, int, int], set[int]] = defaultdict(set)  # places, by node, TP size and TP rank
    for instance in Layout.of(model.config).instances:
        for place, rank in enumerate(instance.ranks):
            for node in model.nodes.keys() & instance.nodes if rank in ranks else ():
                shards[node, instance.tp_size, place % instance.tp_size].add(place)
    total = 0
    for (node, tp_size, _), places in shards.items():
        sizes = [_weight_bytes(model, node, tp_size, place) for place in places]
        if None in sizes:
            return _share_of_files(shards, manifest, model.bytes_per_weight)
        total += max(size or 0 for size in sizes)
    return total


def _weight_bytes(model: Model[Any], node: str, tp_size: int, place: int) -> int | None:
    try:
        return model.weight_bytes(node, tp_size, place)
    except (ConfigError, AttributeError):  # `open`, which has not run yet, says or sets it
        return None


def _share_of_files(
    shards: Collection[tuple[str, int, int]], manifest: Manifest | None, bytes_per_weight: int
) -> int | None:
    """Estimate this host's share of the files from its node with the most shards."""
    files = [Path(manifest.folder, name) for name in manifest.other_files] if manifest else []
    size = bytes_per_weight * sum(_count_weights(file) for file in files if file.suffix == ".safetensors")
    copies: dict[str, float] = defaultdict(float)
    for node, tp_size, _ in shards:
        copies[node] += 1 / tp_size
    return round(size * max(copies.values())) or None


def _count_weights(file: Path) -> int:
    """From the header, since the file's dtype need not be the one that is served."""
    try:
        with safe_open(file, "numpy") as tensors:
            return sum(math.prod(tensors.get_slice(key).get_shape()) for key in tensors.keys())  # noqa: SIM118
    except (OSError, SafetensorError):  # the load will say what is wrong
        return 0
