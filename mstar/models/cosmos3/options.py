"""`Options`: the deployment's `model_kwargs`."""

import importlib.util
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mstar.config import ConfigError, DeploymentConfig
from mstar.config.errors import did_you_mean
from mstar.models.cosmos3.architecture import PipelineConfig, TransformerConfig
from mstar.models.cosmos3.params import SYNONYMS, Params
from mstar.models.model_kwargs import refuse_unread

NVIDIA_CHECKER = "cosmos_guardrail:CosmosSafetyChecker"
NVIDIA_CHECKER_IN_FULL = "cosmos_guardrail.cosmos_guardrail:CosmosSafetyChecker"
INSTALL = "pip install 'mstar[guardrail]'"
OPT_OUT = "turn it off with --set model_kwargs.enable_guardrail=false, if the model's licence lets you"
OWN_KEYS = ("enable_guardrail", "guardrail_checker", "enable_sound", "compile")
# M* keeps its request defaults in model_kwargs: the kinds of request that each is for, and our field.
MSTAR_DEFAULTS = {
    "num_inference_steps": (["image"], "num_inference_steps"),
    "num_inference_steps_video": (["video"], "num_inference_steps"),
    "num_frames_video": (["video"], "num_frames"),
    "fps": (["video", "action"], "fps"),
    "num_inference_steps_action": (["action"], "num_inference_steps"),
    "guidance_scale_action": (["action"], "guidance_scale"),
    "flow_shift_action": (["action"], "flow_shift"),
}
# M* also lays model_kwargs over the checkpoint's configs.
CHECKPOINT_FIELDS = (
    *TransformerConfig.model_fields,
    *PipelineConfig.model_fields,
    *("vae", "joint_attn_implementation", "mrope_interleaved", "qk_norm_for_diffusion", "sound_sample_rate"),
)


@dataclass(frozen=True)
class Options:
    enable_guardrail: bool | None
    guardrail_checker: str | None
    enable_sound: bool | None
    unused: tuple[str, ...]
    compile: bool = False

    @classmethod
    def of(cls, kwargs: Mapping[str, Any]) -> "Options":
        others = tuple(key for key in kwargs if key not in (*OWN_KEYS, *MSTAR_DEFAULTS))
        for key in others:
            cutoff = 0 if "guard" in key or "safety" in key else 0.8
            if hint := did_you_mean(key, OWN_KEYS[:2], cutoff):
                raise ConfigError(f"model_kwargs.{key}: Cosmos3 has no such key{hint}")
            if hint := did_you_mean(key, MSTAR_DEFAULTS, 0.9):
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

    def check_unused(self, config: DeploymentConfig, default_checkpoint: str | None) -> None:
        unread = [key for key in self.unused if key != "max_inference_steps"]  # M*'s cap on its loop
        fields = {name: name for name in Params.model_fields} | SYNONYMS
        refuse_unread(config, default_checkpoint, unread, fields, CHECKPOINT_FIELDS)

    def checker(self, pipeline: PipelineConfig) -> str | None:
        """The guardrail's import string, or None where it is off."""
        on = self.enable_guardrail
        if on is None:
            on = pipeline.enable_safety_checker or self.guardrail_checker is not None
        own = None if self.guardrail_checker == NVIDIA_CHECKER_IN_FULL else self.guardrail_checker
        return (own or NVIDIA_CHECKER) if on else None


def with_mstar_defaults(config: DeploymentConfig) -> DeploymentConfig:
    """Return the config with M*'s defaults under `request_defaults`, whose own values win."""
    defaults = dict(config.request_defaults)
    for key, (kinds, field) in MSTAR_DEFAULTS.items():
        rivals = {field, "seconds"} if field == "num_frames" else {field}
        for kind in kinds if config.model_kwargs.get(key) is not None else ():
            own = defaults.get(kind) or {}
            if isinstance(own, dict) and not rivals & {*defaults, *own}:
                defaults[kind] = own | {field: config.model_kwargs[key]}
    return config.model_copy(update={"request_defaults": defaults})


def hint_for_unused(key: str) -> str:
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
