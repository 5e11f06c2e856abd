"""`Options`: the deployment's `model_kwargs`, of which the framework reads a few."""

import importlib.util
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mstar.config import ConfigError
from mstar.config.errors import did_you_mean

GUARDRAIL_KEYS = ("enable_guardrail", "guardrail_checker")
OPT_OUT = "turn it off with --set model_kwargs.enable_guardrail=false, if the model's licence lets you"

Switch = Annotated[bool | None, Field(description="true or false")]


class Options(BaseModel):
    """A family adds its own keys in a subclass. A key's description says what to use."""

    model_config = ConfigDict(frozen=True, strict=True)

    fused_kernels: Switch = None
    enable_guardrail: Switch = None
    guardrail_checker: str | None = Field(
        None, pattern=r"^\w+(\.\w+)*:\w+$", description="package.module:Name"
    )

    @classmethod
    def of(cls, kwargs: Mapping[str, Any]) -> Self:
        for key in kwargs.keys() - cls.model_fields.keys():
            if hint := did_you_mean(key, GUARDRAIL_KEYS, 0 if "guard" in key or "safety" in key else 0.8):
                raise ConfigError(f"model_kwargs.{key}: the model has no such key{hint}")
        try:
            return cls.model_validate(kwargs)
        except ValidationError as error:
            first = error.errors()[0]
            key = str(first["loc"][0])
            wanted = cls.model_fields[key].description
            fault = f"use {wanted}, not {kwargs[key]!r}" if wanted else first["msg"]
            raise ConfigError(f"model_kwargs.{key}: {fault}") from None


def check_installed(checker: str, requirement: str | None = None) -> None:
    """Look for a checker's package without importing it, which would bring in torch."""
    package = re.split(r"[.:]", checker)[0]
    if importlib.util.find_spec(package) is None:
        raise ConfigError(
            f"model_kwargs.enable_guardrail: the guardrail is on, but its package {package} is missing. "
            f"Either install it (pip install {requirement or package}), or {OPT_OUT}."
        )


def not_loaded(checker: str, error: BaseException) -> ConfigError:
    cause = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
    return ConfigError(
        f"model_kwargs.enable_guardrail: the guardrail {checker} did not load ({cause}). "
        f"Either mend that, or {OPT_OUT}."
    )
