"""The memory plan in `mstar plan`."""

import logging
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from mstar.config import ConfigError, DeploymentConfig
from mstar.memory.advice import advise, describe_largest
from mstar.memory.plan import MemoryPlan, Planner
from mstar.mesh import Layout, name_ranks
from mstar.models import ShapeFlags
from mstar.models.registry import MODELS, load_model
from mstar.sizes import name_bytes

log = logging.getLogger("mstar")


@dataclass(frozen=True)
class MemoryReport:
    """What it adds to the JSON, at the top and for each rank."""

    overall: dict[str, Any]
    ranks: dict[int, dict[str, Any]]


def report_memory(
    config: DeploymentConfig, layout: Layout, device_type: str, flags: ShapeFlags
) -> MemoryReport:
    overall: dict[str, Any] = {
        "request": None,
        "device_memory": config.device_memory,
        "fits": None,
        "advice": [],
    }
    unknown = MemoryReport(overall, {rank: {"peak_bytes": None} for rank in range(layout.world_size)})
    is_asked_for = config.device_memory or flags != ShapeFlags()
    # The mesh alone is planned without importing a model of the user's.
    planner = _planner_of(config, device_type) if is_asked_for or config.model in MODELS else None
    plan = planner and planner.plan(layout, lambda _: config.device_memory)
    if not (planner and plan and plan.requests):
        if is_asked_for:
            log.warning(
                "the memory cannot be planned: that takes a model with a plan, whose config.json files are "
                "in a folder or the local cache"
            )
        return unknown
    shape = plan.requests.planned_shape(flags)
    if not plan.requests.is_within_limits(shape):
        log.warning("`mstar serve` would refuse %s whatever its memory: that is past its limits", shape)
    ranks = {rank: unknown.ranks[rank] | {"weight_bytes": each.weights} for rank, each in plan.ranks.items()}
    try:
        for rank, each in plan.ranks.items():
            ranks[rank] |= {"peak_bytes": each.peak(shape), "memory": each.parts(shape)}
            ranks[rank] |= {"offloaded_bytes": each.offloaded} if each.offloaded else {}
            ranks[rank] |= {"pieces": pieces} if (pieces := each.usage(shape).pieces) else {}
    except ConfigError as error:  # the mesh can still be planned
        log.warning("`mstar serve` would refuse this: %s", error)
        return MemoryReport(overall, ranks)
    verdict = _verdict(planner, plan, shape) if config.device_memory else {}
    return MemoryReport(overall | {"request": str(shape)} | verdict, ranks)


def _planner_of(config: DeploymentConfig, device_type: str) -> Planner | None:
    try:
        return Planner(load_model(config), device_type)
    except ConfigError as error:
        log.warning("`mstar serve` would refuse this: %s", error)
        return None


def _verdict(planner: Planner, plan: MemoryPlan, shape: Hashable) -> dict[str, Any]:
    rank = plan.tightest(tuple(plan.ranks), shape)
    if plan.ranks[rank].fits(shape):
        return {"fits": True, "largest": describe_largest(plan, shape)}
    shortage = plan.describe_shortage(rank, shape)
    return {"fits": False, "shortage": shortage, "advice": advise(planner, plan, rank, shape)}


def memory_lines(report: dict[str, Any]) -> Iterator[str]:
    """A table with a row for each run of ranks that are alike, and the verdict."""
    if not report["request"]:
        return
    parts = list(
        dict.fromkeys(part for rank in report["ranks"] for part in rank["memory"] if part != "margin")
    )
    runs: list[tuple[list[int], list[str]]] = []
    for rank in report["ranks"]:
        sizes = [*map(rank["memory"].get, [*parts, "margin"]), rank["peak_bytes"]]
        cells = [name_bytes(size) if size else "-" for size in sizes]
        cells += [f"{node} in {count} pieces" for node, count in rank.get("pieces", {}).items() if count > 1]
        if runs and runs[-1][1] == cells:
            runs[-1][0].append(rank["rank"])
        else:
            runs.append(([rank["rank"]], cells))
    rows = [["rank", *parts, "margin", "peak"]]
    rows += [["-".join(map(str, dict.fromkeys([ranks[0], ranks[-1]]))), *cells] for ranks, cells in runs]
    yield ""
    yield f"memory for {report['request']}:"
    yield from ("  " + "  ".join(cell.rjust(11 if at else 5) for at, cell in enumerate(row)) for row in rows)
    offloaded = {rank["rank"]: size for rank in report["ranks"] if (size := rank.get("offloaded_bytes"))}
    if offloaded:
        size = name_bytes(max(offloaded.values()))
        yield f"Blocks are offloaded on {name_ranks(offloaded)}, into up to {size} of host memory for a rank."
    if report["fits"]:
        yield f"It fits in {name_bytes(report['device_memory'])}."
        yield from [f"The largest that fit it and the limits: {report['largest']}."] * bool(report["largest"])
    elif report["fits"] is False:
        yield f"It does not fit: {report['shortage']}. For that rank, change one of these:"
        yield from (f"  - {change}" for change in report["advice"])
