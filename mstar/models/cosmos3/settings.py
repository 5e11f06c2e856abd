"""`Settings`: a request's `Params` with the defaults filled in, checked against the deployment's limits."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mstar.config import ConfigError, DeploymentConfig, Limits
from mstar.models.diffusion.wan.config import FRAMES_PER_LATENT
from mstar.models.cosmos3.params import Params
from mstar.models.model import Refused

FORMATS = {"image": ("png", "jpeg", "webp"), "video": ("mp4", "npy")}
LONGEST_SIDE = 16368  # WebP and H.264 end at about 2**14
SAME_NAME = {
    "n",
    "fps",
    "negative_prompt",
    "num_inference_steps",
    "guidance_scale",
    "guidance_interval",
    "flow_shift",
    "use_karras_sigmas",
    "use_system_prompt",
    "use_resolution_template",
    "use_duration_template",
    "output_format",
    "output_compression",
}


@dataclass(frozen=True)
class Settings:
    """None leaves the choice to the checkpoint."""

    output_format: str
    num_frames: int
    seconds: float | None = None  # set if the request gave its length in seconds
    width: int = 1024
    height: int = 1024
    n: int = 1
    fps: float = 24.0
    negative_prompt: str = ""
    num_inference_steps: int = 35
    guidance_scale: float = 6.0
    guidance_interval: tuple[float, float] | None = None
    flow_shift: float | None = None
    use_karras_sigmas: bool | None = None
    use_system_prompt: bool | None = None
    use_resolution_template: bool = True
    use_duration_template: bool = True
    output_compression: int = 100

    @property
    def size(self) -> str:
        return f"{self.width}x{self.height}"

    @property
    def latent_frames(self) -> int:
        return 1 + (self.num_frames - 1) // FRAMES_PER_LATENT


def default_settings(config: DeploymentConfig) -> dict[str, Settings]:
    """For each modality, what a request with no fields gets."""
    try:
        for name in ("prompt", "seed", "image", "model"):
            if name in config.request_defaults:
                raise Refused(f"{name}: it belongs to each request and has no default; remove it")
        params = Params.parse(config.request_defaults)
        defaults = {}
        for modality, frames in (("image", 1), ("video", 17)):
            # One section serves both, so each takes the fields that fit it.
            unfit = ["num_frames", "seconds"] if modality == "image" else ["n"]
            unfit += [] if params.output_format in FORMATS[modality] else ["output_format"]
            own = params.model_copy(update=dict.fromkeys(unfit))
            defaults[modality] = _apply(own, Settings(FORMATS[modality][0], frames))
        # Only the operator's defaults must fit the limits. If built-in ones do not, requests ask for less.
        least = Settings("mp4", 1, width=1, height=1, num_inference_steps=1)
        _check_limits(_apply(params, least), config.limits)
    except Refused as refusal:
        raise ConfigError(f"request_defaults.{refusal.message}") from None
    return defaults


def resolve(modality: str, fields: Mapping[str, Any], defaults: Settings, limits: Limits) -> Settings:
    params = Params.parse(fields)
    if modality == "image" and (params.seconds or (params.num_frames or 1) > 1):
        name = "seconds" if params.seconds else "num_frames"
        raise Refused(f"{name}: an image has one frame, so ask for a video", name)
    settings = _apply(params, defaults)
    if settings.output_format not in FORMATS[modality]:
        formats = " or ".join(FORMATS[modality])
        raise Refused(
            f"output_format: {modality}s come as {formats}, not {params.output_format}", "output_format"
        )
    if params.output_compression not in (None, 100) and settings.output_format not in ("jpeg", "webp"):
        raise Refused("output_compression: it applies only to jpeg and webp", "output_compression")
    _check_limits(settings, limits)
    return settings


def _apply(params: Params, base: Settings) -> Settings:
    width, height = params.size or (params.width or base.width, params.height or base.height)
    if (params.width or width, params.height or height) != (width, height):
        raise Refused(f"size: {width}x{height} contradicts width and height; give one or the other", "size")
    settings = replace(
        base, width=width, height=height, **params.model_dump(include=SAME_NAME, exclude_none=True)
    )
    seconds = params.seconds or (None if params.num_frames else base.seconds)
    frames = params.num_frames or base.num_frames
    if seconds:
        frames = 1 + FRAMES_PER_LATENT * max(1, round((seconds * settings.fps - 1) / FRAMES_PER_LATENT))
        if params.num_frames not in (None, frames):
            raise Refused(
                f"seconds: {seconds:g} at {settings.fps:g} fps is {frames} frames, but num_frames is "
                f"{params.num_frames}; give one or the other",
                "seconds",
            )
    return replace(settings, num_frames=frames, seconds=seconds)


def _check_limits(settings: Settings, limits: Limits) -> None:
    pixels, frames = settings.width * settings.height, settings.num_frames
    length = "seconds" if settings.seconds else "num_frames"
    for name, amount, unit, limit in (
        ("n", settings.n, "outputs", "max_n"),
        ("num_inference_steps", settings.num_inference_steps, "steps", "max_steps"),
        ("size", pixels, f"pixels ({settings.size})", "max_pixels"),
        (length, frames, "frames", "max_frames"),
        (length if frames > 1 else "size", pixels * frames, "pixels x frames", "max_video_pixels"),
    ):
        if amount > (most := getattr(limits, limit)):
            raise Refused(f"{name}: {amount} {unit} are more than the {most} of limits.{limit}", name)
    if max(settings.width, settings.height) > LONGEST_SIDE:
        raise Refused(f"size: {settings.size} has a side longer than {LONGEST_SIDE}", "size")
