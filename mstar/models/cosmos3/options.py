"""`Options`: the deployment's `model_kwargs`."""

import importlib.util
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mstar.config import ConfigError
from mstar.config.errors import did_you_mean
from mstar.models.cosmos3.architecture import PipelineConfig

NVIDIA_CHECKER = "cosmos_guardrail:CosmosSafetyChecker"
NVIDIA_CHECKER_IN_FULL = "cosmos_guardrail.cosmos_guardrail:CosmosSafetyChecker"
INSTALL = "pip install 'mstar[guardrail]'"
OPT_OUT = "turn it off with --set model_kwargs.enable_guardrail=false, if the model's licence lets you"
OWN_KEYS = ("enable_guardrail", "guardrail_checker", "enable_sound", "compile")


@dataclass(frozen=True)
class Options:
    enable_guardrail: bool | None
    guardrail_checker: str | None
    enable_sound: bool | None
    unused: tuple[str, ...]
    compile: bool = False

    @classmethod
    def of(cls, kwargs: Mapping[str, Any]) -> "Options":
        # M*'s configs may hold any key and must load, so only a likely typo of the guardrail's is refused.
        others = tuple(key for key in kwargs if key not in OWN_KEYS)
        for key in others:
            cutoff = 0 if "guard" in key or "safety" in key else 0.8
            if hint := did_you_mean(key, OWN_KEYS[:2], cutoff):
                raise ConfigError(f"model_kwargs.{key}: Cosmos3 has no such key{hint}")
        enable, checker, sound, compiles = (kwargs.get(key) for key in OWN_KEYS)
        if not isinstance(enable, bool | None):
            raise ConfigError(f"model_kwargs.enable_guardrail: use true or false, not {enable!r}")
        if not isinstance(sound, bool | None):
            raise ConfigError(f"model_kwargs.enable_sound: use true or false, not {sound!r}")
        if not isinstance(compiles, bool | None):
            raise ConfigError(f"model_kwargs.compile: use true or false, not {compiles!r}")
        if checker is not None and not re.fullmatch(r"\w+(\.\w+)*:\w+", str(checker)):
            raise ConfigError(f"model_kwargs.guardrail_checker: use package.module:Name, not {checker!r}")
        return cls(enable, checker, sound, others, bool(compiles))

    def checker(self, pipeline: PipelineConfig) -> str | None:
        """The guardrail's import string, or None where it is off."""
        on = self.enable_guardrail
        if on is None:
            on = pipeline.enable_safety_checker or self.guardrail_checker is not None
        own = None if self.guardrail_checker == NVIDIA_CHECKER_IN_FULL else self.guardrail_checker
        return (own or NVIDIA_CHECKER) if on else None


def hint_for_unused(key: str) -> str:
    if key == "step_cache":
        return " (it belongs in request_defaults)"
    return did_you_mean(key, OWN_KEYS, 0.8)


def check_installed(checker: str) -> None:
    """Look for a checker's package without importing it, which would bring in torch."""
    package = re.split(r"[.:]", checker)[0]
    if importlib.util.find_spec(package) is None:
        install = INSTALL if checker == NVIDIA_CHECKER else f"pip install {package}"
        raise ConfigError(
            f"model_kwargs.enable_guardrail: the guardrail is on, but its package {package} is missing. "
            f"Either install it ({install}), or {OPT_OUT}."
        )


def not_loaded(checker: str, error: BaseException) -> ConfigError:
    cause = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
    return ConfigError(
        f"model_kwargs.enable_guardrail: the guardrail {checker} did not load ({cause}). "
        f"Either mend that, or {OPT_OUT}."
    )
