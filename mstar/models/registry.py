"""The model registry: resolves a config's `model` to a `Model`, and checks the placement of its nodes."""

import contextlib
import importlib
import sys
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from mstar.config import ConfigError, DeploymentConfig
from mstar.config.errors import MOST_FAULTS, did_you_mean
from mstar.models.model import Model

T = TypeVar("T")

MODELS = {
    "cosmos3": "mstar.models.cosmos3.model:Cosmos3",
    "cosmos3_demo": "mstar.models.cosmos3.demo:Cosmos3Demo",
    "cosmos3_droid": "mstar.models.cosmos3.model:Cosmos3Droid",
    "cosmos3_super": "mstar.models.cosmos3.model:Cosmos3Super",
    "cosmos3_tiny": "mstar.models.cosmos3.model:Cosmos3Tiny",
    "llama": "mstar.models.llama.model:Llama",
    "wan": "mstar.models.wan.model:Wan",
    "diffusers": "mstar.models.pipeline.model:StockPipeline",  # last, since it serves what the others do too
}


def import_class(path: str, base: type[T]) -> type[T]:
    """Import "package.module:Name". The current folder is searched last."""
    module, _, name = path.partition(":")
    with contextlib.suppress(FileNotFoundError):  # it has been removed
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
    try:
        found = getattr(importlib.import_module(module), name)
    except Exception as error:
        raise ConfigError(f"model: cannot import {path}: {type(error).__name__}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(f"model: {path} is not a subclass of mstar.models.{base.__name__}")
    return found


def model_class(name: str) -> type[Model[Any]]:
    if name not in MODELS and ":" not in name:
        known = f"use one of {', '.join(MODELS)}, or package.module:Name for your own"
        raise ConfigError(f"model: there is no model {name!r}{did_you_mean(name, MODELS)}; {known}")
    return import_class(MODELS.get(name, name), Model)  # type: ignore[type-abstract]


def family_of(folder: Path) -> str | None:
    """Name the first built-in model that serves a checkpoint."""
    return next((name for name in MODELS if model_class(name).serves(folder)), None)


def load_model(config: DeploymentConfig) -> Model[Any]:
    family = model_class(config.model)
    if faults := placement_faults(config, family):
        raise ConfigError("\n".join(faults))
    return family(config)


def placement_faults(config: DeploymentConfig, family: type[Model[Any]]) -> list[str]:
    """The nodes that the model lacks or that the config leaves unplaced."""
    unknown = (
        f"node_groups[{index}].node_names: {config.model} has no node {node!r}"
        f"{did_you_mean(node, family.nodes)}; its nodes are {', '.join(family.nodes)}"
        for index, entry in enumerate(config.node_groups)
        for node in entry.node_names
        if node not in family.nodes
    )
    faults = list(islice(unknown, MOST_FAULTS))
    placed = {node for entry in config.node_groups for node in entry.node_names}
    return faults + [
        f"node_groups: the node {node} of {config.model} is on no rank; add it to an entry's node_names"
        for node in family.nodes
        if node not in placed and node not in family.optional_nodes
    ]
