"""`mstar suggest`: write the deployment file for some devices."""

import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mstar.cli import options
from mstar.cli.by_name import as_yaml, fields_of, names_a_checkpoint, visible_devices
from mstar.config import ConfigError, bundled_configs, load_config
from mstar.sizes import name_bytes

if TYPE_CHECKING:
    from mstar.memory.suggestion import Candidate, Chooser

USUAL_MEMORY = "80GB"
USUAL_HOST = 8  # devices


def suggest(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A built-in model, a bundled name, a hub id or a checkpoint's folder."
        ),
    ],
    devices: Annotated[
        int | None, typer.Option(min=1, max=256, help="On all hosts; by default the visible ones.")
    ] = None,
    device_memory: Annotated[
        str | None, typer.Option(metavar=USUAL_MEMORY, help=f"Of each device; by default {USUAL_MEMORY}.")
    ] = None,
    size: Annotated[str | None, typer.Option(metavar="1280x720", help="Of the usual request.")] = None,
    frames: Annotated[int | None, typer.Option(min=1, help="Of that request; 1 for an image.")] = None,
    tokens: Annotated[
        int | None, typer.Option(min=1, max=2**31, help="Of its prompt, and for text of the reply too.")
    ] = None,
    hosts: Annotated[
        int | None, typer.Option("--nnodes", min=1, help=f"Hosts; by default of up to {USUAL_HOST} devices.")
    ] = None,
    checkpoint: Annotated[str | None, typer.Option(help="In place of the model's usual one.")] = None,
    device: Annotated[str | None, typer.Option(metavar="cpu|cuda|xpu")] = None,
) -> None:
    """Print a deployment file with the best mesh that fits, and on standard error the comparison."""
    from mstar.models import ShapeFlags
    from mstar.models.registry import MODELS

    options.start_logging("info")
    if not devices:
        visible = visible_devices(device or "auto")
        if not visible.number:
            raise ConfigError("--devices: no accelerator is visible here, so say how many there will be")
        devices, device_memory = (
            visible.number * (hosts or 1),
            device_memory or f"{visible.memory // 10**6}MB",
        )
    hosts = hosts or next(count for count in range(1, devices + 1) if _is_usual(devices, count))
    if devices % hosts:
        raise ConfigError(f"--nnodes: {devices} devices do not divide among {hosts} hosts")
    given = {"checkpoint": checkpoint, "device": device, "device_memory": device_memory}
    if model not in MODELS and model in bundled_configs():
        fields = load_config(model).model_dump(mode="json", exclude_unset=True, exclude={"node_groups"})
    else:
        fields = fields_of(model) if model not in MODELS and names_a_checkpoint(model) else {"model": model}
    fields |= {name: value for name, value in given.items() if value is not None}
    if not (chooser := chooser_for(fields, ShapeFlags(size, frames, tokens))):
        raise ConfigError(_why_no_plan(fields))
    candidates = chooser.compare(devices, devices // hosts)
    where = f"{devices} device{'s' * (devices > 1)} of {device_memory or USUAL_MEMORY}"
    where += f" on {hosts} hosts" * (hosts > 1)
    heading = f"{model} on {where}, for {chooser.shape}"
    print(f"{heading}:", *_comparison(candidates), sep="\n", file=sys.stderr)
    if not candidates[0].is_eligible:
        raise ConfigError(why_none(chooser, candidates, devices))
    if fewer := chooser.faster_on_fewer(candidates[0], devices // hosts):
        print(f"--devices {fewer.mesh.size} would be faster, as {fewer.mesh}.", file=sys.stderr)
    if hosts > 1:
        print(f"Start it on each host with --nnodes {hosts}.", file=sys.stderr)
    print(f"# {' '.join(heading.split())}.")
    if device != "cpu":  # the key would take the place of what each GPU reports free
        candidates[0].fields.pop("device_memory", None)
    print(as_yaml(candidates[0].fields), end="")


def _is_usual(devices: int, hosts: int) -> bool:
    return devices % hosts == 0 and devices // hosts <= USUAL_HOST


def chooser_for(fields: dict[str, Any], flags: Any, memory: int | None = None) -> "Chooser | None":
    """Return None for a model with no memory plan."""
    from mstar.config.loader import load_flags
    from mstar.memory.suggestion import Chooser
    from mstar.models.registry import load_model, model_class

    nodes = model_class(fields["model"]).usual_nodes()
    alone = {"device_memory": USUAL_MEMORY, "node_groups": [{"node_names": nodes, "ranks": [0]}]}
    model = load_model(load_flags(alone, **fields))
    model.measure()
    if not (workload := model.workload()):
        return None
    if defaults := workload.request_defaults(flags):
        if requests := model.memory_model():
            requests.planned_shape(flags)  # so that a bad flag is not taken for a bad default
        fields = fields | {"request_defaults": fields.get("request_defaults", {}) | defaults}
    assert model.config.device_memory
    return Chooser(fields, workload, flags, memory or model.config.device_memory)


def _why_no_plan(fields: dict[str, Any]) -> str:
    from mstar.models.measuring.model import MeasuredModel
    from mstar.models.registry import model_class

    if not issubclass(family := model_class(fields["model"]), MeasuredModel):
        return (
            f"model: {fields['model']} has no memory plan, so no mesh can be suggested; "
            "give each device a replica, as `mstar serve` does for a checkpoint's name"
        )
    return (
        f"checkpoint: the config.json files of {fields.get('checkpoint') or family.default_checkpoint} are "
        "neither in a folder of that name nor in the local cache, and its sizes come from them"
    )


def _comparison(candidates: Sequence["Candidate"]) -> Iterator[str]:
    best = candidates[0]
    rows = [["mesh", "peak memory", *["TFLOP a step", "sent a step", "time"] * bool(best.seconds), ""]]
    for each in candidates:
        row = [str(each.mesh) + f", {each.replicas} replicas" * (each.replicas > 1), name_bytes(each.peak)]
        if each.seconds and best.seconds:
            flops = f"{(each.flops or 0) / 1e12:.4g}"
            row += [flops, name_bytes(each.sent or 0), f"{each.seconds / best.seconds:.2f}x"]
        verdict = "does not fit" if each.shortage else "TP would span hosts" if each.splits_tp_group else ""
        notes = [
            "suggested" * (each is best),
            f"offloads {name_bytes(each.offloaded)} to the host" * bool(each.offloaded),
        ]
        rows.append([*row, verdict or ", ".join(filter(None, notes))])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures, verdict in rows:
        cells = map(str.rjust, figures, widths[1:])
        yield "  ".join(["", name.ljust(widths[0]), *cells, verdict]).rstrip()
    yield "Each figure is that of the worst rank." + " The time is an estimate." * bool(best.seconds)


def why_none(chooser: "Chooser", candidates: Sequence["Candidate"], devices: int) -> str:
    closest = min((each for each in candidates if not each.splits_tp_group), key=lambda each: each.peak)
    more = (count for count in (2, 4, 8, 16) if count > devices)
    enough = next((n for n in more if chooser.compare(n, min(n, USUAL_HOST))[0].is_eligible), None)
    where = "on one host" if (enough or 0) <= USUAL_HOST else f"on hosts of {USUAL_HOST}"
    cures = [f"use {enough} devices {where}"] if enough else []
    cures += ["use fewer hosts"] * any(not each.shortage for each in candidates)
    cures += ["use larger devices", *["ask for less"] * closest.weights_fit]
    return (
        f"no mesh fits. At best, as {closest.mesh}, {closest.shortage}. Do one of these: {'; '.join(cures)}"
    )
