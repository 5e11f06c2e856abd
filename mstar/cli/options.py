"""The options that commands share."""

import logging
import os
from collections.abc import Callable
from typing import Annotated, Any

import typer

from mstar.cluster.torch_build import built_for
from mstar.config import ConfigError, DeploymentConfig, load_config
from mstar.config.loader import load_flags
from mstar.logs import configure_logging

log = logging.getLogger("mstar")

ConfigArgument = Annotated[
    str | None, typer.Argument(metavar="[CONFIG]", help="A deployment file, or a name from `mstar configs`.")
]
SourceArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[SOURCE]",
        help="A deployment file, a name from `mstar configs`, a hub id or a checkpoint's folder.",
    ),
]
ConfigOption = Annotated[
    str | None, typer.Option("--config", metavar="CONFIG", help="The same as the argument.")
]
Device = Annotated[
    str | None, typer.Option(metavar="auto|cpu|cuda|xpu", help="In place of the file's device.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a field, such as limits.max_n=2."),
]
LogLevel = Annotated[str, typer.Option(metavar="debug|info|warning|error", help="How much to log.")]
LogFormat = Annotated[str, typer.Option(metavar="text|json", help="With json, every line is an object.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
GroupStrategy = Annotated[
    str | None, typer.Option(metavar="auto|two_pass|mixed", help="In place of the file's.")
]
Gpus = Annotated[str | None, typer.Option(metavar="0,1,...", help="The devices to use, by index or UUID.")]
ShareDevices = Annotated[
    bool, typer.Option("--share-devices", help="Put several ranks on a device, to try a mesh on one GPU.")
]
HostCount = Annotated[
    int, typer.Option("--nnodes", envvar="LWS_GROUP_SIZE", min=1, help="The number of hosts.")
]
HostIndex = Annotated[
    int | None,
    typer.Option("--node-rank", envvar="LWS_WORKER_INDEX", min=0, help="This host's number; 0 leads."),
]
LeaderAddress = Annotated[
    str | None, typer.Option("--master-addr", envvar="LWS_LEADER_ADDRESS", help="Where host 0 is.")
]
LeaderPort = Annotated[int, typer.Option("--master-port", min=1, max=65535, help="Host 0's control port.")]
Slurm = Annotated[
    bool, typer.Option("--slurm", help="Take --nnodes, --node-rank and --master-addr from srun's step.")
]


def start_logging(level: str, log_format: str = "text") -> None:
    if log_format not in ("text", "json"):
        raise ConfigError(f"--log-format: {log_format!r} is not text or json")
    if as_json := log_format == "json":
        from mstar.cli.json_relay import relay_output_as_json

        relay_output_as_json()
    number = logging.getLevelNamesMapping().get(level.upper())
    if not number:
        raise ConfigError(f"--log-level: {level!r} is not one of debug, info, warning, error")
    configure_logging(number, as_json=as_json)


def is_given(context: typer.Context, name: str) -> bool:
    """Return whether the parameter `name` stands on the command line."""
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def one_config(argument: str | None, option: str | None) -> str:
    if argument and option:
        raise ConfigError("give the config once: as the argument or with --config")
    if not (source := argument or option):
        raise ConfigError("name a deployment file, or one of the bundled ones that `mstar configs` lists")
    return source


def deployment_of(
    source: str, overrides: list[str] | None, hosts: int, **flags: str | None
) -> str | dict[str, Any]:
    """Choose a deployment for a checkpoint's name. Any other name is returned as it is."""
    from mstar.cli.by_name import choose_deployment, names_a_checkpoint

    return (
        choose_deployment(source, overrides or (), hosts, **flags) if names_a_checkpoint(source) else source
    )


def read_config(
    source: str | dict[str, Any],
    overrides: list[str] | None,
    check: Callable[[DeploymentConfig], list[str]] | None = None,
    **flags: str | None,
) -> DeploymentConfig:
    """`source` is a file, a bundled name, or the fields that `deployment_of` has chosen."""
    if isinstance(source, str):
        config = load_config(source, overrides or (), check=check, **flags)
    else:
        config = load_flags(source, overrides or (), check=check, **flags)
    for notice in config.notices():
        log.warning("%s", notice)
    return config


def builtin_placement_faults(config: DeploymentConfig) -> list[str]:
    """Any model name can be planned and checked; only for those that we know are the nodes checked too."""
    from mstar.models.registry import MODELS, model_class, placement_faults

    return placement_faults(config, model_class(config.model)) if config.model in MODELS else []


def choose_devices(gpus: str | None) -> None:
    """Entries stay opaque, so UUIDs and MIG ids work."""
    if gpus is not None:
        entries = [entry.strip() for entry in gpus.split(",")]
        if not all(entries) or len(set(entries)) < len(entries):
            raise ConfigError(f"--gpus: {gpus!r} is not a list of distinct devices, such as 0,1,2,3")
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["ZE_AFFINITY_MASK"] = ",".join(entries)
        if built_for() == "hip":
            _choose_rocm_devices(entries)


def _choose_rocm_devices(entries: list[str]) -> None:
    """HIP's variable outranks CUDA's. ROCR's comes before both, and stays: it may be a scheduler's."""
    if (granted := os.environ.get("ROCR_VISIBLE_DEVICES")) is not None:
        count = len(granted.split(",")) if granted else 0
        if not set(entries) <= set(map(str, range(count))):
            raise ConfigError(
                f"--gpus: ROCR_VISIBLE_DEVICES={granted} leaves {count} devices, which ROCm numbers from 0, "
                f"so {','.join(entries)} does not name them. Give positions in that list, or unset it."
            )
        chosen = ",".join(granted.split(",")[int(entry)] for entry in entries)
        log.warning("--gpus counts within ROCR_VISIBLE_DEVICES=%s, so it takes %s", granted, chosen)
    os.environ["HIP_VISIBLE_DEVICES"] = ",".join(entries)
