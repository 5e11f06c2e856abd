"""`Params`: the fields of an image or video request. `request_defaults` takes the same ones."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, field_validator

from mstar.config.errors import did_you_mean
from mstar.models.diffusion.wan.config import FRAMES_PER_LATENT
from mstar.models.cosmos3.architecture import SIZE_MULTIPLE
from mstar.models.model import Refused

T = TypeVar("T")

# Unsupported fields of diffusers, M* and OpenAI. A no-op value (false, 0, empty) is accepted.
UNSERVED = {
    "sound is not served": "enable_sound generate_sound sound sound_duration sound_latents audio",
    "actions are not served": "action actions action_mode action_chunk_size action_dim action_fps "
    "action_latents raw_actions raw_action_dim domain_id domain_name view_point resolution_tier",
    "video-to-video is not served": "video input_video video_path video_url condition_video_keep "
    "condition_frame_indexes_vision",
    "this server reads no path and fetches no URL, so send `image` as a data URI": "image_path image_url",
    "the noise comes from `seed`": "latents generator",
    "partial images are not served, so poll a video job for progress": "stream partial_images",
    "animated and vector images are not served": "frame_count frame_duration_ms complexity svg",
    "the model has no styles, so describe one in the prompt": "style",
}
UNSERVED_BECAUSE = {name: reason for reason, names in UNSERVED.items() for name in names.split()}
GUARDRAIL_FIELDS = ("enable_guardrail", "guardrails", "enable_safety_check", "enable_safety_checker")
# Other servers' names, which are spelt too differently for `did_you_mean`.
SYNONYMS = {
    "steps": "num_inference_steps",
    "num_steps": "num_inference_steps",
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
Count = Annotated[Number[int], Field(ge=1, lt=2**31)]
Timestep = Annotated[Number[float], Field(ge=0)]


class Params(BaseModel):
    """Numbers and booleans may be strings, as they are in a form. None is "not given"."""

    size: tuple[int, int] | None = None
    width: Count | None = None
    height: Count | None = None
    n: Count | None = None
    num_frames: Count | None = None
    seconds: Annotated[Number[float], Field(gt=0, le=86400)] | None = None
    fps: Annotated[Number[float], Field(ge=0.1, le=240)] | None = None
    negative_prompt: str | None = None
    num_inference_steps: Count | None = None
    guidance_scale: Annotated[Number[float], Field(ge=0, le=100)] | None = None
    guidance_interval: tuple[Timestep, Timestep] | None = None
    flow_shift: Annotated[Number[float], Field(ge=0.01, le=100)] | None = None
    use_karras_sigmas: bool | None = None
    use_system_prompt: bool | None = None
    use_resolution_template: bool | None = None
    use_duration_template: bool | None = None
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
    def _parse_size(cls, size: object) -> tuple[int, int] | None:
        if size is None or size == "auto":
            return None
        if not (isinstance(size, str) and (match := re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", size.strip()))):
            raise ValueError('should be WIDTHxHEIGHT, such as "1280x720"')
        sides = int(match[1]), int(match[2])
        if any(side == 0 or side % SIZE_MULTIPLE for side in sides):
            nearest = "x".join(str(_nearest_side(side)) for side in sides)
            raise ValueError(f"should have sides that are multiples of {SIZE_MULTIPLE}, such as {nearest}")
        return sides

    @field_validator("width", "height")
    @classmethod
    def _check_side(cls, side: int | None) -> int | None:
        if side and side % SIZE_MULTIPLE:
            raise ValueError(f"should be a multiple of {SIZE_MULTIPLE}, such as {_nearest_side(side)}")
        return side

    @field_validator("num_frames")
    @classmethod
    def _check_frames(cls, frames: int | None) -> int | None:
        if frames and (extra := (frames - 1) % FRAMES_PER_LATENT):
            below = frames - extra
            raise ValueError(
                f"should be {FRAMES_PER_LATENT}k+1, such as {below} or {below + FRAMES_PER_LATENT}"
            )
        return frames

    @field_validator("guidance_interval", mode="before")
    @classmethod
    def _parse_interval(cls, interval: object) -> object:
        if isinstance(interval, str) and re.fullmatch(r"\[[^\[{]*\]", interval):
            interval = json.loads(interval)
        if interval is not None and not (isinstance(interval, list | tuple) and len(interval) == 2):
            raise ValueError("should be two timesteps, such as [400, 1000]")
        return interval

    @field_validator("guidance_interval")
    @classmethod
    def _check_interval(cls, interval: tuple[float, float] | None) -> tuple[float, float] | None:
        # Read as timesteps, a pair of fractions would silently turn guidance off.
        if interval and (interval[0] > interval[1] or 0 < interval[1] <= 1):
            raise ValueError("should be [low, high] in timesteps from 0 to 1000, such as [400, 1000]")
        return interval

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> "Params":
        """Raises `Refused`, with the field as its `param` and as the first word of its message."""
        for name, value in fields.items():
            if name not in cls.model_fields:
                _check_unknown(name, value)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            demand = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
            hint = f"; {HINTS[name]}" if name in HINTS else ""
            raise Refused(f"{name}: {demand}, but is {fields[name]!a:.80}{hint}", name) from None


def _check_unknown(name: str, value: object) -> None:
    if name in GUARDRAIL_FIELDS:
        raise Refused(f"{name}: only the operator sets the guardrail", name, code="unsupported_parameter")
    if name in UNSERVED_BECAUSE:
        if value and value not in ("false", "False", "0"):
            raise Refused(f"{name}: {UNSERVED_BECAUSE[name]}", name, code="unsupported_parameter")
        return
    name = ascii(name[:80])[1:-1]
    if name in SYNONYMS:
        hint = did_you_mean(name, [SYNONYMS[name]], cutoff=0)
    else:
        hint = did_you_mean(name, [*Params.model_fields, "prompt", "seed", "image", "model"])
    raise Refused(f"{name}: there is no such parameter{hint}", name, code="unknown_parameter")


def _nearest_side(side: int) -> int:
    return max(1, round(side / SIZE_MULTIPLE)) * SIZE_MULTIPLE
