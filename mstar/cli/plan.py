"""`mstar plan`."""

import functools
import logging
from collections.abc import Collection, Iterator
from typing import Annotated, Any

import typer
from msgspec import json

from mstar.cli import options
from mstar.config import DeploymentConfig
from mstar.logs import printable
from mstar.mesh import AXES, Layout, Placement, Step, Strategy, creation_steps, resolve_strategy
from mstar.mesh.single_points import single_points_of_failure
from mstar.sizes import name_bytes

log = logging.getLogger("mstar")

STEP_KINDS = {
    "twin": "a twin is a gloo group with the members of a device group, for traffic between their CPUs",
    "stand_in": "a stand-in is a group of one, made in place of others' twin: torch names groups by count",
    "device": "a device group carries the model's tensors. Every rank takes part in making it",
    "mixed": "a mixed group has both back ends, gloo and the device's. Every rank takes part in making it",
}


def plan(
    config: options.SourceArgument = None,
    config_option: options.ConfigOption = None,
    as_json: options.AsJson = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Prove that it starts, with each group's name.")
    ] = False,
    order: Annotated[
        str, typer.Option(metavar="planned|interleaved|devices_first", help="Explain an order known to hang.")
    ] = "planned",
    torch: Annotated[
        str | None, typer.Option(metavar="RELEASE", help="Explain it for one torch, from 2.9 to 2.16.")
    ] = None,
    hosts: options.HostCount = 1,
    checkpoint: Annotated[str | None, typer.Option(help="Estimate memory for this checkpoint.")] = None,
    device_memory: Annotated[
        str | None, typer.Option(metavar="24GB", help="Say whether it fits in that much for each rank.")
    ] = None,
    size: Annotated[str | None, typer.Option(metavar="1280x720", help="Of the request to plan for.")] = None,
    frames: Annotated[int | None, typer.Option(min=1, help="Of that request; 1 for an image.")] = None,
    tokens: Annotated[
        int | None, typer.Option(min=1, max=2**31, help="Of its prompt, and for text of the reply too.")
    ] = None,
    image: Annotated[bool, typer.Option("--image", help="It brings a first frame.")] = False,
    input_frames: Annotated[
        int | None, typer.Option(min=1, help="It brings a clip, of which so many are used.")
    ] = None,
    sound: Annotated[bool, typer.Option("--sound", help="It has sound.")] = False,
    controls: Annotated[
        int | None, typer.Option(min=1, max=5, help="It has that many control videos.")
    ] = None,
    actions: Annotated[
        int | None, typer.Option(min=1, max=2**20, help="It asks for that many actions, and no video.")
    ] = None,
    device: options.Device = None,
    group_strategy: options.GroupStrategy = None,
    overrides: options.Overrides = None,
    log_level: options.LogLevel = "info",
) -> None:
    """Print the mesh, its failure domains, and each rank's steps and memory. Needs no device."""
    from mstar.cli.plan_memory import memory_lines, report_memory
    from mstar.models import ShapeFlags

    options.start_logging(log_level)
    given = {"device": device, "checkpoint": checkpoint, "device_memory": device_memory}
    deployment = options.read_config(
        options.deployment_of(options.one_config(config, config_option), overrides, hosts, **given),
        overrides,
        options.builtin_placement_faults,
        group_strategy=group_strategy,
        **given,
    )
    placement = Placement.of(deployment, hosts)
    device_type = "cuda" if deployment.device == "auto" else deployment.device  # the stricter of two alike
    strategy = resolve_strategy(deployment.group_strategy, device_type)
    report = describe(deployment, placement, strategy)
    flags = ShapeFlags(size, frames, tokens, image, input_frames, sound, actions, controls)
    memory = report_memory(deployment, placement.layout, device_type, flags)
    report |= memory.overall
    for rank in report["ranks"]:
        rank |= memory.ranks[rank["rank"]]
    for warning in report["warnings"]:
        log.warning("%s", warning)
    explanation = None
    if explain or order != "planned" or torch:
        from mstar.cli.explain import explain as explain_order

        explanation = explain_order(placement, strategy, device_type, order.replace("-", "_"), torch)
    if as_json:
        print(json.encode(report | ({"explain": explanation.as_json()} if explanation else {})).decode())
        return
    lines = *_lines(deployment, report, with_steps=not explanation), *memory_lines(report)
    print("\n".join(map(printable, lines)))
    if explanation:
        print(f"\n{explanation.text()}")


