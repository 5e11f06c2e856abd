"""Keys of `model_kwargs` that a family does not read, and that ask for another result than it gives."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from mstar.config import ConfigError, DeploymentConfig
from mstar.config.errors import closest
from mstar.config.schema import DTYPE

# By the words that other servers and libraries have in such keys.
CURES = {
    r"loras?|adapters?|peft": "name LoRAs with the top-level adapters",
    r"quant[a-z]*|n?v?fp[48]|int[48]|[48]bit|awq|gptq|gguf|bnb|torchao": (
        "the only kind is FP8, with the top-level quantization: fp8"
    ),
    r"dtype|precision": "set the precision with the top-level dtype",
    r"checkpoint|ckpt|revision|variant|subfolder|model_(path|id|name)|^(model|weights)$": (
        "name the weights with the top-level checkpoint, as a folder or as owner/name@revision"
    ),
    r"tokenizer|template|overrides?|generation_config|rope|scheduler|sampler": (
        "the checkpoint's own files say this, so change it in a copy of them"
    ),
    r"guidance|cfg_scale|sigmas?|shift|(system|negative)_prompt|penalty|logit_bias|domain": (
        "remove it, or set the request's field for it under request_defaults"
    ),
}
ASKS_FOR_NOTHING: tuple[object, ...] = (None, False, "", "auto", "none", [], {})
TYPO = 0.85


def refuse_unread(
    config: DeploymentConfig,
    default_checkpoint: str | None,
    unread: Collection[str],
    request_fields: Mapping[str, str],
    checkpoint_fields: Collection[str],
) -> None:
    """The keys that pass tune another server's speed, or mean nothing. M*'s files may hold any.

    `request_fields` has the family's name of a field for each name that it goes by.
    """
    dtype = config.dtype_on(config.device)
    in_force = [word for word, meaning in DTYPE.meanings.items() if meaning == dtype]
    for key in (key for key in unread if key != "max_inference_steps"):  # M*'s cap on its loop
        if (value := config.model_kwargs[key]) in (None, config.checkpoint or default_checkpoint, *in_force):
            continue
        if cure := _cure(key, value, {**request_fields, "seed": "seed"}, checkpoint_fields):
            raise ConfigError(f"model_kwargs.{key}: it would change the result, but is not read here; {cure}")


def _cure(
    key: str, value: Any, request_fields: Mapping[str, str], checkpoint_fields: Collection[str]
) -> str | None:
    if name := closest(key, request_fields, TYPO):
        return f"move it to request_defaults.{request_fields[name]}"
    if key in checkpoint_fields:
        return "the checkpoint's config.json says this, so change it in a copy of the checkpoint"
    for words, cure in CURES.items():
        if re.search(rf"(?<![a-z])({words})(?![a-z])", key.lower()) and value not in ASKS_FOR_NOTHING:
            return cure
    return None
