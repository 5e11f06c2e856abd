"""The deployment's `model_kwargs`."""

from mstar.config import ConfigError, DeploymentConfig

DEFAULTS = {"kv_cache_tokens": 32768, "prefill_tokens": 512}


class Settings:
    def __init__(self, config: DeploymentConfig) -> None:
        values = {name: config.model_kwargs.get(name, default) for name, default in DEFAULTS.items()}
        for name, value in values.items():
            if type(value) is not int or value < 1:
                raise ConfigError(f"model_kwargs.{name}: {value!r} is not a positive whole number")
        self.kv_cache_tokens: int = values["kv_cache_tokens"]
        """Of all the requests that one replica runs at a time."""
        self.prefill_tokens: int = values["prefill_tokens"]
        """How much of a prompt one step reads, which bounds the step's time and memory."""
        self.unused = sorted(config.model_kwargs.keys() - DEFAULTS.keys())
