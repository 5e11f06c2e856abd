"""Finding out what a checkpoint's pipeline takes, from diffusers' own classes. It imports torch."""

import importlib
import inspect
import re
import types
import typing
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from mstar.checkpoint.weight_files import DIFFUSERS_STEM, TRANSFORMERS_STEM
from mstar.config import ConfigError
from mstar.models.checkpoint import read_json
from mstar.models.pipeline.interface import Component, Interface, Parameter

DENOISER = re.compile(r"(\w+_)?(transformer|unet)(_\w+)?")
# Their `image` has a default of None, and they fail on it.
NEEDS_PICTURE = re.compile(r"Img2|Image2|ImageTo|I2V|Edit|Variation|Upscale")
# What the server decides, and text that a pipeline might take for a path or a URL.
RESERVED = re.compile(r"_.*|output_type|return_dict|batch_size|\w+_per_prompt|.*(callback|safe|guard|nsfw).*")
FRAME_COUNTS = ("num_frames", "frames", "video_length")
NAMES_A_SOURCE = re.compile(r"path|file|dir|url|model|repo|image|video|mask|audio|latent|device")


def survey(folder: Path) -> Interface:
    """Raise `ConfigError` for a pipeline that needs code of its own, or inputs that no request can bring."""
    if not (folder / "model_index.json").exists() and (folder / "modular_model_index.json").exists():
        raise ConfigError(
            f"checkpoint: {folder} is a modular pipeline, and only those with one `__call__` are served"
        )
    index = read_json(folder / "model_index.json")
    kind = _class_in("diffusers", index.get("_class_name"), "its pipeline")
    if not issubclass(kind, diffusers.DiffusionPipeline):
        raise ConfigError(f"checkpoint: {kind.__name__} is not a pipeline")
    parts = {
        name: _class_in(entry[0], entry[1], name)
        for name, entry in index.items()
        if not name.startswith("_")
        and isinstance(entry, list)
        and len(entry) == 2
        and isinstance(entry[0], str)
    }
    components = {
        name: _component(folder, name, part)
        for name, part in parts.items()
        if issubclass(part, torch.nn.Module) or part.__name__.startswith("AutoModel")
    }
    if not any(each.is_denoiser for each in components.values()):
        raise ConfigError(
            f"checkpoint: {kind.__name__} has no transformer and no unet, whose calls would be its steps"
        )
    interface = _interface_of(kind, components)
    if list(components) == ["unet"] and not interface.inputs:  # it denoises the pixels themselves
        side = read_json(folder / components["unet"].folder / "config.json").get("sample_size")
        interface.size = (side, side) if isinstance(side, int) else None
    return interface


def _class_in(library: str, name: object, role: str) -> Any:
    is_known = library in ("diffusers", "transformers") or library in dir(diffusers.pipelines)
    if not (is_known and isinstance(name, str)):
        raise ConfigError(
            f"checkpoint: {role} is code that comes with the checkpoint ({library}), and none is run"
        )
    home = (
        importlib.import_module(library)
        if library in ("diffusers", "transformers")
        else getattr(diffusers.pipelines, library)
    )
    try:
        found = getattr(home, name, None) or getattr(
            home, name.removesuffix("Fast").replace("FeatureExtractor", "ImageProcessor")
        )
    except (AttributeError, ImportError, RuntimeError) as error:
        versions = f"diffusers {diffusers.__version__} and transformers {transformers.__version__}"
        raise ConfigError(
            f"checkpoint: {role} is a {name}, which {versions} do not give ({error}); upgrade them if it is "
            "newer, since no code of a checkpoint is run"
        ) from None
    if not inspect.isclass(found):
        raise ConfigError(f"checkpoint: {role} is {library}.{name}, which is not a class")
    return found


def _component(folder: Path, name: str, kind: Any) -> Component:
    place = name if (folder / name).is_dir() else ""  # the oldest checkpoints have no subfolders
    config = read_json(folder / place / "config.json")
    heads = map(config.get, ("num_attention_heads", "num_key_value_heads"))
    return Component(
        folder=place,
        heads=[each for each in heads if isinstance(each, int)],
        stem=DIFFUSERS_STEM if issubclass(kind, diffusers.ModelMixin) else TRANSFORMERS_STEM,
        class_name=kind.__name__,
        is_denoiser=bool(DENOISER.fullmatch(name)),
        axes=[axis for axis, plan in (("sp", "_cp_plan"), ("tp", "_tp_plan")) if getattr(kind, plan, None)],
    )


def _interface_of(kind: Any, components: dict[str, Component]) -> Interface:
    signature = dict(inspect.signature(kind.__call__).parameters)
    try:
        hints = typing.get_type_hints(inspect.unwrap(kind.__call__))
    except (NameError, TypeError):  # of a name that is imported only for type checkers
        hints = {}
    parameters, needs = {}, set()
    for name, each in list(signature.items())[1:]:
        has_default = each.default is not each.empty or each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        if name != "prompt" and (parameter := _parameter(name, hints.get(name), each.default)):
            parameters[name] = parameter
        if not has_default:
            needs.add(name)
    if lacking := sorted(needs - {"prompt", "image", "last_image"}):
        raise ConfigError(
            f"checkpoint: {kind.__name__} needs {' and '.join(lacking)}, "
            "but only a prompt and a picture are served"
        )
    if NEEDS_PICTURE.search(kind.__name__):
        needs.add("image")
    frame_count = next((name for name in FRAME_COUNTS if name in parameters), None)
    parameters = {"num_frames" if name == frame_count else name: each for name, each in parameters.items()}
    inputs: list[str] = [name for name in ("image", "last_image") if name in signature]
    return Interface(
        class_name=kind.__name__,
        components=components,
        parameters=parameters,
        own_names={"num_frames": frame_count} if frame_count else {},
        takes_prompt="prompt" in signature,
        takes_generator="generator" in signature,
        inputs=inputs,
        needed_inputs=[name for name in inputs if name in needs],
    )


def _parameter(name: str, hint: Any, default: Any) -> Parameter | None:
    """Describe it if it is a number, a switch or text that a client may set."""
    hints = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else [hint]
    kinds = {type(typing.get_args(x)[0]) if typing.get_origin(x) is typing.Literal else x for x in hints}
    found = next((each for each in (float, int, bool, str) if each in kinds | {type(default)}), None)
    if not found or RESERVED.fullmatch(name) or (found is str and NAMES_A_SOURCE.search(name)):
        return None
    has_plain_default = isinstance(default, float | int | str) and default not in (
        float("inf"),
        -float("inf"),
    )
    return Parameter(kind=found.__name__, default=default if has_plain_default else None)
