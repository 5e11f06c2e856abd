"""`Options`: the deployment's `model_kwargs`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mstar.config import ConfigError, DeploymentConfig
from mstar.config.errors import name_value
from mstar.models.llama.architecture import GENERATION_FIELDS, Architecture
from mstar.models.llama.neutral import NEUTRAL
from mstar.models.llama.params import Params
from mstar.models.model_kwargs import refuse_unread

DEFAULTS = {"kv_cache_tokens": 32768, "prefill_tokens": 512}


@dataclass(frozen=True)
class Options:
    kv_cache_tokens: int
    """The KV budget of one replica, which its running requests share."""
    prefill_tokens: int
    """The chunk size of chunked prefill. It bounds a step's time and memory."""
    unused: tuple[str, ...]

    @classmethod
    def of(cls, kwargs: Mapping[str, Any]) -> "Options":
        if kwargs.get("compile") not in (None, False):
            raise ConfigError(
                "model_kwargs.compile: llama cannot be compiled, only Cosmos3 can; remove the key"
            )
        values = {name: kwargs.get(name, default) for name, default in DEFAULTS.items()}
        for name, value in values.items():
            if type(value) is not int or value < 1:
                raise ConfigError(f"model_kwargs.{name}: {name_value(value)} is not a positive whole number")
        return cls(**values, unused=tuple(sorted(kwargs.keys() - DEFAULTS.keys())))

    def check_unused(self, config: DeploymentConfig, default_checkpoint: str | None) -> None:
        unread = [key for key in self.unused if config.model_kwargs[key] not in NEUTRAL.get(key, ())]
        served = {key: name for key, name in GENERATION_FIELDS.items() if name in Params.model_fields}
        fields = {name: name for name in Params.model_fields} | served
        of_checkpoint = [*Architecture.model_fields, "eos_token_id", "sliding_window"]
        refuse_unread(config, default_checkpoint, unread, fields, of_checkpoint)
        for key in unread:  # an adapter's key that has come this far asks for none
            if key in NEUTRAL and "lora" not in key and config.model_kwargs[key] is not None:
                raise ConfigError(f"model_kwargs.{key}: it is not served, so remove it")
