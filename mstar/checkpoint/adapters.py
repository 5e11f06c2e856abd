"""Finding LoRA and other adapters in a checkpoint. None is applied, so each one stops the start."""

import contextlib
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from mstar.checkpoint.weight_files import CheckpointError, read_tensor_names

MERGE = (
    "adapters are not served, so merge it into the weights (diffusers' fuse_lora(), or PEFT's "
    "merge_and_unload()) and serve what save_pretrained then writes"
)
FILE = re.compile(
    r"adapter_config\.json|(adapter_model|(.*[\W_])?lora)([\W_].*)?\.(safetensors|bin|pt)", re.IGNORECASE
)
# As PEFT, diffusers, kohya and LyCORIS name them.
TENSOR = re.compile(r"(^|[._])(lora|lokr|hada)[._]")


def refuse_adapter_files(folder: Path, names: Iterable[str]) -> None:
    """`names` are the files of `folder` that are not its weights. Some may not have been downloaded."""
    for file in (folder / name for name in sorted(names) if not name.startswith(".")):
        if FILE.fullmatch(file.name) or any(map(TENSOR.search, _tensors_in(file))):
            raise CheckpointError(
                f"checkpoint: {file} belongs to an adapter; {MERGE}. For the base model, serve a folder "
                "without the adapter's files"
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
