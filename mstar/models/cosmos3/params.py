"""`Params`: the fields of an image or video request. `request_defaults` takes the same ones."""

import contextlib
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, ValidationInfo, field_validator

from mstar import bounded_json
from mstar.config.errors import did_you_mean
from mstar.models.cosmos3 import droid
from mstar.models.cosmos3.actions import CANVASES, DOMAINS, Mode, ViewPoint
from mstar.models.cosmos3.architecture import SIZE_MULTIPLE
from mstar.models.cosmos3.neutral import IGNORED, NEUTRAL, require_neutral
from mstar.models.diffusion.wan.config import FRAMES_PER_LATENT
from mstar.refusal import Refused

T = TypeVar("T")
Recipe = Literal["nvidia", "diffusers"]

# Unsupported fields of diffusers, M* and OpenAI. A no-op value (false, 0, empty) is accepted.
UNSERVED = {
    "sound as an input is not served; set generate_sound to make some": "sound audio",
    "there is no such parameter; send `action`, as rows of numbers": "actions raw_actions",
    "the width is the checkpoint's, and the rate is `fps`": "action_dim action_fps",
    "this server reads no path, so send `action`, as rows of numbers": "action_path",
    "there is no such parameter; send `video` as a data URI": "input_video",
    "this server reads no path and fetches no URL, so send `image` as a data URI": "image_path image_url",
    "this server reads no path and fetches no URL, so send `video` as a data URI": "video_path video_url",
    "the noise comes from `seed`": "latents sound_latents action_latents generator",
    "transfer with control videos is not served": "control_videos control_path control_guidance edge blur "
    "depth seg wsm",
    "partial images are not served, so poll a video job for progress": "stream partial_images",
    "animated and vector images are not served": "frame_count frame_duration_ms complexity svg",
    "the model has no styles, so describe one in the prompt": "style",
}
UNSERVED_BECAUSE = {name: reason for reason, names in UNSERVED.items() for name in names.split()}
GUARDRAIL_FIELDS = ("enable_guardrail", "enable_safety_check", "enable_safety_checker")
EXTRAS = ("extra_params", "extra_args")
SOUND_ALIASES = ("enable_sound", "sound_gen")
CLIP_FIELDS = ("condition_frame_indexes_vision", "condition_video_keep")
ACTION_FIELDS = (
    "domain_name",
    "action_chunk_size",
    "raw_action_dim",
    "action",
    "robot_state",
    "resolution_tier",
    "view_point",
)
NO_OPS = ("false", "False", "0")
LARGEST_FLOAT32 = 3.4e38
LEAST_FPS, MOST_FPS = 0.1, 240.0
# Other servers' names, which are spelt too differently for `did_you_mean`.
SYNONYMS = {
    "steps": "num_inference_steps",
    "num_steps": "num_inference_steps",
    "shift": "flow_shift",
    "cfg": "guidance_scale",
    "cfg_scale": "guidance_scale",
    "resolution": "size",
    "duration": "seconds",
    "frame_rate": "fps",
}
HINTS = {
    "quality": "raise num_inference_steps for more",
    "moderation": "only the operator sets the guardrail",
    "response_format": "this server hosts no result URLs",
}


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Number = Annotated[T, BeforeValidator(_no_boolean), Field(allow_inf_nan=False)]
Several = Annotated[tuple[T, ...], Field(fail_fast=True)]  # listing every fault would hold the GIL
Count = Annotated[Number[int], Field(ge=1, lt=2**31)]
Timestep = Annotated[Number[float], Field(ge=0)]


