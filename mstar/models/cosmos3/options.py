"""`Cosmos3Options`: the deployment's `model_kwargs`, those of M*'s files included."""

from collections.abc import Mapping
from typing import Any, Self

from mstar.config import ConfigError, DeploymentConfig
from mstar.config.errors import did_you_mean
from mstar.models.diffusion.options import Options, Switch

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


class Cosmos3Options(Options):
    enable_sound: Switch = None
    compile: Switch = None

    @classmethod
    def of(cls, kwargs: Mapping[str, Any]) -> Self:
        for key in kwargs.keys() - MSTAR_DEFAULTS.keys():
            if hint := did_you_mean(key, MSTAR_DEFAULTS, 0.9):
                raise ConfigError(f"model_kwargs.{key}: the model has no such key{hint}")
        return super().of(kwargs)


def with_mstar_defaults(config: DeploymentConfig) -> dict[str, Any]:
    """Return `request_defaults` with M*'s defaults under it, so that its own values win."""
    defaults = dict(config.request_defaults)
    for key, (kinds, field) in MSTAR_DEFAULTS.items():
        rivals = {field, "seconds"} if field == "num_frames" else {field}
        for kind in kinds if config.model_kwargs.get(key) is not None else ():
            own = defaults.get(kind) or {}
            if isinstance(own, dict) and not rivals & {*defaults, *own}:
                defaults[kind] = own | {field: config.model_kwargs[key]}
    return defaults