def describe(config: DeploymentConfig, placement: Placement, strategy: Strategy) -> dict[str, Any]:
    layout, blocks = placement.layout, placement.ranks_by_host
    as_dict = functools.cache(Step._asdict)  # most steps are the same on every rank
    tp_groups = dict.fromkeys(group for instance in layout.instances for group in instance.tp_groups)
    return {
        "world_size": layout.world_size,
        "strategy": strategy,
        "groups": layout.groups,
        "instances": [
            {
                "nodes": each.nodes,
                "ranks": each.ranks,
                **{f"{axis}_groups": each.groups_along(axis) for axis in each.axes},
            }
            | ({"graph_walks": each.graph_walks} if each.graph_walks else {})
            for each in layout.instances
        ],
        "domains": [
            {
                "domain": each.index,
                "ranks": each.ranks,
                "nodes": each.layout.nodes,
                "groups": each.layout.groups,
                "hosts": sorted(placement.by_host(each.ranks)),
            }
            for each in placement.domains
        ],
        "ranks": [
            {
                "rank": rank,
                "steps": [
                    as_dict(step)
                    for step in creation_steps(placement.domain_of(rank).layout.groups, rank, strategy)
                ],
            }
            | ({"host": placement.host_of(rank)} if len(blocks) > 1 else {})
            for rank in range(layout.world_size)
        ],
        "hosts": [{"host": host, "ranks": list(ranks)} for host, ranks in enumerate(blocks)],
        "warnings": [
            f"the TP group {group} crosses hosts, so every layer's all-reduce goes over the network"
            for group in tp_groups
            if len(placement.by_host(group)) > 1
        ]
        + list(single_points_of_failure(placement, _needed_nodes(config, layout))),
    }


def _needed_nodes(config: DeploymentConfig, layout: Layout) -> Collection[str]:
    """`plan` imports no model of the user's, so all of its nodes count."""
    from mstar.models.registry import MODELS, model_class

    return model_class(config.model).needed_nodes() if config.model in MODELS else layout.nodes


def _lines(config: DeploymentConfig, report: dict[str, Any], *, with_steps: bool) -> Iterator[str]:
    def tuples(groups: list[tuple[int, ...]]) -> str:
        return " ".join(f"({', '.join(map(str, group))})" for group in groups)

    counts = f"world size {report['world_size']}, {len(report['groups'])} groups"
    yield f"{config.model}: {counts}, {report['strategy']}"
    for instance in report["instances"]:
        groups = {axis.upper(): found for axis in AXES if (found := instance.get(f"{axis}_groups"))}
        walks = f" in {', '.join(instance['graph_walks'])}" if "graph_walks" in instance else ""
        yield ""
        shape = " x ".join(f"{axis} {len(each[0])}" for axis, each in groups.items())
        yield f"{', '.join(instance['nodes'])}{walks}: {shape} on {tuples([instance['ranks']])}"
        yield from (f"  {axis} groups  {tuples(each)}" for axis, each in groups.items() if len(each[0]) > 1)
    yield ""
    yield "failure domains, each of which starts and restarts alone:"
    for domain in report["domains"]:
        hosts = f"  on host{'s' * (len(domain['hosts']) > 1)} {', '.join(map(str, domain['hosts']))}"
        where = tuples([domain["ranks"]]) + (hosts if len(report["hosts"]) > 1 else "")
        yield f"  domain {domain['domain']}  {where}  {', '.join(domain['nodes'])}"
    if with_steps and (kinds := {step["kind"] for rank in report["ranks"] for step in rank["steps"]}):
        yield ""
        yield "each rank makes its groups in the order below:"
        yield from (f"  {meaning}" for kind, meaning in STEP_KINDS.items() if kind in kinds)
    for rank in report["ranks"]:
        yield ""
        host = f" on host {rank['host']}" if "host" in rank else ""
        weights = f", about {name_bytes(rank['weight_bytes'])} of weights" if "weight_bytes" in rank else ""
        yield f"rank {rank['rank']}{host}{weights}"
        for number, step in enumerate(rank["steps"] if with_steps else (), start=1):
            role = "" if rank["rank"] in step["ranks"] else "  as a non-member"
            yield f"  {number:>3}  {step['kind']:<8}  {tuples([step['ranks']])}{role}"