class Params(BaseModel):
    """Numbers and booleans may be strings, as they are in a form. None is "not given"."""

    recipe: Recipe | None = None
    size: tuple[int, int] | None = None
    width: Count | None = None
    height: Count | None = None
    n: Count | None = None
    num_frames: Count | None = None
    seconds: Annotated[Number[float], Field(gt=0, le=86400)] | None = None
    fps: Annotated[Number[float], Field(ge=LEAST_FPS, le=MOST_FPS)] | None = None
    negative_prompt: str | None = None
    num_inference_steps: Count | None = None
    guidance_scale: Annotated[Number[float], Field(ge=0, le=100)] | None = None
    guidance_interval: tuple[Timestep, Timestep] | None = None
    flow_shift: Annotated[Number[float], Field(ge=0.01, le=100)] | None = None
    use_karras_sigmas: bool | None = None
    use_system_prompt: bool | None = None
    use_resolution_template: bool | None = None
    use_duration_template: bool | None = None
    max_sequence_length: Count | None = None
    step_cache: bool | None = None
    condition_frame_indexes_vision: Several[Annotated[Number[int], Field(ge=0)]] | None = None
    condition_video_keep: Literal["first", "last"] | None = None
    generate_sound: bool | None = None
    sound_duration: Annotated[Number[float], Field(gt=0)] | None = None
    action_mode: Mode | None = None
    domain_name: str | None = None
    domain_id: Annotated[Number[int], Field(ge=0)] | None = None
    action_chunk_size: Count | None = None
    raw_action_dim: Count | None = None
    action: Several[Several[Number[float]]] | None = None
    robot_state: Several[Number[float]] | None = None
    format_prompt_as_json: bool | None = None
    resolution_tier: Number[int] | None = None
    view_point: ViewPoint | None = None
    guardrails: bool | None = None  # it cannot change what the operator has set
    output_format: Literal["png", "jpeg", "webp", "mp4", "npy"] | None = None
    output_compression: Annotated[Number[int], Field(ge=0, le=100)] | None = None
    # OpenAI's fields, limited to the values that match this server's behaviour.
    response_format: Literal["b64_json"] | None = None
    quality: Literal["auto", "standard"] | None = None
    background: Literal["auto", "opaque"] | None = None
    moderation: Literal["auto"] | None = None
    user: str | None = None
    safety_identifier: str | None = None

    @field_validator("size", mode="before")
    @classmethod
    def _parse_size(cls, size: object, info: ValidationInfo) -> tuple[int, int] | None:
        if size is None or size == "auto":
            return None
        if not (isinstance(size, str) and (match := re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", size.strip()))):
            raise ValueError('should be WIDTHxHEIGHT, such as "1280x720"')
        sides = int(match[1]), int(match[2])
        if not info.context and any(side == 0 or side % SIZE_MULTIPLE for side in sides):
            nearest = "x".join(str(_nearest_side(side)) for side in sides)
            raise ValueError(f"should have sides that are multiples of {SIZE_MULTIPLE}, such as {nearest}")
        return sides

    @field_validator("width", "height")
    @classmethod
    def _check_side(cls, side: int | None, info: ValidationInfo) -> int | None:
        if side and not info.context and side % SIZE_MULTIPLE:
            raise ValueError(f"should be a multiple of {SIZE_MULTIPLE}, such as {_nearest_side(side)}")
        return side

    @field_validator("num_frames")
    @classmethod
    def _check_frames(cls, frames: int | None, info: ValidationInfo) -> int | None:
        if frames and not info.context and (extra := (frames - 1) % FRAMES_PER_LATENT):
            below = frames - extra
            raise ValueError(
                f"should be {FRAMES_PER_LATENT}k+1, such as {below} or {below + FRAMES_PER_LATENT}"
            )
        return frames

    @field_validator("guidance_interval", mode="before")
    @classmethod
    def _parse_interval(cls, interval: object) -> object:
        if isinstance(interval, str) and re.fullmatch(r"\[[^\[{]*\]", interval):
            interval = bounded_json.loads(interval)
        if interval is not None and not (isinstance(interval, list | tuple) and len(interval) == 2):
            raise ValueError("should be two timesteps, such as [400, 1000]")
        return interval

    @field_validator("guidance_interval")
    @classmethod
    def _check_interval(cls, interval: tuple[float, float] | None) -> tuple[float, float] | None:
        # Read as timesteps, a pair of fractions would silently turn guidance off.
        if interval and (interval[0] > min(interval[1], 1000) or 0 < interval[1] <= 1):
            raise ValueError("should be [low, high] in timesteps from 0 to 1000, such as [400, 1000]")
        return interval

    @field_validator("condition_frame_indexes_vision", "action", "robot_state", mode="before")
    @classmethod
    def _parse_list(cls, value: object) -> object:
        if not isinstance(value, str):
            return [value] if type(value) is int else value
        try:
            return bounded_json.loads(value if value.lstrip().startswith("[") else f"[{value}]")
        except ValueError:
            raise ValueError("should be a JSON list") from None

    @field_validator("action")
    @classmethod
    def _check_action(cls, rows: tuple[tuple[float, ...], ...] | None) -> object:
        if any(abs(value) > LARGEST_FLOAT32 for row in rows or () for value in row):
            raise ValueError("should have numbers that fit float32")
        return rows

    @field_validator("robot_state")
    @classmethod
    def _check_state(cls, state: tuple[float, ...] | None) -> object:
        if state is not None and (len(state) != droid.WIDTH or max(map(abs, state)) > LARGEST_FLOAT32):
            raise ValueError("should be 8 numbers: the positions of 7 joints and of the gripper")
        return state

    @field_validator("domain_name")
    @classmethod
    def _check_domain(cls, name: str | None) -> str | None:
        if name is not None and name not in DOMAINS:
            raise ValueError(
                f"should be left out for domain_id, or be one of the domains {', '.join(DOMAINS)}"
            )
        return name

    @field_validator("resolution_tier")
    @classmethod
    def _check_tier(cls, tier: int | None) -> int | None:
        if tier is not None and tier not in CANVASES:
            raise ValueError(f"should be one of {', '.join(map(str, CANVASES))}")
        return tier

    @classmethod
    def parse(cls, fields: Mapping[str, Any], *, has_actions: bool = False) -> "Params":
        """Raises `Refused`, with the field as its `param` and as the first word of its message."""
        has_actions = has_actions or is_set(fields.get("action_mode"))
        fields = _in_our_words(fields, has_actions)
        for name, value in fields.items():
            if name not in cls.model_fields:
                _check_unknown(name, value)
        try:
            # With actions the size is the input's own and the frames are the chunk's, so any will do.
            return cls.model_validate(fields, context=has_actions)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            demand = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
            hint = f"; {HINTS[name]}" if name in HINTS else ""
            if name == "action" and (place := "".join(f"[{at}]" for at in first["loc"][1:])):
                demand = "should be a row of numbers" if first["type"] == "tuple_type" else demand
                value = "NaN" if first["input"] != first["input"] else bounded_json.excerpt(first["input"])
                raise Refused(f"{name}: {name}{place} {demand}, but is {value}", name) from None
            raise Refused(
                f"{name}: {demand}, but is {bounded_json.excerpt(fields[name])}{hint}", name
            ) from None


def merge_extras(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Other servers' clients put their model's own fields in an object, which wins over the rest."""
    merged = {name: value for name, value in fields.items() if name not in EXTRAS}
    for name in EXTRAS:
        extras = fields.get(name) or {}
        with contextlib.suppress(ValueError):
            extras = bounded_json.loads(extras) if isinstance(extras, str) else extras
        if not isinstance(extras, dict):
            raise Refused(f"{name}: should be a JSON object, but is {bounded_json.excerpt(extras)}", name)
        if misplaced := sorted(extras.keys() & {"prompt", "seed", "n", "model"}):
            raise Refused(f"{name}: send {misplaced[0]} beside it, and not in it", name)
        given = {key: value for key, value in extras.items() if value is not None}
        if given.keys() & (sound_fields := {"generate_sound", *SOUND_ALIASES}):
            merged = {key: value for key, value in merged.items() if key not in sound_fields}
        merged |= given
    return merged


def _in_our_words(fields: Mapping[str, Any], has_actions: bool) -> dict[str, Any]:
    """Clients that fill in every field send false, 0 or nothing for the modes that they do not use."""
    idle = ["action_mode", "sound_duration", "condition_video_keep", *SOUND_ALIASES]
    idle += [] if is_set(fields.get("action_mode")) else ACTION_FIELDS
    ours = {name: value for name, value in fields.items() if name not in idle or is_set(value)}
    if (tier := ours.pop("image_size", None)) and has_actions:  # NVIDIA's name
        if str(ours.setdefault("resolution_tier", tier)) != str(tier):
            raise Refused("image_size: it is another name for resolution_tier; give only one", "image_size")
    elif is_set(tier):
        raise Refused(
            "image_size: it needs action_mode; set the size of anything else with size", "image_size"
        )
    for name in ("generate_sound", "condition_frame_indexes_vision"):
        if ours.get(name) in ("", {}) or (name in CLIP_FIELDS and ours.get(name) is False):
            del ours[name]
    for alias in SOUND_ALIASES:
        if alias in fields:
            ours["generate_sound"] = ours.pop(alias, False) or ours.get("generate_sound", False)
    for alias in GUARDRAIL_FIELDS:
        if ours.get(alias) in (True, "true", "True", "1"):
            del ours[alias]
            ours.setdefault("guardrails", True)
    return ours


def is_set(value: object) -> bool:
    return bool(value) and value not in NO_OPS


def _check_unknown(name: str, value: object) -> None:
    if name in GUARDRAIL_FIELDS:
        raise Refused(f"{name}: only the operator sets the guardrail", name, code="unsupported_parameter")
    if name in UNSERVED_BECAUSE:
        if is_set(value):
            raise Refused(f"{name}: {UNSERVED_BECAUSE[name]}", name, code="unsupported_parameter")
        return
    if name in NEUTRAL:
        require_neutral(name, value)
    if name in NEUTRAL or name in IGNORED:
        return
    name = ascii(name[:80])[1:-1]
    if name in SYNONYMS:
        hint = did_you_mean(name, [SYNONYMS[name]], cutoff=0)
    else:
        hint = did_you_mean(name, [*Params.model_fields, "prompt", "seed", "image", "video", "model"])
    raise Refused(f"{name}: there is no such parameter{hint}", name, code="unknown_parameter")


def _nearest_side(side: int) -> int:
    return max(1, round(side / SIZE_MULTIPLE)) * SIZE_MULTIPLE
