"""Finding the files of a deployment's `adapters`, and any in a checkpoint that nobody has asked for."""

import contextlib
import glob
import hashlib
import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from mstar.checkpoint import hub
from mstar.checkpoint.hashing import samples_of
from mstar.checkpoint.locate import HUB_ID, locate
from mstar.checkpoint.weight_files import CheckpointError, file_fault, names_in, read_tensor_names
from mstar.config.errors import ConfigError
from mstar.config.schema import Adapter

PEFT_FILE = "adapter_model.safetensors"
MERGE = (
    "merge it into the weights (diffusers' fuse_lora(), or PEFT's merge_and_unload()) and serve what "
    "save_pretrained then writes"
)
FILE = re.compile(
    r"adapter_config\.json|(adapter_model|(.*[\W_])?lora)([\W_].*)?\.(safetensors|bin|pt)", re.IGNORECASE
)
# As PEFT, diffusers, kohya and LyCORIS name them.
TENSOR = re.compile(r"(^|[._])(lora|lokr|hada)[._]")


def resolve_adapters(adapters: Sequence[Adapter]) -> list[Adapter]:
    """Give each the path of its safetensors file, which is downloaded if need be."""
    resolved = []
    for index, each in enumerate(adapters):
        try:
            resolved.append(each.model_copy(update={"path": str(_file_of(each.path))}))
        except ConfigError as error:
            raise ConfigError(f"adapters[{index}].path: {str(error).removeprefix('checkpoint: ')}") from None
    return resolved


def digest_with(digest: str, adapters: Sequence[Adapter]) -> str:
    """Extend a checkpoint's digest by resolved adapters. Their files' names and places do not count."""
    hashed = hashlib.sha256(digest.encode())
    for each in adapters:
        with (path := Path(each.path)).open("rb") as file:
            hashed.update(b"".join([f"{each.scale} {each.target}".encode(), *samples_of(file)]))
        with contextlib.suppress(OSError):
            hashed.update(path.with_name("adapter_config.json").read_bytes() * (path.name == PEFT_FILE))
    return hashed.hexdigest()[:16] if adapters else digest


def _file_of(source: str) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(source)))  # noqa: PTH100, PTH111 (no link is resolved)
    if path.is_dir():
        path /= _only_file(source, names_in(path))
    elif not os.path.lexists(path):
        named, at, revision = source.partition("@")
        repo, name = "/".join(named.split("/")[:2]), "/".join(named.split("/")[2:])
        if not HUB_ID.fullmatch(repo) or repo.endswith(".safetensors") or Path(repo).parent.is_dir():
            raise ConfigError(f"there is no file or folder {path}")
        snapshot = Path(locate(repo + at + revision, ["adapter_config.json", "README.md"]).folder)
        path = snapshot / (name := name or _only_file(source, hub.known_files(snapshot)))
        hub.download(repo, snapshot, [glob.escape(name)], lambda *_: None)
    if path.suffix != ".safetensors" and not file_fault(path):
        raise ConfigError(f"{path} is not a safetensors file, and no other format is read")
    read_tensor_names(path)
    return path


def _only_file(source: str, names: Collection[str]) -> str:
    files = [PEFT_FILE] if PEFT_FILE in names else sorted(x for x in names if x.endswith(".safetensors"))
    if len(files) != 1:
        cure = f"; name one, as in {source}/{files[0]}" if files else ""
        raise ConfigError(f"{source} has {len(files)} safetensors files{cure}")
    return files[0]


def refuse_adapter_files(folder: Path, names: Iterable[str]) -> None:
    """`names` are the files of `folder` that are not its weights. Some may not have been downloaded."""
    for file in (folder / name for name in sorted(names) if not name.startswith(".")):
        if FILE.fullmatch(file.name) or any(map(TENSOR.search, _tensors_in(file))):
            raise CheckpointError(
                f"checkpoint: {file} belongs to an adapter; name it under `adapters`, or {MERGE}. "
                "For the base model, serve a folder without the adapter's files"
            )


def refuse_adapter_tensors(folder: Path, keys: Collection[str]) -> None:
    """Only beside the weight that it adapts, so that a model of the user's may read an adapter's own file."""
    for key in keys:
        if (found := TENSOR.search(key)) and any(
            f"{key[: found.start()]}.{name}" in keys for name in ("weight", "base_layer.weight")
        ):
            raise CheckpointError(
                f"checkpoint: the weights in {folder} hold an adapter, such as {key}; {MERGE}"
            )


def _tensors_in(file: Path) -> list[str]:
    if file.suffix == ".safetensors" and file.is_file():
        with contextlib.suppress(CheckpointError):  # a file that nothing reads may be broken
            return read_tensor_names(file)
    return []
