"""Which files of a folder hold its weights, as transformers and diffusers would choose them."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from mstar.config import ConfigError

TRANSFORMERS_STEM = "model"
DIFFUSERS_STEM = "diffusion_pytorch_model"
PRECISIONS = ("fp32", "bf16", "fp16")  # of several variants, the first
VARIANT = r"(?:\.((?![\w-]*-of-\d)[\w-]+))?"  # not a shard's number
OTHER_FORMATS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx")


class CheckpointError(ConfigError):
    """The weights are missing, broken or not what the config describes."""


class Entry(NamedTuple):
    """The file from which a load starts: all the weights, or the index of their shards."""

    name: str
    variant: str = ""

    @property
    def is_index(self) -> bool:
        return self.name.endswith(".json")


def entries_among(names: Iterable[str], stem: str) -> list[Entry]:
    """The one to load comes first. A `stem` that is a whole file name stands for that file alone."""
    if stem.endswith((".safetensors", ".index.json")):
        return [Entry(stem)] if stem in names else []
    # diffusers has put an index's variant in each of these places.
    pattern = re.compile(rf"{re.escape(stem)}{VARIANT}\.safetensors(?:{VARIANT}\.index{VARIANT}\.json)?")
    found = filter(None, map(pattern.fullmatch, names))
    entries = [Entry(each[0], ".".join(filter(None, each.groups()))) for each in found]

    def order(entry: Entry) -> tuple[int, str, bool, str]:
        known = ("", *PRECISIONS)
        place = known.index(entry.variant) if entry.variant in known else len(known)
        # transformers looks for the single file first, and diffusers for the index.
        return place, entry.variant, entry.is_index == (stem == TRANSFORMERS_STEM), entry.name

    return sorted(entries, key=order)


def choose_entry(folder: Path, names: Iterable[str], stem: str) -> Entry:
    """Raises `CheckpointError` with what `folder`, whose files are `names`, has in place of weights."""
    names = sorted(names)
    if not (entries := entries_among(names, stem)):
        wanted = stem if "." in stem else f"{stem}.safetensors or {stem}.safetensors.index.json"
        raise CheckpointError(f"checkpoint: {folder} has no {wanted}{_what_it_has(names, stem)}")
    variants = sorted({entry.variant for entry in entries})
    if entries[0].variant not in ("", *PRECISIONS) and variants[1:]:
        raise CheckpointError(
            f"checkpoint: {folder} has its weights only as the variants {', '.join(variants)}; keep one"
        )
    return entries[0]


def names_in(folder: Path) -> list[str]:
    """Broken links are among them: to pass over one could mean loading older weights."""
    try:
        return [path.name for path in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise CheckpointError(f"checkpoint: cannot read {folder}: {error.strerror}") from None


def read_index(file: Path) -> dict[str, str]:
    """The shard of each tensor."""
    try:
        shards = json.loads(file.read_bytes())["weight_map"]
        if not shards or not all(isinstance(name, str) and name.isprintable() for name in shards.values()):
            raise TypeError
    except (OSError, ValueError, RecursionError) as error:
        raise unreadable(file, error) from None
    except (KeyError, TypeError, AttributeError):
        raise unreadable(file, "it has no weight_map from tensors to file names") from None
    return dict(shards)


def read_tensor_names(file: Path) -> list[str]:
    """From the header, which must account for the file's whole length."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "numpy") as tensors:
            return list(tensors.keys())
    except OSError as error:
        raise unreadable(file, error) from None
    except SafetensorError as error:
        raise unreadable(file, f"it is cut short or damaged ({error}); download or copy it again") from None


def unreadable(file: Path, cause: object) -> CheckpointError:
    return CheckpointError(f"checkpoint: cannot read {file}: {file_fault(file) or cause}")


def _what_it_has(names: list[str], stem: str) -> str:
    tensors = [name for name in names if name.endswith(".safetensors")]
    if "adapter_config.json" in names:
        return ", only a PEFT adapter; merge that into its base model with merge_and_unload(), and save it"
    if shards := [name for name in tensors if re.search(r"\d-of-\d", name)]:
        return f", only shards such as {shards[0]}; fetch the index that was saved with them"
    if others := [name for name in names if name.endswith(OTHER_FORMATS) and name != "training_args.bin"]:
        return (
            f", only {others[0]}, and no format but safetensors is read; load the model with "
            "from_pretrained and write it again with save_pretrained"
        )
    if tensors:
        return f", only {tensors[0]}; if save_pretrained wrote that as {stem}, give it its name back"
    return "; download the weights, or use a folder as save_pretrained writes it"


LFS_POINTER = b"version https://git-lfs."


def file_fault(file: Path) -> str | None:
    """The cause and the cure, or None if `file` may well be what its name says."""
    try:
        if file.is_file():
            with file.open("rb") as content:
                start = content.read(len(LFS_POINTER))
            if start == LFS_POINTER:
                return "it is a git-lfs pointer, and not the file itself; run `git lfs pull` in that clone"
            return None if start else "it is empty; download or copy it again"
        if file.exists():  # reading a pipe would never end
            return "it is not a regular file"
        if file.is_symlink():
            return (
                f"it is a link to {file.readlink()}, which is not there; the hub's cache keeps the contents "
                "in blobs/, so mount or copy its whole models--* folder, or copy the snapshot with `cp -rL`"
            )
    except OSError as error:
        return f"{error.strerror}; see that this user may read it"
    return "it is missing; download or copy it again"
