"""A checkpoint's name in place of a deployment file: its family, and a mesh for the visible devices."""

import io
import json
import logging
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mstar.checkpoint.locate import HUB_ID, locate
from mstar.cluster.torch_build import built_for
from mstar.config import ConfigError, bundled_configs, load_config
from mstar.config.loader import load_flags

log = logging.getLogger("mstar")

TOP_FILES = ("model_index.json", "modular_model_index.json", "config.json")
CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
PROBE_TIMEOUT_S = 120


class Devices(NamedTuple):
    kind: str = "cpu"
    number: int = 0  # of accelerators on this host
    memory: int = 0  # of the smallest


def names_a_checkpoint(source: str) -> bool:
    """Tell a folder or a hub id from a deployment's name, which if mistyped must start no download."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if found := re.match(r"https?://(huggingface|hf)\.co/([^/]+/[^/?#]+)", source):
        raise ConfigError(f"{source}: name the checkpoint by its id, {found[2]}")
    if path.name == "model_index.json" or path.suffix in (".safetensors", ".gguf", ".ckpt"):
        raise ConfigError(f"{source}: a single file is not served; name a folder that save_pretrained wrote")
    if source in bundled_configs() or os.path.lexists(path):
        return source not in bundled_configs() and path.is_dir()
    is_among_configs = path.parent.name == "configs" or any(path.parent.glob("*.y*ml"))
    is_hub_id = HUB_ID.fullmatch(source.partition("@")[0])
    return bool(is_hub_id) and path.suffix not in CONFIG_SUFFIXES and not is_among_configs


def fields_of(source: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Return a deployment without its mesh. A published checkpoint gets the settings of its bundled file."""
    from mstar.models.registry import family_of, model_class

    folder = Path(locate(source, TOP_FILES).folder)
    fields = _bundled_fields(source) or {"model": family_of(folder)}
    asked = [each.removeprefix("model=") for each in overrides if each.startswith("model=")]
    if asked and asked[-1] != fields["model"]:
        fields = {"model": asked[-1]}
    if not fields["model"]:
        inside = sorted(file.parent for name in TOP_FILES for file in folder.glob(f"*/{name}"))
        cure = f"did you mean {inside[0]}?" if inside else "give a checkpoint as save_pretrained writes it"
        raise ConfigError(
            f"{source}: it is no deployment file, and has neither diffusers' model_index.json nor "
            f"transformers' config.json; {cure}"
        )
    locate(source, (family := model_class(fields["model"])).small_files)  # the plan reads them too
    return {"model": fields["model"], "checkpoint": source} | family.usual_fields(folder) | fields


def choose_deployment(
    source: str, overrides: Sequence[str], hosts: int, **flags: str | None
) -> dict[str, Any]:
    """Return the fields of the deployment, and log them as a file that the operator could keep."""
    from mstar.cli.suggest import chooser_for, why_none
    from mstar.models import ShapeFlags
    from mstar.models.registry import model_class
    from mstar.models.workload import Mesh

    if flags.pop("checkpoint", None):
        raise ConfigError(f"--checkpoint: {source} is a checkpoint already; name one of the two")
    fields = fields_of(source, overrides)
    nodes = model_class(fields["model"]).usual_nodes()
    alone = load_flags(
        fields | {"node_groups": [Mesh(1, 1, 1).entry(nodes, 1)]}, overrides, check=None, **flags
    )
    devices = visible_devices(alone.device)
    count, memory = max(1, devices.number) * hosts, alone.device_memory or devices.memory
    groups = [Mesh(1, 1, 1).entry(nodes, count)]
    settings = alone.model_dump(mode="json", exclude_unset=True, exclude={"node_groups", "results"})
    has_mesh = any(each.startswith("node_groups=") for each in overrides)
    if (
        devices.number
        and not has_mesh
        and (chooser := chooser_for(settings | {"device": devices.kind}, ShapeFlags(), memory))
    ):
        if not (candidates := chooser.compare(count, devices.number))[0].is_eligible:
            raise ConfigError(f"{source}: {why_none(chooser, candidates, count)}")
        groups = candidates[0].fields["node_groups"]
    where = f"{count} {devices.kind} device{'s' * (count > 1)}" if devices.number else "the CPU"
    chosen = fields | {"node_groups": groups}
    shown = load_flags(chosen, overrides, check=None, **flags).model_dump(
        mode="json", exclude_unset=True, exclude={"results"}
    )
    log.info("the deployment for %s, which can be saved as a file and edited:", where)
    for line in as_yaml({"model": shown["model"], "checkpoint": source} | shown).splitlines():
        log.info("  %s", line)
    return chosen


def visible_devices(device: str) -> Devices:
    """Ask a process of its own, since this one must not import torch."""
    if device == "cpu" or not built_for():
        return Devices()
    command = [sys.executable, "-P", "-m", "mstar.worker.visible", device]
    try:
        found = subprocess.run(command, capture_output=True, text=True, check=True, timeout=PROBE_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise ConfigError(f"device: torch did not list the devices within {PROBE_TIMEOUT_S} s") from None
    except subprocess.CalledProcessError as error:
        cause = error.stderr.strip().rpartition("\n")[2]
        raise ConfigError(f"device: torch could not list the devices: {cause}") from None
    return Devices(*json.loads(found.stdout.splitlines()[-1]))


def as_yaml(fields: Mapping[str, Any]) -> str:
    from ruamel.yaml import YAML

    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = None, 1000
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.indent(sequence=4, offset=2)
    yaml.dump(fields, text)
    return text.getvalue()


def _bundled_fields(source: str) -> dict[str, Any] | None:
    """A copy in a folder counts by that folder's name."""
    from mstar.models.registry import model_class

    name = Path(source.partition("@")[0]).name.casefold()
    for config in map(load_config, bundled_configs().values()):
        published = config.checkpoint or model_class(config.model).default_checkpoint or ""
        if name and Path(published).name.casefold() == name:
            return config.model_dump(mode="json", exclude_unset=True, include={"model", "request_defaults"})
    return None
