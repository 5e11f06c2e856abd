"""Reading a checkpoint's configs, for flows and nodes alike."""

import json
from pathlib import Path
from typing import Any

from mstar.checkpoint.kept.weight_source import WeightSource
from mstar.checkpoint.weight_files import unreadable
from mstar.config import ConfigError

# For a model's `small_files`.
INDEXES = "*.safetensors*.index.*json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)


def read_json(file: Path) -> dict[str, Any]:
    """Read a JSON object from a checkpoint, or raise `ConfigError`.

    A node's constructor gets what the server's first start read.
    """
    source = WeightSource.current
    try:
        content = json.loads(source.read_small(file, file.read_bytes) if source else file.read_bytes())
    except ConfigError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        if isinstance(error, FileNotFoundError) and not file.is_symlink():
            raise ConfigError(f"checkpoint: {file} is missing; {_where_else(file)}") from None
        raise unreadable(file, error) from None
    if not isinstance(content, dict):
        raise ConfigError(f"checkpoint: {file} does not hold a JSON object")
    return content


def pipeline_class(folder: Path) -> str:
    """Name the class of a checkpoint in diffusers' layout. For any other checkpoint the name is empty."""
    indexes = (folder / name for name in ("model_index.json", "modular_model_index.json"))
    return next((str(read_json(file).get("_class_name")) for file in indexes if file.exists()), "")


def _where_else(file: Path) -> str:
    folder = file.parent
    if (folder / "adapter_config.json").exists():
        return "this is a PEFT adapter, so merge it into its base model with merge_and_unload() and save that"
    if any(folder.glob("*.gguf")):
        return "GGUF files are not served, so use the model's safetensors checkpoint"
    if (folder / "model_index.json").exists():
        return "this is a diffusers pipeline, so see that `model` names its family"
    if below := sorted(folder.glob(f"*/{file.name}")):
        return f"did you mean the folder {below[0].parent}?"
    return "use a folder as save_pretrained writes it"
