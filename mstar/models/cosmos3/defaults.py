"""What a request with no fields gets: a recipe, with the operator's `request_defaults` laid over it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from mstar.config import ConfigError, DeploymentConfig, Limits
from mstar.models.cosmos3 import droid
from mstar.models.cosmos3.params import Params, Recipe, is_set
from mstar.models.cosmos3.settings import FORMATS, Settings, apply, check_limits, resolve
from mstar.refusal import Refused

# The bare signature of diffusers' pipeline.
DIFFUSERS = {
    "image": Settings("png", 1),
    "video": Settings("mp4", 17),
    "action": Settings("mp4", 17, action_mode="policy"),
}
_OF_NVIDIA: dict[str, Any] = {"recipe": "nvidia", "use_karras_sigmas": False, "use_system_prompt": False}
# From the `sample_args.json` files of NVIDIA's cosmos-framework.
NVIDIA = {
    "image": Settings("png", 1, num_inference_steps=50, guidance_scale=4.0, flow_shift=3.0, **_OF_NVIDIA),
    "video": Settings("mp4", 189, width=1280, height=720, flow_shift=10.0, **_OF_NVIDIA),
    "action": replace(
        DIFFUSERS["action"], num_inference_steps=30, guidance_scale=1.0, flow_shift=10.0, **_OF_NVIDIA
    ),
}
# From its `action_policy_server_robolab.py`. diffusers cannot run this policy, so it has no other recipe.
DROID = replace(
    NVIDIA["action"],
    num_inference_steps=4,
    guidance_scale=3.0,
    flow_shift=5.0,
    fps=15.0,
    domain_name="droid_lerobot",
    action_chunk_size=32,
    raw_action_dim=droid.WIDTH,
    view_point="concat_view",
    format_prompt_as_json=False,
)
RECIPES: dict[Recipe, dict[str, Settings]] = {"nvidia": NVIDIA, "diffusers": DIFFUSERS}
# What a default at the top of `request_defaults` does not touch.
UNFIT = {
    "image": {"num_frames", "seconds", "generate_sound", "sound_duration"},
    "video": {"n"},
    "action": {"n", "generate_sound"},
}
SIZE_FIELDS = ("size", "width", "height")


def kind_of(modalities: Collection[str], params: Params) -> str:
    has_actions = params.action_mode or "action" in modalities
    return "image" if "image" in modalities else "action" if has_actions else "video"


class Defaults:
    def __init__(self, config: DeploymentConfig, *, is_droid: bool) -> None:
        self.is_droid = is_droid
        self._layers: dict[str, tuple[Params, Params]] = {}  # by kind: those that all share, and its own
        given, section = config.request_defaults, ""
        try:
            shared = _parse(
                {name: value for name, value in given.items() if name not in UNFIT}, config.limits
            )
            for kind in UNFIT:
                section, own = f"{kind}.", given.get(kind) or {}
                if not isinstance(own, dict):
                    raise ConfigError(
                        f"request_defaults.{kind}: it holds the defaults of one kind, as a mapping"
                    )
                formats = FORMATS.get(kind, FORMATS["video"])
                unfit = UNFIT[kind] | (set() if shared.output_format in formats else {"output_format"})
                self._layers[kind] = (
                    shared.model_copy(update=dict.fromkeys(unfit)),
                    _parse(own, config.limits, kind),
                )
                self.of(kind)  # which checks it
        except Refused as refusal:
            raise ConfigError(f"request_defaults.{section}{refusal.message}") from None

    def __iter__(self) -> Iterator[Settings]:
        return map(self.of, UNFIT)

    def of(self, kind: str, recipe: Recipe | None = None) -> Settings:
        shared, own = self._layers[kind]
        base = RECIPES[recipe or own.recipe or shared.recipe or "nvidia"][kind]
        if self.is_droid and kind == "action":
            if (recipe or own.recipe) == "diffusers":
                raise Refused("recipe: diffusers cannot run the DROID policy; leave it out", "recipe")
            base = DROID
        settings = resolve(kind, own, apply(shared, base))
        if kind == "action" and (own.num_frames or own.seconds) and not own.action_chunk_size:
            return replace(settings, action_chunk_size=max(1, settings.num_frames - 1))
        return settings

    def names(self, kind: str, *fields: str) -> bool:
        """Whether the operator has set one of the fields."""
        return any(getattr(layer, field) for layer in self._layers[kind] for field in fields)


def _parse(fields: Mapping[str, Any], limits: Limits, kind: str | None = None) -> Params:
    for name in ("prompt", "seed", "image", "video", "action", "robot_state", "model"):
        if name in fields:
            raise Refused(f"{name}: it belongs to each request and has no default; remove it")
    if kind != "action" and is_set(fields.get("action_mode")):
        raise Refused("action_mode: its default goes under request_defaults.action")
    params = Params.parse(fields, has_actions=kind == "action")
    for name in SIZE_FIELDS if kind == "action" else ():
        if getattr(params, name):
            raise Refused(f"{name}: the input and resolution_tier set the size with actions; remove it")
    # Only the operator's must fit the limits. If a recipe's do not, requests ask for less.
    check_limits(apply(params, Settings("mp4", 1, width=1, height=1, num_inference_steps=1)), limits)
    return params
